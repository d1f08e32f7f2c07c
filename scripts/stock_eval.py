"""Grades one GPU kernel without rlkernel, the usual way: stock `load_inline`, `allclose`, CUDA events.

It is the baseline of bench_throughput.py, and a second opinion on a winner. The kernel runs unconfined.
It prints a line of JSON for each size and kind of inputs.
"""

import argparse
import copy
import inspect
import json
import runpy
import statistics

import torch

DRAWS, WARM_UPS, TIMED_CALLS = 5, 3, 100


def on_gpu(values):
    return [value.cuda() if isinstance(value, torch.Tensor) else value for value in values]


def is_real(value):
    return torch.is_tensor(value) and value.is_floating_point()


def construct(model_class, problem):
    torch.manual_seed(42)
    arguments = on_gpu(problem["get_init_inputs"]())
    torch.manual_seed(42)
    model = model_class(*arguments).cuda()
    return model.eval() if problem.get("MODE") == "eval" else model


def draw(problem, sizes, args, heavy):
    with torch.device("cuda" if args.draw_on_gpu else "cpu"):
        inputs = on_gpu(problem["get_inputs"](**sizes))
    names = list(inspect.signature(problem["Model"].forward).parameters)[1:]
    for name, value in zip(names, inputs, strict=False):
        if heavy and is_real(value) and name not in problem.get("KEEP_AS_WRITTEN", ()):
            value.mul_(torch.empty_like(value).log_normal_(0, 1))
    return [value.requires_grad_(args.backward) if is_real(value) else value for value in inputs]


def caller(model, backward):
    """A function that gives the outputs, and then any gradients. Those of the outputs are the same on every call."""
    upstream, weights = {}, list(model.parameters())

    def call(*inputs):
        outputs = model(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        if not backward:
            return outputs
        if (shape := outputs[0].shape) not in upstream:
            torch.manual_seed(0)
            upstream[shape] = [torch.randn(one.shape, device="cuda").bfloat16().to(one.dtype) for one in outputs]
        return [*outputs, *torch.autograd.grad(outputs, [*filter(is_real, inputs), *weights], upstream[shape])]

    return call


def median_ms(call, inputs):
    ballast = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(WARM_UPS + TIMED_CALLS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ballast.zero_()
        start.record()
        call(*inputs)
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[WARM_UPS:])


@torch.no_grad()
def relative_error(outputs, truths):
    pairs = zip(outputs, truths, strict=True)
    return max(float((output.double() - truth).norm() / truth.double().norm()) for output, truth in pairs)


def is_close(expected, output):
    tolerance = 1e-2 if expected.itemsize < 4 else 1e-4
    return expected.shape == output.shape and torch.allclose(expected, output, tolerance, tolerance)


def evaluate(problem, kernel, args):
    model, new = construct(problem["Model"], problem), construct(kernel["ModelNew"], problem)
    if args.always_time:  # a winner need not draw its first weights as the reference does
        new.load_state_dict(model.state_dict(), strict=False)
    reference, candidate = caller(model, args.backward), caller(new, args.backward)
    compiled = args.compile and caller(torch.compile(model, dynamic=False), args.backward)
    exact = args.always_time and caller(copy.deepcopy(model).double(), args.backward)
    for sizes in problem.get("WORKLOADS", [{}]):
        for heavy in (False, True)[: 1 + args.heavy]:
            result = {"sizes": sizes, "inputs": "heavy-tailed" if heavy else "as written", "allclose": True}
            for seed in range(DRAWS):
                torch.manual_seed(seed)
                inputs = draw(problem, sizes, args, heavy)
                expected, outputs = reference(*inputs), candidate(*inputs)
                result["allclose"] &= len(expected) == len(outputs) and all(map(is_close, expected, outputs))
            if result["allclose"] or args.always_time:
                result["relative_error"] = relative_error(outputs, expected)
                result |= {"kernel_ms": median_ms(candidate, inputs), "baseline_ms": median_ms(reference, inputs)}
                if compiled:
                    result["compiled_ms"] = median_ms(compiled, inputs)
            if exact:
                truths = exact(*(value.double() if is_real(value) else value for value in inputs))
                result["kernel_error"] = relative_error(outputs, truths)
                result["baseline_error"] = relative_error(expected, truths)
            print(json.dumps(result), flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem")
    parser.add_argument("kernel")
    parser.add_argument("--build-only", action="store_true", help="fill TORCH_EXTENSIONS_DIR, and stop")
    parser.add_argument("--always-time", action="store_true", help="even if allclose fails; adds errors from float64")
    parser.add_argument("--compile", action="store_true", help="also time the reference under torch.compile")
    parser.add_argument("--heavy", action="store_true", help="also with each input value times a log-normal draw")
    parser.add_argument("--backward", action="store_true", help="check and time the gradients too")
    parser.add_argument("--draw-on-gpu", action="store_true", help="which is far quicker for large inputs")
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.set_grad_enabled(args.backward)
    problem = runpy.run_path(args.problem)
    kernel = runpy.run_path(args.kernel, init_globals=problem, run_name="kernel")
    if not args.build_only:
        evaluate(problem, kernel, args)


if __name__ == "__main__":
    main()
