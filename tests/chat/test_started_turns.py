"""`data.continue_final_message`: the model continues a started assistant turn."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from covey.chat.template import Template
from covey.data.rows import Rows
from covey.data.source import Data
from covey.errors import InputError
from covey.training.distillation import PrivilegedPrompt
from tests.helpers import tiny

USER = {"role": "user", "content": "sum"}
OWN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>\n{% endif %}"
)
SPECIAL = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>", "<|im_start|>", "<|im_end|>"]
# What each model writes before its reasoning, and between that and its answer.
THINK = ("<think>\n", "\n</think>\n\n")
FAMILIES = {
    "own": ("<assistant>", *THINK),
    "qwen3": ("<|im_start|>assistant\n", *THINK),
    "qwen3_5_think": ("<|im_start|>assistant\n", *THINK),
    "qwen3_5_nothink": ("<|im_start|>assistant\n", *THINK),
    "deepseek_r1_distill": ("<\uff5cAssistant\uff5c>", *THINK),
    "glm4moe": ("<|assistant|>\n", "<think>", "</think>\n"),
    "gptoss": (
        "<|start|>assistant",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    text = OWN
    if request.param != "own":
        if not (trl := find_spec("trl")):
            pytest.skip("needs TRL, for its chat templates")
        text = (Path(trl.origin).parent / "chat_templates" / f"{request.param}.jinja").read_text()
    return Template(tiny.byte_tokenizer(SPECIAL, text)), *FAMILIES[request.param]


def started(content="", **keys):
    messages = [USER, {"role": "assistant", "content": content, **keys}]
    return Rows(Data([{"prompt": messages}], continue_final_message=True))[0][1]


def reply_to(template, row, text):
    reply = template.parse_reply(row, template.encode(row), template.tokenize(text))
    return reply.reasoning, reply.text


@pytest.mark.parametrize("start", ["Let me solve this step by step.\n<think>", "Let me think: <think>"])
def test_a_preamble_before_started_reasoning_is_no_answer(family, start):
    template, _, _, closing = family
    assert "</think>" not in template.render(started(start))
    assert reply_to(template, started(start), " maybe 40")[1] == ""
    assert reply_to(template, started(start), f" maybe 40{closing}22")[1] == "22"


def test_started_reasoning_stays_open(family):
    template, header, opening, closing = family
    tagged = "<think>\n" if "<think>" in opening else opening
    for row, written in ((started("<think>\nOkay"), tagged), (started(reasoning="Okay"), opening)):
        ids = template.encode(row)
        assert template.tokenizer.decode(ids).endswith(f"{header}{written}Okay")
        assert template.parser.prompt_state(ids) == "open"
        assert reply_to(template, row, f", so 5.{closing}five") == ("Okay, so 5.", "five")


def test_a_started_answer_is_rendered_as_transformers_does(family):
    template, row = family[0], started("The answer is")
    expected = template.tokenizer.apply_chat_template(row["prompt"], continue_final_message=True, tokenize=False)
    assert template.tokenizer.decode(template.encode(row)) == expected
    assert template.parser.prompt_state(template.encode(row)) != "open"
    assert reply_to(template, row, " five") == (None, "The answer is five")


def test_a_started_answer_keeps_the_reasoning_before_it(family):
    (template, header, opening, closing), row = family, started("It is", reasoning_content="Okay")
    assert template.tokenizer.decode(template.encode(row)).endswith(f"{header}{opening}Okay{closing}It is")
    assert template.parser.prompt_state(template.encode(row)) == "closed"
    assert reply_to(template, row, " five") == ("Okay", "It is five")


def test_a_started_turn_cannot_write_control_tokens():
    ids = Template(tiny.byte_tokenizer(template=OWN)).encode(started("<think>\na<end>b"))
    assert ids.count(tiny.TURN_END) == 1


ROWS = [{"prompt": [USER, {"role": "assistant", "content": "it is"}], "hint": "add"}]


def test_training_continues_the_turn_and_rewards_see_all_of_it(train):
    seen = []

    def reward(completion, final_text, messages):
        seen.append((completion, final_text, messages))
        return len(completion)

    train(data={"path": ROWS, "continue_final_message": True}, rewards=[reward])
    assert seen
    for completion, final_text, messages in seen:
        assert final_text == f"it is{completion}"
        assert messages == [USER, {"role": "assistant", "content": f"it is{completion}"}]


def test_by_default_the_last_turn_is_moved_away():
    ((_, row),) = Rows(Data(ROWS))
    assert (row["prompt"], row["response"]) == ([USER], "it is")


def test_a_response_prefix_starts_every_reply():
    ((_, row),) = Rows(Data(ROWS, response_prefix="so"))
    assert (Template(tiny.tokenizer()).render(row), row["response"]) == ("<s>u:sum<end>a:so", "it is")


def test_a_teachers_own_prompt_keeps_the_started_turn():
    template = Template(tiny.tokenizer())
    row = PrivilegedPrompt(template, "hint").row(started("it is") | {"hint": "add"})
    assert template.render(row) == "<s>u:add<end>a:it is"


async def episode(row, policy):
    return 0.0


@pytest.mark.parametrize(
    "keys",
    [
        {"episode": episode},
        {"episode": episode, "data": [ROWS[0] | {"chat_template_kwargs": {"continue_final_message": True}}]},
        {"demonstrations": {"data": {"path": ROWS, "continue_final_message": True}}},
    ],
)
def test_what_cannot_continue_a_turn_is_refused_by_name(train, no_weights, keys):
    with pytest.raises(InputError, match=r"continue_final_message (is for single turns|would leave)"):
        train(**{"data": {"path": ROWS, "continue_final_message": True}} | keys)
