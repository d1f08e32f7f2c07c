"""The ways in which a grading run ends early."""

import re
import symtable
from contextlib import suppress

from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import ChildFailed
from rlkernel.grading.scheduling.delivery import wanted_build
from rlkernel.grading.scheduling.jobs import GradingJob
from rlkernel.types import Status


class Rejected(Exception):
    def __init__(self, status: Status, feedback: str) -> None:
        self.status, self.feedback = status, feedback


class NeedsBuild(Exception):
    def __init__(self, spec: BuildSpec) -> None:
        self.spec = spec


class NeedsQueues(Exception):
    """The kernel uses several streams, and its runner has too few queues for those to overlap."""


def _scope_note(error: str, problem: str) -> str:
    """For a kernel that takes the problem's file for its own."""
    missing = re.search(r"(\w+)'? is not defined|No module named '(problem)'", error)
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        symbols = (
            symtable.symtable(problem.removeprefix("\ufeff"), "problem.py", "exec").get_symbols() if missing else []
        )
        if missing and (missing[2] or any(one.get_name() == missing[1] and one.is_local() for one in symbols)):
            return "\nNames from the problem's file are not in scope: define or import them in the kernel's own file."
    return ""


def rejection(failure: ChildFailed, job: GradingJob, step: str) -> Rejected | NeedsBuild:
    """What a runner's failure says about its kernel. `step` completes "The kernel failed while ..."."""
    broken = next((build for build in job.builds.values() if build.library is None), None)
    if failure.kind is ErrorKind.NEEDS_BUILD:  # any call may be the one in which a kernel first asks for an extension
        spec = wanted_build(failure)
        return NeedsBuild(spec) if spec else Rejected(Status.CHEAT, "The kernel wrote to the grader's own connection.")
    if failure.cause == "garbled":
        return Rejected(Status.CHEAT, f"The kernel {failure}.")
    if failure.kind is ErrorKind.LAZY_RESULT:
        return Rejected(Status.CHEAT, str(failure))
    if failure.cause == "timeout":
        return Rejected(Status.TIMEOUT, f"The kernel {failure}, while {step}.")
    # A kernel may catch the failure of its build, and trip over the missing extension later.
    if broken and failure.cause in ("raised", "exited"):
        if broken.timed_out:
            return Rejected(Status.TIMEOUT, "The build did not finish in time.")
        return Rejected(Status.COMPILE_ERROR, broken.errors)
    if failure.kind is ErrorKind.COMPILE:
        return Rejected(Status.COMPILE_ERROR, f"{failure}{_scope_note(str(failure), job.problem)}")
    if failure.kind is ErrorKind.BAD_RESULT:
        return Rejected(Status.WRONG, str(failure))
    if failure.cause == "raised":
        return Rejected(
            Status.RUNTIME_ERROR, f"The kernel failed while {step}:\n{failure}{_scope_note(str(failure), job.problem)}"
        )
    return Rejected(Status.RUNTIME_ERROR, f"While {step}, the kernel's process {failure}")
