"""The grader's settings and limits."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rlkernel.files import UserPath
from rlkernel.types import Backend, Baseline, Precision, Record, Rules

# Raised whenever a change could alter a verdict, so that a run never mixes unlike results.
GRADER_VERSION = "1"
MAX_SOURCE_BYTES = 1 << 20

_RULES = Rules()


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlkernel"


class GraderConfig(Record):
    name: Literal["local", "remote", "ray"] = "local"
    url: str | None = Field(None, description="a server that `rlkernel serve` started; implies grader=remote")
    token_env: str = Field("RLKERNEL_TOKEN", description="the variable that holds the server's token")
    address: str = Field("auto", description="of the Ray cluster")

    precision: Precision = _RULES.precision
    baseline: Baseline = _RULES.baseline
    libraries: bool = Field(_RULES.libraries, description="false: any library compute call is no_kernel")
    require_kernel: bool = Field(_RULES.require_kernel, description="false: plain PyTorch can be ok")
    official_timing: bool = Field(_RULES.official_timing, description="true: also time as KernelBench does")

    gpus: list[NonNegativeInt] | None = Field(None, description="indices among the visible cards; default all")
    threads: PositiveInt = Field(1, description="cores that kernel and baseline each get on cpp")
    builders: PositiveInt | None = Field(None, description="builds at once; default from cores and memory")
    fast_build: bool = Field(True, description="false: always build with the stock headers")
    cache_dir: UserPath = Field(default_factory=_default_cache_dir, description="holds the build cache")
    cache_gb: PositiveFloat = Field(10, description="size limit of the build cache")
    truth_share: float = Field(0.25, ge=0, le=0.9, description="of a device's memory, for problems and their truth")

    sandbox: bool = Field(True, description="false: run untrusted code unconfined")
    timeout_s: PositiveFloat = Field(30, description="for each step of a candidate: import, set-up or a call")
    build_timeout_s: PositiveFloat = Field(600, description="for one build")
    problem_timeout_s: PositiveFloat = Field(300, description="for each step of a reference")
    memory_gb: PositiveFloat | None = Field(None, description="host memory of a candidate; default from the machine")

    @property
    def is_remote(self) -> bool:
        """Whether a reward server grades."""
        return self.name == "remote" or self.url is not None

    @property
    def is_local(self) -> bool:
        """Whether this machine alone grades."""
        return self.name == "local" and not self.is_remote

    def rules(self, backend: Backend) -> Rules:
        return Rules(backend=backend, **self.model_dump(include=set(Rules.model_fields)))
