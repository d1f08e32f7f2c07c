import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from rlkernel.grading.languages import LANGUAGES
from rlkernel.grading.languages.base import Candidate
from rlkernel.grading.messages import Launch
from rlkernel.grading.scorecard.case import all_cases, select_cases
from rlkernel.grading.scorecard.sources import kernel_source
from rlkernel.search.prompts import Prompter, Target
from rlkernel.types import Backend, Rules


def owners(symbol, name, source="", built=(), folder=Path("nowhere"), **rules):
    shape = {"count": 1, "ms": 1, "registers": 1, "local_bytes": 0, "shared_bytes": 0, "blocks": 1, "threads": 1}
    launch, candidate = Launch(symbol=symbol, name=name, **shape), Candidate(source, Rules(**rules), built, folder)
    return [language.name for language in LANGUAGES.values() if language.owns_launch(launch, candidate)]


@pytest.mark.parametrize("backend", get_args(Backend))
def test_every_back_end_has_a_language_and_its_prompts(backend):
    system, user = Prompter().one_shot("", Target(Rules(backend=backend)))
    assert LANGUAGES[backend].title in system["content"] and "class ModelNew" in user["content"]


def test_a_cuda_launch_is_the_candidates_if_it_built_it():
    assert owners("_Z3addPf", "add", built=[b"..._Z3addPf..."]) == ["cuda"]
    assert owners("_Z3addPf", "add", built=[b"other"]) == []
    assert owners("add", "add", source="__global__ void add(float* x)") == ["cuda"]
    assert owners("_ZN3cub6Reduce", "cub::Reduce", built=[b"_ZN3cub6Reduce"]) == ["cuda"]
    assert owners("_ZN3cub6Reduce", "cub::Reduce", built=[b"_ZN3cub6Reduce"], libraries=False) == []
    wrapper = "_Z4mineIN7cutlass4gemm6kernel4GemmIfEEEvv"
    assert owners(wrapper, "mine", built=[wrapper.encode()]) == ["cuda"]
    assert owners(wrapper, "mine", built=[wrapper.encode()], libraries=False) == []


def test_a_kernel_for_nvrtc_is_the_candidates_beside_an_extension_and_through_a_macro():
    source = kernel_source(all_cases()["nvrtc-kernel"], "cuda", {})
    assert owners("thrice", "thrice", source, built=[b"other"]) == ["cuda"]
    assert owners("ampere_sgemm", "ampere_sgemm", source, built=[b"other"]) == []
    assert owners("_ZN2my3addIfEEvv", "my::add<float>", 'RawModule(f"__global__ void {f}()", ["my::add<float>"])')
    assert owners("_ZN4blas6kernelEv", "blas::kernel", "__global__ void kernel()", built=[b"other"]) == []


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("import torch, triton", True),
        ("import torch,os,triton", True),
        ("try: import triton", True),
        ("x = 1; from triton.language import exp", True),
        ("import tritonx", False),
        ("# try: import triton", False),
    ],
)
def test_an_import_is_found_however_it_is_written(kernel, expected):
    assert LANGUAGES["triton"].is_imported_by(kernel) == expected


def test_preloading_imports_no_extra():
    script = "import sys; from rlkernel.grading.languages import LANGUAGES as L\n"
    script += "for one in L.values(): one.preload(); assert not (one.is_extra and one.package in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("language", [one for one in LANGUAGES.values() if one.is_extra], ids=lambda one: one.name)
@pytest.mark.parametrize("installed", [True, False])
def test_a_cards_scorecard_has_an_extras_cases_only_where_it_is_installed(language, installed, monkeypatch):
    monkeypatch.setattr(type(language), "is_installed", lambda _: installed)
    cases = [case for case in select_cases("cuda") if case.rules_on("cuda").backend == language.name]
    assert {case.expect[0] for case in cases} == ({"ok", "wrong", "compile_error", "no_kernel"} if installed else set())
    assert owners("gemv_kernel", "gemv_kernel", kernel_source(all_cases()[f"{language.name}-jit"], "cuda", {})) == []


def test_a_triton_launch_is_the_candidates_if_it_wrote_it(tmp_path):
    (tmp_path / "triton-cache/key").mkdir(parents=True)
    (tmp_path / "triton-cache/key/add.cubin").touch()
    assert owners("add", "add", "def add(x): ...", folder=tmp_path) == ["triton"]
    assert owners("add", "add", "torch.compile(model)", folder=tmp_path) == []


def test_a_librarys_kernel_is_not_the_candidates_for_having_its_plain_name():
    source = "# nvrtc\n__global__ void kernel(float* x)"
    assert owners("_ZN8internal5gemvx6kernelIiE", "internal::gemvx::kernel<int>", source, built=[b"other"]) == []
    assert owners("_ZN3own6kernelEPf", "own::kernel", f"namespace own {{ {source}", built=[b"other"]) == ["cuda"]
