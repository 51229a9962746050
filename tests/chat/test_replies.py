"""A reply is parsed into reasoning, final text and tool calls."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from covey.chat.calls import CallFormat
from covey.chat.template import Template
from tests.helpers import tiny
from tests.helpers.families import FAMILIES

TAGGED = ["plain-tags", "added-tags", "special-tags"]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": ADD}]
QUESTION = {"prompt": [{"role": "user", "content": "Think in <think> tags."}]}
CALL = '<call>{"name": "add", "arguments": {"a": 2}}</call>'
MADE = [{"name": "add", "arguments": {"a": 2}}]
NEXT, ANALYSIS = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>"
FINAL, PREAMBLE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
TO_ADD = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2}'


@cache
def build_template(name):
    tokenizer = FAMILIES[name].tokenizer
    return Template(tokenizer, call_format=CallFormat.detect(tokenizer))


def parsed(name, text, prompt_end="", **keys):
    template = build_template(name)
    prompt = (*template.encode(QUESTION), *template.tokenizer.encode(prompt_end))
    return template.parser.parse(prompt, template.tokenizer.encode(text), **{"tools": TOOLS} | keys)


def gist(reply):
    return reply.reasoning, reply.text, reply.is_closed, reply.tool_calls


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("prompt_end", "text", "want"),
    [
        ("", " 12 ", (None, " 12 ", True, [])),
        ("", "<think>\nhm\n</think>\n\n12", ("hm", "12", True, [])),
        ("", "<think></think>12", ("", "12", True, [])),
        ("", "<think>is it 18, but", ("is it 18, but", "", False, [])),
        ("", "Okay. <think>is it 18", ("is it 18", "", False, [])),
        ("", "Sure, <think>Maybe 40, but", ("Maybe 40, but", "", False, [])),
        ("", "<think>a</think>Again: <think> or 40? No</think> 22", ("a\n\nor 40? No", "Again:  22", True, [])),
        ("", "<think>a</think>or 40? No</think> 22", ("a\n\nor 40? No", "22", True, [])),
        ("", "hm</think>12", ("hm", "12", True, [])),
        ("", "<think>a</think><think>b</think>12", ("a\n\nb", "12", True, [])),
        ("", "<think>a</think>11\n<think>or 18", ("a\n\nor 18", "", False, [])),
        ("", "<think>a</think>Or 18.\n</think>\n12", ("a\n\nOr 18.", "12", True, [])),
        ("", f"<think>I might {CALL}</think>12", (f"I might {CALL}", "12", True, [])),
        ("", f"<think>I might {CALL}", (f"I might {CALL}", "", False, [])),
        ("", f"I might {CALL}</think>12", (f"I might {CALL}", "12", True, [])),
        ("", f"<think>a</think>Wait. {CALL}", ("a", "Wait.", True, MADE)),
        ("", f"{CALL}\n<think>or {CALL}</think>", (f"or {CALL}", "", True, MADE)),
        ("<think>\n", "hm</think>12", ("hm", "12", True, [])),
        ("<think>\n", "<think>hm</think>12", ("hm", "12", True, [])),
        ("<think>\n", f"18 {CALL}", (f"18 {CALL}", "", False, [])),
        ("<think>" + "so " * 40, "18", ("18", "", False, [])),
        ("<think></think>", "12", (None, "12", True, [])),
    ],
)
def test_reasoning_between_tags(name, prompt_end, text, want):
    assert gist(parsed(name, text, prompt_end)) == want


@pytest.mark.parametrize(
    "answer",
    [
        "Use `<think></think>` first.",
        'End on "</think>".',
        "So:\n```\n<think>\nhm\n```",
    ],
)
def test_a_quoted_tag_is_text(answer):
    assert gist(parsed("plain-tags", answer)) == (None, answer, True, [])
    assert gist(parsed("added-tags", f"<think>a</think>{answer}")) == ("a", answer, True, [])


def test_an_opening_tag_that_is_used_as_a_word_is_text_unless_it_is_a_token():
    assert parsed("plain-tags", "Open with <think> and go on.").is_closed
    assert not parsed("added-tags", "Open with <think> and go on.").is_closed


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        ("Assistant: <think>Okay,", "open"),
        ("Let me solve this.\n<think>", "open"),
        ("Think inside <think> tags. What is 2 + 2?", "absent"),
        ("Begin with `<think>`. What is 2 + 2?", "absent"),
    ],
)
def test_a_text_prompt_opens_the_reasoning_unless_it_only_mentions_the_tag(prompt, state):
    template = build_template("added-tags")
    assert template.parser.prompt_state(template.encode({"prompt": prompt})) == state


def test_a_tag_in_a_call_is_an_argument():
    reply = parsed("plain-tags", CALL.replace("2", '"so.\n<think>a</think>"'))
    assert gist(reply) == (None, "", True, [{"name": "add", "arguments": {"a": "so.\n<think>a</think>"}}])


@pytest.mark.parametrize("name", ["channels", "gpt-oss"])
@pytest.mark.parametrize(
    ("prompt_end", "text", "want"),
    [
        ("", f"{ANALYSIS}We add.{NEXT}{FINAL}12", ("We add.", "12", True, [])),
        ("", f"{FINAL}12", (None, "12", True, [])),
        ("", "12", (None, "12", True, [])),
        ("", f"{ANALYSIS}Maybe 40", ("Maybe 40", "", False, [])),
        ("", f"{ANALYSIS}40<|end|><|start|>assis", ("40", "", True, [])),
        ("", f"{ANALYSIS}40{NEXT}<|channel|>fin", ("40", "", True, [])),
        ("", "<|channel|>analy", (None, "", True, [])),
        ("", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}12", ("a\n\nb", "12", True, [])),
        ("", f"{ANALYSIS}a{NEXT}{PREAMBLE}40?{NEXT}{FINAL}12", ("a", "12", True, [])),
        ("", f"{ANALYSIS}a{NEXT}<|channel|>final <|constrain|>json<|message|>[1]", ("a", "[1]", True, [])),
        ("", f"{ANALYSIS}a{NEXT}{TO_ADD}", ("a", "", True, MADE)),
        ("", f"{ANALYSIS}a{NEXT}{PREAMBLE}Adding.{NEXT}{TO_ADD}", ("a", "Adding.", True, MADE)),
        ("", ' to=functions.add<|channel|>commentary json<|message|>{"a": 2}', (None, "", True, MADE)),
        ("", f"{ANALYSIS}Use to=functions.add{NEXT}{FINAL}12", ("Use to=functions.add", "12", True, [])),
        ("", f"{FINAL}Write to=functions.add", (None, "Write to=functions.add", True, [])),
        ("", "<|channel|>analysis to=python code<|message|>40", ("40", "", False, [])),
        (f"{ANALYSIS}So", f"40{NEXT}{FINAL}12", ("40", "12", True, [])),
        (f"{FINAL}It is", "<b>12", (None, "<b>12", True, [])),
    ],
)
def test_reasoning_in_channels(name, prompt_end, text, want):
    reply = parsed(name, text, prompt_end)
    assert (gist(reply), reply.call_fault) == (want, None)


def test_a_message_to_a_tool_is_no_answer():
    assert gist(parsed("channels", f"{ANALYSIS}a{NEXT}{TO_ADD}", tools=())) == ("a", "", True, [])
    cut = parsed("channels", f"{ANALYSIS}a{NEXT}{TO_ADD[:-1]}")
    assert gist(cut) == ("a", "", True, [])
    assert "not valid JSON" in cut.call_fault


@pytest.mark.parametrize("name", ["added-tags", "special-tags"])
def test_only_the_token_closes_the_reasoning(name):
    template = build_template(name)
    encode = template.tokenizer.encode
    ids = encode("<think>a") + encode("</th") + encode("ink>18")
    assert gist(template.parser.parse(template.encode(QUESTION), ids)) == ("a</think>18", "", False, [])


@pytest.mark.parametrize("name", [*TAGGED, "channels"])
def test_tokens_are_counted_to_the_end_of_the_last_block(name):
    family = FAMILIES[name]
    reasoning = family.reasoned("é😀", family.reasoned("b", "")).removesuffix("<|start|>assistant")
    whole = family.reasoned("é😀", family.reasoned("b", family.answer.format("12").rpartition("<")[0]))
    reply, length = parsed(name, whole), len(family.tokenizer.encode(reasoning))
    assert (reply.reasoning_tokens, reply.answer_tokens) == (length, len(family.tokenizer.encode(whole)) - length)


def test_raw_has_the_special_tokens_and_the_prompt_s_tag():
    assert parsed("special-tags", "a</think>8", "<think>").raw == "<think>a</think>8"


def test_a_stop_string_counts_only_where_it_was_sampled():
    begun = FAMILIES["plain-tags"].tokenizer.encode("<think>a;b")
    assert gist(parsed("plain-tags", "c</think>12;", stop=[";"], begun=begun)) == ("a;bc", "12", True, [])


@pytest.mark.parametrize(
    ("prompt", "state"),
    [("Think in <think> tags. Q: 1+1?", "absent"), ("Q: 1+1? A: <think>", "open"), ("Q\n<think>So", "open")],
)
def test_a_text_prompt_may_open_the_reasoning(prompt, state):
    template = build_template("plain-tags")
    assert template.parser.prompt_state(template.encode({"prompt": prompt})) == state


@pytest.mark.parametrize("opening", [{"open": "<plan>"}, {"open_pattern": "<plan( deep)?>"}])
def test_the_tokenizer_s_response_template_is_used(opening):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "a:",
        "fields": {
            "thinking": opening | {"close": "</plan>", "content": "text"},
            "content": {"open": "<say>", "close": "</say>", "content": "text"},
        },
    }
    template = Template(tokenizer)
    prompt, text = template.encode(QUESTION), "<plan>hm</plan><say>12</say>"
    stock = tokenizer.parse_response(text, prefix=list(prompt))
    assert (stock["thinking"], stock["content"]) == ("hm", "12")
    assert gist(template.parser.parse(prompt, tokenizer.encode(text))) == ("hm", "12", True, [])
    assert gist(template.parser.parse(prompt, tokenizer.encode("<plan>18"))) == ("18", "", False, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_streamed_at_any_point_starts_the_whole_reply(name):
    family, template = FAMILIES[name], build_template(name)
    prompt = template.encode(QUESTION)
    for rest in (family.answer.format("It is <b>12</b> é;x"), family.call):
        ids = family.tokenizer.encode(family.reasoned("a < b 😀", rest))[:-1]
        whole = template.parser.parse(prompt, ids, [";x"], TOOLS)
        streamed = [template.parser.parse_partial(prompt, ids[:end], [";x"], TOOLS) for end in range(len(ids) + 1)]
        assert all(
            whole.reasoning.startswith(reasoning) and whole.text.startswith(text) for reasoning, text in streamed
        )
        assert streamed[-1] == (whole.reasoning, whole.text)
        assert ("a < b", "") in streamed


PIECES = ["<think>", "</think>", CALL, "<call>", "```", "\n", "x", NEXT, ANALYSIS, FINAL, TO_ADD, "<|message|>", "é"]


@seed(0)
@settings(max_examples=150, deadline=None, database=None)
@given(st.sampled_from([*TAGGED, "channels"]), st.lists(st.sampled_from(PIECES), max_size=8))
def test_any_reply_is_parsed_and_an_unclosed_one_has_no_answer(name, pieces):
    reply = parsed(name, "".join(pieces))
    assert min(reply.reasoning_tokens, reply.answer_tokens) >= 0
    assert reply.is_closed or reply == replace(reply, text="", tool_calls=[], call_fault=None, answer_tokens=0)
