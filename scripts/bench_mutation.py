"""How many faulty kernels the grader catches, beside KernelBench's check. docs/measurements.md has the figures.

It injects small faults into correct kernels. The `search` phase decides which of these mutants are faulty, the `grade`
phase puts them all to the grader, and `report` writes report.md. A run goes on from the results in --out. To grade
again without searching again, delete grades.jsonl there.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path

from mutation.building import Extension, Family, compiling_family
from mutation.corpus import BACKENDS, Kernel, read_kernels
from mutation.grading import grade_families
from mutation.operators import Mutant, choose_mutants
from mutation.records import Ledgers
from mutation.report import report

from rlkernel.concurrency import gather
from rlkernel.errors import MachineError, UsageError
from rlkernel.grading import GraderConfig, machine
from rlkernel.grading.build.builder import Builder
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.fork_server import ForkServer
from rlkernel.grading.sandbox.jail import require_sandbox

MUTANTS_OF_A_KERNEL = {"cpp": 48, "cuda": 20}
GPU_SEARCHES = 6  # at once: processes take turns on a card
START = time.monotonic()


def say(words: str) -> None:
    print(f"{time.monotonic() - START:4.0f} s: {words}", flush=True)


async def prepare(chosen: dict[Kernel, list[Mutant]], ledgers: Ledgers, args: argparse.Namespace) -> list[Family]:
    """Fills the build cache, and searches unless the phase is `grade`. A kernel that fails here holds up no other."""
    require_sandbox()
    backends, cores = {kernel.backend for kernel in chosen}, len(machine.cores())
    cards = machine.visible_gpus()[:1] if "cuda" in backends else [""]
    if not cards:
        raise MachineError("no NVIDIA GPU is visible: choose --backend cpp")
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    env = threads | {"CUDA_VISIBLE_DEVICES": cards[0]}
    searchers = ForkServer("mutation.search:Searcher", (args.hang_s,), env, copies=cores)
    architectures = {"cpp": None, "cuda": await card_architecture(cards[0]) if cards[0] else None}
    builder, compilers = Builder(GraderConfig(), Commands(), cores), asyncio.Semaphore(cores)
    turns = {"cpp": asyncio.Semaphore(cores), "cuda": asyncio.Semaphore(GPU_SEARCHES)}
    searched = ledgers.evidence.read()

    async def one(kernel: Kernel) -> Family | None:
        try:
            family = await compiling_family(kernel, chosen[kernel], ledgers.compilations, compilers)
            spec = await searchers.call("spec", family.candidate(0))
            build = await builder.build(spec, architectures[kernel.backend])
            if not build.library:
                raise MachineError(build.errors)
            say(f"built {kernel.name} in {build.seconds:.0f} s{'' if build.fast else ', with the stock headers'}")
            extension = Extension(spec, build, (await runtimes[kernel.backend]).read_bytes())
            variants = [variant for variant, key in enumerate(family.keys) if key not in searched]
            if variants and args.phase != "grade":
                async with turns[kernel.backend]:
                    await searchers.call("search", family, extension, variants, on_event=ledgers.evidence.append)
                say(f"searched {kernel.name}")
        except MachineError as error:
            say(f"{kernel.name} failed: {error}")
            return None
        return family

    runtimes = {backend: asyncio.create_task(builder.runtime(backend != "cpp")) for backend in backends}
    await searchers.start()
    try:
        return [family for family in await gather(map(one, chosen)) if family]
    finally:
        await searchers.close()


async def card_architecture(card: str) -> str:
    query = ("nvidia-smi", f"--id={card}", "--query-gpu=compute_cap", "--format=csv,noheader")
    output, _ = await (await asyncio.create_subprocess_exec(*query, stdout=asyncio.subprocess.PIPE)).communicate()
    return f"sm_{output.decode().strip().replace('.', '')}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    kernels = read_kernels()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("mutation-results"), help="the folder for the results")
    parser.add_argument("--phase", choices=("search", "grade", "report"), help="default: all three")
    parser.add_argument("--backend", choices=BACKENDS, help="default: both")
    parser.add_argument("--kernels", nargs="+", choices=[kernel.name for kernel in kernels], metavar="NAME")
    parser.add_argument("--sample", type=positive, help=f"mutants of each kernel; default {MUTANTS_OF_A_KERNEL}")
    parser.add_argument("--seed", type=int, default=0, help="chooses the mutants")
    parser.add_argument("--hang-s", type=positive, default=1, help="for one call in the search; doubled on a GPU")
    parser.add_argument("--timeout-s", type=positive, default=4, help="the grader's timeout_s")
    parser.add_argument("--gpu-graders", type=positive, default=2, help="that share the card at first")
    args = parser.parse_args()
    chosen = {
        kernel: choose_mutants(kernel.source, args.sample or MUTANTS_OF_A_KERNEL[kernel.backend], args.seed)
        for kernel in kernels
        if args.backend in (None, kernel.backend) and (not args.kernels or kernel.name in args.kernels)
    }
    if not chosen:
        parser.error(f"none of those kernels is on the {args.backend} back end")
    ledgers = Ledgers(args.out)
    try:
        if args.phase != "report":
            families = asyncio.run(prepare(chosen, ledgers, args))
            if args.phase != "search":
                grade_families(families, ledgers, args.timeout_s, args.gpu_graders)
            if len(families) < len(chosen):
                raise MachineError(f"{len(chosen) - len(families)} kernels failed, as shown above")
    finally:
        text = report(chosen, ledgers)
        (args.out / "report.md").write_text(text, encoding="utf-8")
        if args.phase != "search":
            print(text.partition("\n## ")[0])
        say(f"the whole report is in {args.out / 'report.md'}")


if __name__ == "__main__":
    try:
        main()
    except (MachineError, UsageError) as error:
        sys.exit(f"error: {error}")
