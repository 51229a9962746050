"""A huge row never reaches the tokenizer whole, since that would take gigabytes."""

import pytest
from transformers import PreTrainedTokenizerFast

from covey import InputError
from covey.chat.template import Template
from covey.data.prompts import Prompts
from covey.data.rows import Rows
from covey.data.source import Data
from tests.helpers import tiny

HUGE = "ab " * 1_000_000
SHORT = {"question": "hi", "response": "ho"}


@pytest.fixture(autouse=True)
def _no_huge_text_is_tokenised(monkeypatch):
    encode = PreTrainedTokenizerFast._encode_plus

    def checked(self, text, *arguments, **keys):
        assert (size := len(text)) < 200_000, size
        return encode(self, text, *arguments, **keys)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", checked)


def prompts_of(row, limit=100, **keys):
    return Prompts(Rows(Data([SHORT, row], **keys)), Template(tiny.tokenizer()), limit)


@pytest.mark.parametrize(
    "row", [{"prompt": HUGE}, {"question": HUGE}, {"question": "hi", "system": HUGE}], ids=["text", "user", "system"]
)
def test_a_huge_prompt_is_skipped(row):
    prompts = prompts_of(row)
    assert (len(prompts), prompts.skipped) == (1, ["row 2"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"overlong": "refuse"}, "row 2: the prompt is far over the limit of 100 tokens"),
        ({"overlong": "cut"}, "row 2: the prompt has 3,000,000 characters, and at most 2,000,000"),
        ({"limit": None}, "row 2: the prompt has 3,000,000 characters, and at most 2,000,000"),
    ],
)
def test_a_huge_prompt_that_cannot_be_skipped_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        prompts_of({"prompt": HUGE}, **keys)


def test_a_long_prompt_is_still_measured_and_cut_exactly():
    text = HUGE[:60_000] + "end"
    ids = tuple(tiny.tokenizer().encode(text))
    assert list(prompts_of({"prompt": text}, limit=len(ids)))[1].tokens == ids
    assert prompts_of({"prompt": text}, limit=len(ids) - 1).skipped == ["row 2"]
    assert list(prompts_of({"prompt": text}, overlong="cut"))[1].tokens == ids[-100:]


def test_a_huge_demonstration_is_refused_before_the_model_loads(train, no_weights):
    with pytest.raises(InputError, match="row 2: a message to learn from has 3,000,"):
        train(demonstrations={"data": [SHORT, SHORT | {"response": HUGE}]})


def test_a_huge_prompt_for_a_teacher_is_refused_before_the_model_loads(train, llama, no_weights):
    with pytest.raises(InputError, match=r"row 1: teacher\.prompt: the column 'hint' has 3,000,000 characters"):
        train(data=[SHORT | {"hint": HUGE}], teacher={"model": llama, "prompt": "hint"})


def test_a_huge_python_literal_is_refused():
    with pytest.raises(InputError, match="row 1: `messages` is not JSON, and has too many items"):
        Rows(Data([{"messages": str([{"role": "user", "content": "hi"}] * 40_000)}]))
