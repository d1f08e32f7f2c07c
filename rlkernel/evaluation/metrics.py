"""fast_p, pass@k and mean speedup. Every problem weighs the same, and intervals resample problems."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlkernel.types import Record

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)  # KernelBench's
RESAMPLES = 10_000
_TAIL = 0.025
_KS = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256)
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Sample:
    """One independent try at a problem."""

    correct: bool
    speedup: float | None = None

    def beats(self, p: float) -> bool:
        """Strictly. A correct kernel that was not timed beats only 0."""
        return self.correct and (p <= 0 or (self.speedup or 0.0) > p)


Samples = Sequence[Sample]  # of one problem. With none, it counts as failed.


class Estimate(Record):
    """With its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Difference(Estimate):
    """The first policy's rate less the second's, or for speedups their ratio, on the problems that both have."""

    first: float | None = None
    second: float | None = None
    better: int = 0  # problems on which the first does better
    worse: int = 0
    p_value: float = 1.0  # of a two-sided sign test on those


def fast_p(problems: Sequence[Samples], p: float, k: int = 1) -> float:
    """The chance that one of `k` samples is correct and over `p` times as fast as the baseline."""
    return statistics.fmean(_chance(samples, p, k) for samples in problems) if problems else 0.0


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of Chen et al. (2021). With fewer than `k` samples, the missing ones have failed."""
    samples = max(samples, k)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def measure(problems: Sequence[Samples]) -> dict[str, Estimate]:
    """Every metric, by name."""
    found = {name: _share([rate(samples) for samples in problems]) for name, rate in _rates(problems).items()}
    logs = [log for samples in problems if (log := _log_speedup(samples)) is not None]
    return found | {"geomean_speedup": _geometric_mean(logs)}


def compare(first: Sequence[Samples], second: Sequence[Samples]) -> dict[str, Difference]:
    """Both hold the same problems in the same order. Speedups are compared where both have a correct kernel."""
    found = {}
    for name, rate in _rates([*first, *second]).items():
        ours, theirs = list(map(rate, first)), list(map(rate, second))
        gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
        found[name] = _difference(_share(gaps, least=-1), _share(ours).value, _share(theirs).value, gaps)
    logs = zip(map(_log_speedup, first), map(_log_speedup, second), strict=True)
    both = [(a, b) for a, b in logs if a is not None and b is not None]
    sides = [_geometric_mean([pair[side] for pair in both]).value for side in (0, 1)]
    gaps = [a - b for a, b in both]
    return found | {"geomean_speedup": _difference(_geometric_mean(gaps), sides[0], sides[1], gaps)}


def _rates(problems: Sequence[Samples]) -> dict[str, Callable[[Samples], float]]:
    fewest = min((len(samples) for samples in problems if samples), default=1)
    ks = sorted({k for k in _KS if k < fewest} | {fewest})
    settings = {"correct": (0.0, 1)} | {f"fast_{p:g}": (p, 1) for p in THRESHOLDS}
    settings |= {f"pass@{k}": (0.0, k) for k in ks} | {f"fast_1@{k}": (1.0, k) for k in ks[1:]}
    return {name: lambda samples, p=p, k=k: _chance(samples, p, k) for name, (p, k) in settings.items()}  # type: ignore[misc]


def _chance(samples: Samples, p: float, k: int) -> float:
    return pass_at_k(len(samples), sum(sample.beats(p) for sample in samples), k)


def _log_speedup(samples: Samples) -> float | None:
    logs = [math.log(sample.speedup) for sample in samples if sample.correct and sample.speedup]
    return statistics.fmean(logs) if logs else None


def _share(values: Sequence[float], least: float = 0) -> Estimate:
    """The mean of values between `least` and 1."""
    if not values:
        return Estimate()
    mean = statistics.fmean(values)
    if min(values) < max(values):
        low, high = _bootstrap(values)
        return Estimate(value=mean, low=low, high=high)
    # Resampling equal values would claim certainty. This share could differ and go unseen (Clopper-Pearson).
    unseen = 1 - _TAIL ** (1 / len(values))
    return Estimate(value=mean, low=mean - unseen * (mean - least), high=mean + unseen * (1 - mean))


def _geometric_mean(logs: Sequence[float]) -> Estimate:
    if len(logs) < 2:
        return Estimate(value=math.exp(logs[0]) if logs else None)
    low, high = _bootstrap(logs)
    return Estimate(value=math.exp(statistics.fmean(logs)), low=math.exp(low), high=math.exp(high))


def _bootstrap(values: Sequence[float]) -> tuple[float, float]:
    """The percentile interval of the mean. It is seeded, and does not depend on the values' order."""
    distinct, counts = np.unique(values, return_counts=True)
    random, at_once = np.random.default_rng(0), max(1, _CELLS_AT_ONCE // len(distinct))
    sums = [
        random.multinomial(len(values), counts / len(values), min(at_once, RESAMPLES - done)) @ distinct
        for done in range(0, RESAMPLES, at_once)
    ]
    low, high = np.quantile(np.concatenate(sums) / len(values), [_TAIL, 1 - _TAIL])
    return float(low), float(high)


def _difference(gap: Estimate, first: float | None, second: float | None, gaps: Sequence[float]) -> Difference:
    better, worse = sum(gap > 1e-12 for gap in gaps), sum(gap < -1e-12 for gap in gaps)
    ways, tail = 1, 0
    for count in range(min(better, worse) + 1):
        tail, ways = tail + ways, ways * (better + worse - count) // (count + 1)
    p_value = min(1.0, 2 * tail / 2 ** (better + worse))
    return Difference(**vars(gap), first=first, second=second, better=better, worse=worse, p_value=p_value)
