"""What an evaluation is told: a collection's keys, with defaults that suit a benchmark."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rlkernel.collection import CollectConfig
from rlkernel.files import UserPath
from rlkernel.types import content_hash

MAX_SAMPLES = 256
_SEARCH_SIZES = {"rounds", "ideas", "variants"}
_SAMPLED = ("openai", "batch", "vllm", "transformers")


class EvaluateConfig(CollectConfig):
    run_dir: UserPath = Field(Path("datasets/evaluation"), description="holds the run and its metrics")
    samples: int | None = Field(
        None, ge=1, le=MAX_SAMPLES, description="one-shot kernels for each problem; default 1, unless search= is given"
    )
    kernels: UserPath | None = Field(None, description="score these: a folder of kernels, or a KernelBench run")
    protocol: Literal["rlkernel", "kernelbench"] = Field(
        "rlkernel", description="kernelbench: its prompt, greedy decoding, its timing and its run folder"
    )
    kernelbench: UserPath | None = Field(None, description="a clone of it, for its prompt; default problems.path")
    checkpoint: UserPath | None = Field(None, description="what a served model was loaded from, to report overlap")
    compare: UserPath | None = Field(None, description="another evaluation's run_dir, for a paired comparison")

    @model_validator(mode="before")
    @classmethod
    def _benchmark_defaults(cls, values: Any) -> Any:
        """Adds nothing where only a stored run is named, so that `only_measures` can tell."""
        if not isinstance(values, dict) or values.keys() <= {"run_dir", "compare", "checkpoint"}:
            return values
        values = dict(values)
        search, samples = values.get("search") or {}, values.get("samples")
        unsized = isinstance(search, dict) and not search.keys() & _SEARCH_SIZES
        if unsized and ("name" not in search or (samples and search["name"] == "best_of_n")):
            width = samples if isinstance(samples, int) and 1 <= samples <= MAX_SAMPLES else 1
            values["search"] = search | {"name": "best_of_n", "rounds": 1, "ideas": 1, "variants": width}
        if _name_of(values.get("problems")) == "generated":
            values["problems"] = {"split": "test"} | values["problems"]
        if values.get("protocol") == "kernelbench":
            if isinstance(problems := values.get("problems") or {}, dict):
                values["problems"] = {"name": "kernelbench"} | problems
            if isinstance(grader := values.get("grader") or {}, dict):
                values["grader"] = grader | {"official_timing": True}
            if _name_of(values.get("policy")) in _SAMPLED and samples in (None, 1):
                values["policy"] = {"temperature": 0} | values["policy"]
        return values

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.samples and not (self.is_one_shot and self.search.width == self.samples):
            raise ValueError("samples= is for one-shot evaluation, so cannot go with the keys of a search")
        if self.kernels and ("policy" in self.model_fields_set or self.samples or not self.is_one_shot):
            raise ValueError("kernels= scores kernels that are already written, so takes no policy, samples or search")
        if self.kernels and self.only == "replies":
            raise ValueError("kernels= asks for no replies, so cannot go with only=replies")
        if self.protocol == "kernelbench":
            search = self.search
            if not self.is_one_shot or search.hints or search.templates or search.brief:
                raise ValueError("protocol=kernelbench is one-shot with a set prompt, so takes no search keys")
        elif self.kernelbench:
            raise ValueError("kernelbench= needs protocol=kernelbench")
        return self

    @property
    def is_one_shot(self) -> bool:
        return self.search.name == "best_of_n" and self.search.rounds == 1 and not self.search.start

    @property
    def only_measures(self) -> bool:
        """Whether it asks for the metrics of a stored run, and for no new work."""
        return self.model_fields_set <= {"run_dir", "compare", "checkpoint"}

    def subject(self) -> dict[str, Any]:
        """What is being evaluated. A run keeps it, or one model's kernels could be scored as another's."""
        if self.kernels:
            return {"protocol": self.protocol, "kernels": "written"}
        policy = self.policy
        named = {"model": policy.model, "adapter": policy.adapter, "path": policy.path}
        return {
            "protocol": self.protocol,
            "policy": policy.name,
            **{f"policy.{key}": _without_folders(str(name)) for key, name in named.items() if name},
            **{f"policy.mix.{label}.model": _without_folders(str(m.model)) for label, m in policy.mix.items()},
            "policy.ideas.model": _without_folders(policy.ideas.model) if policy.ideas and policy.ideas.model else None,
            "policy.temperature": policy.temperature,
            "policy.max_tokens": policy.max_tokens,
            "policy.reasoning_effort": policy.reasoning_effort,
            "search.ideas": self.search.ideas,
            "search.variants": self.search.variants,
            "search.brief": self.search.brief,
        }


def _name_of(group: Any) -> Any:
    return group.get("name") if isinstance(group, dict) else None


def _without_folders(name: str) -> str:
    """Tells models apart, and is fit to publish."""
    if name.count("/") < 2 and not name.startswith(("/", ".", "~")):
        return name.rstrip("/")
    return f"{Path(name).name}#{content_hash(str(Path(name)))[:6]}"
