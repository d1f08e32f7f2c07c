import pytest

from rlkernel.data.views.answers import assistant
from rlkernel.data.views.chat import Chat
from rlkernel.errors import UsageError
from tests.tiny_model import PLAIN, STRIPPING, template, tiny_tokenizer

PROMPT = [{"role": "user", "content": "task"}]
WHOLE = "<think>\nwhy\n</think>\n\ncode<|end|>"


@pytest.mark.parametrize(
    ("chat_template", "with_reasoning", "without"),
    [
        (PLAIN, WHOLE, "code<|end|>"),
        (None, WHOLE, "code<|end|>"),
        (template("m.content.split('</think>')[-1]"), WHOLE, "code<|end|>"),
        (STRIPPING, "why\n</think>\n\ncode<|end|>", "\n</think>\n\ncode<|end|>"),
    ],
)
def test_an_answer_keeps_its_reasoning_and_continues_the_prompt(chat_template, with_reasoning, without):
    chat = Chat(tiny_tokenizer(chat_template=chat_template))
    assert chat.answer_text(PROMPT, assistant("code", "why")) == with_reasoning
    assert chat.answer_text(PROMPT, assistant("code")) == without


def test_a_template_that_refuses_is_quoted():
    chat = Chat(tiny_tokenizer(chat_template="{{ raise_exception('System role not supported') }}"))
    with pytest.raises(UsageError, match="System role"):
        chat.prompt_text(PROMPT)
