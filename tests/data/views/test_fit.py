"""Answers fit their prompts, and winners pass the filters. The policy and the grader are scripted."""

import pyarrow.parquet as pq
import pytest

from rlkernel.data.views import ExportConfig, NothingToExport, export
from rlkernel.search.replies import extract_kernel
from tests.agent_runs import played, submit
from tests.scripted import ScriptedGrader, ScriptedPolicy, fenced, place, round_of, rows_of, search

REFINE = {"name": "refine", "ideas": 1, "variants": 1}


@pytest.fixture
def view(tmp_path):
    def rows(name, **settings):
        export(ExportConfig(**{"run_dir": tmp_path / "run", "view": name, "out": tmp_path / "view"} | settings))
        return pq.read_table(tmp_path / "view/train.parquet").to_pylist()

    return rows


def answer(row, column="completion"):
    return row[column][0]["content"]


async def refined(tmp_path, second):
    """The first kernel takes 0.5 ms."""
    policy = ScriptedPolicy(lambda prompt: second if round_of(prompt) == 2 else fenced(2))
    await search(tmp_path / "run", policy, ScriptedGrader(), **REFINE)


@pytest.mark.parametrize(
    ("words", "stay"),
    [
        ("The loads were not coalesced, which is why it took 0.5 ms.", True),
        ("I have not run this.", False),
        ("I couldn\u2019t actually test it here.", False),
        ("Untested!", False),
        ("The split is 40/232, because 24/240 spilled.", False),
        ("It now takes 210 us.", False),
    ],
)
async def test_words_that_tell_of_the_authors_own_trials_go(tmp_path, view, words, stay):
    await refined(tmp_path, f"{words}\n{fenced(4)}")
    (row,) = view("sft_improve")
    assert (words in answer(row)) == stay
    assert extract_kernel(answer(row)) == rows_of(tmp_path / "run")[1].code


@pytest.mark.parametrize(
    ("comment", "stands_alone"),
    [
        ("waits for the previous kernel in the stream", True),
        ("sleeps for 20 us", True),
        ("unlike the previous version, one pass", False),
        ("keep the existing fallback", False),
        ("down from 500 us", False),
        ("tile of 64 (was 32)", False),
        ("as in the original code, with the cache hint", True),
        ('\ndef f():\n    """Faster than the previous version."""', False),
        ('\nS = """/*\n  Unlike the previous version\n*/"""', False),
    ],
)
async def test_a_kernel_whose_comments_need_its_parent_gives_way(tmp_path, view, comment, stands_alone):
    await refined(tmp_path, fenced(4, comment))
    assert [row["speedup"] for row in view("sft")] == [4 if stands_alone else 2]
    assert [row["speedup"] for row in view("kto", prompt="one_shot")] == ([4, 2] if stands_alone else [2])
    assert [row["speedup"] for row in view("sft_improve")] == [4]


@pytest.mark.parametrize(
    ("comment", "fits"),
    [("the parent took 0.5 ms", True), ("measured at 900 GB/s", False), ("64, based on my benchmarks", False)],
)
async def test_a_comment_reports_only_results_that_the_prompt_gave(tmp_path, view, comment, fits):
    await refined(tmp_path, fenced(4, comment))
    assert [row["speedup"] for row in view("kto")] == ([4, 2] if fits else [2])


async def test_what_speaks_of_the_users_hints_stays_out_of_the_one_shot_prompt(tmp_path, view):
    policy = ScriptedPolicy(lambda prompt: fenced(3, "as the hint says") if prompt.id.endswith("k1") else fenced(2))
    await search(tmp_path / "run", policy, ScriptedGrader(), name="best_of_n", rounds=1, hints="Tile.")
    assert [row["speedup"] for row in view("sft")] == [2]


async def test_so_does_an_idea_that_speaks_of_them(tmp_path, view):
    def script(prompt):
        if prompt.purpose == "ideas":
            return "1. [fusion] Follow the hint\n2. [compute] Tile it"
        return fenced(3 if "-g1-" in prompt.id else 2)

    await search(tmp_path / "run", ScriptedPolicy(script), ScriptedGrader(), rounds=1, variants=1, hints="Fuse.")
    assert [row["speedup"] for row in view("sft_idea")] == [2]


@pytest.mark.parametrize("comment", ["the profile showed stalls", "back to the layout of attempt 1"])
async def test_a_kernel_that_needs_its_conversation_stays_in_it(tmp_path, view, comment):
    await played(tmp_path / "run", [[submit(1), submit(2), submit(8, comment), "Done."]])
    assert [row["speedup"] for name in ("sft", "sft_improve", "episodes") for row in view(name)] == [2, 2, 8]


async def test_turns_of_two_runs_that_have_one_id_are_not_paired(tmp_path, view):
    runs = [await played(tmp_path / name, [[submit(2, name), submit(n), "Done."]]) for name, n in [("a", 4), ("b", 8)]]
    with pytest.raises(NothingToExport):
        view("dpo", run_dir=runs)


async def test_an_episode_passes_a_filter_by_the_speedup_in_its_row(tmp_path, view):
    timings = iter(["3", "2"])
    grader = ScriptedGrader(override=lambda code: next(timings))
    await played(tmp_path / "run", [[submit(1), "Done."], [submit(1), "No more."]], grader=grader)
    assert [row["speedup"] for row in view("episodes")] == [3, 2]
    assert [row["speedup"] for row in view("episodes", min_speedup=2.5)] == [3]


async def test_reasoning_about_an_idea_is_not_put_under_the_one_shot_prompt(tmp_path, view):
    def script(prompt):
        if prompt.purpose == "kernel":
            leans = prompt.id.endswith("k1")
            return {"text": fenced(3 if leans else 2), "reasoning": "The idea says to tile." if leans else "Tile it."}

    await search(tmp_path / "run", ScriptedPolicy(script), ScriptedGrader(), rounds=1, ideas=1)
    assert [view("sft", reasoning=choice)[0]["speedup"] for choice in ("drop", "keep")] == [3, 2]


async def test_an_idea_keeps_the_ideas_that_it_was_shown_and_must_not_need_its_list(tmp_path, view):
    def script(prompt):
        name = place(prompt.id)
        if prompt.purpose == "kernel":
            return fenced(round_of(prompt) * 10 / int(name.split("-")[1][1:]), name)
        return f"1. [fusion] As in idea 2, but {name}\n2. [compute] tile by {name}\n3. [algorithm] scan in {name}"

    await search(tmp_path / "run", ScriptedPolicy(script), ScriptedGrader(), ideas=3, variants=1, beam=1)
    first, second = sorted(view("ideas"), key=lambda row: row["chosen_id"])
    assert [place(row["chosen_id"]) for row in (first, second)] == ["r1-g2-k1", "r2-g2-k1"]
    assert "scan in r1" in second["prompt"][-1]["content"]
    assert "propose 1 idea" in second["prompt"][-1]["content"]
    assert place(view("sft_idea")[0]["id"]) == "r1-g2-k1"


def test_no_answer_of_the_old_example_says_that_it_was_not_run(view, old_example):
    for row in view("kto", run_dir=old_example):
        prose = answer(row).partition("```")[0] + answer(row).rpartition("```")[2]
        assert not any(phrase in prose for phrase in ("not run", "not compiled", "no GPU", "not time"))


class MeasuringGrader(ScriptedGrader):
    """The faster a kernel, the less exact. The fastest was never compared with PyTorch's error."""

    async def grade(self, problem, kernel, rules, *, fresh=False):
        verdict = await super().grade(problem, kernel, rules, fresh=fresh)
        measured = {"error": verdict.speedup * 1e-7, "reference_error": 1e-7, "official_correct": verdict.speedup < 5}
        return verdict.model_copy(update=measured if verdict.speedup < 20 else {})


@pytest.mark.parametrize(
    ("filters", "speedups"),
    [
        ({}, [20, 8, 4.5, 2]),
        ({"max_error_ratio": 10}, [8, 4.5, 2]),
        ({"official_correct": True}, [4.5, 2]),
        ({"min_speedup_over_compile": 1.1}, [20, 8, 4.5]),  # torch.compile is 4 times as fast as the baseline
        ({"min_speedup_over_compile": 1.1, "official_correct": True}, [4.5]),
    ],
)
async def test_filters_on_error_the_official_check_and_torch_compile(tmp_path, view, filters, speedups):
    policy = ScriptedPolicy(lambda prompt: fenced([20, 8, 4.5, 2][int(prompt.id[-1]) - 1]))
    settings = {"name": "best_of_n", "rounds": 1, "time_compile": True}
    await search(tmp_path / "run", policy, MeasuringGrader(), **settings)
    for name in ("sft", "kto"):
        assert [row["speedup"] for row in view(name, per_problem=9, **filters)] == speedups


@pytest.mark.parametrize("name", ["sft", "grpo"])
async def test_what_was_not_measured_passes_no_filter(tmp_path, view, name):
    await refined(tmp_path, fenced(4))
    for filters, reason in [
        ({"min_speedup_over_compile": 0.1}, "not timed against torch.compile"),
        ({"max_error_ratio": 0}, "error was not measured"),
        ({"official_correct": True}, "lack KernelBench's check"),
    ]:
        with pytest.raises(NothingToExport, match=reason):
            view(name, **filters)
