"""What to import, and how to grade it."""

from pydantic import ConfigDict, Field, PositiveInt

from rlkernel.files import UserPath
from rlkernel.grading.config import GraderConfig
from rlkernel.problems import ProblemsConfig
from rlkernel.rewards import RewardConfig
from rlkernel.types import BACKENDS, Backend, Record

_ONE_LINE = r"^[^\x00-\x1f]*\w[^\x00-\x1f]*$"


class ImportConfig(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: str | None = Field(
        None, min_length=1, description="a file, a folder or a data set on the Hub; without it, the run's own kernels"
    )
    run_dir: UserPath = Field(description="holds the run; the same command again resumes it")
    problem_column: str | None = Field(None, description="holds each problem's source; default a usual name")
    kernel_column: str | None = Field(None, description="holds each kernel; default a usual name")
    speedup_column: str | None = Field(None, description="holds the claimed speedup; default a usual name")
    author_column: str | None = Field(None, description="default author, or model")
    license_column: str | None = Field(None, description="read as well as those whose names end in license")
    author: str | None = Field(None, pattern=_ONE_LINE, description="of the rows that name none")
    source: str | None = Field(None, pattern=_ONE_LINE, description="of the rows that name none; default from path")
    license: str | None = Field(
        None, pattern=_ONE_LINE, description="such as MIT, or own; default what the source says"
    )
    subset: str | None = Field(None, description="the data set's configuration")
    split: str | None = Field(None, description="of the data set; default all")
    revision: str | None = Field(None, description="a commit on the Hub")
    limit: PositiveInt | None = Field(None, description="read only the first so many rows")
    backend: Backend | None = Field(None, description=f"{BACKENDS}; default that of most of the first kernels")
    grade: bool = Field(True, description="false: only read and store them, to grade later or elsewhere")
    time_compile: bool | None = Field(None, description="false: do not time torch.compile on the solved problems")
    problems: ProblemsConfig | None = Field(None, description="for kernels that only name their problem")
    count_from: int | None = Field(None, ge=0, le=1, description="0: the rows' number 0 is problem 1; default 1")
    grader: GraderConfig = GraderConfig()
    reward: RewardConfig = RewardConfig()
