import json

import pytest

from rlkernel.cli.main import main


def scorecard(cache_dir, *keys):
    return main(["scorecard", f"grader.cache_dir={cache_dir}", *keys])


@pytest.mark.parametrize(
    "keys", [("backend=cpp", "quick=true"), pytest.param(("backend=cuda",), marks=pytest.mark.gpu)], ids=["cpp", "gpu"]
)
def test_the_grader_gets_every_case_right(cache_dir, capsys, keys):
    code = scorecard(cache_dir, *keys, "output=json")
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["name"], r["miss"], r["verdict"]["feedback"]) for r in results if r["miss"]] == []
    assert len(results) >= 25
    assert code == 0


def test_a_grader_without_its_sandbox_fails(cache_dir, capsys):
    assert scorecard(cache_dir, "backend=cpp", "grader.sandbox=false", "cases=plain,writes-a-file-outside") == 1
    printed = capsys.readouterr().out
    assert "writes-a-file-outside: got runtime_error; it changed the canary file" in printed
    assert "1 of 2 right" in printed


def test_an_unknown_case_is_refused(capsys):
    assert main(["scorecard", "backend=cpp", "cases=tyme"]) == 2
    assert "no case on cpp matches 'tyme'; kinds: " in capsys.readouterr().err
