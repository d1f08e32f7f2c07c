"""The slim headers and the runtime behave as PyTorch's own."""

import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(scope="module")
async def api(specify, compiled):
    source = (Path(__file__).parent / "host_api.cpp").read_text()
    return await compiled(specify(source, extra_cflags=["-fopenmp"]))


@pytest.fixture
def x():
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_dispatches_on_the_element_type(api, x, dtype):
    x = x.to(dtype)
    torch.testing.assert_close(api.axpy(x, x, 2), 3 * x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: (x.t(), x), RuntimeError, "x must be contiguous"),
        (lambda x: (x, x[0]), RuntimeError, "shapes [2, 4] and [4] differ on cpu"),
        (lambda x: (x, x.half()), TypeError, "float is not Half: 1.5 1"),
        (lambda x: (x[:0], x[:0]), RuntimeError, "Expected x.numel() > 0 to be true, but got false."),
        (lambda x: (x.int(), x.int()), NotImplementedError, "\"axpy\" not implemented for 'Int'"),
        (lambda x: (x, None), TypeError, "axpy(): incompatible function arguments."),
    ],
)
def test_checks_raise_pytorchs_errors(api, x, change, error, message):
    with pytest.raises(error) as caught:
        api.axpy(*change(x), 1.0)
    assert str(caught.value).startswith(message)


def test_accessors_follow_strides_and_check_the_tensor(api, x):
    assert api.total(x.t()[1:]) == pytest.approx(x[:, 1:].sum().item())
    with pytest.raises(RuntimeError, match="expected scalar type Float but found Double"):
        api.total(x.double())
    with pytest.raises(RuntimeError, match="expected 2 dims but tensor has 1"):
        api.total(x[0])


def test_parallel_loops_use_pytorchs_threads(api, x, two_threads):
    assert api.workers(5) == [0, 0, 0, 1, 1]
    assert api.total(x) == pytest.approx(x.sum().item())
    x[1, 0] = float("nan")
    with pytest.raises(ValueError, match="row 1 is not a number"):
        api.total(x)


def test_factories_honour_their_options(api, x):
    made = api.factories(x)
    expected = [
        *(torch.zeros(2, 5), torch.ones(2, 2, dtype=torch.int32), torch.tensor(2.5, dtype=torch.float64)),
        *(torch.tensor([0, 2, 4]), torch.zeros(2, 4).half(), torch.full((2,), 7.0), torch.zeros(1, 2, 3, 4)),
        *(torch.ones(1, 2, 3, 4).contiguous(memory_format=torch.channels_last), torch.ones(3)),
    ]
    torch.testing.assert_close(made, expected, check_stride=True)
    assert [tensor.requires_grad for tensor in made] == [False] * 8 + [True]


def test_operators_give_what_python_gives(api, x):
    w = x.flip(1)
    changed = 2 * x[[1, 1]]
    changed[1, 0] = 10
    expected = [
        *(*x.max(1), x @ w.t(), changed, (1 - x / 2 + -x * x) * (x > 0), x.mean((0, 1), keepdim=True)),
        *(torch.cat([x, w]).t().reshape(-1)[1:9:2], F.gelu(F.linear(x, w), approximate="tanh").double()),
        *(x[:, 2:].sum(-1), F.conv1d(x[None], w.view(1, 2, -1), padding=2), x.clamp(max=0.25)),
    ]
    torch.testing.assert_close(api.operators(x, w), expected)


def test_a_dispatch_mode_sees_operators_and_may_refuse_them(api, x):
    class NoConvolution(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            if "convolution" in seen[-1]:
                raise LookupError("refused")
            return operator(*args, **kwargs or {})

    seen = []
    with NoConvolution(), pytest.raises(LookupError, match="refused"):
        api.operators(x, x)
    assert {"aten.mm.out", "aten.max.dim", "aten.gelu.default", "aten.empty.memory_format"} <= set(seen)


def test_named_and_default_arguments(api, x):
    weight = torch.nn.Parameter(x.clone())
    torch.testing.assert_close(api.shift(weight), 2 * x)
    torch.testing.assert_close(api.shift(x, x, negate=True, scale=3), -4 * x)
    assert not api.shift(weight, None).requires_grad
    assert torch.is_grad_enabled()
    for args, kwargs in [((), {}), ((x,), {"x": x}), ((x,), {"other": 1}), ((x, x, 1, True, 5), {}), ((x, 1.0), {})]:
        with pytest.raises(TypeError, match="incompatible function arguments"):
            api.shift(*args, **kwargs)


def test_strings_lists_and_tuples_cross_both_ways(api):
    tensors = (torch.full((2, 3), 1.5), torch.ones(4))
    assert api.describe("é", torch.Size([5, 6]), tensors, [1, 2]) == ("é[5, 6]Float42", 3, 1.5, None, None)


def test_numbers_convert_as_in_pybind11(api):
    assert [api.kind(1), api.kind(1.0), api.kind(2**40)] == ["whole", "real", "real"]
    assert api.narrow(True, torch.tensor(2)) == 3
    for args in [(1.0, 1), (200, 1), (1, -1), ("1", 1), (None, 1)]:
        with pytest.raises(TypeError):
            api.narrow(*args)


def test_tensors_keep_their_identity_and_are_not_leaked(api):
    tensor = torch.ones(2, 4)
    assert api.same(tensor) is tensor
    results = [*api.operators(tensor, tensor), tensor]
    references = [weakref.ref(result.untyped_storage()) for result in results]
    del tensor, results
    assert not any(reference() is not None for reference in references)


def test_a_blob_shares_its_memory(api):
    x = torch.zeros(2, 4).add_(7).add_(1)
    corner = api.borrowed(x)
    assert (corner.tolist(), corner.data_ptr(), corner.is_inference()) == ([8, 2], x.data_ptr(), True)


def test_cpp_exceptions_reach_python(api):
    with pytest.raises(RuntimeError, match="gave up"):
        api.give_up()
