"""`rlkernel problems`: rank a model's parts by their share of its time, and write the top ones as files."""

from typing import Any

from pydantic import Field, model_validator

from rlkernel.files import UserPath, write_whole
from rlkernel.problems import ProblemsConfig
from rlkernel.problems.model.load import Request, rank_problems
from rlkernel.text import counted
from rlkernel.types import Backend, Record


class Config(Record):
    problems: ProblemsConfig
    backend: Backend = Field("cuda", description="chooses the device and the default sizes")
    backward: bool = Field(False, description="true: in training mode, for grader.backward=true")
    out: UserPath | None = Field(None, description="a folder for the files; default none are written")

    @model_validator(mode="before")
    @classmethod
    def _of_a_model(cls, values: Any) -> Any:
        return values | {"problems": ProblemsConfig.of_a_model(values.get("problems"))}


def run(config: Config) -> None:
    ranked = rank_problems(Request(config=config.problems, backend=config.backend, backward=config.backward))
    print(" Share  Places  Problem")
    for problem in ranked:
        print(f"{problem.share:6.1%}  {problem.places:6}  {problem.id}")
        if config.out:
            write_whole(config.out / f"{problem.id}.py", [problem.source.encode()])
    if config.out:
        print(f"Wrote {counted(len(ranked), 'problem')} to {config.out}")
