"""Tool calls are read in the format that the chat template writes, or in the fallback."""

import copy
import importlib.util
import time
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from covey.chat.call_syntax import Call, Parsed
from covey.chat.calls import CallFormat, inline_tool_use
from covey.chat.template import Template
from tests.helpers import thinkers
from tests.helpers.tiny import byte_tokenizer

OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
STYLES = thinkers.STYLES | {"list": ("[CALLS][", OBJECT + thinkers.COMMA, "]"), "unmarked": ("", OBJECT, "")}
KINDS = {"text": "string", "code": "string", "n": "integer", "x": "number", "on": "boolean", "items": "array"}
PARAMETERS = {"type": "object", "properties": {k: {"type": v, "description": "It."} for k, v in KINDS.items()}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}]
PLAIN = Call("look", {"text": "a, b=c: (é)", "code": "12", "n": 3, "x": -0.5, "on": False, "items": [1, "a"]})
HARD = Call("look", {"text": ' say "hi", n=1) it\'s {x}</call>\\n\n  more\n', "code": ""})
EMPTY = Call("not-known.yet", {})
QUESTION = {"role": "user", "content": "Well?"}
TOKENIZER = byte_tokenizer()


def template(style):
    before, each, after = STYLES[style]
    calls = "m.tool_calls[:1]" if style == "unmarked" else "m.tool_calls"
    return (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tool_calls %}"
        f"{before}{{% for c in {calls} %}}{{% set f = c.function %}}{each}{{% endfor %}}{after}"
        "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


@cache
def form(style):
    return CallFormat.detect(TOKENIZER, None if style == "fallback" else template(style))


def said(calls, content=""):
    spelt = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": content, "tool_calls": [{"id": "abcdefghi", **call} for call in spelt]}


def rendered(text, message):
    return TOKENIZER.apply_chat_template([QUESTION, message], tools=TOOLS, chat_template=text, tokenize=False)


def reply(style, calls, content=""):
    if style == "fallback":
        return inline_tool_use([said(calls, content)], [])[0]["content"]
    return rendered(template(style), said(calls, content)).partition("<assistant>")[2].removesuffix("<end>")


ALL = [*STYLES, "fallback"]


@pytest.mark.parametrize("style", ALL)
def test_calls_read_back(style):
    assert form(style).is_native == (style != "fallback")
    for call in (PLAIN, HARD, EMPTY):
        assert form(style).parse(reply(style, [call]), TOOLS) == Parsed("", [call], None)
    assert form(style).parse(" No call. ", TOOLS) == Parsed(" No call. ", [], None)
    if style != "unmarked":
        calls = [PLAIN, EMPTY, HARD]
        assert form(style).parse(reply(style, calls, "Let me see. "), TOOLS) == Parsed("Let me see.", calls, None)


@pytest.mark.parametrize("style", ALL)
def test_a_call_begins_with_its_marker_and_is_a_fault_if_cut_off(style):
    text, found = reply(style, [PLAIN]), form(style)
    assert text.startswith(found.marker)
    assert bool(found.marker) == (style != "unmarked")
    for stop in range(len(found.marker or '{"name": "look"'), len(text)):
        parsed = found.parse(text[:stop], TOOLS)
        assert parsed.fault, text[:stop]
        assert not parsed.calls


@pytest.mark.parametrize(
    "inside",
    ["", "{}", "[]", "{'name': 'f'}", '{"name": 1}', '{"name": "f", "arguments": [1]}', '{"name": "\\ud800"}'],
)
def test_one_bad_call_is_a_fault(inside):
    text = f"{reply('fallback', [PLAIN])}<tool_call>{inside}</tool_call>"
    parsed = form("fallback").parse(text, TOOLS)
    assert parsed.fault
    assert (parsed.content, parsed.calls) == (text, [])


def test_a_json_answer_is_no_call():
    answer = '{"name": "Ada", "age": 36}'
    assert form("unmarked").parse(answer, TOOLS) == Parsed(answer, [], None)


def test_templates_that_cannot_show_everything_fall_back():
    assert not CallFormat.detect(byte_tokenizer(template=None)).is_native
    for lost in ("{{ tools | tojson }}", "{{ f.arguments | tojson }}"):
        assert not CallFormat.detect(TOKENIZER, template("object").replace(lost, "")).is_native


def test_the_tokenizers_own_parser_is_preferred_for_well_formed_calls(monkeypatch):
    tokenizer = byte_tokenizer(template=template("object"))
    tokenizer.response_template = {"fields": {}}

    def parse_response(self, text, prefix, tools):
        return said(form("object").parse(text.replace("theirs", "mine"), tools).calls)

    monkeypatch.setattr(type(tokenizer), "parse_response", parse_response)
    text = reply("object", [Call("look", {"text": "theirs"})])
    assert CallFormat.detect(tokenizer).parse(text, TOOLS).calls == [Call("look", {"text": "mine"})]
    assert CallFormat.detect(tokenizer).parse(text[:-1], TOOLS).fault


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(ALL), st.integers(0, 200), st.integers(0, 9), st.text() | st.text("\"'\\[]{}(),:=<>1e \n"))
def test_parse_never_raises(style, at, dropped, noise):
    text = reply(style, [PLAIN, HARD])
    parsed = form(style).parse(text[:at] + noise + text[at + dropped :], TOOLS)
    assert not (parsed.fault and parsed.calls)


@pytest.mark.parametrize("style", ALL)
def test_long_degenerate_replies_are_quick(style):
    head, started = reply(style, [Call("look", {"items": "@"})]).partition("@")[0], time.process_time()
    for unit in ("[", " ", '"', "9", "\\", head):
        for start in (head, head[:-1], ""):
            assert not form(style).parse(start + unit * 30_000, TOOLS).calls
    assert time.process_time() - started < 5


def test_the_fallback_spells_a_conversation_in_plain_roles():
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    messages = [{"role": "system", "content": "Be brief."}, QUESTION, said([EMPTY], "Hm."), *results, QUESTION]
    before = copy.deepcopy(messages)
    system, *rest = spelt = inline_tool_use(messages, TOOLS)
    assert system["content"].startswith("Be brief.\n\n")
    assert '"look"' in system["content"]
    assert rest == [
        QUESTION,
        {"role": "assistant", "content": 'Hm.\n<tool_call>{"name": "not-known.yet", "arguments": {}}</tool_call>'},
        {"role": "user", "content": "<tool_response>1</tool_response>\n<tool_response>2</tool_response>"},
        QUESTION,
    ]
    assert messages == before
    assert all(inline_tool_use(messages[:n], TOOLS) == spelt[:n] for n in (1, 2, 3))
    assert inline_tool_use([QUESTION], []) == [QUESTION]


def test_the_fallback_keeps_parts():
    parts = [{"type": "image"}]
    system, _, result = inline_tool_use([{"role": "user", "content": parts}, {"role": "tool", "content": parts}], TOOLS)
    assert [part["type"] for part in system["content"]] == ["text"]
    assert [part["type"] for part in result["content"]] == ["text", "image", "text"]


def real_templates():
    trl = importlib.util.find_spec("trl")
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja")) if trl else []
    return [path for path in paths if "_training" not in path.stem]


@pytest.mark.parametrize("path", real_templates(), ids=lambda path: path.stem)  # skips if there are none
def test_a_real_template_that_shows_tools_and_calls_is_native(path):
    text = path.read_text(encoding="utf-8")
    found = CallFormat.detect(TOKENIZER, text)
    try:
        prompt, _, turn = rendered(text, said([PLAIN])).rpartition("Well?")
    except Exception:
        prompt = turn = ""
    assert found.is_native == ("Looks." in prompt and "look" in turn)
    if found.is_native:
        template = Template(TOKENIZER, chat_template=text, call_format=found)
        header = template.parser.format.turn_header
        ids = TOKENIZER.encode(turn.partition(header)[2] if header in turn else turn)
        start = found.marker or found.layout.begin + "{"
        ids = ids if found.marker else TOKENIZER.encode(turn[turn.index(start) :])
        assert template.parser.parse((), ids, tools=TOOLS).tool_calls == [vars(PLAIN)]
