"""What to train, on what, and how."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlkernel.data.views.catalogue import Method
from rlkernel.data.views.config import RULE_COLUMNS, Several
from rlkernel.files import UserPath
from rlkernel.grading.config import GraderConfig
from rlkernel.problems import ProblemsConfig
from rlkernel.rewards import RewardConfig
from rlkernel.tracking import WandbConfig
from rlkernel.types import BACKENDS, Backend, Record, Rules

# With these, TRL would cut kernels short, or write where a resumed run does not look.
_RESERVED_FOR_US = {"max_length", "max_completion_length", "packing", "output_dir", "save_only_model"}

ROLLOUTS_NAME = "rollouts"


class LoraSettings(Record):
    rank: int = Field(16, ge=1, le=512)
    alpha: PositiveInt | None = Field(None, description="default twice the rank")
    dropout: float = Field(0, ge=0, lt=1)


class GrpoSettings(Record):
    generations: int = Field(8, ge=2, description="replies to each prompt; must divide the rows of a step")
    reply_tokens: PositiveInt = Field(8192, description="of a reply or an episode; one that reaches it is not learnt")
    temperature: PositiveFloat = 1.0
    vllm_url: str | None = Field(None, description="a vLLM server that samples; default the trainer itself")


class RolloutSettings(Record):
    """The keys of a search that mean something where the trainer samples."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Literal["agent", "best_of_n"] | None = Field(
        None, description="grpo on episodes, or on single replies; default agent with problems=, else best_of_n"
    )
    turns: int | None = Field(None, ge=1, le=200, description="the most replies in an episode; default as in collect")
    hints: str = Field("", description="advice that goes into every prompt")
    brief: bool = Field(False, description="true: prompts have no example and no tuning notes")
    templates: UserPath | None = Field(None, description="a folder of prompt templates that replace ours by name")


class TrainConfig(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    model: str = Field(min_length=1, description="on the Hub, a folder, or an earlier checkpoint")
    data: Several[str] = Field([], description="views, NAME/REPO:VIEW on the Hub, or files of prompts and completions")
    problems: ProblemsConfig | None = Field(None, description="in place of data: GRPO on these problems")
    backend: Backend = Field(Rules().backend, description=f"with problems=: {BACKENDS}")
    out: UserPath = Field(Path("checkpoints/run"), description="the same command again resumes it")
    run_dir: UserPath | None = Field(None, description="grpo: the run that holds its rollouts; default OUT/rollouts")
    method: Method | None = Field(None, description="sft, dpo, kto or grpo; default from the data's columns")
    tuning: Literal["lora", "qlora", "full"] = Field("lora", description="lora, qlora or full")

    max_tokens: PositiveInt = Field(16384, description="of a prompt with its answer; at most the model's context")
    too_long: Literal["error", "drop"] = Field("error", description="drop: leave longer rows out. None is ever cut")
    epochs: PositiveFloat = 1
    steps: PositiveInt | None = Field(None, description="optimiser steps, in place of epochs")
    batch_size: PositiveInt = Field(1, description="rows at once on each card")
    accumulate: PositiveInt = Field(8, description="batches in an optimiser step")
    learning_rate: PositiveFloat | None = Field(None, description="default by method and tuning")
    beta: NonNegativeFloat | None = Field(None, description="dpo, kto, grpo: pull toward the start; default TRL's")
    save_steps: PositiveInt = Field(50, description="between the points that a run can resume from")
    seed: NonNegativeInt = 0
    trl: dict[str, Any] = Field({}, description="more arguments for TRL's config, such as trl.weight_decay=0.01")

    lora: LoraSettings = LoraSettings()
    grpo: GrpoSettings = GrpoSettings()
    search: RolloutSettings = RolloutSettings()
    grader: GraderConfig = GraderConfig()
    reward: RewardConfig = RewardConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in sorted(self.trl.keys() & _RESERVED_FOR_US):
            raise ValueError(f"trl.{key} cannot be set: rlkernel keeps rows whole, and runs resumable")
        for key in sorted(self.trl.keys() & {"push_to_hub", "hub_token"}):
            raise ValueError(f"trl.{key} cannot be set: `rlkernel push model=` publishes a model, without local paths")
        if "max_tool_calling_iterations" in self.trl:
            raise ValueError("trl.max_tool_calling_iterations cannot be set: use search.turns")
        if isinstance(self.trl.get("save_total_limit"), str | float | list | dict):
            raise ValueError("trl.save_total_limit must be a whole number, or null to keep every checkpoint")
        if self.tuning == "full" and self.lora != LoraSettings():
            raise ValueError("lora.* has no effect with tuning=full")
        return self

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.data) == bool(self.problems):
            raise ValueError("one of data= and problems= is required: rows to learn from, or problems for GRPO")
        if self.problems and self.method not in (None, "grpo"):
            raise ValueError(f"method={self.method} needs data=, since problems have no answers to learn from")
        if self.data and (self.grader.model_fields_set & set(RULE_COLUMNS) or self.backend != Rules().backend):
            raise ValueError("the back end and the grader's rules come from each row of the view")
        if self.search.turns and not self.runs_episodes:
            raise ValueError("search.turns needs search=agent")
        if self.data and not self.runs_episodes and (self.search.hints or self.search.brief or self.search.templates):
            raise ValueError("search.hints, search.brief and search.templates cannot change the prompts in a view")
        if self.run_dir and self.out.resolve().is_relative_to(self.run_dir.resolve()):
            raise ValueError("run_dir needs a folder of its own, which does not hold out")
        return self

    @property
    def runs_episodes(self) -> bool:
        return self.search.name == "agent" if self.search.name else bool(self.problems)

    @property
    def rollouts_dir(self) -> Path:
        return self.run_dir or self.out / ROLLOUTS_NAME

    def fault_with(self, method: Method) -> str | None:
        """Why these settings do not suit the method that the data implies."""
        if method != "grpo" and self.grpo != GrpoSettings():
            return f"grpo.* has no effect with method={method}"
        if method != "grpo" and (self.run_dir or self.search != RolloutSettings()):
            return f"{'run_dir' if self.run_dir else 'search'} has no effect with method={method}"
        if method == "sft" and self.beta is not None:
            return "beta has no effect with method=sft"
        if method == "kto" and self.batch_size < 2:
            return "method=kto compares the rows of a batch, so needs batch_size=2 or more"
        return None
