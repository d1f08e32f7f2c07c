"""What one call must give, and the words for each way of missing it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from rlkernel.grading.device.shared_buffer import packed_bytes
from rlkernel.grading.device.values import fields_of, map_tensors, named_leaves, parts_of, same_bits
from rlkernel.grading.judge import numerics
from rlkernel.grading.judge.edges import Pick
from rlkernel.grading.judge.numerics import EXACT, Error
from rlkernel.grading.messages import Accuracy, CheckResult, Layout


@dataclass(frozen=True)
class Target:
    """One tensor or number that a call gives, in its result or by writing it."""

    label: str
    truth: Tensor
    scale: float  # that errors are relative to
    bound: Error = EXACT
    reference: Error = EXACT  # PyTorch's own error
    between: tuple[Tensor, Tensor] | None = None  # where some value is on an edge, the least and greatest right answers
    pick: Pick | None = None
    before: Tensor | None = None  # what it held before the call, if the call must change that
    masked_below: float | None = None  # such elements are held to their own size

    @classmethod
    def of(cls, label: str, truth: Tensor, bound: Error = EXACT) -> "Target":
        scale, masked_below = numerics.scale_of(truth)
        return cls(label, truth, scale or 1.0, bound, masked_below=masked_below)

    def nearest(self, output: Tensor) -> Tensor:
        """The right answer that is closest to `output`."""
        if self.pick:
            return self.pick.nearest(output)
        if self.between:
            low, high = self.between
            output = output.to(low.dtype)
            return torch.where(output >= low, torch.where(output <= high, output, high), low)
        return self.truth

    def error(self, output: Tensor) -> Error:
        nearest = self.nearest(output)
        if self.masked_below is not None:
            factor = torch.where((nearest < self.masked_below) & nearest.isfinite(), -self.scale / nearest.double(), 1)
            output, nearest = output * factor, nearest * factor
        return numerics.measure(output, nearest, self.scale)

    def accepts(self, output: Tensor) -> bool:
        if output.shape != self.truth.shape:
            return False
        is_plain = not (self.pick or self.between) and self.masked_below is None
        if is_plain and numerics.is_plainly_within(output, self.truth, self.scale, self.bound):
            return True
        return self.error(output).usage(self.bound) <= 1

    def check(self, output: Tensor) -> CheckResult:
        if output.shape != self.truth.shape or output.is_floating_point() != self.truth.is_floating_point():
            return failed(
                f"{self.label} has shape {list(output.shape)}, where the reference has {list(self.truth.shape)}."
            )
        error, bound, fault = self.error(output), self.bound, None
        if self.before is not None and same_bits(output, self.before):
            fault = f"{self.label} was not written, and the reference writes to it."
        elif error.usage(bound) > 1:
            fault = f"{self.label} differs. "
            if output.is_floating_point():
                fault = (
                    f"{self.label} has relative RMS error {error.rms:.2g} (bound {bound.rms:.2g}), "
                    f"worst element {error.worst:.2g} (bound {bound.worst:.2g}). "
                )
            fault += numerics.locate(output, self.nearest(output), self.scale, bound)
        accuracy = Accuracy(
            error=error.rms,
            error_bound=bound.rms,
            worst_error=error.worst,
            worst_error_bound=bound.worst,
            reference_error=self.reference.rms,
        )
        return CheckResult(fault=fault, usage=error.usage(bound), accuracy=accuracy)


@dataclass(frozen=True)
class Expectation:
    inputs: list[Any]
    outline: Any  # the reference's result, with tensors that have no data
    layouts: list[Layout]
    targets: list[Target]  # the result's, then the written inputs', then the state's
    has_gradients: bool

    def held_bytes(self) -> int:
        held = [[t.truth, t.between, t.pick and t.pick.values] for t in self.targets]
        return packed_bytes([self.inputs, held])

    def compare(self, result: Any, written: list[Any], place: torch.device) -> CheckResult:
        """`written` may stop short of the state, and has None for a buffer that the kernel need not have."""
        if fault := self._structure_fault(result):
            return failed(fault)
        worst = CheckResult(usage=-1)
        for target, output in self._pairs(result, written, place):
            if (checked := target.check(output)).fault:
                return checked
            worst = max(worst, checked, key=lambda one: one.usage)
        return worst

    def accepts(self, result: Any, written: list[Any], place: torch.device) -> bool:
        """Like `compare`, without the cost of explaining."""
        pairs = self._pairs(result, written, place)
        return not self._structure_fault(result) and all(target.accepts(output) for target, output in pairs)

    def _structure_fault(self, result: Any) -> str | None:
        if not self.has_gradients:
            return structure_fault(result, self.outline)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return "The result and its gradients could not be read."
        if fault := structure_fault(result[0], self.outline[0]):
            return fault
        if missing := [f"`{name}`" for name in self.outline[1] if result[1].get(name) is None]:
            return (
                f"There is no gradient for {', '.join(missing[:6])}. Wrap the kernel in a `torch.autograd.Function` "
                "that takes each input and weight as an argument, and returns its gradient from `backward`."
            )
        return structure_fault(result[1], self.outline[1], " of the gradients ")

    def _pairs(self, result: Any, written: list[Any], place: torch.device) -> Iterator[tuple[Target, Tensor]]:
        given = [*numerics.as_outputs(result, place), *numerics.written_outputs(written, place)]
        outputs = in_order_of_truth(self.targets, given)
        yield from (
            (target, output) for target, output in zip(self.targets, outputs, strict=False) if output is not None
        )

    def layout_fault(self, layouts: list[Layout], input_names: list[str]) -> str | None:
        returned = self.outline[0] if self.has_gradients else self.outline
        labels = [label_of(path) for path, leaf in named_leaves(returned) if isinstance(leaf, Tensor)]
        for label, got, expected in zip(labels, layouts, self.layouts, strict=False):
            shared = [
                f"the input `{name}`" for i, name in enumerate(input_names) if i in {*got.inputs} - {*expected.inputs}
            ]
            shared += [other.lower() for i, other in enumerate(labels) if i in {*got.outputs} - {*expected.outputs}]
            shared += ["a parameter or buffer"] * (got.weights and not expected.weights)
            if shared:
                return f"{label} shares its memory with {shared[0]}, where the reference returns a tensor of its own."
            if expected.contiguous and not got.contiguous:
                return f"{label} is not contiguous, and the reference's is, so a caller's `view` of it would fail."
        return None


def failed(fault: str) -> CheckResult:
    return CheckResult(fault=fault, usage=math.inf)


def outline_of(result: Any) -> Any:
    return map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), result)


def in_order_of_truth(targets: list[Target], outputs: list[Any]) -> list[Any]:
    """After `topk(sorted=False)` any order is right, if all outputs of that shape have the same one."""
    for target, indices in zip(targets, outputs, strict=False):
        if (pick := target.pick) and not pick.ordered and indices is not None and indices.shape == target.truth.shape:
            order = pick.order_of(indices)
            outputs = [
                one.reshape(order.shape).gather(pick.dim, order).reshape(one.shape)
                if one is not None and one.shape == indices.shape
                else one
                for one in outputs
            ]
            break
    return outputs


def labels_of(result: Any, has_gradients: bool) -> list[str]:
    """One for each of its tensors and numbers."""
    returned, gradients = result if has_gradients else (result, {})
    labels = [label_of(path) for path, leaf in named_leaves(returned) if numerics.is_numeric(leaf)]
    return labels + [f"The gradient of `{name}`" for name, gradient in gradients.items() if gradient is not None]


def label_of(path: str) -> str:
    index = path.removeprefix("[").removesuffix("]")
    return f"Output {index if index.isdecimal() else path}" if path else "The output"


def structure_fault(got: Any, expected: Any, path: str = "") -> str | None:
    """How a result differs from the reference's in anything but its numbers."""
    if isinstance(got, tuple) and type(expected) is tuple:  # a named tuple serves wherever a plain one does
        got = tuple(got)
    if _form(got) != _form(expected):
        return f"{label_of(path)} is {_form(got)[:300]}, where the reference gives {_form(expected)[:300]}."
    pairs = zip(parts_of(got) or (), parts_of(expected) or (), strict=True)
    return next(filter(None, (structure_fault(one, other, path + step) for (step, one), (_, other) in pairs)), None)


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if (fields := fields_of(value)) is not None:
        return f"{'a named tuple' if isinstance(value, tuple) else 'an object'} with the fields {list(fields)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    value = value.item() if isinstance(value, numpy.generic) else value
    return f"a Python {type(value).__name__}" if isinstance(value, int | float) else repr(value)
