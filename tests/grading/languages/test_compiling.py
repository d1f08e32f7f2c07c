"""Compiles for an H100 in the sandbox, which needs a language's package and no card."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from rlkernel.grading.config import GraderConfig
from rlkernel.grading.doctor.compilers import check_package
from rlkernel.grading.languages import LANGUAGES
from rlkernel.grading.languages.base import Candidate
from rlkernel.grading.messages import Launch
from rlkernel.grading.sandbox.jail import write_files
from rlkernel.grading.scheduling.local import LocalBuildWorker
from rlkernel.grading.scorecard.case import all_cases, select_cases
from rlkernel.grading.scorecard.sources import kernel_source, problem_source
from rlkernel.search.prompts import Prompter, Target
from rlkernel.search.replies import extract_kernel
from rlkernel.types import Rules

ADD = """
import torch
class Model(torch.nn.Module):
    def forward(self, a, b): return a + b
def get_inputs(): return [torch.rand(3, 1000), torch.rand(3, 1000)]
def get_init_inputs(): return []
"""
IN_BACKWARD = """
add = ModelNew().forward
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, a: a * 2)
    backward = staticmethod(lambda context, grad: add(grad, grad))
ModelNew.forward = lambda self, a, b: Twice.apply(a)
"""
EXPLAIN = """
import sys
from rlkernel.grading.build import probe
from rlkernel.grading.device.failures import explain
from rlkernel.grading.device.programs import load_program
from rlkernel.grading.languages import LANGUAGES
from rlkernel.types import Rules
backend, problem, *kernels = sys.argv[1:]
LANGUAGES[backend].preload()
probe.pretend_card("sm_90")
LANGUAGES[backend].compile_ahead("sm_90")
for kernel in kernels:
    try:
        model_class = load_program(kernel, "kernel").ModelNew
        probe._call_without_data(model_class, load_program(problem, "problem"), Rules(), 1e99)
    except Exception as error:
        print("RAISED", explain(error).kind.value, repr(explain(error).text))
"""


@pytest.fixture(params=[language for language in LANGUAGES.values() if language.package], ids=lambda one: one.name)
def language(request):
    if not request.param.is_installed():
        pytest.skip(f"needs {request.param.package}")
    return request.param


@pytest.fixture(scope="module")
async def worker(tmp_path_factory):
    config = GraderConfig(cache_dir=tmp_path_factory.mktemp("cache"))
    worker = LocalBuildWorker(config, sorted(os.sched_getaffinity(0))[:1])
    yield worker
    await worker.close()


async def probed(worker, name):
    case = all_cases()[name]
    sources = problem_source(case, "cuda"), kernel_source(case, "cuda", {})
    return await worker.probe(*sources, case.rules_on("cuda"), "sm_90")


async def test_the_example_compiles_ahead_to_a_kernel_that_is_its_own(language, worker, tmp_path):
    rules = Rules(backend=language.name)
    example = extract_kernel(Prompter().one_shot(ADD, Target(rules))[1]["content"])
    files = (await worker.probe(ADD, example, rules, "sm_90")).files
    assert files and files.keys() == (await worker.probe(ADD, example, rules, "sm_90")).files.keys()
    write_files(tmp_path, files)
    words = set(re.findall(rb"\w*add\w*", b" ".join(files.values())))
    launches = (Launch.model_construct(symbol=word.decode(), name=word.decode()) for word in words)
    assert any(language.owns_launch(launch, Candidate(example, rules, [], tmp_path)) for launch in launches)


async def test_the_doctors_sample_compiles(language):
    check = await check_package(language, None, confined=True)
    assert check.state == "ok", check.found


def test_a_broken_kernel_is_a_compile_error_that_names_its_cause(language, tmp_path):
    cases = [case for case in select_cases(language.name) if case.expect == ("compile_error",)]
    sources = [problem_source(cases[0], "cuda"), *(kernel_source(case, "cuda", {}) for case in cases)]
    command = [sys.executable, "-c", EXPLAIN, language.name, *sources]
    raised = re.findall(r"RAISED (\w+) (.*)", subprocess.check_output(command, cwd=tmp_path, text=True))
    for case, (kind, text) in zip(cases, raised, strict=True):
        assert kind == "compile" and re.search(case.feedback, text), text


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
async def test_gluon_compiles_ahead(worker):
    assert any(name.endswith("/laid_out.cubin") for name in (await probed(worker, "gluon-jit")).files)


@pytest.mark.nvcc
@pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs nvidia-cutlass")
async def test_a_cutlass_kernel_builds_and_is_its_own_only_where_libraries_are_allowed(worker, tmp_path):
    (spec,) = (await probed(worker, "cutlass-product")).specs
    build = await worker.build(spec, "sm_90")
    assert build.library, build
    symbol = re.search(rb"_ZN7cutlass6Kernel\w+", build.library)[0].decode()
    launch = Launch.model_construct(symbol=symbol, name="cutlass::Kernel")
    for allowed in (True, False):
        candidate = Candidate("", Rules(libraries=allowed), [build.library], tmp_path)
        assert LANGUAGES["cuda"].owns_launch(launch, candidate) == allowed


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
async def test_triton_compiles_ahead_for_gradients_and_for_sizes_between_the_listed_ones(worker):
    example = extract_kernel(Prompter().one_shot(ADD, Target(Rules(backend="triton")))[1]["content"])
    assert not (await worker.probe(ADD, example + IN_BACKWARD, Rules(), "sm_90")).files
    assert (await worker.probe(ADD, example + IN_BACKWARD, Rules(backward=True), "sm_90")).files
    ranged = ADD.replace("get_inputs()", "get_inputs(n)").replace("3, 1000", "n") + "WORKLOADS = [{'n': 16}, {'n': 64}]"
    files = (await worker.probe(ranged, example, Rules(), "sm_90")).files
    assert sum(name.endswith(".cubin") for name in files) == 2  # Triton has other code where 16 does not divide n
