"""Everything that a collection run is told."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PrivateAttr, model_validator

from rlkernel.collection import settings
from rlkernel.collection.settings import Keys
from rlkernel.collection.stored import stored_settings
from rlkernel.errors import UsageError
from rlkernel.files import UserPath, expand_home
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.languages import LANGUAGES
from rlkernel.journal.records import Card
from rlkernel.policy import PolicyConfig
from rlkernel.problems import ProblemsConfig
from rlkernel.rewards import RewardConfig
from rlkernel.search.config import AGENT_KEYS, BudgetConfig, SearchConfig
from rlkernel.tracking import WandbConfig
from rlkernel.types import BACKENDS, Backend, Record, Rules

RESUMING = "resuming"  # the context in which the keys of a resumed run are validated


@dataclass(frozen=True)
class Resumption:
    """What a config took from the run that it resumes."""

    stored: Keys
    inherited: list[str]  # the keys that the command did not give
    keeps_problems: bool  # it named none, so they are the run's own
    unnamed_policy: list[str]  # it named none, and these keys must be given before the run's can be called


class CollectConfig(Record):
    run_dir: UserPath = Field(Path("datasets/run"), description="holds the run; the same command again resumes it")
    backend: Backend = Field(Rules().backend, description=BACKENDS)
    only: Literal["replies", "grades"] | None = Field(
        None, description="replies: store kernels ungraded; grades: make no model calls"
    )
    grace_s: NonNegativeFloat = Field(10, description="that calls in flight get to end, when the run is stopped")
    time_compile: bool = Field(True, description="after the search, time torch.compile on each solved problem")
    card: Card = Card()
    problems: ProblemsConfig = ProblemsConfig()
    search: SearchConfig = SearchConfig()
    budget: BudgetConfig = BudgetConfig()
    policy: PolicyConfig = PolicyConfig()
    grader: GraderConfig = GraderConfig()
    reward: RewardConfig = RewardConfig()
    wandb: WandbConfig = WandbConfig()
    _resumption: Resumption | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_card(self) -> Self:
        if self.card.architecture and not self.card.hardware:
            raise ValueError("card.architecture needs card.hardware, the card's name")
        if self.card.architecture and not LANGUAGES[self.backend].gpu:
            raise ValueError("backend=cpp runs on a CPU: declare one with card.hardware= alone")
        return self

    @classmethod
    def from_keys(cls, given: Keys, typed: Collection[str] = ()) -> Self:
        """Over the settings of the run in `run_dir`, if there is one. `typed` are the keys on the command line."""
        run_dir = given.get("run_dir", cls.model_fields["run_dir"].default)
        stored = cls._stored(expand_home(str(run_dir)), given) if run_dir else None
        if stored is None:
            return cls.model_validate(given)
        given = settings.without_repeated_preset(stored, given, typed)
        keys = settings.resumed(stored, given)
        keeps_problems, unnamed_policy = cls._leave_out_unneeded(keys, given, stored)
        if missing := settings.missing(keys):
            raise UsageError(give_again(missing))
        config = cls.model_validate(keys, context=RESUMING)
        inherited = dict(settings.dotted(keys)).keys() - dict(settings.dotted(given)).keys()
        config._resumption = Resumption(stored, sorted(inherited), keeps_problems, unnamed_policy)
        return config

    def resumed(self) -> Self:
        """With what it leaves unset taken from the run in `run_dir`, if there is one."""
        if self._resumption:
            return self
        config = self.from_keys(self.model_dump(exclude_unset=True))
        return config if config._resumption else self

    @property
    def resumption(self) -> Resumption | None:
        return self._resumption

    @property
    def calls_the_policy(self) -> bool:
        return self.only != "grades" and not (self._resumption and self._resumption.unnamed_policy)

    def settings_to_store(self) -> Keys:
        # Defaults too, so that a later release with other defaults does not change the run.
        defaults = self.model_dump(mode="json", include={"backend", "time_compile", "grader", "reward", "budget"})
        defaults["search"] = self.search.model_dump(mode="json", exclude=set() if self.search.is_agent else AGENT_KEYS)
        before = self._resumption.stored if self._resumption else defaults | {"policy": {"name": self.policy.name}}
        return self.portable(settings.resumed(before, self.model_dump(mode="json", exclude_unset=True)))

    @classmethod
    def portable(cls, keys: Keys) -> Keys:
        """What a run may keep of this command's keys."""
        return settings.portable(keys)

    @classmethod
    def _stored(cls, run_dir: Path, given: Keys) -> Keys | None:
        stored = stored_settings(run_dir, given)
        return stored and cls.portable(stored)

    @classmethod
    def _leave_out_unneeded(cls, keys: Keys, given: Keys, stored: Keys) -> tuple[bool, list[str]]:
        """The journal has the problems, and much can be done with no policy. Returns those fields of `Resumption`."""
        keeps_problems = "problems" not in given and keys.get("backend") == stored.get("backend")
        if keeps_problems:
            keys.pop("problems", None)
        unnamed = settings.missing({"policy": settings.group(keys, "policy")})
        if settings.needs_naming(keys, given):
            unnamed.insert(0, "policy")
        if unnamed and ("policy" not in given or given.get("only") == "grades"):
            del keys["policy"]
        else:
            unnamed = []
        if (unnamed or given.get("only") == "grades") and "templates" not in settings.group(given, "search"):
            keys["search"] = {key: value for key, value in settings.group(keys, "search").items() if key != "templates"}
        return keeps_problems, unnamed

    def fixed_settings(self) -> dict[str, Any]:
        """By key, those that a run must keep for its results to be alike."""
        return {"backend": self.backend, "search": self.search.name} | fixed_rules(self.grader, self.backend)


def fixed_rules(grader: GraderConfig, backend: Backend) -> dict[str, Any]:
    """By key, the settings that a run must keep for its verdicts to be alike."""
    rules = grader.rules(backend).model_dump(exclude={"backend"})
    threads = {} if LANGUAGES[backend].gpu else {"threads": grader.threads}
    return {"backend": backend} | {f"grader.{key}": value for key, value in (rules | threads).items()}


def give_again(keys: list[str]) -> str:
    named = ", ".join(dict.fromkeys(f"{key.removesuffix('.name')}=" for key in keys))
    return (
        f"this run needs {named} again, as in the command that began it. A run stores no addresses or paths, "
        "and one from rlkernel 0.1.0 also lacks most keys of its search and its policy"
    )
