"""fast_p, as a curve and as a table."""

import statistics
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rlkernel.evaluation.metrics import THRESHOLDS, Estimate, Sample, Samples, fast_p

MAX_CURVE_STEPS = 400


def search_scores(bests: Sequence[float | None]) -> dict[str, Any]:
    """A search gets one try at a problem: its best kernel."""
    problems = [[Sample(best is not None, best)] for best in bests]
    solved = [best for best in bests if best]
    metrics = {f"fast_{p:g}": Estimate(value=fast_p(problems, p)) for p in THRESHOLDS}
    metrics["geomean_speedup"] = Estimate(value=statistics.geometric_mean(solved) if solved else None)
    return {"basis": "each problem's best kernel", "metrics": metrics, "curve": fast_p_curve(problems)}


def fast_p_curve(problems: Sequence[Samples]) -> list[tuple[float, float]]:
    """`fast_p` at 0 and wherever it drops, in one pass. A curve of very many steps keeps an even choice of them."""
    timed = sorted(
        (sample.speedup, 1 / len(samples) / len(problems))
        for samples in problems
        for sample in samples
        if sample.correct and sample.speedup
    )
    speedups = [speedup for speedup, _ in timed]
    above = list(accumulate((weight for _, weight in reversed(timed)), initial=0.0))[::-1]
    steps = sorted(set(speedups), reverse=True)
    steps = steps[:: len(steps) // MAX_CURVE_STEPS + 1]
    return [(p, above[bisect_right(speedups, p)]) for p in (0.0, *reversed(steps))]
