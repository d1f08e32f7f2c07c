"""What may be asked of a grader, over HTTP or in a file, and how a bad request is explained."""

import json
import math
import os
import re
from typing import Any

from pydantic import ValidationError

from rlkernel.errors import UsageError
from rlkernel.grading.config import MAX_SOURCE_BYTES, GraderConfig
from rlkernel.types import Backend, Baseline, Precision, Record, Rules

DEFAULT_PORT = 8400
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
TOKEN_ENV: str = GraderConfig.model_fields["token_env"].default


class RuleOverrides(Record):
    """The rules that a request states. `None` leaves a rule to whoever answers it."""

    backend: Backend | None = None
    precision: Precision | None = None
    baseline: Baseline | None = None
    libraries: bool | None = None
    require_kernel: bool | None = None
    official_timing: bool | None = None

    def over(self, rules: Rules) -> Rules:
        return rules.model_copy(update=self.model_dump(include=set(Rules.model_fields), exclude_none=True))


class VetRequest(RuleOverrides):
    problem: str


class GradeRequest(VetRequest):
    kernel: str
    fresh: bool = False


class Health(Record):
    status: str = "ok"
    grader_version: str
    rules: Rules  # for a request that states none
    needs_token: bool
    queued: int  # requests accepted and not yet answered
    max_queue: int


def to_json(fields: dict[str, Any]) -> bytes:
    """One line that any parser takes: an infinite error becomes null, and a lone surrogate a question mark."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    return json.dumps(json.loads(json.dumps(finite, ensure_ascii=False).encode(errors="replace"))).encode()


def read_token(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(f"the token in {variable} must be printable ASCII, without spaces")
    return token or None


def check_size(name: str, source: str) -> None:
    size_bytes = len(source.encode(errors="replace"))
    if size_bytes > MAX_SOURCE_BYTES:
        raise UsageError(f"{name} has {size_bytes:,} bytes, and the limit is {MAX_SOURCE_BYTES:,}")


def explain(error: ValidationError) -> str:
    """One short line, however many faults there are and however long the input was."""
    reasons = []
    for fault in error.errors(include_input=False)[:3]:
        key = repr(".".join(map(str, fault["loc"]))[:60])
        if fault["type"] == "missing":
            reasons.append(f"{key} is required")
        elif fault["type"] == "extra_forbidden":
            reasons.append(f"unknown key {key}")
        else:
            reasons.append(f"{key}: {fault['msg']}" if fault["loc"] else fault["msg"].removeprefix("Value error, "))
    return "; ".join(reasons)
