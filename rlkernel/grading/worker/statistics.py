"""From timed batches to a speedup and its interval. docs/grading.md gives the reasons."""

import math
from dataclasses import dataclass, field
from statistics import median, stdev

from rlkernel.grading.scheduling.verdicts import DRIFT, Timing

# Student's t at 97.5%, by degrees of freedom. Between rows, the one above errs on the wide side.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
_MEDIAN_EFFICIENCY = math.sqrt(math.pi / 2)  # a median varies this much more than a mean
_DRIFT_MS = 2e-4  # beside `DRIFT`
_ROBUST_BATCHES, _OUTLIER_DEVIATIONS = 5, 6  # in median absolute deviations
_LEAST_MS = 1e-4


@dataclass
class Samples:
    """The median of each batch, for a kernel and for the baseline that ran right after it."""

    kernel_ms: list[float] = field(default_factory=list)
    baseline_ms: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.kernel_ms)

    def add(self, kernel_ms: list[float], baseline_ms: list[float]) -> None:
        self.kernel_ms.append(max(median(kernel_ms), _LEAST_MS))
        self.baseline_ms.append(max(median(baseline_ms), _LEAST_MS))

    def sampling_margin(self) -> float:
        """Needs two batches."""
        ratios = [math.log(b / k) for b, k in zip(self.baseline_ms, self.kernel_ms, strict=True)]
        if len(ratios) >= _ROBUST_BATCHES:  # a disturbed batch does not move a median, so must not widen its interval
            middle = median(ratios)
            reach = _OUTLIER_DEVIATIONS * median(abs(ratio - middle) for ratio in ratios) + DRIFT
            ratios = [min(max(ratio, middle - reach), middle + reach) for ratio in ratios]
        t = _T[max(degrees for degrees in _T if degrees < len(ratios))]
        return t * _MEDIAN_EFFICIENCY * stdev(ratios) / math.sqrt(len(ratios))

    def drift_margin(self) -> float:
        """The part of the margin that no further batch can narrow."""
        return DRIFT + _DRIFT_MS / min(median(self.kernel_ms), median(self.baseline_ms))

    def timing(self) -> Timing:
        margin = min(math.hypot(self.sampling_margin(), self.drift_margin()), 10.0)
        return Timing(median(self.kernel_ms), median(self.baseline_ms), margin)
