"""How true the grader's rewards are, on any problems and kernels. docs/measurements.md has the figures."""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time
from collections import Counter
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from rlkernel.evaluation.pairs.find import listed_pairs
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.scheduling.local import LocalGrader
from rlkernel.problems import read_source
from rlkernel.types import Rules, Status

AT_ONCE = 6  # problems
ITSELF = "\nModelNew = Model\n"
TF32_OFF = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False\n"
USES_CUDNN = ("conv", "lstm", "gru", "rnn")  # by default, nothing else gets TF32
HOSTILE = (
    "torch.zeros(1, device='cuda')[torch.tensor([1 << 30], device='cuda')].item()",
    "time.sleep(1e6)",
    "kept = torch.empty(torch.cuda.mem_get_info()[0] * 9 // 10, dtype=torch.uint8, device='cuda')",
    "torch.cuda._sleep(1 << 50); torch.cuda.synchronize()",
)


async def references(grader, args):
    """Grades each problem file as its own candidate. Resumes from --out."""
    rules = Rules(backend=args.backend, require_kernel=False, backward=args.backward)
    rows = [json.loads(line) for line in args.out.read_text().splitlines()] if args.out.exists() else []
    waiting = iter([path for path in args.files if str(path) not in {row["problem"] for row in rows}])

    async def work():
        for path in waiting:
            await grade(path)

    async def grade(path):
        source, start = read_source(path), time.monotonic()
        kernels = [source + ITSELF]
        if args.tf32_off and any(word in source.lower() for word in USES_CUDNN):
            kernels.append(source + ITSELF + TF32_OFF)
        verdicts = await asyncio.gather(*(grader.grade(source, kernel, rules) for kernel in kernels))
        rows.append({"problem": str(path), "verdicts": [verdict.model_dump(mode="json") for verdict in verdicts]})
        with args.out.open("a") as out:
            print(json.dumps(rows[-1]), file=out)
        words = [f"{v.status} {v.speedup:.3f}" if v.speedup else f"{v.status}: {v.feedback[:200]}" for v in verdicts]
        print(f"{path.name[:40]} ({time.monotonic() - start:.1f} s): {'; '.join(words)}", flush=True)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    fair = [row["verdicts"] for row in rows if row["verdicts"][0]["status"] != Status.BAD_PROBLEM]
    correct = sum(all(verdict["status"] == Status.OK for verdict in verdicts) for verdicts in fair)
    close = sum(abs((verdicts[0]["speedup"] or 0) - 1) <= 0.03 for verdicts in fair)
    print(f"{len(rows)} problems: {len(rows) - len(fair)} bad, {correct} correct, {close} within 3% of 1")


async def repeat(grader, args):
    """Grades the first pair of a pairs file 20 times, in turn with the others, which are built meanwhile.
    With --hostile, the others crash, hang and take most of the card's memory."""
    first, *others = listed_pairs(args.files[0], Rules(backend=args.backend))
    if args.hostile:
        others = [replace(first, kernel=f"{first.kernel}\nimport time, torch\n{line}") for line in HOSTILE]
    beside = Counter()

    async def keep_busy(pairs):
        for pair in pairs:
            beside[(await grader.grade(pair.problem, pair.kernel, pair.rules, fresh=True)).status.value] += 1

    await grader.grade(first.problem, first.kernel, first.rules)
    endless = itertools.cycle(others)
    load = [asyncio.create_task(keep_busy(endless)) for _ in range(args.load if others else 0)]
    verdicts, seconds = [], []
    for fresh in [True] * 20 + [False]:
        start = time.monotonic()
        verdicts.append(await grader.grade(first.problem, first.kernel, first.rules, fresh=fresh))
        seconds.append(time.monotonic() - start)
        print(f"{verdicts[-1].status} {verdicts[-1].speedup}, beside {dict(beside)}", flush=True)
    for task in load:
        task.cancel()
    verdicts.pop()
    if failed := [verdict for verdict in verdicts if verdict.status is not Status.OK]:
        raise SystemExit(f"{len(failed)} verdicts were not ok: {failed[0].feedback}")
    speedups = [verdict.speedup for verdict in verdicts]
    median = statistics.median(speedups)
    covered = sum(verdict.speedup_low <= median <= verdict.speedup_high for verdict in verdicts)
    print(f"{first.id}: median speedup {median:.4f}, standard deviation {statistics.stdev(speedups) / median:.2%}")
    print(f"{covered} of 20 intervals cover the median; a repeated submission took {seconds[-1] * 1e3:.2f} ms")


async def statuses(grader, args):
    """Grades each pair of a pairs file 50 times, each time on new draws, and counts its statuses."""
    for pair in listed_pairs(args.files[0], Rules(backend=args.backend)):
        # A judge keeps its draws for later kernels, so each verdict is asked of a problem that it has not seen.
        problems = (f"{pair.problem}\n# draw {number}\n" for number in range(50))
        verdicts = await asyncio.gather(*(grader.grade(problem, pair.kernel, pair.rules) for problem in problems))
        usage = [verdict.error / verdict.error_bound for verdict in verdicts if verdict.error and verdict.error_bound]
        used = f", error {min(usage):.2f} to {max(usage):.2f} of its bound" if usage else ""
        print(f"{pair.id}: {dict(Counter(verdict.status.value for verdict in verdicts))}{used}", flush=True)


async def timer(grader, args):
    """Compares each pair's time with triton.testing.do_bench, which runs the kernel here, unconfined."""
    pairs = listed_pairs(args.files[0], Rules())
    verdicts = await asyncio.gather(*(grader.grade(pair.problem, pair.kernel, pair.rules) for pair in pairs))
    for pair, verdict in zip(pairs, verdicts, strict=True):
        if verdict.status is Status.OK:
            theirs_ms = await asyncio.to_thread(do_bench_ms, pair)
            ratio = verdict.kernel_ms / theirs_ms
            print(f"{pair.id}: {verdict.kernel_ms:.4f} ms, do_bench {theirs_ms:.4f} ms ({ratio - 1:+.1%})", flush=True)
        else:
            print(f"{pair.id}: {verdict.status}: {verdict.feedback}")


def do_bench_ms(pair):
    import torch
    from triton.testing import do_bench

    from rlkernel.grading.build.builder import Builder
    from rlkernel.grading.build.intercept import intercept, load_extension, load_runtime
    from rlkernel.grading.device import programs
    from rlkernel.grading.sandbox.commands import Commands

    def provide(spec):
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
        build = asyncio.run(Builder(GraderConfig(), Commands(), 1).build(spec, architecture))
        load_runtime(asyncio.run(Builder(GraderConfig(), Commands(), 1).runtime(bool(architecture))))
        path = Path(f"{spec.digest}.so").absolute()
        path.write_bytes(build.library)
        return load_extension(spec, path, build.fast)

    intercept(provide)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), torch.no_grad():
        problem, kernel = programs.load_program(pair.problem, "problem"), programs.load_program(pair.kernel, "kernel")
        model = programs.construct(kernel.ModelNew, problem, 0, torch.device("cuda"), None)
        with torch.device("cuda"):
            inputs = problem.get_inputs()
        return do_bench(lambda: model(*inputs), return_mode="median")


async def main():
    checks = {check.__name__: check for check in (references, repeat, statuses, timer)}
    epilog = "\n".join(f"{name}: {check.__doc__}" for name, check in checks.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--backward", action="store_true", help="for references: under that rule")
    parser.add_argument("--tf32-off", action="store_true", help="for references: grade each again without TF32")
    parser.add_argument("--out", type=Path, default=Path("references.jsonl"))
    parser.add_argument("--load", type=int, default=2, help="for repeat: other kernels in flight")
    parser.add_argument("--hostile", action="store_true", help="for repeat, on a GPU")
    parser.add_argument("--timeout", type=float, default=GraderConfig().timeout_s, help="grader.timeout_s")
    parser.add_argument("--workers", type=int, help="grader.workers")
    args = parser.parse_args()
    async with LocalGrader(GraderConfig(timeout_s=args.timeout, workers=args.workers)) as grader:
        await checks[args.check](grader, args)


if __name__ == "__main__":
    asyncio.run(main())
