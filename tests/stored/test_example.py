"""The example run of 0.1.0, which is of format version 1, opens whole."""

import datasets

from rlkernel.cli.main import main
from rlkernel.data.dataset import as_columns
from rlkernel.data.journal import read_journal
from rlkernel.data.rows import read_rows
from tests.scripted import ScriptedGrader
from tests.stored.compare import known_to


def test_the_journal_gives_the_rows_that_were_stored(old_example, tmp_path):
    stored = datasets.load_dataset(str(old_example / "dataset"), split="train", cache_dir=str(tmp_path / "cache"))
    with read_journal(old_example) as journal:
        rows = list(map(as_columns, read_rows(journal)))
    assert len(rows) == len(stored) == 140
    assert known_to(stored.to_list(), rows) == stored.to_list()


def test_a_new_user_can_report_on_it_and_export_it(old_example, tmp_path):
    assert main(["report", f"run_dir={old_example}"]) == 0
    assert main(["export", f"run_dir={old_example}", "view=sft", f"out={tmp_path / 'sft'}"]) == 0
    view = datasets.load_dataset(str(tmp_path / "sft"), split="train", cache_dir=str(tmp_path / "cache"))
    assert len(view) >= 7 and "conv2d" in (old_example / "report.html").read_text()


def test_its_experiment_finds_it_finished_once_it_is_regraded(old_example, capsys):
    keys = ["experiment=headline", f"run_dir={old_example}", "policy=batch", "policy.model=claude", "only=replies"]
    assert main(["collect", *keys]) == 2 and "rlkernel regrade" in capsys.readouterr().err
    with ScriptedGrader(override=lambda code: "2").served() as url:
        assert main(["regrade", f"run_dir={old_example}", f"grader.url={url}"]) == 0
    capsys.readouterr()
    assert main(["collect", *keys]) == 0
    assert "35/35 rounds, 140 attempts" in capsys.readouterr().out
    assert not list(old_example.glob("batch/*.jsonl"))
