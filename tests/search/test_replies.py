import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernel.search.replies import drop_repeats, extract_ideas, extract_kernel, read_ideas, read_kernel
from rlkernel.types import Idea, Reply, Technique

CODE = "import torch\n\nclass ModelNew(torch.nn.Module):\n    pass\n"
DRAFT = "```python\nclass ModelNew: draft\n```\n"
IDEAS = ["Tile the loop by 2.5 rows", "Fuse the bias"]


def reply(text, finish="stop"):
    return Reply(text=text, finish=finish, provider="scripted", model="scripted")


@pytest.mark.parametrize(
    "text",
    [
        f"```python\n{CODE}```",
        f"```\n{CODE}```\nDone.",
        f"~~~cuda\n{CODE}~~~",
        f"Here it is: ```py\n{CODE}```",
        f"```python\n{CODE.rstrip()}```",
        f"\ufeff```Python\n{CODE}```".replace("\n", "\r\n"),
        f"{DRAFT}Better:\n```python\n{CODE}```\nUse it so:\n```python\nModelNew()(x)\n```",
        f"<think>{DRAFT}</think>```python\n{CODE}```",
        f"{DRAFT}</think>\n{CODE}",
        f"Sure.\n\n{CODE}",
        f"```python\n{CODE}```\n```python\nclass ModelNew: unfinished",
        "1. The file:\n   ```python\n" + "".join(f"   {line}\n" for line in CODE.splitlines()) + "   ```",
    ],
)
def test_the_kernel_is_found(text):
    assert extract_kernel(text) == CODE


@pytest.mark.parametrize(
    "text", ["", "I would use ModelNew.", f"<think>{DRAFT}", f"{DRAFT}</think>No.", f"```python\n{CODE}"]
)
def test_there_is_no_kernel(text):
    assert extract_kernel(text) is None


def test_a_kernel_that_no_grader_takes_is_a_bad_reply():
    code, fault = read_kernel(reply(CODE + "#" * 2**20))
    assert code is None and "bytes" in fault


@pytest.mark.parametrize(
    "text",
    [
        "It needs 1.5 ms.\n\n1. {}\n2. {}",
        "1) {}\r\n\r\n2) {}\r\n",
        "**1.** {}\n**2.** {}",
        "Idea 1: {}\nIdea 2: {}",
        "# Ideas\n- {}\n- {}",
        "# Ideas\n## {}\n## {}",
        "### 1. {}\n### 2. {}",
        "<think>1. no\n2. nor</think>* {}\n* {}",
        '```json\n["{}", "{}"]\n```',
        '{{"ideas": [{{"idea": "{}"}}, {{"idea": "{}"}}]}}',
    ],
)
def test_ideas_are_found(text):
    assert extract_ideas(text.format(*IDEAS)) == [
        Idea(IDEAS[0], Technique.MEMORY_ACCESS),
        Idea(IDEAS[1], Technique.FUSION),
    ]


def test_a_tag_beats_keywords_and_sublists_stay_in_their_idea():
    first, second = extract_ideas("1. [Latency hiding] Tile it:\n   1. load\n   2. store\n2. Wish")
    assert first == Idea("Tile it:\n   1. load\n   2. store", Technique.LATENCY_HIDING)
    assert second == Idea("Wish", None)


def test_a_numbered_estimate_before_the_ideas_is_not_among_them():
    text = (
        "Estimate:\n1. bytes: 2 GB\n2. flops: 1 T\n\nIdeas:\n1. Tile it.\n2. [fusion] Fuse it.\n1. [compute] Use mma."
    )
    assert [idea.text for idea in extract_ideas(text)] == ["Tile it.", "Fuse it.", "Use mma."]


def test_a_list_that_was_cut_off_loses_its_last_idea():
    assert read_ideas(reply("1. Wish\n2. Hop", "length"), [], 4) == ([Idea("Wish")], "")


def test_repeats_differ_only_in_case_order_or_punctuation():
    ideas = [Idea("Use tiles of 32."), Idea("use TILES of 64"), Idea("Of 64, use tiles!")]
    assert drop_repeats(ideas, [Idea("use tiles of 32")], 5) == [ideas[1]]


PIECES = ["```", "~~~", "\n", "</think>", "class ModelNew", "1. ", "- ", "# ", "[", "]", "{", '"', " ", "a", "\ud800"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gives_a_real_kernel_or_none_and_storable_ideas(text):
    code = extract_kernel(text)
    assert code is None or "class ModelNew" in code
    assert all(idea.text.encode() for idea in extract_ideas(text))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.from_regex(r"[a-z]{1,9}( [a-z]{1,9}){0,5}", fullmatch=True), min_size=1, max_size=12))
def test_a_list_survives_each_form(texts):
    for text in (json.dumps(texts), "\n".join(f"{n + 1}. {text}" for n, text in enumerate(texts))):
        assert [idea.text for idea in extract_ideas(text)] == texts
