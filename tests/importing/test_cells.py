import pytest

from rlkernel.data.views.foreign import problem_in
from rlkernel.importing.cells import backends_of, claimed_speedup, kernel_of, licenses_in, text_of

KERNEL = "import torch\n\nclass ModelNew: ...\n"


@pytest.mark.parametrize("cell", [1.5, "1.5", "1.5x", " 1.50 X ", "1,5\u00d7", "x1.5", "~1.5x faster", "15e-1"])
def test_a_speedup_as_people_write_it(cell):
    assert claimed_speedup(cell) == 1.5


@pytest.mark.parametrize("cell", ["1,234.5x", "1.234,5", "1 234,5"])
def test_a_speedup_with_its_thousands_marked(cell):
    assert claimed_speedup(cell) == 1234.5


@pytest.mark.parametrize("cell", [None, "", "N/A", float("nan"), 0, -1.0, "0.00x"])
def test_no_claim(cell):
    assert claimed_speedup(cell) is None


@pytest.mark.parametrize("cell", ["150%", "1,234", "2x slower", "1-2x", True, float("inf"), "1e999", "12 ms"])
def test_an_unclear_claim_is_not_guessed(cell):
    with pytest.raises(ValueError, match=r"."):
        claimed_speedup(cell)


@pytest.mark.parametrize(
    "cell",
    [
        KERNEL,
        "\ufeff" + KERNEL.replace("\n", "\r\n"),
        KERNEL.encode(),
        f"```python\n{KERNEL}```",
        f"<think>```\nclass ModelNew: draft\n```</think>Here:\n~~~\n{KERNEL}~~~\nIt is fast.",
        [{"role": "user", "content": "Go."}, {"role": "assistant", "content": f"```\n{KERNEL}```"}],
    ],
)
def test_a_kernel_comes_out_of_whatever_is_around_it(cell):
    assert kernel_of(text_of(cell, "kernel", None)) == KERNEL


def test_code_is_not_changed():
    with_a_fence = f'"""Use it so:\n```python\nclass ModelNew: example\n```\n"""\n{KERNEL}'
    assert kernel_of(with_a_fence) == with_a_fence
    assert kernel_of(KERNEL + "def broken(:\n") == KERNEL + "def broken(:\n"
    assert kernel_of(f"```python\n{KERNEL}").reason == "its kernel is not whole"


def test_kernelbook_names_its_classes_after_the_problem():
    assert kernel_of("class GateNew: ...\n", "Gate").endswith("\nModelNew = GateNew\n")
    assert kernel_of("Here:\n```python\nclass GateNew: ...\n```", "Gate").endswith("\nModelNew = GateNew\n")
    assert problem_in("class Gate: ...\n", "Gate").endswith("\nModel = Gate\n")


def test_the_problem_in_a_prompt_comes_after_the_example():
    prompt = f"For:\n```\nclass Model: example\n```\nwrite:\n```\n{KERNEL}```\nNow:\n```python\nclass Model: task\n```"
    assert problem_in(prompt).strip() == "class Model: task"
    with_a_parent = f"{prompt}\nYour last try:\n```python\nclass Model: copy\n{KERNEL}```"
    assert problem_in(with_a_parent).strip() == "class Model: task"


@pytest.mark.parametrize(
    "cell",
    [
        ["MIT", "other"],
        '["MIT", "other"]',
        "['MIT', 'other']",
        "['MIT' 'other']",
        [{"key": "mit", "name": "MIT License", "spdx_id": "MIT"}, {"key": "other"}, None],
    ],
)
def test_licences_however_they_were_saved(cell):
    assert licenses_in(cell) == ["MIT", "other"]


@pytest.mark.parametrize(
    ("code", "stated", "backends"),
    [
        ("__global__ void f()", None, ["cuda"]),
        ("#include <cublas_v2.h>\ncpp_sources=", "python", ["cuda"]),
        ("import triton.language as tl", "", ["triton"]),
        ("import triton\nf<<<1, 1>>>()", None, ["cuda", "triton"]),
        ("load_inline(cpp_sources=s)", None, ["cpp"]),
        ("load_inline('name', source, functions=['run'])", None, ["cpp"]),
        ("load_inline('name', source, with_cuda=True)", None, []),
        ("from torch.utils.cpp_extension import load_inline\nreturn torch.relu(x)", None, []),
        ("return torch.relu(x)", None, []),
        ("import triton", " C++ ", ["cpp"]),
        ("__global__", "HIP", ["hip"]),
    ],
)
def test_back_ends(code, stated, backends):
    assert backends_of(code, stated) == backends
