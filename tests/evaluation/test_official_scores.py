"""The official columns, through loopback servers. A scripted kernel states how far it is off, and its official time."""

import csv
import json
import re
import shutil

import pytest

from rlkernel.cli.main import main
from rlkernel.evaluation.kernelbench import write_templates
from rlkernel.evaluation.scores import Metrics, score_run
from rlkernel.search.config import SearchConfig
from rlkernel.search.prompts import Brief, Prompter, Target
from rlkernel.types import Attempt, Rules, Status
from tests.fake_openai import FakeOpenAI
from tests.scripted import ScriptedGrader, kernel, rows_of

CHECKS = ("ours", "official", "official_loose")
PROMPTS = """
[shared]
few_shot_example_arch = "example.py"
[backends.cuda]
one_shot_new_arch = "example.py"
[precision.fp32]
[templates.common]
example_intro_one_shot = ""
example_entry_template = ""
arch_block = "Speed up {ref_arch_src}"
[options.one_shot]
components = ["arch_block"]
"""


def written(outcome, off=0.0, ms=1.0):
    return kernel(outcome, f"off {off} ms {ms}")


class OfficialGrader(ScriptedGrader):
    """It refuses a noisy problem, which KernelBench's check still applies to. The official baseline takes 6 ms."""

    refuses = gradable = True

    async def vet(self, problem, rules):
        vetting = await super().vet(problem, rules)
        refusal = {"fault": "its output is rounding noise", "officially_gradable": self.gradable}
        return vetting.model_copy(update=refusal if "noisy" in problem and self.refuses else {})

    async def grade(self, problem, kernel, rules, *, fresh=False):
        verdict = await super().grade(problem, kernel, rules, fresh=fresh)
        if verdict.status in (Status.COMPILE_ERROR, Status.INFRA_ERROR):
            return verdict
        off, ms = map(float, re.search(r"off (\S+) ms (\S+)", kernel).groups())
        found = {"official_correct": off < 1e-4, "official_correct_loose": off < 1e-2}
        if rules.official_timing and off < 1e-2:
            found |= {"official_kernel_ms": ms, "official_baseline_ms": 6.0}
        if "noisy" in problem and self.refuses:
            found |= {"status": Status.BAD_PROBLEM, "feedback": "rounding noise", "correct": False, "speedup": None}
        return verdict.model_copy(update=found)


class Setup:
    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.grader = folder, capsys, OfficialGrader()
        self.answers, self.prompts = {}, {}

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def problems(self, **answers):
        """The keys for these problems, and for a model that gives each its kernels in turn."""
        self.answers, self.prompts = answers, {name: [] for name in answers}
        for name in answers:
            self.write(f"problems/{name}.py", f"# problem {name}\nclass Model: ...\n")
        policy = ["policy=openai", f"policy.base_url={self.model.url}", "policy.model=scripted"]
        return ["problems=folder", f"problems.path={self.folder / 'problems'}", *policy]

    def protocol(self):
        self.write("clone/prompts/prompts.toml", PROMPTS)
        self.write("clone/prompts/example.py", "")
        return ["protocol=kernelbench", f"kernelbench={self.folder / 'clone'}"]

    def reply(self, request):
        prompt = request["messages"][-1]["content"]
        name = re.search(r"# problem (\w+)", prompt)[1]
        self.prompts[name].append(prompt)
        return f"```python\n{self.answers[name][len(self.prompts[name]) - 1]}```"

    def run(self, *keys, command="evaluate", name="run"):
        code = main([command, f"run_dir={self.folder / name}", f"grader.url={self.url}", *keys])
        self.out, error = self.capsys.readouterr()
        assert code == 0, error
        path = self.folder / name / "metrics.json"
        return Metrics.model_validate_json(path.read_text()) if path.exists() else None


@pytest.fixture
def setup(tmp_path, capsys):
    setup = Setup(tmp_path, capsys)
    with FakeOpenAI(setup.reply, strict=False) as setup.model, setup.grader.served() as setup.url:
        yield setup


def by_check(scores, name):
    return pytest.approx([getattr(scores, check)[name].value for check in CHECKS])


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_six_of_the_old_examples_seven_problems_have_a_kernel_that_kernelbench_accepts(old_example):
    overall = score_run(old_example)[0].overall
    assert (overall.ours["correct"].value, overall.official["correct"].value) == (1, pytest.approx(6 / 7))


def test_grader_version_1_has_no_loose_check(old_example, tmp_path, capsys):
    run = shutil.copytree(old_example, tmp_path / "run")
    assert main(["evaluate", f"run_dir={run}", f"compare={old_example}"]) == 0
    assert re.search(r"correct +100\.0% \(.*\) +85\.7% \(.*\) +not measured", capsys.readouterr().out)
    stored = json.loads((run / "metrics.json").read_text())
    assert stored["overall"].pop("official_loose") is stored["comparison"].pop("official_loose") is None
    assert Metrics.model_validate(stored).overall.official_loose is None  # as it was stored before there was one
    for name in "metrics.csv", "comparison.csv":
        assert {row["check"] for row in table(run / name)} == {"ours", "official"}
    assert {row["official_loose_correct"] for row in table(run / "problems.csv")} == {""}


def test_each_check_has_its_own_best_kernel(setup):
    keys = setup.problems(a=[written(8, off=1), written(4, off=1e-3), written(2), written(1)])
    metrics = setup.run(*keys, "search=refine", "search.rounds=4", "search.ideas=1", "search.variants=1")
    assert by_check(metrics.overall, "geomean_speedup") == [8, 2, 4]
    (row,) = table(setup.folder / "run/problems.csv")
    assert (row["official_best_speedup"], row["official_loose_best_speedup"]) == ("2.0", "4.0")


def test_both_tolerances_have_intervals_and_are_compared(setup):
    setup.run(*setup.problems(a=[written("wrong", off=1)], b=[written("compile_error")]), name="weak")
    keys = setup.problems(a=[written("wrong", off=1e-3)], b=[written(2)])
    metrics = setup.run(*keys, f"compare={setup.folder / 'weak'}")
    assert by_check(metrics.overall, "correct") == [0.5, 0.5, 1]
    assert by_check(metrics.comparison, "correct") == [0.5, 0.5, 1]
    assert metrics.overall.official_loose["correct"].low == pytest.approx(0.025**0.5)
    assert re.search(r"official, 1e-2\s+correct +100\.0% +0\.0% +\+100\.0", setup.out)
    for name in "metrics.csv", "comparison.csv":
        assert {row["check"] for row in table(setup.folder / "run" / name)} == set(CHECKS)


def test_a_refused_problem_counts_in_the_official_columns_alone(setup):
    keys = [*setup.problems(noisy=[written(2), written(2, off=1e-3)], constant=[]), "samples=2"]
    metrics = setup.run(*keys)
    assert by_check(metrics.overall, "correct") == [0, 1 / 4, 2 / 4]
    assert metrics.complete and set(metrics.bad_problems) == {"noisy", "constant"}
    assert [row.reward for row in rows_of(setup.folder / "run")] == [None, None]
    assert setup.run(*keys) == metrics and setup.grader.counts["graded"] == len(setup.model.calls) == 2
    assert setup.run(command="regrade") == metrics and setup.grader.counts["fresh"] == 2

    setup.grader.refuses = False
    assert by_check(setup.run(*keys).overall, "correct") == [2 / 4, 1 / 4, 2 / 4]


def test_a_collection_spends_nothing_on_it(setup):
    setup.run(*setup.problems(noisy=[]), command="collect")
    assert not setup.model.calls and not setup.grader.counts["graded"]


@pytest.mark.parametrize("source", ["policy", "files"])
def test_a_resume_gets_the_official_results_that_are_missing(setup, source):
    keys = setup.problems(noisy=[written(2)])
    if source == "files":
        setup.write("noisy.py", written(2))
        keys = [*keys[:2], f"kernels={setup.folder / 'noisy.py'}"]
    setup.grader.gradable = False
    assert by_check(setup.run(*keys).overall, "correct") == [0, 0, 0]
    setup.grader.gradable, setup.grader.override = True, lambda code: "infra_error"
    assert not setup.run(*keys).complete
    setup.grader.override = None
    metrics = setup.run(*keys)
    assert metrics.complete and by_check(metrics.overall, "correct") == [0, 1, 1]
    graded = {"policy": 2, "files": 3}[source]  # a file is sent to the grader before its problem is first refused
    assert setup.run(*keys) == metrics and setup.grader.counts["graded"] == graded


def test_the_protocol_with_several_turns(setup):
    turns = [written("compile_error"), written(9, off=1e-3, ms=1), written("wrong", ms=2), written(1, ms=3)]
    noisy = [written(1, ms=ms) for ms in (6, 2, 4, 5)]
    keys = [*setup.problems(a=turns, noisy=noisy), *setup.protocol()]
    setup.run(*keys, "search.rounds=2")
    metrics = setup.run(*keys, "search.rounds=4")
    assert metrics.complete and by_check(metrics.overall, "geomean_speedup") == [9, 3, 18**0.5]
    assert [(len(call.request["messages"]), call.request["temperature"]) for call in setup.model.calls] == [(1, 0)] * 8

    first, *later = setup.prompts["a"]
    assert first == "Speed up # problem a\nclass Model: ..."
    told = ["scripted feedback on compile_error", "did not give the same outputs", "It took 2 ms."]
    for prompt, code, words in zip(later, turns, told, strict=False):
        assert prompt.startswith(first) and code in prompt and words in prompt and prompt.count("# verdict") == 1
    assert noisy[2] in setup.prompts["noisy"][3] and "rounding noise" not in str(setup.prompts)

    folder = setup.folder / "run/kernelbench"
    assert [path.read_text().strip() for path in sorted(folder.glob("*.py"))] == [turns[2].strip(), noisy[1].strip()]
    again = setup.run(*keys[:2], f"kernels={folder}", "protocol=kernelbench", name="again")
    assert again.overall.official == metrics.overall.official


def test_every_turn_is_taken_though_none_gains(setup):
    setup.run(*setup.problems(a=[written(2)] * 8), *setup.protocol(), "search=refine", "search.rounds=8")
    assert len(setup.model.calls) == 8


def test_several_chains_are_not_decoded_greedily(setup):
    setup.run(*setup.problems(a=[written(2)] * 4), *setup.protocol(), "search.rounds=2", "search.variants=2")
    assert ["temperature" in call.request for call in setup.model.calls] == [False] * 4


async def test_real_verdicts_on_a_refused_problem_and_what_a_later_turn_hears_of_them(grader, tmp_path):
    def model(name, result):
        return f"import torch\nclass {name}(torch.nn.Module):\n    def forward(self, x):\n        return {result}\n"

    problem = model("Model", "torch.softmax(x.sum(1, keepdim=True), 1)")
    problem += "def get_inputs():\n    return [torch.rand(64, 256)]\ndef get_init_inputs():\n    return []\n"
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/prompts.toml").write_text(PROMPTS)
    (tmp_path / "prompts/example.py").touch()
    write_templates(tmp_path, Rules(), tmp_path)
    prompter, rules = Prompter(SearchConfig(templates=tmp_path)), Rules(backend="cpp", official_timing=True)
    for result, passes, words in [
        ("torch.ones(64, 1)", (True, True), "It took"),
        ("torch.ones(64, 1) + 2e-3", (False, True), "did not give the same outputs"),
        ("missing(x)", (False, False), "NameError"),
    ]:
        verdict = await grader.grade(problem, code := model("ModelNew", result), rules)
        assert (verdict.status, verdict.official_correct, verdict.official_correct_loose) == ("bad_problem", *passes)
        parent = Attempt("id", "hash", 1, "one_shot", "group", code=code, verdict=verdict)
        (message,) = prompter.kernel(Brief(problem, Target(rules), parent), None)
        assert words in message["content"] and "constant" not in message["content"]
