"""A response from the data is encoded as the model would have written it."""

import pytest

from covey.chat.template import Template
from tests.helpers import tiny


@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("<seed:think>", "</seed:think>")])
def test_a_response_closes_the_reasoning_that_the_generation_prompt_opens(opening, closing):
    text = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content.split('CLOSING')[-1] }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>OPENING\n{% endif %}"
    )
    tokenizer = tiny.byte_tokenizer(template=text.replace("OPENING", opening).replace("CLOSING", closing))
    row, answer = {"prompt": [{"role": "user", "content": "sum"}]}, {"role": "assistant", "content": "5"}

    def encoded(message):
        return tokenizer.decode(Template(tokenizer).encode_response(row, message, {tiny.TURN_END}))

    assert encoded(answer) == f"{closing}\n\n5<end>"
    assert encoded(answer | {"reasoning_content": "add"}) == f"add\n{closing}\n\n5<end>"
