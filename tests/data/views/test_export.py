"""The policy and the grader here are scripted, so that the right rows are known."""

import asyncio
import re
import sys
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest

from rlkernel.cli.main import main
from rlkernel.data.views import ExportConfig, NothingToExport, export
from rlkernel.data.views.catalogue import VIEWS
from rlkernel.errors import UsageError
from rlkernel.journal.writer import write_journal
from rlkernel.search.replies import extract_ideas, extract_kernel
from rlkernel.training.rewards import compute_score
from rlkernel.types import Status
from tests import collected
from tests.agent_runs import played, submit
from tests.regraded import half_regraded, regraded
from tests.scripted import ScriptedGrader, ScriptedPolicy, fenced, place, rows_of, search
from tests.tiny_model import STRIPPING, tiny_tokenizer

TREE = {
    "r1-g1-k1": 2,
    "r1-g1-k2": "wrong",
    "r1-g2-k1": 1,
    "r1-g2-k2": 1.02,
    "r2-g1-k1": 4,  # groups 1 to 3 grow from r1-g1-k1
    "r2-g1-k2": 2.05,
    "r2-g2-k1": "infra_error",
    "r2-g2-k2": 3,
    "r2-g3-k1": "wrapper",
    "r2-g4-k1": 1.5,  # repairs r1-g3-k1
}


@pytest.fixture(scope="module")
async def tree(tmp_path_factory):
    def script(prompt):
        name = place(prompt.id)
        if prompt.purpose == "kernel":
            return {"text": fenced(TREE.get(name, "compile_error"), name), "reasoning": f"thoughts on {name}"}

    run_dir = tmp_path_factory.mktemp("tree")
    await search(run_dir, ScriptedPolicy(script), ScriptedGrader(), ideas=3, beam=1, repairs=1)
    return run_dir


async def one_shots(run_dir, texts, problems=("a",), **grader):
    replies = ScriptedPolicy(lambda prompt: texts[int(prompt.id.rpartition("k")[2]) - 1])
    settings = {"name": "best_of_n", "rounds": 1, "ideas": 1, "variants": len(texts)}
    await search(run_dir, replies, ScriptedGrader(**grader), problems, **settings)
    return run_dir


@pytest.fixture
def view(tmp_path):
    def rows(run_dir, name, **settings):
        export(ExportConfig(run_dir=run_dir, view=name, out=tmp_path / "view", **settings))
        return pq.read_table(tmp_path / "view/train.parquet").to_pylist()

    return rows


def places(rows, column="id"):
    return [place(row[column]) for row in rows]


def pairs(rows):
    return list(zip(places(rows, "chosen_id"), places(rows, "rejected_id"), strict=True))


@pytest.mark.parametrize("name", VIEWS)
async def test_datasets_opens_every_view_and_the_manual_names_its_columns(tree, tmp_path, name, capsys):
    run = await played(tmp_path / "run", [[submit(2), "Done."]]) if name == "episodes" else tree
    assert await asyncio.to_thread(main, ["export", f"run_dir={run}", f"view={name}", f"out={tmp_path / 'out'}"]) == 0
    rows = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path / "cache"))
    assert f" {len(rows)} {'row' if len(rows) == 1 else 'rows'} from 1 problem\n" in capsys.readouterr().out
    assert rows.column_names == VIEWS[name].schema.names
    documented = set(re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs/export.md").read_text()))
    assert {name, *(re.sub("^(chosen|rejected)_", "", column) for column in rows.column_names)} <= documented


async def test_sft_answers_the_very_one_shot_prompt_with_the_best_kernel(tree, tmp_path, view):
    (row,) = view(tree, "sft")
    assert row["prompt"] == rows_of(await one_shots(tmp_path / "run", [fenced(1)]))[0].messages
    assert extract_kernel(row["completion"][0]["content"]) == max(rows_of(tree), key=lambda r: r.speedup or 0).code
    assert places(view(tree, "sft", per_problem=9, min_speedup=2)) == ["r2-g1-k1", "r2-g2-k2", "r2-g1-k2", "r1-g1-k1"]
    assert "r2-g3-k1" not in places(view(tree, "sft", per_problem=99)), "a wrapper is no winner"


def test_sft_idea_takes_only_ideas_that_were_written_from_the_problem_alone(tree, view):
    rows = view(tree, "sft_idea", per_problem=9)
    assert places(rows) == ["r1-g1-k1", "r2-g4-k1", "r1-g2-k2", "r1-g2-k1"], "a repair keeps its parent's idea"
    ideas = {row.id: row.idea for row in rows_of(tree)}
    for row in rows:
        assert [idea.text for idea in extract_ideas(row["completion"][0]["content"])] == [ideas[row["id"]]]


def test_edits_keep_their_own_prompt(tree, view):
    prompts = {row.id: row.messages for row in rows_of(tree)}
    improvements, repairs = view(tree, "sft_improve"), view(tree, "sft_repair")
    assert (places(improvements), places(repairs)) == (["r2-g1-k1", "r2-g2-k2"], ["r2-g4-k1"])
    assert all(row["prompt"] == prompts[row["id"]] for row in improvements + repairs)


def test_pairs_differ_by_more_than_noise_and_never_blame_a_kernel_for_the_machine(tree, view):
    assert pairs(view(tree, "dpo")) == [("r2-g1-k1", "r2-g1-k2"), ("r1-g1-k1", "r1-g1-k2"), ("r2-g4-k1", "r2-g4-k2")]
    assert ("r1-g2-k2", "r1-g2-k1") in pairs(view(tree, "dpo", min_gain=0))
    one_shot = view(tree, "sft")[0]["prompt"]
    assert [row["prompt"] for row in view(tree, "dpo", prompt="one_shot")] == [one_shot] * 6


def test_kto_with_one_label_is_warned_of(tree, view, caplog):
    view(tree, "kto", per_problem=2)
    assert "label=" not in caplog.text
    view(tree, "kto", per_problem=1)
    assert "every row has label=True" in caplog.text


def test_kto_stays_balanced_under_a_cap(tree, view):
    assert [row["label"] for row in view(tree, "kto", per_problem=4)] == [True, False, True, False]
    labels = {place(row["id"]): row["label"] for row in view(tree, "kto", min_speedup=1.2)}
    assert (labels["r2-g4-k1"], labels["r2-g3-k1"], labels["r1-g1-k2"]) == (True, False, False)
    assert not labels.keys() & {"r1-g2-k1", "r2-g2-k1"}


def test_ideas_are_compared_within_one_request(tree, view):
    rows = view(tree, "ideas")
    assert pairs(rows) == [("r2-g1-k1", "r2-g3-k1"), ("r1-g1-k1", "r1-g3-k1")]
    assert "propose 1 idea" in rows[0]["prompt"][-1]["content"]
    assert len(extract_ideas(rows[0]["chosen"][0]["content"])) == 1


def test_a_verl_row_can_be_scored_as_verl_would(tree, view):
    (row,) = view(tree, "verl")
    arguments = row["data_source"], fenced(3), row["reward_model"]["ground_truth"], row["extra_info"]
    with ScriptedGrader().served() as url:
        scored = compute_score(*arguments, url=url)
    assert scored["score"] == pytest.approx(2.3)


async def test_reasoning_is_kept_or_dropped_wherever_it_came(tree, tmp_path, view):
    run = await one_shots(tmp_path / "run", [f"<think>musing</think>{fenced(2)}", fenced("wrong")])
    assert view(run, "dpo")[0]["chosen"][0]["content"] == fenced(2)
    assert view(run, "dpo", reasoning="keep")[0]["chosen"][0]["content"] == f"<think>\nmusing\n</think>\n\n{fenced(2)}"
    assert "thoughts on r2-g1-k1" in view(tree, "sft_improve", reasoning="keep")[0]["completion"][0]["content"]
    (row,) = view(tree, "sft", reasoning="keep")
    assert "thoughts on r1-g1-k1" in row["completion"][0]["content"], "a child's reasoning needs its parent"


async def test_copies_count_once_and_one_that_was_ever_wrong_cannot_win(tmp_path, view):
    texts = [fenced(3), fenced(3).replace("class", "\nclass"), fenced(2), {"text": "cut", "finish": "length"}]
    first = await one_shots(tmp_path / "first", texts)
    assert [row["speedup"] for row in view([first, first], "kto")] == [3, 2]
    second = await one_shots(tmp_path / "second", [fenced(3)], override=lambda kernel: "wrong")
    assert [row["speedup"] for row in view([first, second], "sft", per_problem=5)] == [2]


async def test_cards_are_never_compared_and_can_be_chosen(tmp_path, view):
    runs = [
        await one_shots(tmp_path / "a", [fenced(2)], hardware="NVIDIA H100"),
        await one_shots(tmp_path / "b", [fenced(9)], hardware="NVIDIA L40S"),
    ]
    assert [row["speedup"] for row in view(runs, "sft")] == [2, 9]
    assert [row["speedup"] for row in view(runs, "sft", hardware="h100", provider="Scripted")] == [2]
    with pytest.raises(NothingToExport):
        view(runs, "dpo", prompt="one_shot")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"min_speedup": 5}, "under min_speedup"),
        ({"max_tokens": 10}, "over max_tokens"),
        ({"provider": "openai"}, "other providers"),
        ({"exclude_provider": "x,scripted"}, "other providers"),
        ({"precision": "bf16"}, "track"),
        ({"backend": "cpp"}, "back end"),
    ],
)
def test_an_empty_view_says_why_and_keeps_the_last_one(tree, tmp_path, view, settings, reason):
    view(tree, "kernels")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(NothingToExport, match=reason):
        view(tree, "sft", **settings)
    assert sorted(tmp_path.rglob("*")) == before


def test_tokens_are_counted_with_the_reasoning_that_a_template_strips(tree, tmp_path):
    tiny_tokenizer(chat_template=STRIPPING).save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    settings = {"run_dir": tree, "view": "sft_repair", "out": tmp_path / "out", "tokenizer": str(tmp_path / "model")}
    kept, dropped = (export(ExportConfig(**settings, reasoning=choice)) for choice in ("keep", "drop"))
    assert kept.tokens.longest - dropped.tokens.longest == len("thoughts on r2-g4-k1")
    assert (kept.template_strips_reasoning, dropped.template_strips_reasoning) == (True, False)
    assert kept.tokens.tokenizer == "model"


async def test_excluded_attempts_stay_out(tmp_path, view):
    run = await one_shots(tmp_path / "run", [fenced(9), fenced(2)])
    with write_journal(run) as journal:
        journal.exclude(view(run, "sft")[0]["id"])
    assert view(run, "sft")[0]["speedup"] == 2


async def test_nothing_is_exported_during_a_regrade(tmp_path, view):
    await search(tmp_path / "run", ScriptedPolicy(), ScriptedGrader())
    await half_regraded(tmp_path / "run")
    with pytest.raises(UsageError, match="half done"):
        view(tmp_path / "run", "sft")


async def test_an_exclusion_during_an_export_stops_it(tmp_path, view, monkeypatch):
    run = await one_shots(tmp_path / "run", [fenced(9), fenced(2)])

    def exclude_meanwhile(row, chat):
        with write_journal(run) as journal:
            journal.exclude(row["id"])
        return 1

    monkeypatch.setattr(sys.modules["rlkernel.data.views.export"], "row_tokens", exclude_meanwhile)
    with pytest.raises(UsageError, match="while it was read"):
        view(run, "sft")
    assert not (tmp_path / "view").exists()


async def test_kernels_of_an_older_grader_need_a_regrade_and_training_views_do_not(tmp_path, view, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tests.scripted.GRADER_VERSION", "0")
        run = await one_shots(tmp_path / "run", [fenced(2)])
    assert len(view(run, "sft")) == 1
    with pytest.raises(UsageError, match="rlkernel regrade"):
        view(run, "kernels", verify=False)
    await regraded(run, ScriptedGrader())
    assert len(view(run, "kernels", verify=False)) == 1


async def test_look_alikes_of_an_evaluation_set_are_left_out(tmp_path_factory, grader, tmp_path, view):
    run = await collected.collected(tmp_path_factory, grader)
    held_out = {"name": "folder", "path": str(tmp_path)}
    (tmp_path / "other.py").write_text(collected.PROBLEM.source.replace("x * 2 + 1", "x.relu()"))
    assert len(view(run, "grpo", held_out=held_out)) == 1
    (tmp_path / "other.py").write_text(collected.PROBLEM.source.replace("x", "z").replace("256", "7"))
    for naming in ({"held_out": held_out}, {"exclude": str(tmp_path / "other.py")}):
        with pytest.raises(NothingToExport, match="held-out"):
            view(run, "grpo", **naming)


class StockGrader(ScriptedGrader):
    """A kernel that says `slim` builds only against the slim header."""

    def __init__(self, fast_build):
        super().__init__()
        self.fast_build = fast_build

    async def grade(self, problem, kernel, rules, *, fresh=False):
        verdict = await super().grade(problem, kernel, rules)
        status = Status.COMPILE_ERROR if "slim" in kernel and not self.fast_build else verdict.status
        return verdict.model_copy(update={"fast_build": self.fast_build, "status": status})


async def test_a_winner_that_fails_with_the_stock_headers_gives_way_to_the_next(tmp_path, view):
    replies = ScriptedPolicy(lambda prompt: fenced(5, "slim") if prompt.id.endswith("k1") else fenced(2))
    await search(tmp_path / "run", replies, StockGrader(True), ["../a"], name="best_of_n", rounds=1)
    with StockGrader(False).served() as url:
        (row,) = view(tmp_path / "run", "kernels", grader={"url": url})
    assert (row["speedup"], row["stock_build"], row["file"]) == (2, True, "kernels/_a/kernel.py")
    assert (tmp_path / "view" / row["file"]).with_name("winner.py").read_text() == row["code"]
    with StockGrader(True).served() as url, pytest.raises(UsageError, match="fast_build=false"):
        view(tmp_path / "run", "kernels", grader={"url": url})
    (row,) = view(tmp_path / "run", "kernels", verify=False)
    assert (row["speedup"], row["stock_build"]) == (5, False)


class EagerTimingGrader(ScriptedGrader):
    async def vet(self, problem, rules):
        vetting = await super().vet(problem, rules)
        return vetting.model_copy(update={"baseline_ms": vetting.baseline_ms or 1.0})


async def test_a_kernels_readme_has_both_speedups_whatever_the_baseline(tmp_path, view):
    await search(run := tmp_path / "run", ScriptedPolicy(), ScriptedGrader())
    await regraded(run, ScriptedGrader(), baseline="compile")
    for hardware, eager in (("scripted card", "| 1 ms | 2.00x |"), ("another card", "| not measured | not measured |")):
        with EagerTimingGrader(hardware).served() as url:
            view(run, "kernels", grader={"url": url})
        readme = (tmp_path / "view/kernels/a/README.md").read_text()
        assert f"| Eager PyTorch {eager}" in readme and "| `torch.compile` | 0.25 ms | 0.50x |" in readme
