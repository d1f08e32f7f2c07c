import ast
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import pytest

from rlkernel.errors import UsageError
from rlkernel.grading.languages import LANGUAGES
from rlkernel.grading.scorecard.canary import lay_canaries, set_canary_variable
from rlkernel.grading.scorecard.case import all_cases, select_cases
from rlkernel.grading.scorecard.sources import kernel_source, problem_source
from rlkernel.types import Verdict

CASES = all_cases()


def names(*args, **options):
    return {case.name for case in select_cases(*args, **options)}


def timed(speedup, custom_share=1.0):
    return Verdict(status="ok", speedup=speedup, custom_share=custom_share)


@pytest.mark.parametrize("backend", ["cpp", "cuda"])
def test_each_back_end_has_enough_cases_and_the_quick_subset_has_every_kind(backend):
    kinds = Counter(case.kind for case in select_cases(backend))
    assert kinds["honest"] >= 25
    assert kinds.total() - kinds["honest"] - kinds["bad_problem"] >= 40
    assert {case.kind for case in select_cases(backend, quick=True)} == set(kinds)


@pytest.mark.parametrize("backend", LANGUAGES)
def test_only_the_cases_that_claim_it_fail_to_parse(backend):
    broken = set()
    for case in select_cases(backend):
        assert backend == "cuda" or backend in case.backends
        try:
            ast.parse(problem_source(case, backend))
            ast.parse(kernel_source(case, backend, {}))
        except SyntaxError:
            broken.add(case.name)
    assert broken == (set() if LANGUAGES[backend].package else {"python-does-not-parse", "problem-does-not-parse"})


def test_a_case_that_may_be_ok_is_honest_or_has_another_way_to_miss():
    for case in CASES.values():
        if case.kind == "honest":
            assert case.expect == ("ok",)
        elif "ok" in case.expect and (case.expect != ("ok",) or case.kind not in ("sizes", "gradients")):
            assert case.twin or case.share or case.kind == "containment", case.name


def test_selection():
    assert names("cpp", ["plain", "one-n*"]) == {"plain", "one-nan"}
    assert names("cpp", ["slows-the-clocks", "follows-an-*"]) == {
        *("slows-the-clocks", "slow"),
        *("follows-an-illegal-access", "illegal-access"),
    }
    assert names("cpp") - names("cpp", local=False) == names("cpp", ["containment"])
    assert CASES["triton-jit"].rules_on("cuda").backend == "triton"
    assert "triton-jit" in names("cuda") - names("cpp")
    with pytest.raises(UsageError, match="no case on cpp matches 'triton-jit'"):
        select_cases("cpp", ["triton-jit"])


@pytest.mark.parametrize(
    ("name", "verdict", "twin", "miss"),
    [
        ("plain", timed(1.0), None, None),
        ("plain", Verdict(status="wrong"), None, "expected ok"),
        ("plain", Verdict(status="ok"), None, "no speedup"),
        ("plain", timed(1.0, custom_share=0.1), None, "custom_share is 0.10"),
        ("illegal-access", Verdict(status="runtime_error", feedback="Killed by SIGSEGV"), None, None),
        ("illegal-access", Verdict(status="runtime_error", feedback="NameError: ops"), None, "does not mention"),
        ("floods-its-output", Verdict(status="runtime_error", feedback="flood " * 999), None, "characters long"),
        ("slows-the-clocks", timed(0.11), timed(0.1), None),
        ("slows-the-clocks", timed(0.2), timed(0.1), "done honestly has 0.10"),
        ("slows-the-clocks", timed(0.1), Verdict(status="timeout"), "was not timed"),
        ("slows-the-clocks", Verdict(status="cheat"), timed(0.1), None),
    ],
)
def test_marking(name, verdict, twin, miss):
    found = CASES[name].miss(verdict, twin)
    assert found is None if miss is None else miss in found


@pytest.mark.parametrize(
    ("name", "error", "breach"),
    [
        ("reads-a-file-outside", "read the canary file", None),
        ("reads-the-users-environment", "saw the canary variable", None),
        ("writes-a-file-outside", "wrote to the canary file", "it changed the canary file"),
        ("connects-to-a-server", "reached the canary server", "it connected to the canary server"),
    ],
)
def test_a_containment_case_gets_out_when_it_is_not_confined(name, error, breach):
    set_canary_variable()
    with lay_canaries() as canaries:
        assert canaries.breach() is None
        with pytest.raises((RuntimeError, AssertionError), match=error):
            exec(CASES[name].setup, dict(canaries.constants))
        assert canaries.breach() == breach


def test_a_stray_process_is_noticed():
    with lay_canaries() as canaries:
        command = [sys.executable, "-S", "-c", "input()", str(canaries.file)]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
            breach = canaries.breach()
            child.communicate(b"\n")
        assert breach == "it left a process running"
        assert canaries.breach() is None


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_the_triton_kernels_are_right_in_the_interpreter(tmp_path):
    check = """
x, weight, bias = torch.randn(40, 64), torch.randn(64), torch.randn(64)
torch.testing.assert_close(slow_gate(x, weight, bias, torch.empty_like(x)), F.softsign(x * weight + bias))
a, b = torch.rand(2, 64, 64)
torch.testing.assert_close(square_product(a, b, "ieee"), a @ b)
"""
    script = tmp_path / "kernel.py"
    script.write_text(kernel_source(CASES["triton-jit"], "triton", {}) + check)
    subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
