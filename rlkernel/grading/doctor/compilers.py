"""Compiles a sample of each language in the sandbox."""

import re
import shutil
import sysconfig

from rlkernel.errors import MachineError
from rlkernel.grading.build.toolchain import nvcc_host_flags, python_headers
from rlkernel.grading.doctor.check import LIMITS, SAMPLES, Check, complaint, output_of, run_sample
from rlkernel.grading.languages import Language
from rlkernel.grading.sandbox.fork_server import ForkServer
from rlkernel.grading.sandbox.jail import cuda_home, cxx_name


async def check_cxx(confined: bool) -> Check:
    name = cxx_name()
    if (compiler := shutil.which(name)) is None:
        return Check("compiler", "failed", f"there is no {name}", "install g++ (apt install g++), or name one in CXX")
    headers = python_headers()
    if not (headers / "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return Check("compiler", "failed", f"there is no Python.h in {headers}", f"apt install {package}")
    flags = ["-std=c++20", "-fopenmp", "-shared", "-fPIC", f"-I{headers}"]
    finished = await run_sample([compiler, *flags, SAMPLES / "host.cpp", "-o", "host.so"], confined)
    if finished.returncode:
        remedy = "install g++ 10 or later with OpenMP (apt install g++), or name such a compiler in CXX"
        return Check("compiler", "failed", complaint(finished), remedy)
    return Check("compiler", "ok", output_of(compiler, "--version")[1].partition("\n")[0])


async def check_nvcc(torch_cuda: str | None, architecture: str | None, confined: bool) -> Check:
    remedy = f"install the CUDA toolkit {torch_cuda or 'that torch was built for'}, and point CUDA_HOME at it"
    home = cuda_home()
    if home is None or not (nvcc := home / "bin" / "nvcc").exists():
        return Check("nvcc", "failed", "no CUDA toolkit was found; backend=triton needs none", remedy)
    release = re.search(r"release (\d+)\.\d+", output_of(str(nvcc), "--version")[1])
    if release is None or (torch_cuda and release[1] != torch_cuda.partition(".")[0]):
        found = f"{nvcc} is {release[0] if release else 'of no known release'}, and torch is for CUDA {torch_cuda}"
        return Check("nvcc", "failed", found, remedy)
    flags = [f"-arch={architecture}"] if architecture else []
    finished = await run_sample(
        [nvcc, *nvcc_host_flags(), *flags, "-c", SAMPLES / "device.cu", "-o", "device.o"], confined
    )
    if finished.returncode:
        return Check("nvcc", "failed", complaint(finished), f"{remedy}, with a version of g++ that it supports")
    return Check("nvcc", "ok", f"{release[0]}, at {nvcc}")


async def check_package(language: Language, card: str | None, confined: bool) -> Check:
    """For a language that a Python package compiles. With a card, the sample is launched too."""
    name = language.name
    server = ForkServer(
        "rlkernel.grading.doctor.trial:TrialService", (LIMITS, confined), {"CUDA_VISIBLE_DEVICES": card or ""}
    )
    try:
        await server.start()
        failure = await server.call("attempt", name, card is not None)
    except MachineError as error:
        failure = str(error)
    finally:
        await server.close()
    if failure:
        remedy = f"install the {language.package} that this torch asks for, with gcc and Python's headers"
        remedy = f"{language.install_command()}, and see docs/languages.md" if language.is_extra else remedy
        return Check(name, "failed", failure.strip().splitlines()[-1], remedy)
    return Check(name, "ok", "a kernel compiled and ran" if card else "a kernel compiled, with no card to run it on")
