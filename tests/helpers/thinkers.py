"""Tiny models that reason, and checks of what any engine samples from them."""

import json
import re

import jsonschema
import openai
import pytest
import torch

from tests.helpers import stock, tiny

TAGS = ("<think>", "</think>")
SGD = {"name": "sgd", "lr": 1.0, "max_grad_norm": None}
BUDGET = 6
CLOSING = "\n</think>\n\n"
ANSWER = "[a-e]{2,4}"
EACH, BARE = "{% for k, v in f.arguments.items() %}", "{{ v if v is string else v | tojson }}"
COMMA = "{{ '' if loop.last else ', ' }}"
# What comes before the calls, each call, and what comes after them.
STYLES = {
    "object": ("", '<call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</call>', ""),
    "named": ("<calls>", "<call>{{ f.name }}<args>{{ f.arguments | tojson }}</call>", "</calls>"),
    "xml": ("", "<call><fn={{ f.name }}>\n" + EACH + "<p={{ k }}>\n" + BARE + "\n</p>\n{% endfor %}</fn></call>", ""),
    "pairs": ("", "<call>{{ f.name }}" + EACH + "<k>{{ k }}</k><v>" + BARE + "</v>{% endfor %}</call>", ""),
    "python": ("<call>[", "{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }}" + COMMA + "{% endfor %})" + COMMA, "]"),
    "braces": (
        "",
        "<call>{{ f.name }}{{ '{' }}" + EACH + "{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else v | tojson }}"
        f"{COMMA}{{% endfor %}}}}</call>",
        "",
    ),
}
CALL_TAGS = ("<think>", "</think>", "<call>", "</call>", "<args>", "<k>", "</k>", "<v>", "</v>", "<q>")


def template(generation="", opening="<think>\n", closing=CLOSING, header="a:"):
    """Its generation prompt ends with `generation`, or with an empty block under `enable_thinking: false`."""
    return (
        f"{{% for m in messages %}}{{{{ {header!r} if m.role == 'assistant' else m.role[0] ~ ':' }}}}"
        f"{{% if m.reasoning_content %}}{{{{ {opening!r} ~ m.reasoning_content ~ {closing!r} }}}}{{% endif %}}"
        f"{{{{ m.content }}}}<end>{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {header!r} }}}}"
        f"{{{{ {opening + closing!r} if enable_thinking is false else {generation!r} }}}}{{% endif %}}"
    )


def calling(style, generation=""):
    """A chat template that writes tool calls in one of the `STYLES`."""
    before, each, after = STYLES[style]
    return (
        "{{ (tools or []) | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tool_calls %}"
        f"{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{each}{{% endfor %}}{after}"
        "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>"
        f"{{{{ {generation!r} }}}}{{% endif %}}"
    )


def tokenizer(chat_template, tags=TAGS, special=False):
    made = tiny.byte_tokenizer(tags if special else (), chat_template)
    made.add_tokens([] if special else list(tags))
    return made


def save(folder, made, odds=None, **shape):
    """A random model that adds about `odds` to those tokens' logits."""
    model = tiny.model(vocab_size=len(made), max_position_embeddings=2048, tie_word_embeddings=False, **shape)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] += 2  # so that all hidden states share a direction
        usual = model.model(torch.arange(len(made))[None]).last_hidden_state[0].mean(0)
        for text, logit in (odds or {}).items():
            model.lm_head.weight[made.encode(text)] = logit * usual / usual.square().sum()
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def sampled(result, made):
    """Each sequence after its prompt, as (text, count of tokens, whether sampled) for each run of equal mask."""
    for line in tiny.lines(result.out / "rollouts.jsonl"):
        (sequence,) = line["sequences"]
        mask = "".join(map(str, sequence["mask"]))
        runs = list(re.finditer("1+|0+", mask))[1:]
        yield [
            (made.decode(sequence["tokens"][run.start() : run.end()]), len(run[0]), run[0][0] == "1") for run in runs
        ]


def assert_is_the_stock_step(result, start):
    rollouts = tiny.lines(result.out / "rollouts.jsonl")
    before, after = stock.load(start), stock.load(result.out / "model")
    loss = stock.backward(before, rollouts)
    step = stock.flat(before.parameters()) - stock.flat(after.parameters())
    assert stock.relative_error(step, stock.gradient(before)) < 1e-4
    assert result.metrics[-1]["loss"] == pytest.approx(loss, abs=1e-6)


def assert_budget_holds(train, start, made, **keys):
    """The prompt opens the reasoning."""
    sampling = {"thinking_budget": BUDGET, "max_tokens": 30}
    result = train(model=start, sampling=sampling, optimizer=SGD, rewards=[tiny.ids], **keys)
    assert_is_the_stock_step(result, start)
    assert result.metrics[-1]["sampler_gap"] < 1e-4
    closed_by_force = 0
    for (reasoning, count, _), *rest in sampled(result, made):
        if count == BUDGET and rest:
            assert rest[0] == (CLOSING, len(made.encode(CLOSING)), False)
            assert "</think>" not in reasoning
            closed_by_force += 1
        else:
            assert "</think>" in reasoning or count <= BUDGET
    assert closed_by_force > 2
    return result


def assert_grammar_follows_the_reasoning(train, start, made, **keys):
    """The prompt opens the reasoning, and the model tends to close it."""
    sampling = {"regex": ANSWER, "max_tokens": 60}
    result = train(model=start, sampling=sampling, optimizer=SGD, rewards=[tiny.ids], **keys)
    assert_is_the_stock_step(result, start)
    answered = [runs for runs in sampled(result, made) if len(runs) == 3]
    for (reasoning, _, _), (forced, _, _), (answer, _, _) in answered:
        assert forced == ("\n\n" if reasoning.endswith("</think>") else CLOSING)
        assert re.fullmatch(f"{ANSWER}(</s>|<end>)", answer)
    assert len({runs[0] for runs in answered}) > 6


POINT = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
PARAMETERS = {
    "pick": {
        "type": "object",
        "properties": {
            "size": {"enum": ["small", "größer", "a::=b"], "description": "How large."},
            "n": {"type": "integer", "minimum": 1, "maximum": 30, "description": "How many."},
            "on": {"anyOf": [{"type": "boolean"}, {"type": "null"}], "description": "Whether."},
            "at": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2, "description": "Where."},
        },
        "required": ["n"],
        "$defs": {"point": POINT},
    },
    "pick_word": {
        "type": "object",
        "properties": {
            "word": {"type": "string", "minLength": 1, "maxLength": 3, "description": "Any."},
            "code": {"type": "string", "pattern": "^[A-C]/[0-9]{2}$", "description": "Its code."},
        },
        "required": ["word", "code"],
    },
    "rest": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]


def calls_tools(row, policy):
    """An episode that forces calls, and checks them against their schemas."""
    chat = openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key, max_retries=0).chat.completions
    name = list(PARAMETERS)[policy.member % 2]
    choice = "required" if policy.member > 1 else {"type": "function", "function": {"name": name}}
    keys = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = chat.create(model="any", messages=row["prompt"], **keys).choices[0].message.tool_calls
    assert choice == "required" or call.function.name == name
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])


def assert_calls_are_forced(train, start, **keys):
    """The prompt opens the reasoning."""
    sampling = {"thinking_budget": BUDGET, "max_tokens": 400}
    keys |= {"episode": calls_tools, "prompts_per_step": 1}
    result = train(model=start, sampling=sampling, optimizer=SGD, rewards=[tiny.ids], **keys)
    assert_is_the_stock_step(result, start)
    assert not any(line.get("failures") for line in tiny.lines(result.out / "rollouts.jsonl"))
    assert result.metrics[0]["num_turns"] == 1
