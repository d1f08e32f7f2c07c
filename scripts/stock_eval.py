"""Grades one CUDA kernel without rlkernel, the usual way: stock `load_inline`, `allclose`, CUDA events.

It is the baseline of bench_throughput.py, and a second opinion on a winner. The kernel runs unconfined.
"""

import argparse
import json
import runpy
import statistics

import torch

DRAWS, WARM_UPS, TIMED_CALLS = 5, 3, 100


def on_gpu(values):
    return [value.cuda() if isinstance(value, torch.Tensor) else value for value in values]


def construct(model_class, problem):
    torch.manual_seed(42)
    arguments = on_gpu(problem["get_init_inputs"]())
    torch.manual_seed(42)
    return model_class(*arguments).cuda()


def median_ms(model, inputs):
    ballast = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(WARM_UPS + TIMED_CALLS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ballast.zero_()
        start.record()
        model(*inputs)
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[WARM_UPS:])


def relative_error(output, truth):
    return float((output.double() - truth).norm() / truth.norm())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem")
    parser.add_argument("kernel")
    parser.add_argument("--build-only", action="store_true", help="fill TORCH_EXTENSIONS_DIR, and stop")
    parser.add_argument("--always-time", action="store_true", help="even if allclose fails; adds errors from float64")
    parser.add_argument("--compile", action="store_true", help="also time the reference under torch.compile")
    args = parser.parse_args()
    problem = runpy.run_path(args.problem)
    kernel = runpy.run_path(args.kernel, init_globals=problem)
    if args.build_only:
        return
    reference, candidate = construct(problem["Model"], problem), construct(kernel["ModelNew"], problem)
    result = {"allclose": True}
    for seed in range(DRAWS):
        torch.manual_seed(seed)
        inputs = on_gpu(problem["get_inputs"]())
        expected, output = reference(*inputs), candidate(*inputs)
        tolerance = 1e-2 if expected.itemsize < 4 else 1e-4
        result["allclose"] &= expected.shape == output.shape and torch.allclose(expected, output, tolerance, tolerance)
    if result["allclose"] or args.always_time:
        result["relative_error"] = relative_error(output, expected.double())
        result |= {"kernel_ms": median_ms(candidate, inputs), "baseline_ms": median_ms(reference, inputs)}
        if args.compile:
            result["compiled_ms"] = median_ms(torch.compile(reference), inputs)
    if args.always_time:
        truth = reference.double()(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs))
        result |= {"kernel_error": relative_error(output, truth), "baseline_error": relative_error(expected, truth)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
