"""Imports a kernel without a device, to learn what it will build. Its failure is never a verdict."""

import base64
import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Annotated, Any

import torch
from pydantic import Field

from rlkernel.grading.build.intercept import intercept
from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.device import programs
from rlkernel.grading.device.values import tensors
from rlkernel.grading.judge.workloads import edge_sizes, read_workloads
from rlkernel.grading.languages import languages_in, languages_on
from rlkernel.types import Record, Rules

_META = torch.device("meta")
# An H100's. On another card, a kernel whose constants depend on these is compiled again by its runner.
_USUAL_CARD = {"multi_processor_count": 132, "warp_size": 32, "max_threads_per_multi_processor": 2048}
_CACHES = "|".join(filter(None, (language.cache_folder for gpu in (True, False) for language in languages_on(gpu))))
_CachePath = Annotated[str, Field(pattern=rf"^({_CACHES})(/\w[\w.-]*){{1,5}}$", max_length=250)]


class ProbeReport(Record):
    specs: list[BuildSpec]
    files: dict[_CachePath, str] = Field(max_length=2000)  # in base64


class BuildProbe:
    """Runs confined."""

    def __init__(self) -> None:
        self._specs: dict[str, BuildSpec] = {}

    def find(self, problem: str, kernel: str, rules: Rules, architecture: str | None, seconds: float) -> ProbeReport:
        """After `seconds`, it begins no further size."""
        intercept(self._provide)
        languages, deadline = languages_in(kernel, gpu=bool(architecture)), time.monotonic() + seconds
        with suppress(BaseException):
            if architecture:
                pretend_card(architecture)
                for language in languages:
                    language.compile_ahead(architecture)
            programs.reset_settings(rules.precision)
            program = programs.load_program(kernel, "kernel")
            if languages or (not self._specs and "cpp_extension" in kernel):
                _call_without_data(program.ModelNew, programs.load_program(problem, "problem"), rules, deadline)
        compiled = (path for language in languages for path in language.compiled_files())
        files = {str(path): base64.b64encode(path.read_bytes()).decode() for path in compiled}
        return ProbeReport(specs=list(self._specs.values()), files=files)

    def _provide(self, spec: BuildSpec) -> object:
        self._specs[spec.digest] = spec
        return _Unbuilt()


class _Unbuilt:
    """Each function gives back its first tensor, which is often enough for `forward` to reach its next build."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **named: next(iter(tensors([arguments, named])), None)


def pretend_card(architecture: str) -> None:
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    properties = SimpleNamespace(major=major, minor=minor, name=architecture, **_USUAL_CARD)
    vars(torch.cuda).update(
        is_available=lambda: True,
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        current_stream=lambda device=None: SimpleNamespace(cuda_stream=0),
        synchronize=lambda device=None: None,
        get_device_capability=lambda device=None: (major, minor),
        get_device_properties=lambda device=None: properties,
    )
    torch.Tensor.is_cuda = property(lambda tensor: True)  # type: ignore[assignment]
    torch.Tensor.cuda = lambda tensor, *arguments, **named: tensor  # type: ignore[method-assign]


def _call_without_data(model_class: Any, problem: Any, rules: Rules, deadline: float) -> None:
    """At the sizes that the checks are sure to use. The random ones mostly need the same code as those at the edges."""
    dtype, (listed, ranges) = programs.HALF_DTYPES.get(rules.precision), read_workloads(problem)
    with _META, torch.set_grad_enabled(rules.backward):
        arguments, keywords = programs.init_arguments(problem.get_init_inputs(), problem.Model)
        model = model_class(*arguments, **keywords).to(dtype=dtype)
        if getattr(problem, "MODE", None) == "eval":
            model.eval()
        for sizes in listed + edge_sizes(listed, ranges):
            if time.monotonic() > deadline:
                return
            inputs = programs.cast(problem.get_inputs(**sizes), _META, dtype)
            for tensor in tensors(inputs):
                tensor.requires_grad_(rules.backward and tensor.is_floating_point())
            outputs = [output for output in tensors(model(*inputs)) if output.requires_grad]
            if rules.backward and outputs:
                torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
