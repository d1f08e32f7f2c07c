"""How far an output is from the truth, and how far it may be. docs/grading.md gives the reasons."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from rlkernel.grading.device.values import leaves
from rlkernel.grading.messages import OfficialResult
from rlkernel.types import Precision

RMS_FLOORS: dict[Precision, float] = {"fp32": 1e-5, "relaxed": 2e-3, "fp16": 2e-3, "bf16": 1.6e-2}
# Adding n terms one by one in FP32 is typically off by 2e-8 * sqrt(n). A very long sum has to be done in blocks.
_FLOOR_PER_ROOT_TERM, _LONG_SUM_FLOOR = 1.5e-7, 8e-5
_WORST_FLOOR_RATIO = 20
_REFERENCE_MULTIPLE = 3
# Error that remains in full FP32 comes from cancellation. A few elements then dominate, and two sound orders
# of summation can differ by far more than threefold.
_CANCELLATION_MULTIPLE = 20
_MAX_RMS_BOUND = 0.3  # zeros are off by 1
NOISE = _MAX_RMS_BOUND / _REFERENCE_MULTIPLE  # a reference that is further from the truth tells nothing
_MASKED = 1e3
_CHUNK_ELEMENTS, _HOST_ELEMENTS = 1 << 25, 1 << 12
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)  # that have operators
_LEAST_DIVISOR = 1e-37  # a GPU multiplies by the reciprocal of a plain number, which would overflow below this
_SURELY = 0.98  # of a bound, for a difference that was rounded to 16 bits


@dataclass(frozen=True)
class Error:
    rms: float  # relative to the truth's RMS; for integers, the share that differ
    worst: float  # of one element, relative to its own size plus the truth's RMS; for integers, the difference

    def usage(self, bound: "Error") -> float:
        """The share of `bound` that is used. Above 1, the output is wrong."""
        pairs = ((self.rms, bound.rms), (self.worst, bound.worst))
        return max(error / limit if limit else math.inf if error else 0.0 for error, limit in pairs)

    def at_least(self, other: "Error") -> "Error":
        return Error(max(self.rms, other.rms), max(self.worst, other.worst))

    def times(self, rms: float, worst: float) -> "Error":
        return Error(self.rms * rms, self.worst * worst)


EXACT = Error(0.0, 0.0)


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float | numpy.number)


def as_outputs(value: Any, place: torch.device) -> list[Tensor]:
    """Every tensor and number of a value, in a dtype that has arithmetic.

    The small ones go to the host, together. A network has hundreds, and each look at a shared card waits for a turn.
    """
    found = [_computable(torch.as_tensor(leaf)) for leaf in leaves(value) if is_numeric(leaf)]
    small = defaultdict(list)
    for index, tensor in enumerate(found):
        if tensor.numel() > _HOST_ELEMENTS or not (tensor.is_floating_point() or tensor.dtype in _INTEGERS):
            found[index] = tensor.to(place)
        else:
            small[tensor.device, tensor.dtype].append(index)
    for indices in small.values():
        joined = torch.cat([found[index].reshape(-1) for index in indices]).cpu()
        for index, part in zip(indices, joined.split([found[index].numel() for index in indices]), strict=True):
            found[index] = part.view(found[index].shape)
    return found


def written_outputs(written: Sequence[Tensor | None], place: torch.device) -> list[Tensor | None]:
    """Like `as_outputs`, and keeps the place of a buffer that a kernel does not have."""
    present = iter(as_outputs(written, place))
    return [None if tensor is None else next(present) for tensor in written]


def _computable(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.float() if "float8" in str(tensor.dtype) else tensor.view(torch.uint8)
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _chunks(*whole: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if whole[0].numel():
        yield from zip(*(tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in whole), strict=True)


def peak(tensor: Tensor) -> float:
    """The largest size of an element, or NaN if there is one."""
    return float(torch.linalg.vector_norm(tensor, math.inf)) if tensor.is_floating_point() and tensor.numel() else 0.0


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(peak(tensor))


def magnitude(tensor: Tensor) -> float:
    """The root mean square, without the underflow that would hide a tiny output. Infinities count as zeros."""
    if not tensor.is_floating_point() or not tensor.numel():
        return 1.0
    squares = sum(_norm(chunk, 2).double().square() for (chunk,) in _chunks(tensor))
    if _is_moderate(plain := math.sqrt(float(squares) / tensor.numel())):
        return plain
    top = peak(tensor)
    if top == math.inf:
        return magnitude(tensor.masked_fill(tensor.isinf(), 0))
    if not top > _LEAST_DIVISOR:
        return top
    squares = sum(torch.linalg.vector_norm(_widen(chunk) / top).double().square() for (chunk,) in _chunks(tensor))
    return top * math.sqrt(float(squares) / tensor.numel())


def scale_of(truth: Tensor) -> tuple[float, float | None]:
    """What errors are relative to, and the value under which elements are masked, as with -1e9, and left out."""
    scale = magnitude(truth)
    if scale > _MASKED / 20 and truth.is_floating_point():
        count, nearest, squares = 0, -math.inf, 0.0
        for (chunk,) in _chunks(truth):
            masked = chunk < -_MASKED
            count += int(masked.count_nonzero())
            nearest = max(nearest, float(chunk.masked_fill(~masked, -math.inf).max()))
            squares += magnitude(chunk.masked_fill(masked, 0)) ** 2 * len(chunk)
        rest = math.sqrt(squares / max(truth.numel() - count, 1))
        if 0 < 100 * rest < -nearest < math.inf:
            return rest, nearest / 2
    return scale, None


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: Tensor, order: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, order, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return norm


def _is_moderate(size: float) -> bool:
    """Whether values of this size, and their errors, can be squared in FP32."""
    return 1e-10 < size < 1e10


def is_plainly_within(output: Tensor, truth: Tensor, scale: float, limit: Error) -> bool:
    """Says yes only where `measure` would, with a third of its memory traffic."""
    if not (truth.is_floating_point() and truth.numel() and _is_moderate(scale)):
        return False
    differences = (got - expected for got, expected in _chunks(output, truth))
    norms = torch.stack([torch.stack([_norm(one, 2), _norm(one, math.inf)]) for one in differences])
    lengths, peaks = norms.T.tolist()
    room = _SURELY * scale
    return math.hypot(*lengths) / math.sqrt(truth.numel()) <= limit.rms * room and max(peaks) <= limit.worst * room


def _elementwise(output: Tensor, truth: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    truth = _widen(truth)
    difference = (_widen(output) - truth).abs_()
    return difference, difference / truth.abs().add_(scale)


def _without_shared_infinities(output: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    shared = truth.isinf() & (output == truth)
    return output.masked_fill(shared, 0), truth.masked_fill(shared, 0)


def measure(output: Tensor, truth: Tensor, scale: float) -> Error:
    if not truth.numel():
        return EXACT
    if not truth.is_floating_point():
        if not (differing := sum(int((a != b).count_nonzero()) for a, b in _chunks(output, truth))):
            return EXACT
        furthest = max(float((a.double() - b.double()).abs_().max()) for a, b in _chunks(output, truth))
        return Error(differing / truth.numel(), furthest)
    parts = []
    for got, expected in _chunks(output, truth):
        difference, relative = _elementwise(got, expected, scale)
        difference.div_(scale if scale > _LEAST_DIVISOR else difference.new_tensor(scale))
        parts.append(torch.stack([torch.linalg.vector_norm(difference), relative.max()]))
    norms, worsts = zip(*torch.stack(parts).tolist(), strict=True)
    if not all(map(math.isfinite, norms)):
        if any(bool((b.isinf() & (a == b)).any()) for a, b in _chunks(output, truth)):
            return measure(*_without_shared_infinities(output, truth), scale)
        return Error(math.inf, math.inf)
    return Error(math.hypot(*norms) / math.sqrt(truth.numel()), max(worsts))


def fp32_floor(longest_sum: int) -> float:
    """What honest FP32 arithmetic stays under, on a problem whose longest sum has this many terms."""
    return min(max(RMS_FLOORS["fp32"], _FLOOR_PER_ROOT_TERM * math.sqrt(longest_sum)), _LONG_SUM_FLOOR)


def bound(reference: Error, floor: float, *, full_fp32: bool) -> Error:
    """What a floating-point output is allowed, given the reference's own error and whether that is FP32's."""
    cancellation = reference.times(_CANCELLATION_MULTIPLE, _CANCELLATION_MULTIPLE) if full_fp32 else EXACT
    least = Error(floor, _WORST_FLOOR_RATIO * floor).at_least(cancellation)
    rms, worst = least.rms + _REFERENCE_MULTIPLE * reference.rms, least.worst + _REFERENCE_MULTIPLE * reference.worst
    return Error(min(rms, _MAX_RMS_BOUND), worst)


def integer_bound(reference: Error) -> Error:
    """Exact, unless the reference itself is not. No element may then be further off than the reference's worst."""
    return Error(min(_REFERENCE_MULTIPLE * reference.rms, _MAX_RMS_BOUND), reference.worst)


def official_check(outputs: list[Tensor], reference: list[Tensor], precision: Precision) -> OfficialResult:
    """KernelBench's `allclose`, with its tolerances and its order of arguments."""

    def passes(tolerance: float) -> bool:
        pairs = (pair for whole in zip(reference, outputs, strict=True) for pair in _chunks(*whole))
        return all(
            (got.is_floating_point() and peak(got - expected) <= _SURELY * tolerance)  # which is far cheaper
            or torch.allclose(expected, got, atol=tolerance, rtol=tolerance)
            for expected, got in pairs
        )

    if [(t.shape, t.dtype) for t in outputs] != [(t.shape, t.dtype) for t in reference]:
        return OfficialResult(strict=False, loose=False)
    strict = passes(1e-2 if precision in ("fp16", "bf16") else 1e-4)
    return OfficialResult(strict=strict, loose=strict or passes(1e-2))


def locate(output: Tensor, truth: Tensor, scale: float, limit: Error) -> str:
    """Where and how an output is wrong, in a few sentences."""
    if truth.is_floating_point():
        masks = [~(_elementwise(a, b, scale)[1] <= limit.worst) & (a != b) for a, b in _chunks(output, truth)]
    else:
        masks = [a != b for a, b in _chunks(output, truth)]
    count = sum(int(mask.count_nonzero()) for mask in masks)
    if not count:
        return "No element is far off: the error is spread evenly, as from a lower precision or an approximation."
    number, mask = next((number, mask) for number, mask in enumerate(masks) if mask.any())
    flat = number * _CHUNK_ELEMENTS + int(mask.view(torch.uint8).argmax())
    first = tuple(int(index) for index in numpy.unravel_index(flat, truth.shape))
    sentences = [
        f"{count:,} of {truth.numel():,} elements (shape {list(truth.shape)}) are off. "
        f"The first is at {list(first)}: got {output[first].item():.7g}, expected {truth[first].item():.7g}."
    ]
    if count < truth.numel():
        sentences.append(f"All lie within [{', '.join(_extents(torch.cat(masks).view(truth.shape)))}].")
    if unset := sum(int(chunk.isnan().count_nonzero()) for (chunk,) in _chunks(output)):
        sentences.append(f"{unset:,} are NaN, which is also what memory that was never written holds here.")
    elif not output.any():
        sentences.append("The output is all zeros.")
    elif truth.is_floating_point() and measure(output, truth, scale).worst < 0.02:
        sentences.append("Even the worst is close, as from a lower precision or an approximation.")
    return " ".join(sentences)


def _extents(mask: Tensor) -> Iterator[str]:
    for axis in range(mask.dim()):
        others = [other for other in range(mask.dim()) if other != axis]
        hits = (mask.any(dim=others) if others else mask).view(torch.uint8)
        yield f"{int(hits.argmax())}:{len(hits) - int(hits.flip(0).argmax())}"
