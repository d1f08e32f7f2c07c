"""The expected values are worked out from the definitions, in the comments."""

import itertools
import random

import pytest

from rlkernel.evaluation.metrics import Sample, compare, fast_p, measure, pass_at_k

FAILED = Sample(False)


def ok(speedup):
    return Sample(True, speedup)


def solved(count, total):
    return [[ok(2.0)]] * count + [[FAILED]] * (total - count)


def values(problems):
    return {name: estimate.value for name, estimate in measure(problems).items()}


def test_one_sample_for_each_problem():
    # Of six problems four are correct. The wrong one's speed is ignored, and the one with no kernel still counts.
    problems = [[ok(0.5)], [ok(1.0)], [ok(2.0)], [ok(16.0)], [Sample(False, 9.0)], []]
    assert values(problems) == pytest.approx(
        {
            **dict.fromkeys(["correct", "fast_0", "pass@1"], 4 / 6),
            **dict.fromkeys(["fast_0.5", "fast_0.8"], 3 / 6),
            **dict.fromkeys(["fast_1", "fast_1.5"], 2 / 6),
            "fast_2": 1 / 6,
            "geomean_speedup": 2.0,  # the fourth root of 0.5 x 1 x 2 x 16
        }
    )
    assert fast_p(problems, 1) == pytest.approx(2 / 6)


def test_several_samples_for_each_problem():
    found = values([[ok(4.0), ok(1.0), FAILED, FAILED], [ok(0.125), FAILED, FAILED, FAILED], [FAILED] * 4])
    assert found["correct"] == found["pass@1"] == pytest.approx((2 / 4 + 1 / 4) / 3)
    assert found["pass@2"] == pytest.approx((5 / 6 + 3 / 6) / 3)  # of the 6 pairs, 5 and 3 hold a correct kernel
    assert found["pass@4"] == pytest.approx(2 / 3)
    assert found["fast_1"] == pytest.approx(1 / 4 / 3)
    assert found["fast_1@2"] == pytest.approx(3 / 6 / 3)
    assert found["geomean_speedup"] == pytest.approx(0.5)  # the problems have 2 and 1/8
    assert "pass@5" not in found


@pytest.mark.parametrize("samples", range(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(samples):
    for passed, k in itertools.product(range(samples + 1), range(1, samples + 1)):
        subsets = list(itertools.combinations(range(samples), k))
        assert pass_at_k(samples, passed, k) == pytest.approx(sum(min(s) < passed for s in subsets) / len(subsets))


def test_an_untimed_kernel_is_correct_but_not_fast():
    found = values([[Sample(True)]])
    assert (found["fast_0"], found["fast_0.5"], found["geomean_speedup"]) == (1, 0, None)


def test_the_interval_is_that_of_a_binomial():
    found = measure(solved(50, 250))["correct"]  # 0.2 +- 1.96 x sqrt(0.2 x 0.8 / 250)
    assert (found.low, found.high) == pytest.approx((0.1504, 0.2496), abs=0.005)


def test_repeating_each_sample_does_not_narrow_the_interval():
    assert measure([samples * 50 for samples in solved(5, 20)])["correct"] == measure(solved(5, 20))["correct"]


def test_none_or_all_correct_is_not_certain():
    none, every = measure(solved(0, 50))["correct"], measure(solved(50, 50))["correct"]
    assert (none.low, none.high) == pytest.approx((0, 0.0711), abs=1e-4)  # (1 - 0.0711)^50 = 0.025
    assert (every.low, every.high) == pytest.approx((0.9289, 1), abs=1e-4)


def test_intervals_cover_the_true_rate():
    draw, covered = random.Random(0), 0
    for _ in range(100):
        chances = [draw.betavariate(0.3, 0.7) for _ in range(60)]  # of mean 0.3, and alike within a problem
        found = measure([[Sample(draw.random() < chance) for _ in range(3)] for chance in chances])["correct"]
        covered += found.low <= 0.3 <= found.high
    assert 88 <= covered <= 99


def test_a_paired_comparison():
    first = [[ok(4.0)]] * 2 + [[ok(1.0)]] * 7 + [[FAILED]]
    second = [[ok(1.0)], [ok(4.0)]] + [[FAILED]] * 7 + [[ok(1.0)]]
    found = compare(first, second)
    correct, speed = found["correct"], found["geomean_speedup"]
    assert (correct.first, correct.second, correct.value) == pytest.approx((0.9, 0.3, 0.6))
    assert (correct.better, correct.worse, correct.p_value) == (7, 1, 2 * (1 + 8) / 256)
    assert (speed.first, speed.second, speed.value) == pytest.approx((4, 2, 2))  # on the two that both solve


def test_pairing_finds_a_gain_that_separate_intervals_hide():
    first, second = solved(58, 100), solved(50, 100)
    assert measure(first)["correct"].low < measure(second)["correct"].high
    assert compare(first, second)["correct"].low > 0


def test_a_policy_does_not_differ_from_itself():
    same = compare(solved(5, 20), solved(5, 20))["correct"]
    assert (same.value, same.p_value) == (0, 1)
    assert same.low == -same.high < 0
