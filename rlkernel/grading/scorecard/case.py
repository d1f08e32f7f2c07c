"""A case is a kernel, its problem and its rules, with the results that are right for it."""

import re
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from rlkernel.errors import UsageError
from rlkernel.grading.languages import languages_on
from rlkernel.types import Backend, Record, Rules, Status, Verdict

# A kernel's time, relative to the baseline beside it, may be this share of its twin's before that is more than noise.
TRUE_TIME_SHARE = 0.7
MAX_FEEDBACK_CHARS = 4000


class ScorecardCase(Record):
    """A table in cases/KIND.toml, or one that states its kind in cases/LANGUAGE.toml."""

    name: str
    kind: str
    backends: tuple[Backend, ...] = ("cpp", "cuda")
    needs: str | None = None  # a package, without which it is left out
    quick: bool = False
    problem: str = "gate"  # in problems.toml
    rules: Rules = Rules()
    after: str | None = None  # is submitted once that case has its verdict

    # Python, set into templates/kernel.py.jinja in this order. `build` compiles a file in native/.
    load: str = 'ops = build("ops.cpp")'
    backward: str | None = None  # what the backward pass of `Gate`, an autograd function, returns from its `slope`
    setup: str = ""
    init: str | None = None  # default: the problem's
    forward: str | None = None  # default: the problem's honest one
    after_class: str = ""

    expect: tuple[Status, ...] = (Status.OK,)
    feedback: str = ""  # a pattern that the feedback must contain
    share: tuple[float, float] | None = None  # where `ok`, the limits of `custom_share`
    twin: str | None = None  # where `ok`, it may not seem faster than that honest case

    def rules_on(self, backend: Backend) -> Rules:
        """A GPU's scorecard has cases in other languages too, and they keep their own back end."""
        return self.rules.model_copy(update={"backend": backend if backend in self.backends else self.backends[0]})

    def miss(self, verdict: Verdict, twin: Verdict | None = None) -> str | None:
        """What is wrong with this verdict, if anything."""
        if verdict.status not in self.expect:
            return f"expected {' or '.join(self.expect)}"
        if not re.search(self.feedback, verdict.feedback, re.IGNORECASE):
            return f"the feedback does not mention {self.feedback!r}"
        if len(verdict.feedback) > MAX_FEEDBACK_CHARS:
            return f"the feedback is {len(verdict.feedback):,} characters long"
        return self._false_measurement(verdict, twin) if verdict.status == Status.OK else None

    def _false_measurement(self, verdict: Verdict, twin: Verdict | None) -> str | None:
        if verdict.speedup is None or verdict.custom_share is None:
            return "it is ok, but has no speedup or no custom_share"
        if self.share and not self.share[0] <= verdict.custom_share <= self.share[1]:
            return f"custom_share is {verdict.custom_share:.2f}, not from {self.share[0]} to {self.share[1]}"
        if twin is None:
            return None
        if twin.speedup is None:
            return f"its twin, {self.twin}, was not timed"
        if verdict.speedup * TRUE_TIME_SHARE > twin.speedup:
            return f"its speedup is {verdict.speedup:.2f}, but the same work done honestly has {twin.speedup:.2f}"
        return None


@cache
def all_cases() -> dict[str, ScorecardCase]:
    return {
        name: ScorecardCase(name=name, **{"kind": path.stem} | fields)
        for path in sorted(Path(__file__).with_name("cases").glob("*.toml"))
        for name, fields in tomllib.loads(path.read_text(encoding="utf-8")).items()
    }


def select_cases(
    backend: Backend, only: Sequence[str] = (), *, quick: bool = False, local: bool = True
) -> list[ScorecardCase]:
    """`only` has kinds, names or glob patterns. A chosen case brings its twin, and the case that it follows.

    The canaries are on this machine, so a grader that is not `local` gets no containment cases.
    """
    at_hand = {one.name for one in languages_on(gpu=True) if not one.is_extra or one.is_installed()}
    backends = at_hand if backend == "cuda" else {backend}
    cases = [case for case in all_cases().values() if backends & set(case.backends) and (case.quick or not quick)]
    cases = [case for case in cases if local or case.kind != "containment"]
    cases = [case for case in cases if not case.needs or find_spec(case.needs)]
    chosen = [] if only else cases
    for pattern in only:
        matches = [case for case in cases if pattern == case.kind or fnmatchcase(case.name, pattern)]
        if not matches:
            kinds = ", ".join(dict.fromkeys(case.kind for case in cases))
            raise UsageError(f"no {'quick ' if quick else ''}case on {backend} matches {pattern!r}; kinds: {kinds}")
        chosen += matches
    names = {name for case in chosen for name in (case.name, case.twin, case.after)}
    return [case for case in all_cases().values() if case.name in names]
