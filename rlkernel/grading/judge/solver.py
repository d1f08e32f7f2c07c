"""Works out what one call must give, and how far from that a kernel may be."""

import math
from dataclasses import replace
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn

from rlkernel.grading.device import programs
from rlkernel.grading.device.failures import BadProblem
from rlkernel.grading.device.gradients import forward_result
from rlkernel.grading.device.values import leaves, tensors
from rlkernel.grading.judge import margins, numerics
from rlkernel.grading.judge.edges import Edges
from rlkernel.grading.judge.expectation import Expectation, Target, in_order_of_truth, labels_of, outline_of
from rlkernel.grading.judge.inputs import Values
from rlkernel.grading.judge.kinds import ORIGINAL, TINY
from rlkernel.grading.judge.numerics import EXACT, Error
from rlkernel.grading.judge.problem import LoadedProblem
from rlkernel.grading.judge.survey import Marks, Survey
from rlkernel.grading.judge.truth import History, Truth, find_truth, run_exactly

_SMALL_OUTPUT, _SMALL_EFFECT = 64, 8  # elements: so few can be near zero by chance
_FP16_PEAK, _FP16_LEAST = 3e4, 3e-4  # what FP16 operands hold with room to spare
_LEAST_SCALE = 1e-30  # near the end of FP32's range, digits are lost to underflow
_MOST_PEAK = 1e30  # near its other end, a sound order of operations may overflow on the way
_TF32_RATIO = 5  # by which switching TF32 off lowers the error of an output that uses it
_FLOAT64_FLOOR = 1e-4  # times FP32's: far above float64's error, and under that of one rounding to FP32


class Solver:
    """For a problem at one size. Raises `BadProblem` for inputs that have no fair check."""

    def __init__(self, problem: LoadedProblem, written: Values) -> None:
        self._problem, self._place = problem, problem.device.place
        inputs, self.survey = problem.draw(written), Survey(backward=bool(problem.gradients))
        try:
            response = problem.call(problem.spare(problem.seeded), inputs, self.survey)
        except BadProblem:  # some operators, such as `torch.cond`, refuse to be watched
            response, self.survey = problem.call(problem.spare(problem.seeded), inputs), Survey.of_unknown()
        numbers = filter(numerics.is_numeric, leaves([response.result, response.written]))
        self._marks = list(map(self.survey.marks_of, numbers))
        self._edge_operators = frozenset().union(*(marks.operators for marks in self._marks))
        self._has_integers = not all(output.is_floating_point() for output in response.outputs)
        # Infinities by design, as in a mask, are there on the problem's own inputs, and without any NaN.
        peaks = [numerics.peak(output) for output in response.outputs]
        self._has_infinities = math.inf in peaks and not any(map(math.isnan, peaks))
        self._own_peaks = peaks
        self._finite_inputs = all(map(numerics.is_finite, numerics.as_outputs(tensors(inputs), self._place)))
        self._tf32: list[bool] | None = None  # for each output
        self._tame: list[tuple[float, Error]] = []  # for each output, its largest scale and error on tame values
        self._usual_scales: dict[Values, list[float]] = {}

    @property
    def uses_tf32(self) -> bool:
        return any(self._tf32 or ())

    def solve(self, history: History, inputs: list[Any], values: Values) -> tuple[Expectation, History]:
        problem, backward = self._problem, bool(self._problem.gradients)
        floor = numerics.fp32_floor(self.survey.longest_sum) * values.kind.slack
        edges, model = self._edges(values, floor), problem.spare(history.model)
        response = problem.call(model, inputs, edges.watching_reference() if edges else None)
        self._refuse_out_of_range(inputs, response.outputs, values)
        outline, layouts, outputs = outline_of(response.result), response.layouts, response.outputs
        written = [f"`{name}`" for name in (*problem.effects.inputs.values(), *problem.effects.state)]
        labels, returned = labels_of(response.result, backward) + written, len(response.returned)
        results = len(labels_of(forward_result(outline, problem.gradients), False))
        del response

        shapes = [output.shape for output in outputs]
        truth = find_truth(problem, history, inputs, shapes, edges.watching_truth if edges else None)
        if [output.shape for output in truth.outputs] != shapes:
            raise BadProblem("gives outputs whose shapes depend on rounding")
        self.refuse_undefined(truth.outputs)
        targets = self._scaled(list(map(Target.of, labels, truth.outputs)), history.model, values, returned)
        allowed = [EXACT] * len(targets)
        if edges:
            targets, allowed = margins.with_edges(problem, truth.start, inputs, targets, self._marks, edges)
        pairs = enumerate(zip(targets, outputs := in_order_of_truth(targets, outputs), strict=True))
        targets = [self._with_reference_error(*pair, is_result=index < results) for index, pair in pairs]
        before = numerics.as_outputs(problem.written(history.model, inputs), self._place)
        targets[returned:] = map(_with_before, targets[returned:], outputs[returned:], before)
        dtypes = [output.dtype for output in outputs]
        del outputs, before, pairs

        if self._tf32 is None:
            self._tf32 = self._find_tf32(history.model, inputs, targets)
        allowed = list(map(Error.at_least, allowed, self._sensitivity(truth, inputs, targets, values, floor)))
        if not values.kind.hard:
            self._note_tame(targets)
        bounds = (
            self._bound(i, target, dtypes[i], floor, values).at_least(allowed[i]) for i, target in enumerate(targets)
        )
        targets = [replace(target, bound=bound) for target, bound in zip(targets, bounds, strict=True)]
        return Expectation(inputs, outline, layouts, targets, backward), History(model, truth.exact)

    def refuse_undefined(self, outputs: list[Tensor]) -> list[float]:
        """Gives the peak of each output."""
        peaks = [numerics.peak(tensor) for tensor in outputs]
        if any(math.isnan(peak) or (peak == math.inf and not self._has_infinities) for peak in peaks):
            raise BadProblem("gives NaN or infinity")
        return peaks

    @property
    def _has_fp16_operands(self) -> bool:
        return self._problem.precision in ("relaxed", "fp16") or self.uses_tf32

    def _edges(self, values: Values, floor: float) -> Edges | None:
        if not self._edge_operators:
            return None
        return Edges(
            self._edge_operators,
            max(floor, numerics.RMS_FLOORS["relaxed"]) if self._problem.precision == "relaxed" else floor,
            refuses_overflow=values.kind is not ORIGINAL,
            hard=values.kind.hard,
            keeps_picks=self._has_integers,
            inputs_are_exact=not self._problem.effects.inputs,
        )

    def _refuse_out_of_range(self, inputs: list[Any], outputs: list[Tensor], values: Values) -> None:
        peaks = self.refuse_undefined(outputs)
        if values.kind is ORIGINAL:
            return
        if any(map(_nears_overflow, outputs, peaks, self._own_peaks)):
            raise BadProblem("gives a value near the end of FP32's range")
        varied = self._problem.varied_inputs(inputs)
        input_peaks = [numerics.peak(tensor) for tensor in varied]
        if self._finite_inputs and not all(map(math.isfinite, input_peaks)):
            raise BadProblem("gets inputs that are not finite")
        if values.kind.hard and self._has_fp16_operands:
            too_small = values.kind is TINY and any(numerics.magnitude(tensor) < _FP16_LEAST for tensor in varied)
            # A result may be large by design, as a sum is.
            limits = [_FP16_PEAK] * len(varied) + [max(_FP16_PEAK, 1000 * scale) for scale, _ in self._tame]
            pairs = zip(input_peaks + peaks, limits, strict=False)
            if too_small or any(limit < peak < math.inf for peak, limit in pairs):
                raise BadProblem("has values that FP16 operands cannot hold")

    def _scaled(self, targets: list[Target], model: nn.Module, values: Values, returned: int) -> list[Target]:
        """Raises the scale of an output that is near zero by chance, by underflow or on hard values."""
        problem = self._problem
        scales = [target.scale if target.scale != 1 or target.truth.any() else 0.0 for target in targets]
        limits = [_SMALL_OUTPUT] * returned + [_SMALL_EFFECT] * (len(targets) - returned)
        small = [i for i, t in enumerate(targets) if t.truth.is_floating_point() and t.truth.numel() < limits[i]]
        if small and values not in self._usual_scales:
            others = [problem.call(problem.spare(model), problem.draw(values)).outputs for _ in range(3)]
            alike = ([other[index] for other in others if index < len(other)] for index in range(len(targets)))
            self._usual_scales[values] = [median_low([numerics.scale_of(t)[0] for t in same] or [0]) for same in alike]
        for index in small:  # never so much that zeros would come within the bounds
            usual = self._usual_scales[values][index : index + 1]
            scales[index] = min(max([scales[index], *usual]), 100 * scales[index])
        for index, target in enumerate(targets):
            if scales[index] and (values.kind.hard or target.truth.dtype != torch.float64):
                scales[index] = max(scales[index], _LEAST_SCALE)
        if values.kind.hard:
            least = 1e-2
            if values.kind is TINY:
                least = 1e-3 if self._has_fp16_operands else values.strength * self.survey.cancels_near_zero
            for index, (tame, _) in enumerate(self._tame[: len(scales)]):
                scales[index] = max(scales[index], least * tame)
        return [replace(t, scale=s or 1.0) for t, s in zip(targets, scales, strict=True)]

    def _with_reference_error(self, target: Target, output: Tensor, *, is_result: bool) -> Target:
        error = target.error(output)
        if not math.isfinite(error.rms):
            raise BadProblem("gives NaN or infinity")
        if error.rms > numerics.NOISE and not is_result and output.is_floating_point():
            # A gradient or a running mean may be zero but for rounding, as for a bias before a normalisation.
            # It then only has to stay near zero.
            target = replace(
                target, scale=target.scale * error.rms * (1000 if error.rms > 0.5 else 1.01 / numerics.NOISE)
            )
            error = target.error(output)
        if error.rms > numerics.NOISE:
            raise BadProblem(f"gives rounding noise (it is {error.rms:.2g} times off the float64 result)")
        return replace(target, reference=error)

    def _find_tf32(self, model: nn.Module, inputs: list[Any], targets: list[Target]) -> list[bool]:
        problem = self._problem
        possible = problem.device.architecture and problem.precision not in programs.HALF_DTYPES
        if not possible or all(target.reference.rms < 1e-6 for target in targets):
            return [False] * len(targets)
        full = in_order_of_truth(targets, run_exactly(problem, History(model), inputs).outputs)
        return [
            output.shape == t.truth.shape and t.reference.rms > max(1e-6, _TF32_RATIO * t.error(output).rms)
            for t, output in zip(targets, full, strict=True)
        ]

    def _note_tame(self, targets: list[Target]) -> None:
        known = self._tame or [(0.0, EXACT)] * len(targets)
        self._tame = [(max(s, t.scale), e.at_least(t.reference)) for (s, e), t in zip(known, targets, strict=False)]

    def _sensitivity(
        self, truth: Truth, inputs: list[Any], targets: list[Target], values: Values, floor: float
    ) -> list[Error]:
        """Measured where the reference's own error may say too little: on hard values, and without float64."""
        problem, rounding = self._problem, 2.0**-21
        magnified = any(t.reference.rms > max(1e-6, 5 * e.rms) for t, (_, e) in zip(targets, self._tame, strict=False))
        if values.kind.hard and (half := programs.HALF_DTYPES.get(problem.precision)):
            rounding = torch.finfo(half).eps / 2
        elif values.kind.hard and self._has_fp16_operands:
            rounding = 2.0**-11
        needed = values.kind.hard and (magnified or problem.precision != "fp32")
        if not needed and (truth.exact or self._edge_operators):
            return [EXACT] * len(targets)
        floor = max(floor, numerics.RMS_FLOORS[problem.precision])
        return margins.sensitivity(problem, truth.start, inputs, targets, rounding, floor)

    def _bound(self, index: int, target: Target, dtype: torch.dtype, floor: float, values: Values) -> Error:
        if not dtype.is_floating_point:
            return numerics.integer_bound(target.reference)
        marks = self._marks[index] if index < len(self._marks) else Marks()
        epsilon = max(marks.epsilon, torch.finfo(dtype).eps)
        floor = max(floor, numerics.RMS_FLOORS[self._problem.precision], 2 * epsilon)
        if epsilon < torch.finfo(torch.float32).eps and torch.float64 in self._problem.sampler.dtypes:
            floor *= 1 if values.kind.hard else _FLOAT64_FLOOR
        full_fp32 = not any((self._tf32 or [])[index : index + 1]) and epsilon < 1e-6
        reference = target.reference.times(1, 3) if values.kind.hard and not full_fp32 else target.reference
        return numerics.bound(reference, floor, full_fp32=full_fp32)


def _nears_overflow(output: Tensor, peak: float, own_peak: float) -> bool:
    """Not by design, as it would be on the problem's own inputs too, or in a fill, whose value repeats."""
    is_huge = output.dtype != torch.float64 and own_peak < _MOST_PEAK < peak < math.inf
    return is_huge and int((output.abs() == peak).count_nonzero()) == 1


def _with_before(target: Target, after: Tensor, before: Tensor) -> Target:
    """A write must show, however small it is beside the bounds, if it is more than rounding."""
    if after.shape != before.shape or after.dtype != before.dtype:
        return target
    if after.is_floating_point():
        limit = 4 * torch.finfo(after.dtype).eps
        changed = all(not torch.allclose(one.to(before.dtype), before, limit, 0, True) for one in (after, target.truth))
    else:
        changed = not torch.equal(after, before) and not torch.equal(target.nearest(before), before)
    return replace(target, before=before) if changed else target
