"""Under `tool_choice`, whatever a random model draws is a call that fits its schema."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from covey import InputError
from covey.chat.calls import CallFormat
from covey.chat.template import Template
from covey.engines.base import Request, Sampling
from covey.engines.builtin.engine import BuiltinEngine
from covey.engines.forced_calls import build_forced_call
from covey.engines.thinking import ThinkingEngine, ThinkingRules
from covey.engines.vocabulary import Vocabulary
from tests.helpers import thinkers, tiny
from tests.helpers.thinkers import CALL_TAGS, PARAMETERS, STYLES, TOOLS

REAL = "qwen3 qwen3_5_think glm4moe glm4_7 gptoss gemma4 lfm2_2_5 llama3_1 deepseekv4_1_flash mistral_large_4".split()
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@cache
def own(style, tags=CALL_TAGS):
    return template_of(thinkers.tokenizer(thinkers.calling(style), tags))


def template_of(tokenizer):
    template = Template(tokenizer, call_format=CallFormat.detect(tokenizer))
    assert template.call_format.is_native
    return template


def vocabulary_of(template):
    return Vocabulary(template.tokenizer, frozenset({tiny.END, tiny.TURN_END}), len(template.tokenizer))


def replies(template, choice, count, one_call=False):
    vocabulary = vocabulary_of(template)
    runner = tiny.runner(tiny.model(vocab_size=vocabulary.size, num_hidden_layers=1))
    engine = ThinkingEngine(BuiltinEngine(runner, vocabulary), ThinkingRules(template, vocabulary))
    prompt = template.encode({"prompt": [{"role": "user", "content": "Go."}]})[-60:]
    call, sampling = build_forced_call(template, TOOLS, choice, one_call), Sampling(max_tokens=3000, thinking_budget=4)
    for completion in engine.generate([Request(prompt, sampling, (0, at), call=call) for at in range(count)]):
        assert completion.finish == "stop"
        reply = template.parser.parse(prompt, completion.tokens[:-1], tools=TOOLS)
        assert reply.tool_calls, reply
        assert not reply.text.strip(), reply
        for each in reply.tool_calls:
            jsonschema.validate(each["arguments"], PARAMETERS[each["name"]])
        yield reply


@pytest.mark.parametrize(("style", "tags"), [*((style, CALL_TAGS) for style in STYLES), ("pairs", ())])
def test_required_calls_fit_their_schemas(style, tags):
    calls = [call for reply in replies(own(style, tags), "required", 12, one_call=True) for call in reply.tool_calls]
    assert len(calls) == 12
    assert len({call["name"] for call in calls}) > 1


@pytest.mark.parametrize("style", ["object", "xml"])
def test_required_allows_several_calls_and_a_name_gives_one(style):
    assert max(len(reply.tool_calls) for reply in replies(own(style), "required", 8)) > 1
    assert {tuple(call["name"] for call in each.tool_calls) for each in replies(own(style), "=pick", 6)} == {("pick",)}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_calls_in_real_templates(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs TRL's chat templates")
    text = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    tags = re.findall(r"</?(?:think|tool_call|arg_\w+)>|<\|[^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c", text)
    template = template_of(thinkers.tokenizer(text, sorted(set(tags))))
    assert len({call["name"] for reply in replies(template, "required", 8) for call in reply.tool_calls}) > 1
    assert len(list(replies(template, "=pick_word", 4))) == 4


@pytest.mark.parametrize(
    ("style", "rest", "is_allowed"),
    [
        ("xml", "<p=text>\nif a <b and c</ </p: <</\n</p>\n</fn></call>", True),
        ("xml", "<p=text>\n\n</p>\n</fn></call>", True),
        ("xml", "<p=text>\na<</p>b\n</p>\n</fn></call>", False),
        ("xml", "</fn></call>", False),
        ("pairs", "<k>text</k><v>a <\n</v></call>", True),
        ("pairs", "<k>text</k><v></v></call>", True),
        ("pairs", "<k>text</k><v>a</v><k>more</k><v>b</v></call>", False),
    ],
)
def test_unquoted_text_is_free_up_to_its_closing_tag(style, rest, is_allowed):
    template = own(style)
    call = build_forced_call(template, [{"function": {"name": "note", "parameters": NOTE}}], "=note", one_call=False)
    guide = vocabulary_of(template).build_matcher(call.sampling(Sampling()))

    def takes(token):
        if guide.forbidden()[token]:
            return False
        guide.take(token)
        return True

    assert all(map(takes, [*template.tokenizer.encode(rest), tiny.TURN_END])) == is_allowed


@pytest.mark.parametrize(
    ("style", "function", "message"),
    [
        ("xml", {"name": "f", "parameters": NOTE | {"minProperties": 1}}, "cannot have `minProperties`"),
        ("xml", {"name": "f", "parameters": {"properties": {"a": {"not": {"const": "x"}}}}}, "'a' cannot have `not`"),
        ("xml", {"name": "f", "parameters": {"properties": {"a": {"$ref": "#"}}}}, "must point into"),
        ("python", {"name": "two words"}, "could not be read back"),
        ("object", {"name": "f", "parameters": {"type": "string"}}, "not of type object"),
        ("object", {"name": "f", "parameters": {"properties": {"a": {"type": "banana"}}}}, "cannot be used"),
        ("xml", {"name": "f", "parameters": {"properties": 3}}, "cannot hold a call"),
    ],
)
def test_a_schema_that_cannot_be_held_is_refused(style, function, message):
    template = own(style)
    with pytest.raises(InputError, match=f"tool_choice.*{message}|{message}.*auto"):
        vocabulary_of(template).build_matcher(
            build_forced_call(template, [{"function": function}], "required", one_call=False).sampling(Sampling())
        )


def test_an_episodes_forced_calls_train_as_the_stock_step(train, tmp_path):
    start = thinkers.save(tmp_path / "start", thinkers.tokenizer(thinkers.template("<think>\n")))
    thinkers.assert_calls_are_forced(train, start)
