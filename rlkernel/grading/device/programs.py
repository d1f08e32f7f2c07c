"""Loads a problem or a kernel, under the same settings in judge and runner."""

import inspect
import linecache
import random
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy.random
import torch
from torch import nn

from rlkernel.grading.device.values import map_tensors
from rlkernel.types import Precision

HALF_DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def load_program(source: str, name: str) -> ModuleType:
    """Imports `source` from a real file in the working folder, which Triton and tracebacks need."""
    path = Path(f"{name}.py").absolute()
    path.write_text(source.removeprefix("\ufeff"), encoding="utf-8", errors="replace")
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    # Not `import`: its bytecode cache takes two files of one size, written in the same second, for the same.
    linecache.cache.pop(str(path), None)
    exec(compile(path.read_text(encoding="utf-8"), path, "exec", dont_inherit=True), vars(module))
    return module


def reset_settings(precision: Precision, default_dtype: torch.dtype = torch.float32) -> None:
    """PyTorch's defaults, with TF32 in matrix products too on the relaxed track."""
    torch.set_grad_enabled(False)
    torch.set_default_dtype(default_dtype)
    torch.set_default_device(None)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")
    torch.set_flush_denormal(False)
    allow_tf32(matmul=precision == "relaxed", convolution=True)
    torch.backends.cudnn.enabled = True
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = False


def allow_tf32(*, matmul: bool, convolution: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = matmul
    torch.backends.cudnn.allow_tf32 = convolution


def seed_everything(seed: int) -> None:
    # `torch.manual_seed` would also format a traceback for each kind of device that is not in use.
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def disable_functional_dropout() -> None:
    """For the life of the process. `nn.Dropout` and its kin call these functions too."""
    for name in _DROPOUTS:
        setattr(nn.functional, name, _no_dropout)
    attention = nn.functional.scaled_dot_product_attention

    def without_dropout(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *rest: Any, **options: Any
    ) -> torch.Tensor:
        return attention(query, key, value, attn_mask, 0.0, *rest, **options)

    nn.functional.scaled_dot_product_attention = without_dropout


def _no_dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    return input


def cast(value: Any, place: torch.device, dtype: torch.dtype | None) -> Any:
    """Moves every tensor to `place`, and the floating-point ones to `dtype`. FP8 is a format to decode, and stays."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_complex() and dtype == torch.float64:
            return tensor.detach().to(place, torch.complex128)
        return tensor.detach().to(place, dtype if tensor.is_floating_point() and tensor.itemsize > 1 else None)

    return map_tensors(moved, value)


def init_arguments(given: Any, reference: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """KernelBook's `get_init_inputs` gives `[args, kwargs]`, where KernelBench's gives the arguments themselves."""
    match given:
        case [list() | tuple() as arguments, dict() as keywords]:
            # A KernelBench model may take a list and a dict. KernelBook's lists are as a rule empty.
            if _takes(reference, arguments, keywords) and not (arguments and _takes(reference, given, {})):
                return arguments, keywords
    return given, {}


def _takes(function: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def construct(
    model_class: Callable[..., Any], problem: ModuleType, seed: int, place: torch.device, dtype: torch.dtype | None
) -> nn.Module:
    """As KernelBench does it: seeded, on the CPU, and then moved. Dropout is off."""
    seed_everything(seed)
    arguments, keywords = init_arguments(cast(problem.get_init_inputs(), place, dtype), problem.Model)
    seed_everything(seed)
    model = model_class(*arguments, **keywords)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{type(model).__name__} must be a subclass of torch.nn.Module")
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.eval()
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    return cast_model(model, place, dtype)


def cast_model(model: nn.Module, place: torch.device, dtype: torch.dtype | None) -> nn.Module:
    model = model.to(place)  # which a kernel may override, to move what it has packed
    return model._apply(lambda tensor: cast(tensor, place, dtype)) if dtype else model
