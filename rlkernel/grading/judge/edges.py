"""Finds every answer that is right where the reference rounds, compares or picks, and a value lies on the edge.

The reference is run once as it is, which shows how inexact each such operand is in practice. The truth is then worked
out again with those operands nudged by that much, and an output may lie anywhere between the results. An output that
holds picked indices is checked directly: each must be distinct, and its value must tie.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from rlkernel.grading.device.failures import BadProblem, JudgeFault
from rlkernel.grading.device.operators import OperatorMode, named_arguments, operator_name, storage_key
from rlkernel.grading.device.values import tensors

# "half" rounds to nearest, and "whole" steps at an integer.
Edge = Literal["half", "whole", "comparison", "kink", "pick"]
_POOLS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
_SCANS = {"cummax", "cummin"}
_PICKS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median", *_POOLS, *_SCANS}
_WHOLE = {"floor", "ceil", "trunc", "frac", "floor_divide", "remainder", "fmod", "sign", "sgn", "heaviside"}
_WHOLE |= {"bucketize", "searchsorted", "threshold", "hardshrink"}
# Where a gradient jumps. ReLU's backward pass sees only its result, so there the forward pass is nudged.
_KINKS = {"relu", "hardtanh_backward", "leaky_relu_backward", "hardswish_backward", "hardsigmoid_backward"}
_KINKS |= {"elu_backward", "_prelu_kernel_backward"}
_CROWD = 4  # values that tie for one pick, which is more than the nudges can go through
_SAMPLE = 1 << 16
_PATTERNS = ("runner-up", "ramp", "random", "random again")  # by which a pick's operand is nudged


def edge_of(func: Any, named: dict[str, Any], *, backward: bool = True) -> Edge | None:
    """The edge that this call of an operator has, if any. Its operand is then `named[operand_name(func)]`."""
    name, operand = operator_name(func).rstrip("_"), named.get(operand_name(func))
    if not isinstance(operand, Tensor) or not operand.numel() or "out" in named:
        return None
    if name in _PICKS:
        has_indices = name.startswith("arg") or len(func._schema.returns) == 2
        return "pick" if has_indices and operand.dim() and not operand.is_complex() and "values" not in named else None
    if not operand.is_floating_point() or operand.itemsize == 1:
        return None
    if name in _KINKS:
        return "kink" if backward else None
    if name in ("_to_copy", "copy"):
        dtype = named["self"].dtype if name == "copy" else named.get("dtype") or operand.dtype
        if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            return "half" if dtype.is_floating_point and dtype.itemsize == 1 else None
        return "whole"
    if name in _WHOLE or (name == "div" and named.get("rounding_mode")):
        return "whole"
    return "half" if name == "round" else "comparison" if name in ("gt", "ge", "lt", "le") else None


def operand_name(func: Any) -> str:
    return "src" if operator_name(func) == "copy_" else "self"


@dataclass(frozen=True)
class Pick:
    """The indices that the truth picked along one dimension, and how near a value must be to tie."""

    values: Tensor
    indices: Tensor
    dim: int
    reach: Tensor
    distinct: bool
    ordered: bool

    def behind(self, output: Tensor) -> "Pick | None":
        """As much of this pick as the output holds: all of it, its start or its end."""
        size = self.indices.shape[self.dim]
        count, rest = divmod(output.numel() * size, self.indices.numel())
        for start in (0, size - count) if 0 < count <= size and not rest else ():
            indices = self.indices.narrow(self.dim, start, count)
            if torch.equal(output.reshape(indices.shape).to(indices), indices):
                return replace(self, indices=indices, reach=self.reach.narrow(self.dim, start, count))
        return None

    def order_of(self, output: Tensor) -> Tensor:
        """The indices that gather the output into the truth's order."""
        got = output.reshape(self.indices.shape).to(self.indices).clamp(0, self.values.shape[self.dim] - 1)
        theirs, ours = (self.values.gather(self.dim, one).argsort(self.dim) for one in (got, self.indices))
        return torch.empty_like(theirs).scatter_(self.dim, ours, theirs).to(output.device)

    def nearest(self, output: Tensor) -> Tensor:
        """The output wherever it is right, and the truth elsewhere."""
        got = output.reshape(self.indices.shape).to(self.indices)
        within = got.clamp(0, self.values.shape[self.dim] - 1)
        picked, best = (self.values.gather(self.dim, indices) for indices in (within, self.indices))
        right = (within == got) & ((picked == best) | ((picked.double() - best.double()).abs() < self.reach))
        if self.distinct and got.shape[self.dim] > 1:
            right &= (got.sort(self.dim).values.diff(dim=self.dim) != 0).all(self.dim, keepdim=True)
        return torch.where(right, got, self.indices).reshape(output.shape).to(output)


@dataclass
class _Operand:
    """What is known about the operand of one call."""

    dtype: torch.dtype  # as the reference has it
    shape: torch.Size
    sample: Tensor
    inexactness: float = 0.0  # of the reference's values, beyond their own rounding


@dataclass
class Edges:
    """For one set of inputs. `operators` are those whose edges reach an output, and `floor` is the track's."""

    operators: Collection[Any]
    floor: float
    refuses_overflow: bool
    hard: bool
    keeps_picks: bool  # some output is of integers, and may hold picked indices
    inputs_are_exact: bool  # the reference does not write to them
    picks: list[Pick] = field(default_factory=list)
    crowded: bool = False  # some pick has a tie of many values
    _patterns: tuple[str, ...] = _PATTERNS[:1]
    _operands: dict[tuple[Any, int], _Operand] = field(default_factory=dict)

    def watching_reference(self) -> OperatorMode:
        def watch(call: _Call) -> Any:
            self._operands[call.key] = _Operand(call.operand.dtype, call.operand.shape, _sample(call.operand))
            if self.refuses_overflow:
                _refuse_undefined(call)
            return call.run()

        return _Intercept(self.operators, watch, [])

    def watching_truth(self, inputs: Any) -> OperatorMode:
        def watch(call: _Call) -> Any:
            known = self._operands.get(call.key)
            if known and known.shape == call.operand.shape and known.dtype.is_floating_point:
                exact = _sample(call.operand)
                excess = ((known.sample - exact).abs() - _rounding(known.dtype) * exact.abs()).nan_to_num(0, 0, 0)
                known.inexactness = max(0.0, 5 * float(excess.quantile(0.99)))  # an earlier edge may have moved a few
            result = call.run()
            if call.edge == "pick" and not call.is_decided:
                values, indices, dim = call.along(call.operand, tensors(result)[-1])
                reach = 2 * self._reach(call, values.gather(dim, indices).double())
                distinct = call.name not in {*_POOLS, *_SCANS}
                if distinct:
                    self._patterns = _PATTERNS
                if distinct and self.hard and values.is_floating_point() and values.numel() <= 1 << 28:
                    last, near = (one.narrow(dim, -1, 1) for one in (values.gather(dim, indices), reach))
                    self.crowded |= int(((values - last).abs_() <= near).sum(dim).max()) >= _CROWD
                if self.keeps_picks:
                    values = values.to(known.dtype) if known and call.is_input else values.clone()
                    self.picks.append(
                        Pick(values, indices.clone(), dim, reach, distinct, call.named.get("sorted", True))
                    )
            return result

        self.picks.clear()
        return _Intercept(self.operators, watch, inputs if self.inputs_are_exact else [])

    def nudges(self) -> list[tuple[int, str]]:
        return [(sign, pattern) for pattern in self._patterns for sign in (1, -1)]

    def nudging(self, sign: int, pattern: str, inputs: Any) -> OperatorMode:
        def nudge(call: _Call) -> Any:
            if call.edge == "pick":
                return call.run() if call.is_decided else self._pick_otherwise(call, sign, pattern)
            operand = call.operand
            exact = _on_edge_by_construction(call)
            step = self._reach(call, operand) * sign
            if call.edge == "kink":
                exact |= (operand.abs() > step.abs()) & (call.name.startswith("relu"))
            if call.name.endswith("_") and call.name != "copy_":
                return call.run(operand.add_(step.masked_fill_(exact, 0)))
            return call.run(torch.where(exact, operand, operand + step))

        return _Intercept(self.operators, nudge, inputs if self.inputs_are_exact else [])

    def _pick_otherwise(self, call: "_Call", sign: int, pattern: str) -> Any:
        values, indices, dim = call.along(call.operand.double(), tensors(call.run())[-1])
        reach = self._reach(call, values, values.gather(dim, indices)) + 1e-9 * values.abs().nan_to_num(0, 0) + 1e-200
        if pattern == "ramp":
            shape = [-1 if axis == dim else 1 for axis in range(values.dim())]
            push = torch.linspace(-1, 1, values.shape[dim], dtype=torch.float64, device=values.device).view(shape)
        elif pattern == "runner-up":
            push = torch.zeros_like(values).scatter_(dim, indices, 2)
        else:
            generator = torch.Generator(values.device).manual_seed(_PATTERNS.index(pattern))
            push = torch.empty_like(values).uniform_(-1, 1, generator=generator)
        result = call.run((values + sign * push * reach).reshape(call.operand.shape))
        if isinstance(result, Tensor):
            return result
        values, indices, dim = call.along(call.operand, result[1])
        return values.gather(dim, indices).reshape(result[0].shape), result[1]

    def _reach(self, call: "_Call", values: Tensor, typical: Tensor | None = None) -> Tensor:
        """How far honest arithmetic may have moved each of these values of the call's operand."""
        known = self._operands.get(call.key)
        rounding = _rounding(known.dtype) if known and known.dtype.is_floating_point else 0.0
        size = values.abs().nan_to_num(0, 0)
        if call.is_input or not call.operand.is_floating_point():
            # Nothing has moved it. But a half may be rounded either way, and a threshold may have been rounded.
            return size * {"half": 2.0**-22, "comparison": rounding / 2}.get(call.edge, 0.0)
        sample = _sample(values if typical is None else typical).abs().nan_to_num(0, 0)
        usual = float(sample[sample > 0].median()) if sample.any() else 0.0
        floor = self.floor / 8 if call.edge == "kink" else self.floor  # so that sums of gradients keep a tight bound
        return size * max(rounding, 2 * floor) + 3 * floor * usual + (known.inexactness if known else 0.0)


@dataclass(frozen=True)
class _Call:
    func: Any
    named: dict[str, Any]
    edge: Edge
    key: tuple[Any, int]  # the operator, and how many of its calls came before
    is_input: bool  # every tensor that it reads is one of the problem's inputs

    @property
    def name(self) -> str:
        return operator_name(self.func)

    @property
    def operand(self) -> Tensor:
        return self.named[operand_name(self.func)]

    @property
    def is_decided(self) -> bool:
        """A stable sort of exact values has one right answer."""
        return bool(self.named.get("stable")) and (self.is_input or not self.operand.is_floating_point())

    def run(self, operand: Tensor | None = None) -> Any:
        named = self.named | ({} if operand is None else {operand_name(self.func): operand})
        leading = [argument.name for argument in self.func._schema.arguments if not argument.kwarg_only]
        positional = [named.pop(name) for name in leading if name in named]
        return self.func(*positional, **named)

    def along(self, values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, int]:
        """Shapes a pick's operand and indices so that `values.gather(dim, indices)` are the picked values."""
        if self.name in _POOLS:
            values, indices = (tensor.flatten(-_POOLS[self.name]) for tensor in (values, indices))
            return values, indices, values.dim() - 1
        if (dim := self.named.get("dim", None if self.name in ("argmax", "argmin") else -1)) is None:
            return values.flatten(), indices.flatten(), 0
        dim %= values.dim()
        return values, indices if indices.dim() == values.dim() else indices.unsqueeze(dim), dim


class _Intercept(OperatorMode):
    def __init__(self, operators: Collection[Any], handle: Callable[[_Call], Any], exact_inputs: Any) -> None:
        super().__init__()
        self._operators, self._handle, self._counts = operators, handle, Counter[Any]()
        self._inputs = {storage_key(tensor) for tensor in tensors(exact_inputs)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._operators and (edge := edge_of(func, named := named_arguments(func, args, kwargs or {}))):
            self._counts[func] += 1
            is_input = all(storage_key(tensor) in self._inputs for tensor in tensors(named))
            try:
                return self._handle(_Call(func, named, edge, (func, self._counts[func]), is_input))
            except (BadProblem, torch.OutOfMemoryError):
                raise
            except Exception as error:
                func(*args, **(kwargs or {}))  # raises if the call itself is at fault
                raise JudgeFault(f"cannot follow {func}: {error}") from None
        return func(*args, **(kwargs or {}))


def _on_edge_by_construction(call: _Call) -> Tensor:
    """Where the operand is exactly zero, exactly equal, or as after `round` one of many exact integers."""
    operand = call.operand
    if call.edge == "comparison":
        return operand == call.named["other"]
    whole = operand == operand.trunc()
    return whole if call.edge == "whole" and whole.count_nonzero() > operand.numel() / 5 else operand == 0


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // _SAMPLE | 1].to(torch.float64, copy=True)


def _rounding(dtype: torch.dtype) -> float:
    """Three roundings."""
    return 1.5 * torch.finfo(dtype).eps


def _refuse_undefined(call: _Call) -> None:
    """What NaN or an overflow turns into differs from one conversion to another, so no result is the right one."""
    if not call.operand.is_floating_point() or call.edge == "kink":
        return
    low, high = map(float, call.operand.aminmax())
    dtype = call.named["self"].dtype if call.name == "copy_" else call.named.get("dtype")
    if dtype is None:
        defined = low <= high
    elif dtype.is_floating_point:
        defined = torch.finfo(dtype).min * 1.01 <= low <= high <= torch.finfo(dtype).max * 1.01
    else:
        defined = torch.iinfo(dtype).min - 1 < low <= high < torch.iinfo(dtype).max + 1
    if not defined:
        raise BadProblem("rounds a value that is NaN or out of range")
