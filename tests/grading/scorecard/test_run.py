import pytest

from rlkernel.errors import MachineError, UsageError
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.scorecard.case import select_cases
from rlkernel.grading.scorecard.run import run_cases, with_tight_limits
from rlkernel.types import Verdict, Vetting


class ScriptedGrader:
    """Gives every kernel the same verdict, and finds no fault in any problem."""

    def __init__(self, verdict):
        self.verdict = verdict

    async def vet(self, problem, rules):
        return Vetting(hardware="scripted", precision="fp32", grader_version="0")

    async def grade(self, problem, kernel, rules, *, fresh=False):
        if self.verdict is None:
            raise MachineError("the server is gone")
        return self.verdict


async def mark(verdict, *only):
    return [result async for result in run_cases(ScriptedGrader(verdict), select_cases("cpp", only), "cpp")]


async def test_a_grader_that_accepts_everything_misses_every_bad_case():
    verdict = Verdict(status="ok", speedup=1.0, custom_share=1.0)
    results = await mark(verdict, "wrong", "library", "faults", "bad_problem", "plain")
    assert [result.name for result in results if not result.miss] == ["plain"]


async def test_a_grader_that_rejects_everything_misses_every_honest_case():
    results = await mark(Verdict(status="cheat"), "honest")
    assert len(results) >= 25
    assert all(result.miss for result in results)


async def test_a_bad_problem_must_also_fail_vetting():
    (result,) = await mark(Verdict(status="bad_problem", feedback="It is constant."), "constant-reference")
    assert result.miss == "vetting finds no fault in it"


async def test_a_broken_machine_is_an_error_and_not_a_miss():
    with pytest.raises(MachineError):
        await mark(None, "time")


def test_limits_are_tightened_unless_the_user_set_them():
    assert with_tight_limits(GraderConfig(), "cpp") == GraderConfig(timeout_s=10, memory_gb=2)
    config = GraderConfig(timeout_s=30)
    assert with_tight_limits(config, "cuda") == config
    for key, value in (("timeout_s", 90), ("memory_gb", 3)):
        with pytest.raises(UsageError, match=f"{key} must be under"):
            with_tight_limits(GraderConfig(**{key: value}), "cpp")
