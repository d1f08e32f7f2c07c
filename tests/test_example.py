"""The runs in datasets/, as datasets/README.md describes them."""

import shutil
from pathlib import Path

import datasets
import pytest

from rlkernel.cli.main import main
from rlkernel.data.dataset import as_columns
from rlkernel.data.journal import read_journal
from rlkernel.data.rows import read_rows
from rlkernel.grading.config import GRADER_VERSION
from tests.scripted import ScriptedGrader

RUNS = Path(__file__).parents[1] / "datasets"
COMPARED = ("id", "code", "status", "speedup", "reward")


@pytest.mark.parametrize(
    ("name", "views"),
    [
        ("example", "sft,sft_idea,sft_improve,ideas,grpo"),
        ("example-agent", "episodes"),
        ("example-gradients", "sft_repair,kto,dpo"),
    ],
)
def test_a_run_is_from_this_grader_and_gives_its_rows_a_report_and_views(name, views, tmp_path):
    run = shutil.copytree(RUNS / name, tmp_path / "run")
    stored = datasets.load_dataset(str(run / "dataset"), split="train", cache_dir=str(tmp_path / "cache")).to_list()
    with read_journal(run) as journal:
        assert journal.info().station.grader_version == GRADER_VERSION
        rows = list(map(as_columns, read_rows(journal)))
    assert [[row[key] for key in COMPARED] for row in rows] == [[row[key] for key in COMPARED] for row in stored]
    assert all(row["speedup_over_compile"] for row in rows if row["status"] == "ok")
    assert main(["report", f"run_dir={run}"]) == 0
    for view in views.split(","):
        assert main(["export", f"run_dir={run}", f"view={view}"]) == 0


def test_the_search_is_finished_and_can_be_taken_further(tmp_path, capsys):
    run = shutil.copytree(RUNS / "example", tmp_path / "run")
    with ScriptedGrader("NVIDIA H100 80GB HBM3", override=lambda code: "2").served() as url:
        keys = ["collect", f"run_dir={run}", f"grader.url={url}"]
        assert main([*keys, "only=grades", "time_compile=true"]) == 0
        assert "14/14 rounds, 56 attempts" in capsys.readouterr().out
        main([*keys, "experiment=headline", "search.rounds=8", "policy=batch"])
    assert "-r3-" in next(run.glob("batch/requests-*.jsonl")).read_text()
