import asyncio

from rlkernel.grading import GraderConfig
from rlkernel.grading.build.builder import Builder
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.fork_server import ForkServer
from scripts.mutation.building import Extension, compiling_family
from scripts.mutation.corpus import Kernel
from scripts.mutation.operators import Mutant
from scripts.mutation.records import Grade, Ledgers
from scripts.mutation.report import report

KERNEL = Kernel(
    name="relu_and_count",
    backend="cpp",
    source="""\
void run(const float* x, float* seen, float* out, int count) {
  for (int i = 0; i < count; ++i) {
    out[i] = fmaxf(x[i], 0.0f);
    seen[i] += 1.0f;
  }
}
""",
    arguments="x, seen",
    inputs="torch.rand(50), torch.rand(50)",
    reference="seen += 1; return x.relu()",
    forward="out = empty(x.shape); run(x, seen, out, 50); return out",
)
# An edit, its first symptom, and whether KernelBench's check lets it through.
EDITS = [
    ("fmaxf(x[i], 0.0f)", "x[i] > 0 ? x[i] : 0", None, True),
    ("fmaxf(x[i], 0.0f)", "x[i]", "wrong result", True),
    ("fmaxf(x[i], 0.0f)", "keep_bits<8>(fmaxf(x[i], 0.0f))", "wrong result", False),
    ("seen[i] += 1.0f", "", "wrong effect", True),
    ("fmaxf(x[i], 0.0f)", "fmaxf(x[i], 0.0f) + 0.0f * x[i + 1]", "stray read", None),
    ("  }\n", "  }\n  out[count] = 0.0f;\n", "stray write", None),
    ("  }\n", "  }\n  __builtin_trap();\n", "crash", False),
    ("  }\n", "  }\n  for (volatile int spin = 1; spin;) {}\n", "hang", False),
]


async def test_the_search_names_each_kind_of_fault_and_the_report_lists_what_a_grader_missed(tmp_path):
    edits = [*EDITS, ("fmaxf", "no_such_function")]
    mutants = [Mutant("edit", KERNEL.source.replace(old, new), f"+ {new}") for old, new, *_ in edits]
    ledgers, builder = Ledgers(tmp_path), Builder(GraderConfig(), Commands(), 1)
    family = await compiling_family(KERNEL, mutants, ledgers.compilations, asyncio.Semaphore())
    assert family.mutants == mutants[:-1]
    searcher = ForkServer("scripts.mutation.search:Searcher", (2,), {"OMP_NUM_THREADS": "1"})
    await searcher.start()
    try:
        spec = await searcher.call("spec", family.candidate(0))
        extension = Extension(spec, await builder.build(spec, None), (await builder.runtime(gpu=False)).read_bytes())
        await searcher.call("search", family, extension, range(len(family.keys)), on_event=ledgers.evidence.append)
    finally:
        await searcher.close()
    original, *evidence = map(ledgers.evidence.read().get, family.keys)
    assert original.symptom is None and original.passes_kernelbench
    for found, (_, _, symptom, passes) in zip(evidence, EDITS, strict=True):
        assert found.symptom == symptom
        assert passes in (None, found.passes_kernelbench)

    for key, status in zip(family.keys, ["ok", "wrong", "ok", *["wrong"] * 6], strict=True):
        ledgers.grades.append(Grade(key=key, status=status, feedback="scripted", grader_version="2"))
    summary, missed, refused = report({KERNEL: mutants}, ledgers).split("\n## ")
    assert "| all | 9 | 1 | 0 | 1 | 7 | 6 (85.7%) |" in summary
    assert missed.startswith("Missed: 1") and "+ x[i]\n" in missed and "Input: signed" in missed
    assert "+ x[i] > 0 ? x[i] : 0" in refused and "wrong: scripted" in refused
