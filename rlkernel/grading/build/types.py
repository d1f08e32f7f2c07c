"""What the builder is asked for, and what it gives."""

import hashlib
from dataclasses import dataclass

from rlkernel.types import Record


class BuildSpec(Record):
    """The content of one `load_inline` call, without the extension's name. It comes from untrusted code."""

    cpp_sources: tuple[str, ...] = ()
    cuda_sources: tuple[str, ...] = ()
    functions: tuple[str, ...] | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


@dataclass(frozen=True)
class Build:
    """Plain data, so that it can be made on one machine and loaded on another."""

    library: bytes | None  # the shared object; None if the build failed
    errors: str = ""  # the first real compiler errors with their source lines, in a few hundred tokens
    timed_out: bool = False
    fast: bool = False  # built against the slim header
    notes: tuple[str, ...] = ()  # for the feedback: a replaced architecture, register spills
    seconds: float = 0.0  # zero for a cache hit
