"""Kernels an hour on one device from a cold cache, and where the device's time goes.

JOB is a file for `rlkernel grade pairs=`, or a folder of recorded replies to bundled problems, such as datasets/rl-job.
The stock pipeline runs its kernels unconfined.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rlkernel.evaluation.pairs.find import listed_pairs
from rlkernel.grading.machine import cores
from rlkernel.problems.bundled import load_bundled
from rlkernel.search.replies import extract_kernel
from rlkernel.types import Rules

STOCK_LIMIT_SECONDS = 600
OFF_THE_DEVICE = ("build", "wait")


def recorded_pairs(replies, folder):
    """Each BACKEND.jsonl is a batch's output, whose ids begin with a problem's hash. Only kernels are graded."""
    lines = []
    for file in sorted(replies.glob("*.jsonl")):
        problems = {problem.hash[:12]: problem for problem in load_bundled(None, file.stem)}
        for result in map(json.loads, file.read_bytes().splitlines()):
            problem = problems[result["custom_id"][:12]]
            if kernel := extract_kernel(result["response"]["body"]["choices"][0]["message"]["content"]):
                line = {"problem": f"{problem.hash}.py", "kernel": f"{file.stem}-{result['custom_id']}.py"}
                (folder / line["problem"]).write_text(problem.source)
                (folder / line["kernel"]).write_text(kernel)
                lines.append(line | {"backend": file.stem})
    (folder / "pairs.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "pairs.jsonl"


def grade(name, listing, *keys, clone=Path(__file__).parents[1]):
    """Prints the rate of that clone's rlkernel, and returns it with the verdicts by id."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.jsonl")
        keys = [f"pairs={listing.resolve()}", f"out={out}", f"grader.cache_dir={folder}/cache", "output=json", *keys]
        path = os.pathsep.join(filter(None, [str(clone.resolve()), os.environ.get("PYTHONPATH")]))
        env, start = os.environ | {"PYTHONPATH": path}, time.monotonic()
        command = [sys.executable, "-m", "rlkernel", "grade", *keys]
        summary = json.loads(subprocess.run(command, cwd=clone, env=env, stdout=subprocess.PIPE, check=True).stdout)
        seconds = time.monotonic() - start
        verdicts = {line["id"]: line for line in map(json.loads, out.read_bytes().splitlines())}
    rate, stages = 3600 * len(verdicts) / seconds, summary["stage_seconds"]
    print(f"{name}: {rate:,.0f} an hour, {len(verdicts)} in {seconds:.0f} s; {summary['statuses']}")
    for stage, spent in sorted(stages.items(), key=lambda pair: (pair[0] in OFF_THE_DEVICE, -pair[1])):
        print(
            f"  {stage:<10}{spent:8.1f} s  {'off the device' if stage in OFF_THE_DEVICE else f'{spent / seconds:.0%}'}"
        )
    print(f"  The device was timing for {stages.get('time', 0) / seconds:.0%} of the run.", flush=True)
    return rate, verdicts


def agreement(ours, theirs):
    """The ids whose statuses differ; and for each kernel that both timed, whether its two intervals overlap."""
    both = [(ours[name], theirs[name]) for name in ours]
    timed = [pair for pair in both if all(verdict["speedup"] for verdict in pair)]
    overlap = [max(one["speedup_low"] for one in two) <= min(one["speedup_high"] for one in two) for two in timed]
    return [first["id"] for first, second in both if first["status"] != second["status"]], overlap


def stock(pairs, folder):
    def evaluate(index, *flags):
        pair, script = pairs[index], Path(__file__).with_name("stock_eval.py")
        env = os.environ | {"TORCH_EXTENSIONS_DIR": str(folder / f"stock{index}")}
        with suppress(subprocess.TimeoutExpired):
            command = [sys.executable, script, pair.problem_path, pair.kernel_path, *flags]
            return subprocess.run(command, env=env, capture_output=True, timeout=STOCK_LIMIT_SECONDS).returncode == 0

    start = time.monotonic()
    with ThreadPoolExecutor(len(cores())) as pool:
        built = list(pool.map(lambda index: evaluate(index, "--build-only"), range(len(pairs))))
    print(f"stock: {sum(map(bool, built))} built in {time.monotonic() - start:.0f} s", flush=True)
    ran = [evaluate(index) for index, succeeded in enumerate(built) if succeeded]
    if not any(ran):
        print("stock: no kernel ran, so there is no rate. The stock pipeline needs a GPU.")
        return None
    seconds = time.monotonic() - start
    print(
        f"stock: {3600 * len(pairs) / seconds:,.0f} an hour, {len(pairs)} in {seconds:.0f} s; {sum(map(bool, ran))} ran"
    )
    return 3600 * len(pairs) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("keys", nargs="*", help="for `rlkernel grade`, such as grader.workers=2")
    parser.add_argument("--sample", type=int, default=32, help="kernels for the stock pipeline; 0 leaves it out")
    parser.add_argument("--seed", type=int, default=0, help="of that sample")
    parser.add_argument("--alone", action="store_true", help="also grade one at a time, and compare the verdicts")
    parser.add_argument("--against", type=Path, help="also grade with the rlkernel in this clone, and its defaults")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        listing = recorded_pairs(args.job, Path(folder)) if args.job.is_dir() else args.job
        pairs = listed_pairs(listing, Rules())
        one_card = ["grader.gpus=[0]"] * any(pair.rules.backend != "cpp" for pair in pairs)
        rate, verdicts = grade("rlkernel", listing, *one_card, *args.keys)
        others = {}
        if args.alone:
            others["one at a time"], alone = grade("one at a time", listing, *one_card, *args.keys, "grader.workers=1")
            differ, overlap = agreement(verdicts, alone)
            print(f"{len(differ)} statuses differ {differ}; {sum(overlap)} of {len(overlap)} speedups agree")
        if args.against:
            others[str(args.against)], _ = grade(str(args.against), listing, *one_card, clone=args.against)
        if args.sample:
            others["stock"] = stock(random.Random(args.seed).sample(pairs, min(args.sample, len(pairs))), Path(folder))
    for name, theirs in others.items():
        if theirs:
            print(f"{rate / theirs:.2f} times the rate of {name}, on {len(cores())} cores")


if __name__ == "__main__":
    main()
