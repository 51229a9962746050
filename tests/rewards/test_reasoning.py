"""Rewards, logs, metrics and findings for models that reason, in whole runs of a tiny model that says given replies."""

import json
import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from covey.observe.tracking import Wandb, _entry
from tests.helpers import scripted, tiny

QUESTION = [{"role": "user", "content": "how many?"}]
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>final<|message|>{{ m.content }}<end>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# By the way that a model marks its reasoning: its template, its special tokens, and what it writes before and after.
STYLES = {
    "plain": (tiny.TEMPLATE, (), "<think>", "</think>"),
    "special": (tiny.TEMPLATE, ("<think>", "</think>", "<answer>", "</answer>"), "<think>", "</think>"),
    "prefilled": (tiny.TEMPLATE.replace("%}a:{%", "%}a:<think>\n{%"), (), "", "</think>"),
    "brackets": (tiny.TEMPLATE + "{# [THINK] [/THINK] #}", ("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]"),
    "channels": (
        HARMONY,
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


def every_style(*quick):
    """All the styles, of which only these are tried outside the slow tests."""
    styles = [pytest.param(style, marks=() if style in quick else pytest.mark.slow) for style in STYLES]
    return pytest.mark.parametrize("style", styles)


def reply(style, reasoning, answer=None):
    """Without an answer, the reasoning is never closed."""
    _, _, opening, closing = STYLES[style]
    return opening + reasoning + ("" if answer is None else closing + answer)


@pytest.fixture
def speaker(monkeypatch, tmp_path):
    """Saves a model of that style. `say` takes the text so far and the member of the group."""

    def make(style, say):
        template, special, _, _ = STYLES[style]
        monkeypatch.setattr(tiny, "byte_tokenizer", partial(tiny.byte_tokenizer, special))
        scripted.speak(monkeypatch, lambda text, key: say(text, key[-1]))
        return scripted.save(tmp_path / "model", template)

    return make


@pytest.fixture
def run(train, speaker):
    """Trains one step on one group, whose members say these replies. Gives the result and the rollouts."""

    def go(style, replies, rewards, row=(), say=None, **keys):
        model = speaker(style, say or (lambda _, member: replies[member]))
        defaults = {"data": [{"prompt": QUESTION, **dict(row)}], "sampling": {"max_tokens": 100}}
        result = train(model=model, rewards=rewards, prompts_per_step=1, group_size=len(replies), **defaults | keys)
        return result, tiny.lines(result.out / "rollouts.jsonl")

    return go


def scores(lines):
    return {name: [line["rewards"][name] for line in lines] for name in lines[0]["rewards"]}


@pytest.mark.parametrize(
    ("style", "rewards", "answer", "said", "right"),
    [
        ("channels", ["math", "exact"], 12, reply("channels", "We add 5 to 7.", "12"), 1),
        ("channels", ["math", "exact"], 40, reply("channels", r"Maybe \boxed{40}. No.", "22"), 0),
        ("plain", ["math"], 54, "#### 54\nThat covers all 6 boxes.", 1),
        ("plain", ["math"], 54, "#### 48\nWith more it would be 54.", 0),
        ("special", ["format"], 8, "<think>two more than six</think><answer>8</answer>", 1),
    ],
)
def test_a_reply_is_scored_on_its_answer(run, style, rewards, answer, said, right):
    _, lines = run(style, [said, said], rewards, {"answer": answer})
    assert scores(lines) == {name: [right, right] for name in rewards}


def test_reasoning_that_max_tokens_cuts_off_is_not_paid(run):
    kept = "<think>The total might be 20, or perhaps it is 18, but"
    said = kept + " let me see.</think>18"
    _, lines = run("plain", [said, said], ["math"], {"answer": 18}, sampling={"max_tokens": len(kept)})
    assert [(line["completion"], line["finish"], line["rewards"]) for line in lines] == [
        (kept, "length", {"math": 0})
    ] * 2


@every_style("prefilled", "channels")
def test_answer_checks_read_only_the_final_text(run, style):
    box, trl = r"\boxed{12}", "covey.compat.trl"
    swift = {"use": "covey.compat.swift.runtime.reward.Reward", "key": "accuracy"}

    def wrapper(completions, solution):
        from covey.compat.trl.rewards import accuracy_reward

        return accuracy_reward(completions, solution)

    flat = {"min_value_wrong": 0, "max_value_wrong": 0, "min_value_correct": 1, "max_value_correct": 1, "max_len": 9}
    rewards = [
        "math",
        "exact",
        {"use": "regex", "pattern": "12|^$"},
        {"use": "cosine", "correct_long": 1, "wrong_short": 0},
        f"{trl}.rewards.accuracy_reward",
        f"{trl}.rewards.reasoning_accuracy_reward",
        {"use": f"{trl}.rewards.cosine_scaled_reward", **flat},
        {"use": f"{trl}.open_r1.cosine", **flat},
        swift,
        wrapper,
    ]
    replies = [reply(style, r"Is it \boxed{9}?", box), reply(style, box, "No idea."), reply(style, box)]
    # Columns with the names of the reply's parts must not reach the built-in rewards.
    row = {"want": box, "solution": "$12$", "final_text": box, "reasoning": box, "reply": box}
    found = scores(run(style, replies, rewards, row)[1])
    assert len(found) == len(rewards)
    assert found == {name: [1, 0, 0] for name in found}


@every_style("prefilled", "channels")
def test_format_and_patterns_with_tags_read_the_whole_reply(run, style):
    block, opening = "<answer>8</answer>", STYLES[style][2]
    replies = [reply(style, "so", block), reply(style, "so", "8"), reply(style, block), reply(style, "so", block + "!")]
    tag = {"brackets": "[THINK]", "channels": opening}.get(style, "<think>")
    rewards = [
        "format",
        {"use": "regex", "name": "tags", "pattern": f"(?s){re.escape(tag)}.*so.*</answer>", "match": "full"},
        {"use": "regex", "name": "whole", "pattern": "so", "include_reasoning": True},
        {"use": "regex", "name": "final", "pattern": "so"},
    ]
    assert scores(run(style, replies, rewards)[1]) == {
        "format": [1, 0, 0, 0],
        "tags": [1, 0, 0, 0],
        "whole": [1, 1, 0, 1],
        "final": [0, 0, 0, 0],
    }


def test_json_follows_the_reasoning(run):
    replies = [reply("special", "hm", "[1]"), reply("special", "[1]")]
    assert scores(run("special", replies, [{"use": "json_schema", "schema": {"type": "array"}}])[1]) == {
        "json_schema": [1, 0]
    }


def test_functions_ask_for_the_parts_by_name(run):
    seen = {}

    def single(completion, reasoning, final_text):
        seen.setdefault("single", []).append((completion, reasoning, final_text))

    def batch(completions, reasoning, final_text):
        seen["batch"] = [completions[0][0]["content"], reasoning, final_text]
        return [0] * len(completions)

    def open_ended(**keywords):
        seen["keywords"] = set(keywords)

    run("special", [reply("special", "hm", "8"), reply("special", "er"), "9"], [single, batch, open_ended])
    assert seen == {
        "single": [("hm8", "hm", "8"), ("er", "er", ""), ("9", "", "9")],
        "batch": ["hm8", ["hm", "er", ""], ["8", "", "9"]],
        "keywords": {"completion", "prompt", "messages", "tokens", "truncated", "step", "row"},
    }


@pytest.mark.parametrize("column", [pytest.param("final_text", marks=pytest.mark.slow), "Final Text"])
def test_a_column_wins_over_a_part_even_in_rows_that_lack_it(run, column):
    seen = set()

    def note(reasoning, final_text):
        seen.add((reasoning, final_text))

    rows = [{"prompt": QUESTION, column: "mine"}, {"prompt": QUESTION}]
    run("plain", [reply("plain", "hm", "8")] * 2, [note], data=rows, steps=2)
    assert seen == {("hm", "mine"), ("hm", None)}


async def two_turns(row, policy):
    messages = list(row["prompt"])
    messages.append(await policy.chat(messages))
    await policy.chat([*messages, {"role": "user", "content": "sure?"}])


def in_two_turns(style):
    return lambda text, _: reply(style, "secret b", "yes") if "sure?" in text else reply(style, "secret a", "8")


@pytest.mark.parametrize("style", ["special", pytest.param("channels", marks=pytest.mark.slow)])
@pytest.mark.parametrize("include_reasoning", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_judge_is_shown_no_turns_reasoning_unless_asked(run, tmp_path, style, include_reasoning):
    asked = []

    def say(text, member):
        if "Rubric" not in text:
            return in_two_turns(style)(text, member)
        asked.append(text)
        return reply(style, "Reward: 1", "Reward: 0.25")

    judge = {"use": "judge", "model": str(tmp_path / "model"), "include_reasoning": include_reasoning}
    _, lines = run(style, [None] * 2, [judge], say=say, episode=two_turns)
    assert scores(lines)["judge"] == [0.25, 0.25]
    assert ["secret a" in asked[0], "secret b" in asked[0]] == [include_reasoning] * 2
    assert include_reasoning or "user: how many?\nassistant: 8\nuser: sure?\nassistant: yes\n" in asked[0]


@every_style("special")
def test_a_judge_gives_no_verdict_inside_its_own_reasoning_nor_pays_a_reply_without_an_answer(run, tmp_path, style):
    replies = [reply(style, "hm", "good"), reply(style, "hm", "unsure"), reply(style, "good")]

    def say(text, member):
        if "Rubric" not in text:
            return replies[member]
        return reply(style, "Reward: 1", "I cannot tell." if "unsure" in text else "Reward: 0.5")

    _, lines = run(style, replies, [{"use": "judge", "model": str(tmp_path / "model")}], say=say)
    assert scores(lines) == {"judge": [0.5, None, 0]}
    assert ["failures" in line for line in lines] == [False, True, False]


@pytest.mark.parametrize("weight", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_a_reward_model_reads_the_answer_and_ranks_a_reply_without_one_last(run, tmp_path, weight):
    model = AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).eval()
    model.save_pretrained(tmp_path / "rm")
    tiny.tokenizer().save_pretrained(tmp_path / "rm")

    def logit(text):
        ids = tiny.tokenizer().encode(f"<s>u:how many?<end>a:{text}<end>", add_special_tokens=False)
        return model(torch.tensor([ids])).logits.item()

    spec = {"use": "reward_model", "model": str(tmp_path / "rm"), "weight": weight}
    replies = [reply("special", "hm", "six"), reply("special", "hm", "ten"), reply("special", "er")]
    found = scores(run("special", replies, [spec, spec | {"name": "whole", "include_reasoning": True}])[1])
    answered = [logit("six"), logit("ten")]
    worst = min(0, *answered) if weight > 0 else max(0, *answered)
    assert found["reward_model"] == pytest.approx([*answered, worst], abs=1e-5)
    assert found["whole"] == pytest.approx(list(map(logit, ["hmsix", "hmten", "er"])), abs=1e-5)


@pytest.mark.parametrize("include_reasoning", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_reward_model_is_shown_no_turns_reasoning_unless_asked(run, tmp_path, include_reasoning):
    AutoModelForSequenceClassification.from_config(tiny.model().config).save_pretrained(tmp_path / "rm")
    tiny.tokenizer().save_pretrained(tmp_path / "rm")
    seen = []

    def plugin(model, tokenizer):
        return lambda rows: [seen.append(row["messages"]) for row in rows]

    spec = {"use": "reward_model", "model": str(tmp_path / "rm"), "include_reasoning": include_reasoning}
    run("special", [None] * 2, [spec | {"plugin": plugin}], say=in_two_turns("special"), episode=two_turns)
    first, last = ("secret a8", "secret byes") if include_reasoning else ("8", "yes")
    assert seen[0][1::2] == [{"role": "assistant", "content": first}, {"role": "assistant", "content": last}]


def members(out):
    page = (out / "report.html").read_text(encoding="utf-8")
    (shown,) = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["runs"]
    return shown["training"][0]["groups"][0]["members"]


def test_logs_and_metrics_keep_the_parts_apart(run, monkeypatch, capsys):
    tables = []
    monkeypatch.setattr(
        "covey.observe.console.Console.on_eval", lambda _, step, groups: tables.append(Wandb().table(step, groups))
    )
    replies = [reply("special", "hmm", "8"), reply("special", "er"), "seven"]
    held_out = {"eval_data": [{"prompt": QUESTION, "answer": 8}], "eval_group_size": 3, "print_completions": 3}
    result, lines = run("special", replies, ["exact"], {"answer": 8}, **held_out)
    parts = [
        {key: line[key] for key in ("reasoning", "final_text", "reasoning_closed") if key in line} for line in lines
    ]
    assert [list(each.values()) for each in parts] == [["hmm", "8", True], ["er", "", False], []]
    assert [(member["turns"], member["unclosed"]) for member in members(result.out)] == [
        ([["reasoning", "hmm"], ["assistant", "8"]], False),
        ([["reasoning", "er"], ["assistant", ""]], True),
        ([["assistant", "seven"]], False),
    ]
    assert [(row.get("reasoning"), row.get("final_text")) for row in tables[0]] == [
        ("hmm", "8"),
        ("er", ""),
        (None, None),
    ]
    assert "reasoning: hmm\nassistant: 8" in _entry(tables[0][0])
    assert "[reasoning] hmm [answer] 8" in "".join(capsys.readouterr())
    expected = {"reasoning_length": (5 + 3) / 3, "answer_length": (1 + 5) / 3, "unclosed_reasoning_ratio": 1 / 3}
    for prefix in ("", "eval_"):
        assert {name: result.metrics[-1][f"{prefix}completions/{name}"] for name in expected} == pytest.approx(expected)


def test_an_episodes_turns_are_logged_and_measured_apart(run):
    result, lines = run("special", [None] * 2, ["exact"], {"answer": "yes"}, in_two_turns("special"), episode=two_turns)
    said = [(each.get("reasoning_content"), each["content"]) for each in lines[0]["messages"][1:]]
    assert said == [("secret a", "8"), (None, "sure?"), ("secret b", "yes")]
    assert [text for _, text in members(result.out)[0]["turns"]] == ["secret a", "8", "sure?", "secret b", "yes"]
    line = result.metrics[-1]
    assert (line["reward"], line["completions/reasoning_length"], line["completions/answer_length"]) == (1, 20, 4)


def test_a_model_that_does_not_reason_has_no_such_metrics(run):
    result, _ = run("plain", ["8", "9"], ["exact"], {"answer": 8})
    assert [name for name in result.metrics[-1] if "reasoning" in name or "answer" in name] == []


REMEDIES = ("sampling.max_tokens", "sampling.thinking_budget", "data.template_args")


def test_unclosed_reasoning_is_found_in_place_of_its_symptoms(run):
    result, _ = run("prefilled", ["hm " * 9] * 2, ["exact"], {"answer": 8}, steps=16, sampling={"max_tokens": 3})
    (finding,) = tiny.lines(result.out / "findings.jsonl")
    assert (finding["kind"], finding["step"]) == ("unclosed_reasoning", 1)
    assert all(key in finding["remedy"] for key in REMEDIES)


def test_check_names_the_remedy_for_unclosed_reasoning(covey, speaker):
    model = speaker("prefilled", lambda *_: "hm " * 9)
    (covey.folder / "run.yaml").write_text(
        f"model: {model}\ndata: rows.jsonl\nrewards: exact\nsampling: {{max_tokens: 4}}"
    )
    _, output = covey("check", "run.yaml")
    (warning,) = re.findall("warning: .*", output)
    assert all(words in warning for words in ("never leave their reasoning", *REMEDIES))
