from pathlib import Path

import pytest

import rlkernel
from rlkernel.data.hub.scrub import Scrubber


@pytest.fixture
def scrub(monkeypatch):
    monkeypatch.setenv("LOGNAME", "quentin")
    return Scrubber([Path("/My Runs/first")])


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ('File "/home/ann/venv/torch/module.py", line 3', 'File "/PATH/module.py", line 3'),
        ("/raid/ann/build/main.cpp:12:3: error", "/PATH/main.cpp:12:3: error"),
        ("-I/Users/ann.lee -L/tmp/x", "-I/PATH -L/PATH"),
        ("in /My Runs/first/cache", "in /PATH"),
        ("file:///home/ann/a", "file:///PATH"),
        ("(http://10.0.0.5:8000/v1)", "(http://internal.invalid)"),
        ("http://gpu7:8400 ray://[fd00::1]:1", "http://internal.invalid ray://internal.invalid"),
        ("https://ann:secret@example.com/a", "https://internal.invalid"),
        ("no answer from 10.1.2.3:8400 or llm.acme.corp:80", "no answer from internal.invalid or internal.invalid"),
        ("# by quentin", "# by user"),
    ],
)
def test_what_is_local_goes(scrub, text, published):
    assert scrub({"messages": [{"content": text}]}) == {"messages": [{"content": published}]}


@pytest.mark.parametrize(
    "code",
    [
        "y = x/data/n + (a + b)/work/2 + v[0]/tmp/k; /* a */ //home/made",
        '["-I/usr/local/cuda/include", "https://pytorch.org/data/loading/x.html"]',
        "cublas 12.4.5.8, self.local = x[a.local:b]",
    ],
)
def test_code_stays(scrub, code):
    assert (scrub(code), scrub.removed) == (code, {})


@pytest.mark.parametrize("code", ["int n = idx /out_w/out_h/channels;", "mean = sum /data/2", "y = x[self.local:16]"])
def test_an_expression_that_looks_local_stays_in_code_alone(scrub, code):
    row = {"code": code, "reply": f"Here:\n```python\n{code}\n```\n"}
    assert (scrub(row), scrub.removed) == (row, {})
    assert code not in scrub(f"```python\n```\n{code}\n```text\n{code}\n```")


@pytest.mark.parametrize(
    "code",
    [
        'flags = ["-I/raid/ann/inc"]',
        "x = 1  # see /raid/ann/notes",
        "  /home/ann/a",
        "  /raid/ann/k.cu",
        "/My Runs/first",
    ],
)
def test_a_path_in_code_goes(scrub, code):
    assert "/PATH" in scrub({"code": code})["code"]


def test_our_own_problems_kernels_and_prompts_stay(scrub):
    root = Path(rlkernel.__file__).parent
    for folder in ("problems/library", "search/templates", "grading/scorecard/native"):
        for text in (path.read_text() for path in (root / folder).glob("*.*")):
            assert scrub(text) == text


def test_a_model_that_was_served_from_a_folder_keeps_its_last_name(scrub):
    assert scrub({"model": "/ckpt/qwen-sft/", "idea_model": "org/name"}) == {
        "model": "qwen-sft",
        "idea_model": "org/name",
    }
