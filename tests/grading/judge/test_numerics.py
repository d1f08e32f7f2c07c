import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernel.grading.judge import numerics
from rlkernel.grading.judge.numerics import Error

EXACT = Error(0.0, 0.0)


def usage(output, truth, precision="fp32", reference=EXACT):
    error = numerics.measure(output, truth, numerics.magnitude(truth))
    return error.usage(numerics.bound(reference, numerics.RMS_FLOORS[precision], full_fp32=True))


@pytest.fixture
def factors():
    return torch.randn(2, 64, 4096, generator=torch.Generator().manual_seed(0))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(-30, 30), st.floats(0, 0.1), st.sampled_from(list(numerics.RMS_FLOORS)))
def test_zeros_never_pass_at_any_scale(exponent, reference_error, precision):
    truth = torch.linspace(-1, 2, 100) * 10.0**exponent
    reference = Error(reference_error, reference_error)
    assert usage(torch.zeros(100), truth, precision, reference) > 1
    assert usage(truth * (1 + 1e-6), truth, precision, reference) < 1


def test_a_long_sequential_sum_passes(factors):
    a, b = factors
    output = torch.zeros(64, 64)
    for k in range(4096):
        output += a[:, k, None] * b[None, :, k]
    assert usage(output, (a.double() @ b.double().T).float()) < 1


def test_ten_bits_of_mantissa_pass_only_on_the_relaxed_track(factors):
    a, b = factors
    truth, output = (a.double() @ b.double().T).float(), a.half().float() @ b.half().float().T
    assert usage(output, truth, "relaxed") < 1 < usage(output, truth)


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_one_bad_element_in_a_million_is_found(value):
    truth = torch.ones(1000, 1000)
    output = truth.clone()
    output[12, 345] = value
    assert usage(output, truth, "relaxed") > 1
    words = numerics.locate(output, truth, 1.0, numerics.bound(EXACT, 2e-3, full_fp32=False))
    assert "1 of 1,000,000" in words and "[12, 345]" in words


def test_chunks_give_the_same_error_as_one_piece(factors, monkeypatch):
    whole = numerics.measure(*factors, scale=1.0)
    monkeypatch.setattr(numerics, "_CHUNK_ELEMENTS", 10_001)
    parts = numerics.measure(*factors, scale=1.0)
    assert (parts.rms, parts.worst) == pytest.approx((whole.rms, whole.worst), rel=1e-4)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.integers(-30, 30),
    st.floats(-7, -1),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.sampled_from([None, 0.0, 1e30, math.nan, math.inf]),
)
def test_the_quick_comparisons_pass_nothing_that_the_full_ones_refuse(exponent, digits, dtype, planted):
    truth, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(exponent + 30), dtype=torch.float64)
    output, truth = (truth + noise * 10**digits).mul(10.0**exponent).to(dtype), (truth * 10.0**exponent).to(dtype)
    if planted is not None:
        output[7] = planted
    scale, limit = numerics.magnitude(truth), Error(1e-3, 2e-2)
    assert scale == pytest.approx(float(truth.double().square().mean().sqrt()), rel=1e-5, abs=0)
    within = numerics.measure(output, truth, scale).usage(limit) <= 1
    quickly = numerics.is_plainly_within(output, truth, scale, limit)
    assert within or not quickly
    assert quickly or planted is not None or digits > -6 or abs(exponent) > 8
    assert numerics.official_check([output], [truth], "fp32").strict == torch.allclose(truth, output, 1e-4, 1e-4)


def test_a_denormal_truth_is_measured_where_division_by_a_number_takes_its_reciprocal():
    class AsOnGpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.div_ and isinstance(args[1], float):
                return args[0].mul_(torch.tensor(args[1]).reciprocal())
            return func(*args, **(kwargs or {}))

    truth = torch.tensor([0, 0, 3e-42, 0])
    with AsOnGpu():
        assert usage(truth.clone(), truth) == 0 and 1 < usage(torch.zeros(4), truth) < math.inf


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_small_outputs_go_to_the_host_unchanged_and_in_order(place):
    values = torch.arange(12, device=place)
    small = [values.view(3, 4).T, values[5].half(), values[:0], values > 3, values[::5], values.half().expand(2, 12)]
    large, raw = torch.ones(5000, device=place), values.view(torch.bits8)

    *outputs, number, kept, bits = numerics.as_outputs([small, "word", 2.5, large, raw], large.device)

    for output, given_tensor in zip(outputs, small, strict=True):
        torch.testing.assert_close(output, given_tensor.cpu(), rtol=0, atol=0)
    assert (number, kept is large, bits is raw) == (2.5, True, True)
    missing, written = numerics.written_outputs([None, values[:2]], large.device)
    assert (missing, written.tolist()) == (None, [0, 1])
