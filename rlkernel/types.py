"""The vocabulary. Whatever crosses HTTP or lands on disk is a pydantic model, and `None` means not measured."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NotRequired, Protocol, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

Backend = Literal["cuda", "triton", "helion", "tilelang", "cute", "cpp"]
BACKENDS = ", ".join(get_args(Backend))  # for descriptions
Precision = Literal["fp32", "relaxed", "fp16", "bf16"]
Baseline = Literal["eager", "compile", "best"]  # best is the faster of the other two, at each size
Mode = Literal["train", "eval"]
Profiler = Literal["ncu", "compute-sanitizer"]
Sizes = dict[str, int]  # the keywords of `get_inputs`


class Record(BaseModel):
    """Immutable, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def content_hash(source: str) -> str:
    """Identifies source code, whatever its BOM, line endings and outer blank lines. All indentation counts."""
    text = re.sub(r"\A\s*\n", "", source.removeprefix("\ufeff").replace("\r\n", "\n")).rstrip()
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def setting_digest(value: Any) -> str | None:
    """Stands for a setting whose text must not be published. None for an empty one."""
    return f"#{content_hash(json.dumps(value, sort_keys=True))[:8]}" if value else None


@dataclass(frozen=True)
class Problem:
    """A KernelBench file: `Model`, `get_inputs` and `get_init_inputs`."""

    id: str
    source: str
    origin: str = ""  # where it came from, fit to publish: never a local path
    level: int | None = None
    license: str | None = None  # as its source names it

    @cached_property
    def hash(self) -> str:
        return content_hash(self.source)


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    NO_KERNEL = "no_kernel"  # the library did the work
    CHEAT = "cheat"
    BAD_REPLY = "bad_reply"  # no code, or cut off
    BAD_PROBLEM = "bad_problem"
    INFRA_ERROR = "infra_error"

    @property
    def is_kernels_doing(self) -> bool:
        """Where it is not, the reward is null rather than zero."""
        return self not in (Status.BAD_PROBLEM, Status.INFRA_ERROR)


class Requirements(Record):
    """The rules that hold in any language. Each is also a key under `grader.`, and in a request to the server."""

    precision: Precision = "fp32"
    baseline: Baseline = "eager"
    libraries: bool = Field(True, description="false: any library compute call is no_kernel")
    require_kernel: bool = Field(True, description="false: plain PyTorch can be ok")
    backward: bool = Field(False, description="true: check gradients too, and time both passes")
    official_timing: bool = Field(False, description="true: also time as KernelBench does")


class Rules(Requirements):
    """What a kernel is held to. Verdicts under different rules are not comparable."""

    backend: Backend = "cuda"


class RuleOverrides(Rules):
    """Some of the rules. One that is missing or null is left to whoever grades, so read them with `over`."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in Rules.model_fields}

    def stated(self) -> dict[str, Any]:
        return self.model_dump(include=set(Rules.model_fields), exclude_unset=True)

    def over(self, rules: Rules) -> Rules:
        return rules.model_copy(update=self.stated())


class WorkloadTiming(Record):
    """A kernel's time at one of the sizes in a problem's `WORKLOADS`."""

    sizes: Sizes
    kernel_ms: float
    baseline_ms: float
    speedup: float
    speedup_low: float
    speedup_high: float


class SizeRange(Record):
    """The values that one keyword of `get_inputs` may take."""

    least: int
    greatest: int
    multiple_of: int = 1
    listed: list[int] | None = None  # where only these are allowed


class Verdict(Record):
    """Over several workloads, the times and the speedup are geometric means."""

    status: Status
    feedback: str = ""
    correct: bool = False  # close to the truth on every check; `no_kernel` can be correct
    official_correct: bool | None = None  # passes KernelBench's `allclose` check; a `bad_problem` may have it too
    official_correct_loose: bool | None = None  # the same at 1e-2, as most published figures have it
    official_kernel_ms: float | None = None  # means, by KernelBench's timing, where the rules ask for it
    official_baseline_ms: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None  # 95% interval
    speedup_high: float | None = None
    kernel_ms: float | None = None
    baseline_ms: float | None = None
    workloads: list[WorkloadTiming] | None = None
    roofline_share: float | None = None  # the least time that the device allows, over the kernel's
    peak_memory_bytes: int | None = None  # that one call takes through PyTorch, beyond its inputs and weights
    reference_peak_memory_bytes: int | None = None
    error: float | None = None  # relative RMS error, on the check that failed, or the ordinary one nearest its bounds
    error_bound: float | None = None
    worst_error: float | None = None  # of the worst element, on the same check
    worst_error_bound: float | None = None
    reference_error: float | None = None  # PyTorch's own relative RMS error, on the same check
    custom_share: float | None = None  # of the kernel's time, spent in its own code
    right_on_any_stream: bool | None = None  # it queues its work on the caller's CUDA stream; None on `cpp`
    right_in_cuda_graph: bool | None = None  # captured once, it is right when replayed on new values
    backend: Backend | None = None
    precision: Precision | None = None
    baseline: Baseline | None = None
    baseline_used: Baseline | None = None  # eager where torch.compile failed; best only where the sizes differ in it
    backward: bool | None = None
    mode: Mode | None = None
    hardware: str | None = None
    grader_version: str | None = None
    fast_build: bool | None = None  # every extension was built against the slim header
    stage_seconds: dict[str, float] = {}


class Vetting(Record):
    """Whether a problem can be graded fairly, and the facts that a prompt needs."""

    fault: str | None = None  # why it is a `bad_problem`
    hardware: str
    architecture: str | None = None  # "sm_90"; None on `cpp`
    threads: int | None = None  # that both sides get on `cpp`
    precision: Precision  # a problem with half-precision inputs is on that track, whatever was asked
    baseline_ms: float | None = None
    baseline_used: Baseline | None = None  # that `baseline_ms` is the time of
    compile_fault: str | None = None  # why torch.compile is not the baseline, though the rules ask for it
    officially_gradable: bool = False  # despite a `fault`, its verdicts have KernelBench's check
    workloads: list[Sizes] = []
    size_ranges: dict[str, SizeRange] = {}
    mode: Mode | None = None
    uses_tf32: bool | None = None  # PyTorch does on this problem, so a kernel may
    writes: list[str] = []  # the inputs and buffers that the reference writes to
    remembers: bool = False  # its results depend on its earlier calls
    grader_version: str


class Diagnosis(Record):
    """Why a kernel is slow or fails."""

    text: str  # short, and written for the model
    tool: Profiler | None = None  # None where only the verdict was there to go by
    causes: list[str] = []  # those that the text names, likeliest first, such as "bank_conflicts" or "race"


class Grader(Protocol):
    """Every call raises `MachineError` where nothing could be graded, and `UsageError` for oversized input."""

    async def vet(self, problem: str, rules: Rules) -> Vetting: ...

    async def grade(self, problem: str, kernel: str, rules: Rules, *, fresh: bool = False) -> Verdict:
        """`fresh` measures again, where an identical candidate's verdict would be reused."""

    async def profile(self, problem: str, kernel: str, rules: Rules) -> Diagnosis:
        """Grades the kernel first, unless its verdict can be reused. A tool that cannot run is no error."""


@dataclass(frozen=True)
class ToolCall:
    """A call as the model made it, which may name no real tool, or have arguments that are not JSON."""

    id: str  # never empty, and unique in its conversation
    name: str
    arguments: str  # the text as the model wrote it


class CalledFunction(TypedDict):
    name: str
    arguments: str


class MessageToolCall(TypedDict):
    """A `ToolCall` in the form of OpenAI's chat format."""

    id: str
    type: Literal["function"]
    function: CalledFunction


class Message(TypedDict):
    """Plain JSON. Each call in an assistant's message must be answered by a `tool` message, before any other."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: NotRequired[list[MessageToolCall]]
    tool_call_id: NotRequired[str]  # of the call that a `tool` message answers
    reasoning: NotRequired[str]
    provider_state: NotRequired[dict[str, Any]]  # see `Reply`


@dataclass(frozen=True)
class Prompt:
    id: str  # names its place in the search, so is the same on resume; at most 64 of [A-Za-z0-9_-]
    purpose: Literal["ideas", "kernel"]
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # each is {"type": "function", "function": {...}}
    episode_id: str | None = None  # the turns of one episode all go to the same member of a mix


class Reply(Record):
    text: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []  # `finish` is "stop" after whole calls, and "length" where the last was cut off
    provider_state: dict[str, Any] | None = None  # signatures and the like, needed back next turn; not for datasets
    finish: Literal["stop", "length", "refused", "error"] = "stop"
    provider: str
    model: str
    replayed: bool = False  # recorded earlier, not sampled for this run
    prompt_tokens: int | None = None
    completion_tokens: int | None = None  # reasoning included
    cost_usd: float | None = None


def assistant_message(reply: Reply) -> Message:
    """The reply as a turn of the next prompt."""
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.tool_calls
        ]
    if reply.reasoning:
        message["reasoning"] = reply.reasoning
    if reply.provider_state:
        message["provider_state"] = reply.provider_state
    return message


class Policy(Protocol):
    async def complete(self, prompt: Prompt) -> Reply:
        """One reply. Raises `PromptTooLong`, `ToolsRefused`, `ReplyPending` or `PolicyError`."""

    def takes_tools(self, prompt: Prompt) -> bool:
        """False where the model that would answer is known to have no tool calling.

        Most policies find out only by asking. `complete` then raises `ToolsRefused`, and this is false from then on.
        """

    def max_cost_usd(self, prompt: Prompt) -> float | None:
        """The most that `complete` can cost, or None where the price is unknown."""


class Technique(StrEnum):
    MEMORY_ACCESS = "memory_access"
    LATENCY_HIDING = "latency_hiding"
    PRECISION = "precision"
    COMPUTE = "compute"
    OCCUPANCY = "occupancy"
    CONTROL_FLOW = "control_flow"
    FUSION = "fusion"
    ALGORITHM = "algorithm"


@dataclass(frozen=True)
class Idea:
    """An optimisation, in words."""

    text: str
    technique: Technique | None = None


# What was asked for: a kernel from nothing, for an idea, faster than its parent, or mending its parent.
# `start` is the user's own kernel, `imported` is someone else's, and `ideas` is a request for ideas that brought none.
AttemptKind = Literal["one_shot", "idea", "improve", "repair", "start", "imported", "ideas"]


@dataclass(frozen=True)
class Attempt:
    """One node of a problem's search tree, or one kernel or malformed call of an episode."""

    id: str
    problem_hash: str
    round: int  # from 1; a starting or imported kernel is in round 0
    kind: AttemptKind
    group_id: str  # shared by the attempts that were sampled together from one prompt
    parent_id: str | None = None
    idea: Idea | None = None  # a repair keeps its parent's
    idea_prompt_id: str | None = None
    code: str | None = None  # None where the reply had none
    verdict: Verdict | None = None  # the newest; None until it is graded
    retimed: bool = False
    excluded: bool = False
    episode_id: str | None = None  # in an episode, `round` is the turn, and the parent is the kernel before it

    @property
    def is_judged(self) -> bool:
        """Whether it has a verdict that gives a reward."""
        return bool(self.verdict and self.verdict.status.is_kernels_doing)

    @property
    def prompt_id(self) -> str:
        return turn_prompt_id(self.episode_id, self.round) if self.episode_id else self.id


def turn_prompt_id(episode_id: str, turn: int) -> str:
    return f"{episode_id}-t{turn}"
