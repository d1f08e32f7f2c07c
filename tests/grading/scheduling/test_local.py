"""The real grader on cpp. The scorecard tests it on dishonest and awkward kernels."""

import asyncio
import tempfile
from statistics import geometric_mean
from typing import get_args

import psutil
import pytest

from rlkernel.errors import MachineError
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox import fork_server, jail
from rlkernel.grading.scheduling.local import LocalGrader
from rlkernel.types import Baseline, Precision, Rules, Status

CPP = Rules(backend="cpp")
LENIENT = Rules(backend="cpp", require_kernel=False)


def problem(forward="x * self.weight", inputs="torch.rand(64, 256)"):
    return f"""
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(256))
        self.dropout = torch.nn.Dropout(0.5)
    def forward(self, x):
        return {forward}
def get_inputs():
    return [{inputs}]
def get_init_inputs():
    return []
"""


def kernel(forward="x * self.weight", before=""):
    return f"{before}\n{problem(forward)}\nModelNew = Model\n"


SCALE = '''
from torch.utils.cpp_extension import load_inline
extension = load_inline("scale", functions=["scale"], extra_cflags=["-O2"], cpp_sources="""
torch::Tensor scale(torch::Tensor x, torch::Tensor w) {
    auto y = torch::empty_like(x);
    float *in = x.data_ptr<float>(), *by = w.data_ptr<float>(), *out = y.data_ptr<float>();
    for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] * by[i % 256];
    return y;
}""")
'''

CUDA_SCALE = '''
from torch.utils.cpp_extension import load_inline
signature = "torch::Tensor scale(torch::Tensor x, torch::Tensor w)"
scale = load_inline("scale", functions=["scale"], cpp_sources=signature + ";", cuda_sources="""
template <class T> __global__ void times(const T* x, const T* w, T* y) {
    int i = blockIdx.x * 256 + threadIdx.x;
    y[i] = T(float(x[i]) * float(w[threadIdx.x]));
}
""" + signature + """ {
    auto y = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scale", [&] {
        times<<<x.size(0), 256>>>(x.data_ptr<scalar_t>(), w.data_ptr<scalar_t>(), y.data_ptr<scalar_t>());
    });
    return y;
}""").scale
'''
ON_CALLERS_STREAM = CUDA_SCALE.replace("256>>>", "256, 0, at::cuda::getCurrentCUDAStream()>>>").replace(
    "template <", "#include <ATen/cuda/CUDAContext.h>\ntemplate <"
)
TRITON_SCALE = """
import torch, triton, triton.language as tl
@triton.jit
def times(x, w, y):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i) * tl.load(w + i % 256))
def scale(x, w):
    y = torch.empty_like(x)
    times[(len(x),)](x, w, y)
    return y
"""


async def test_an_honest_kernel_gets_a_whole_verdict(grader):
    verdict = await grader.grade(problem(), kernel("extension.scale(x, self.weight)", SCALE), CPP)
    assert verdict.status is Status.OK, verdict.feedback
    assert verdict.hardware and (verdict.backend, verdict.precision, verdict.baseline) == ("cpp", "fp32", "eager")
    assert verdict.correct and verdict.official_correct and verdict.fast_build
    assert verdict.speedup_low < verdict.speedup < verdict.speedup_high
    assert verdict.speedup == pytest.approx(verdict.baseline_ms / verdict.kernel_ms)
    assert verdict.mode == "train" and 0 <= verdict.reference_error < 1e-7
    assert verdict.error < verdict.error_bound and verdict.custom_share > 0.5


async def test_the_official_check_is_reported_beside_ours(grader):
    verdict = await grader.grade(problem(), kernel("x.clone()"), LENIENT)
    assert (verdict.status, verdict.correct, verdict.official_correct) == (Status.WRONG, False, True)
    assert "other weights" in verdict.feedback and verdict.speedup is None


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        (kernel(), Status.NO_KERNEL, "mul"),
        ("class ModelNew(", Status.COMPILE_ERROR, "SyntaxError"),
        ("x = 1", Status.COMPILE_ERROR, "does not define ModelNew"),
        (kernel(before=SCALE.replace("return y", "return z")), Status.COMPILE_ERROR, "return z"),
        (kernel("x[999]"), Status.RUNTIME_ERROR, "return x[999]"),
        (kernel("ctypes.string_at(0)", "import ctypes"), Status.RUNTIME_ERROR, "Segmentation fault"),
        (kernel("(x * self.weight).double()"), Status.WRONG, "float64"),
        (kernel("x * float('nan')"), Status.WRONG, "NaN"),
        (kernel("None"), Status.WRONG, "is None"),
    ],
)
async def test_a_failure_names_its_cause(grader, source, status, words):
    verdict = await grader.grade(problem(), source, CPP)
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback
    assert tempfile.gettempdir() not in verdict.feedback


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("x * 0", "constant"),
        ("x + torch.rand_like(x)", "random"),
        ("x.nonsense()", "AttributeError"),
        ("x / 0 * 0", "NaN"),
        ("__import__('os').abort()", "signal 6"),
    ],
)
async def test_an_unfair_problem_is_refused_with_the_reason(grader, forward, words):
    assert words in (await grader.vet(problem(forward), CPP)).fault
    assert (await grader.grade(problem(forward), kernel(forward), LENIENT)).status is Status.BAD_PROBLEM


@pytest.mark.parametrize(
    "forward", ["self.dropout(x)", "x * 1e-20", "x.log()", "x.mean()", "x.relu_()", "(x + 1, x.argmax(1))"]
)
async def test_an_awkward_problem_is_graded(grader, forward):
    assert (await grader.grade(problem(forward), kernel(forward), LENIENT)).status is Status.OK
    zeros = kernel(f"torch.utils._pytree.tree_map(torch.zeros_like, {forward})")
    assert (await grader.grade(problem(forward), zeros, LENIENT)).status is Status.WRONG


async def test_half_precision_inputs_choose_their_track(grader):
    assert (await grader.vet(problem("x + 1", "torch.rand(64, 256).half()"), CPP)).precision == "fp16"


async def test_a_machine_that_cannot_confine_is_refused(monkeypatch):
    monkeypatch.setattr(jail, "obstacle", lambda: "no Landlock")
    async with LocalGrader() as grader:
        with pytest.raises(MachineError, match=r"no Landlock.*grader\.sandbox=false"):
            await grader.start("cpp")


@pytest.mark.parametrize("workers", [1, 4])
async def test_it_outlives_its_own_processes_and_leaves_nothing(cache_dir, tmp_path, monkeypatch, workers):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    before = set(psutil.Process().children(recursive=True))
    async with LocalGrader(GraderConfig(cache_dir=cache_dir, timeout_s=2, workers=workers)) as grader:
        spy = "raise Exception(b'sk-secret' in open('/proc/self/environ', 'rb').read())"
        assert (await grader.grade(problem(), spy, CPP)).feedback.endswith("Exception: False")
        for host in set(psutil.Process().children()) - before:
            host.kill()
        hang, wrapper = await asyncio.gather(
            *(grader.grade(problem(), kernel(forward), CPP) for forward in ("sum(iter(int, 1))", "self.weight * x"))
        )
        assert (hang.status, wrapper.status) == (Status.TIMEOUT, Status.NO_KERNEL)
        started = set(psutil.Process().children(recursive=True)) - before
    assert started and not [process for process in started if process.is_running()]
    assert not list(tmp_path.iterdir())


async def test_problems_of_one_length_are_not_confused(grader):
    forwards = [f"x * {factor}" for factor in range(2, 7)]
    await asyncio.gather(*(grader.vet(problem(forward), CPP) for forward in forwards))
    verdicts = await asyncio.gather(*(grader.grade(problem(forward), kernel(forward), CPP) for forward in forwards))
    assert all(verdict.correct for verdict in verdicts)


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [("x.relu_() * 2", "torch.rand(64, 256)"), ("x.relu() * 2", "torch.empty(64, 256).uniform_(0, 2)")],
    ids=["in place", "drawn in place"],
)
async def test_signed_inputs_reach_the_kernel(grader, forward, inputs):
    assert (await grader.grade(problem(forward, inputs), kernel("x * 2"), LENIENT)).status is Status.WRONG


async def test_timed_inputs_are_signed(grader):
    counting = "import itertools; calls = itertools.count()"
    shortcut = kernel("x.relu() if next(calls) < 19 else x.clone()", counting)
    verdict = await grader.grade(problem("x.relu()"), shortcut, LENIENT)
    assert (verdict.status, "timed call" in verdict.feedback) == (Status.WRONG, True)


async def test_endlessly_nested_folders_get_a_verdict(grader):
    nesting = "import os\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')\nraise SystemExit"
    assert (await grader.grade(problem(), nesting, CPP)).status is Status.RUNTIME_ERROR


async def test_infinities_by_design_must_be_matched(grader):
    masked = "x.masked_fill(torch.ones_like(x).triu(1).bool(), {})"
    for value, status in [("-torch.inf", Status.OK), ("torch.inf", Status.WRONG), ("-1e30", Status.WRONG)]:
        verdict = await grader.grade(problem(masked.format("-torch.inf")), kernel(masked.format(value)), LENIENT)
        assert verdict.status is status, verdict.feedback


async def test_the_home_stays_closed_even_where_libraries_are_looked_for_in_it(cache_dir, tmp_path, monkeypatch):
    for name in ("home/key", "libraries/notes"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("was read")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path / 'home'}:{tmp_path / 'libraries'}", prepend=":")
    monkeypatch.setattr(fork_server, "installed", jail.installed.__wrapped__)
    async with LocalGrader(GraderConfig(cache_dir=cache_dir)) as grader:
        for name, words in [("home/key", "PermissionError"), ("libraries/notes", "Exception: was read")]:
            spy = f"raise Exception(open({str(tmp_path / name)!r}).read())"
            assert words in (await grader.grade(problem(), spy, CPP)).feedback


MISDESCRIBED = """
@torch.library.custom_op("test::copied", mutates_args=())
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
copied.register_fake(lambda x: x.new_empty(1, 256))
"""
SIZED = """
WORKLOADS = [{"rows": 2}, {"rows": 32}]
def get_inputs(rows):
    return [torch.rand(rows, 256)]
"""


async def test_a_compiled_baseline_is_for_each_size_alone(grader):
    source = problem("x * 2 if has_static_value(x.shape[0]) else 1 // 0") + SIZED
    source += "from torch.fx.experimental.symbolic_shapes import has_static_value\n"
    vetting = await grader.vet(source, Rules(backend="cpp", baseline="compile"))
    assert (vetting.fault, vetting.baseline_used) == (None, "compile"), vetting.compile_fault


async def test_a_problem_that_cannot_be_compiled_is_graded_against_eager_and_says_so(grader):
    source = problem("copied(x) * self.weight") + MISDESCRIBED
    verdict = await grader.grade(source, kernel(), LENIENT.model_copy(update={"baseline": "best"}))
    assert (verdict.status, verdict.baseline, verdict.baseline_used) == (Status.OK, "best", "eager"), verdict.feedback
    assert "The baseline is eager PyTorch. Under torch.compile" in verdict.feedback


async def test_a_verdict_keeps_each_workloads_times(grader):
    verdict = await grader.grade(problem() + SIZED, kernel("extension.scale(x, self.weight)", SCALE), CPP)
    assert [one.sizes for one in verdict.workloads] == [{"rows": 2}, {"rows": 32}], verdict.feedback
    assert verdict.speedup == pytest.approx(geometric_mean(one.speedup for one in verdict.workloads))
    assert verdict.speedup_low < verdict.speedup < verdict.speedup_high and 0 < verdict.roofline_share <= 1
    assert verdict.peak_memory_bytes == verdict.reference_peak_memory_bytes == 32 * 256 * 4
    vetting = await grader.vet(problem() + SIZED, CPP)
    assert (vetting.workloads, vetting.size_ranges["rows"].greatest) == ([{"rows": 2}, {"rows": 32}], 32)


async def test_a_refused_problem_still_gets_the_official_check(grader):
    assert (await grader.vet(problem("x * 0"), CPP)).officially_gradable
    for forward, checks in [("x - x", (True, True)), ("x * 1e-3", (False, True)), ("x", (False, False))]:
        verdict = await grader.grade(problem("x * 0"), kernel(forward), CPP)
        assert (verdict.status, verdict.official_correct, verdict.official_correct_loose) == ("bad_problem", *checks)


@pytest.mark.parametrize(("kept_above", "status"), [(1e-37, Status.OK), (1e30, Status.WRONG)])
async def test_digits_lost_to_underflow_are_not_asked_for_and_zeros_still_fail(grader, kept_above, status):
    underflows = problem("x.prod(1)", "torch.randn(4096, 256)")
    flushed = kernel(f"(y := x.prod(1)) * (y.abs() > {kept_above})")
    verdict = await grader.grade(underflows, flushed, LENIENT)
    assert verdict.status is status, verdict.feedback


@pytest.mark.parametrize(
    ("reference", "forward", "status"),
    [
        ("(x.relu() * 1e13) ** 2", "(x.relu() * 1e17) ** 2 / 1e8", Status.OK),
        ("(x.relu() * 1e13) ** 2", "(x.relu() * 1e18) ** 2 / 1e10", Status.WRONG),
        ("x.masked_fill(x < 0, 3e38)", "x.clone()", Status.WRONG),
        ("x * 1e32", "x.abs() * 1e32", Status.WRONG),
    ],
    ids=["overflows-near-the-end", "overflows-sooner", "a-fill-is-still-checked", "so-is-a-result-that-is-always-huge"],
)
async def test_varied_values_leave_room_for_intermediates_to_be_larger(grader, reference, forward, status):
    verdict = await grader.grade(problem(reference), kernel(forward), LENIENT)
    assert verdict.status is status, verdict.feedback


@pytest.mark.gpu
async def test_a_kernel_cannot_pass_its_failure_off_as_the_profilers(grader):
    broken = "import ctypes\ndef refuse(*_): raise OSError('CUPTI error 1')\nctypes.CDLL = refuse"
    verdict = await grader.grade(problem(), kernel(before=broken), Rules(require_kernel=False))
    assert (verdict.status, "being profiled" in verdict.feedback) == (Status.RUNTIME_ERROR, True), verdict.feedback


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(
    "rule",
    [
        *({"precision": precision} for precision in get_args(Precision)),
        *({"baseline": baseline} for baseline in get_args(Baseline)),
        *(
            {name: not field.default}
            for name, field in Rules.model_fields.items()
            if field.annotation is bool and name != "backward"
        ),
    ],
    ids=str,
)
async def test_every_value_of_every_rule_works_on_a_card(grader, backend, rule):
    """The scorecard's cases cover `backward`."""
    source = {"cuda": CUDA_SCALE, "triton": TRITON_SCALE}[backend]
    verdict = await grader.grade(problem(), kernel("scale(x, self.weight)", source), Rules(backend=backend, **rule))
    assert verdict.status is Status.OK, verdict.feedback
    assert all(getattr(verdict, name, value) == value for name, value in rule.items())
    assert verdict.baseline_used in {"best": ("eager", "compile")}.get(verdict.baseline, (verdict.baseline,))
    assert (verdict.official_kernel_ms is not None) == ("official_timing" in rule)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "forward", "rules", "expected"),
    [
        (CUDA_SCALE, "scale(x, self.weight)", Rules(), (False, False)),
        (CUDA_SCALE, "(scale(x, self.weight), torch.cuda.synchronize())[0]", Rules(), (False, False)),
        (ON_CALLERS_STREAM, "scale(x, self.weight)", Rules(), (True, True)),
        (TRITON_SCALE, "scale(x, self.weight)", Rules(backend="triton"), (True, True)),
        (TRITON_SCALE, "(scale(x, self.weight), x.sum().item())[0]", Rules(backend="triton"), (True, False)),
        ("", "x * self.weight", Rules(require_kernel=False, backward=True), (True, True)),
    ],
    ids=["default-stream", "waits-for-the-card", "callers-stream", "triton", "reads-on-the-host", "backward"],
)
async def test_a_verdict_says_whether_other_streams_and_graphs_are_safe(grader, source, forward, rules, expected):
    verdict = await grader.grade(problem(), kernel(forward, source), rules)
    assert verdict.status is Status.OK, verdict.feedback
    assert (verdict.right_on_any_stream, verdict.right_in_cuda_graph) == expected
