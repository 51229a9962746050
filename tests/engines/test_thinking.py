"""The thinking budget, and grammars that leave the reasoning free."""

import json
import re
from dataclasses import replace
from functools import cache

import openai
import pytest
import torch

import covey
from covey import InputError
from covey.chat.template import Template
from covey.engines.base import PendingRequest, Request, Sampling
from covey.engines.builtin.engine import BuiltinEngine
from covey.engines.thinking import ThinkingEngine, ThinkingRules
from covey.engines.vocabulary import Vocabulary
from tests.helpers import stock, thinkers, tiny
from tests.helpers.thinkers import ANSWER, BUDGET, CLOSING, TAGS

OPENED = thinkers.template("<think>\n")
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TO_FINAL = f"<|end|><|start|>assistant{FINAL}"
CHANNELS = thinkers.template("", ANALYSIS, TO_FINAL, "<|start|>assistant")
# A tokenizer, and the opening and closing of its reasoning, which the model writes.
FORMATS = {
    "text": (thinkers.tokenizer(thinkers.template(), ()), "<think>", CLOSING),
    "special": (thinkers.tokenizer(thinkers.template(), special=True), "<think>", CLOSING),
    "channels": (
        thinkers.tokenizer(CHANNELS, ("<|channel|>", "<|message|>", "<|start|>", "<|end|>"), special=True),
        ANALYSIS,
        TO_FINAL,
    ),
}
THOUGHT = "qrstuvwxyz"


class Speaker:
    """The built-in engine on a model, under the layer that is tested."""

    def __init__(self, tokenizer, model=None, multi_step=False, **keys):
        self.tokenizer, self.template = tokenizer, Template(tokenizer)
        self.model = model or tiny.model(vocab_size=len(tokenizer))
        vocabulary = Vocabulary(tokenizer, frozenset({tiny.END, tiny.TURN_END}), len(tokenizer))
        runner = tiny.runner(self.model, keys.pop("fast", True))
        self.plain = BuiltinEngine(replace(runner, multi_step=multi_step), vocabulary, **keys)
        self.engine = ThinkingEngine(self.plain, ThinkingRules(self.template, vocabulary))

    def requests(self, text="x", count=1, switches=None, **sampling):
        prompt = self.template.encode({"prompt": [{"role": "user", "content": text}], "chat_template_kwargs": switches})
        return [Request(prompt, Sampling(**{"max_tokens": 90} | sampling), (0, at)) for at in range(count)]

    def says(self, text, may_call=False, **sampling):
        """The greedy reply, with its forced tokens in brackets."""
        streamed, done = [], []
        request = replace(self.requests(text, temperature=0, **sampling)[0], may_call=may_call)
        self.engine.submit([PendingRequest(request, on_done=done.append, on_token=streamed.append)])
        self.engine.run()
        assert streamed == done[0].tokens
        pieces = zip(map(self.tokenizer.decode, done[0].tokens), done[0].mask, strict=True)
        return "".join(piece if is_sampled else f"[{piece}]" for piece, is_sampled in pieces).replace("][", "")


@cache
def fitted(name):
    """A model that reasons when asked `x`, answers at once when asked `y`, and reasons twice when asked `z`."""
    tokenizer, opening, closing = FORMATS[name]
    template, model = Template(tokenizer), tiny.model(vocab_size=len(tokenizer), num_hidden_layers=2)
    again = "" if name == "channels" else f"{opening}12{closing}"
    replies = {"x": f"{opening}{THOUGHT}{closing}NO", "y": "NO", "z": f"{opening}q{closing}{again}NO"}
    prompts = [template.encode({"prompt": [{"role": "user", "content": text}]}) for text in replies]
    rows = [[*p, *tokenizer.encode(f"{reply}<end>")] for p, reply in zip(prompts, replies.values(), strict=True)]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    ids = labels.clamp(min=0)
    labels[:, : len(prompts[0])] = -100
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(70):
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    speaker = Speaker(tokenizer, model)
    assert {text: speaker.says(text) for text in replies} == {text: f"{each}<end>" for text, each in replies.items()}
    return speaker


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_that_the_model_opens_is_closed_at_the_budget(name):
    speaker, (_, opening, closing) = fitted(name), FORMATS[name]
    assert speaker.says("x", thinking_budget=4).startswith(f"{opening}{THOUGHT[:4]}[{closing}]")
    assert speaker.says("x", thinking_budget=0).startswith(f"{opening}[{closing}]")
    assert speaker.says("x", thinking_budget=30) == speaker.says("x")
    assert speaker.says("y", thinking_budget=1) == "NO<end>"


def test_a_spent_budget_leaves_the_channel_to_a_model_that_may_call_a_tool():
    said = fitted("channels").says("x", may_call=True, thinking_budget=4)
    assert said.startswith(f"{ANALYSIS}{THOUGHT[:4]}[<|end|><|start|>assistant]")


def test_length_rewards_count_forced_tokens(train, tmp_path):
    start = thinkers.save(tmp_path / "start", thinkers.tokenizer(OPENED, TAGS), {})
    sampling = {"max_tokens": 20, "thinking_budget": 4, "ignore_eos": True}
    line = train(model=start, sampling=sampling, rewards=[{"use": "soft_overlong", "cache_len": 4}]).metrics[0]
    assert (line["reward"], line["completions/min_length"]) == (-1, 20)


@pytest.mark.parametrize("name", ["text", "special"])
def test_reasoning_that_is_opened_again_gets_what_is_left_of_the_budget(name):
    first = len(FORMATS[name][0].encode("q\n</think>"))
    assert fitted(name).says("z", thinking_budget=first).startswith(f"<think>q{CLOSING}<think>[{CLOSING}]")


@pytest.mark.parametrize("name", FORMATS)
def test_a_grammar_binds_what_follows_reasoning_that_the_model_opens(name):
    speaker, (_, opening, closing) = fitted(name), FORMATS[name]
    tag, rest = re.fullmatch(r"(\s*<.*?>)(.*)", closing, re.S).groups()
    assert re.match(re.escape(f"{opening}{THOUGHT}{tag}[{rest}]") + "(yes|no)<", speaker.says("x", regex="yes|no"))
    cut = speaker.says("x", json_schema='{"const": 7}', thinking_budget=2)
    assert cut.startswith(f"{opening}{THOUGHT[:2]}[{closing}]7<")
    assert speaker.says("y", regex="yes").startswith(f"[{FINAL}]yes<" if name == "channels" else "yes<")


def test_stop_strings_and_max_tokens_count_across_the_parts():
    speaker = fitted("special")
    assert speaker.says("x", thinking_budget=8, stop=("st",)) == "<think>qrst"
    assert speaker.says("x", thinking_budget=2, stop=("r\n",)) == "<think>qr[\n]"
    assert speaker.says("x", thinking_budget=2, max_tokens=5) == "<think>qr[\n</think>]"
    assert speaker.says("x", regex="yes", max_tokens=4) == "<think>qrs"


def test_a_token_that_runs_on_from_the_closing_tag_is_replaced():
    tokenizer = thinkers.tokenizer(thinkers.template("<think>\n"), ("</think>So",))
    speaker = Speaker(tokenizer, tiny.constant_model({len(tokenizer) - 1: 0}, vocab_size=len(tokenizer)))
    assert speaker.says("x", regex="yes").startswith("[</think>\n\n]yes<")


def test_a_model_that_ends_its_turn_in_the_reasoning_still_answers_a_grammar():
    tokenizer = thinkers.tokenizer(OPENED)
    speaker = Speaker(tokenizer, tiny.constant_model({tiny.TURN_END: 0}, vocab_size=len(tokenizer)))
    assert speaker.says("x", regex="yes") == f"[{CLOSING}]yes<end>"
    assert speaker.says("x", thinking_budget=5) == "<end>"


@pytest.mark.parametrize(
    ("template", "switches", "regex"),
    [
        (tiny.TEMPLATE, None, ANSWER),
        (thinkers.template(), None, ANSWER),
        (OPENED, {"enable_thinking": False}, ANSWER),
        (OPENED, None, r"[a-e]{3}<\/think>[0-9]"),
    ],
)
def test_without_reasoning_or_with_a_regex_that_spells_it_the_grammar_binds_everything(template, switches, regex):
    speaker = Speaker(thinkers.tokenizer(template, ()))
    requests = speaker.requests(count=6, switches=switches, regex=regex)
    got, want = speaker.engine.generate(requests), speaker.plain.generate(requests)
    assert [each.tokens for each in got] == [each.tokens for each in want]
    assert all(re.fullmatch(regex, each.text) for each in got)


@pytest.mark.parametrize("grammar", [{}, {"regex": ANSWER}])
def test_draws_do_not_depend_on_scheduling_and_forced_tokens_have_no_entropy(grammar):
    tokenizer = thinkers.tokenizer(OPENED)
    speaker = Speaker(tokenizer)
    requests = speaker.requests(count=5, thinking_budget=19, max_tokens=30, **grammar)
    want = speaker.engine.generate(requests)
    for keys in ({"width": 2}, {"multi_step": True}, {"fast": False}):
        got = Speaker(tokenizer, speaker.model, **keys).engine.generate(requests[::-1])
        assert [each.tokens for each in got[::-1]] == [each.tokens for each in want]
    start = len(requests[0].prompt)
    for completion in want:
        logprobs = stock.distributions(speaker.model, [*requests[0].prompt, *completion.tokens])[start - 1 :]
        entropies = -(logprobs.exp() * logprobs).sum(-1)
        assert completion.entropy == pytest.approx(entropies[completion.mask].mean().item(), abs=1e-2)
    assert any(completion.forced for completion in want)


@pytest.mark.parametrize("multi_step", [False, True])
def test_the_answer_reuses_the_reasonings_cache(multi_step):
    speaker, prefilled = Speaker(thinkers.tokenizer(OPENED), width=2, multi_step=multi_step), []
    speaker.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: prefilled.append(ids[0].numel()))
    requests = speaker.requests(count=6, thinking_budget=40, max_tokens=50, ignore_eos=True)
    assert sum(bool(each.forced) for each in speaker.engine.generate(requests)) > 3
    assert max(prefilled) < 20


@pytest.mark.parametrize("tags", [TAGS, ()])
def test_an_sgd_step_with_a_budget_is_the_stock_step(train, tmp_path, tags):
    tokenizer = thinkers.tokenizer(OPENED, tags)
    start = thinkers.save(tmp_path / "start", tokenizer, {"</think>": 3} if tags else {})
    keys = {"eval_data": tiny.ROWS[:2], "eval_sampling": {"thinking_budget": 0}}
    result = thinkers.assert_budget_holds(train, start, tokenizer, **keys)
    for line in tiny.lines(result.out / "eval_rollouts.jsonl"):
        assert line["completion"].startswith(CLOSING)


def test_an_sgd_step_with_a_grammar_after_the_reasoning_is_the_stock_step(train, tmp_path):
    tokenizer = thinkers.tokenizer(OPENED)
    start = thinkers.save(tmp_path / "start", tokenizer, {"</think>": 4})
    thinkers.assert_grammar_follows_the_reasoning(train, start, tokenizer)


def test_an_episodes_turn_keeps_the_budget(train, tmp_path):
    async def asks(row, policy):
        await policy.chat(row["prompt"])

    tokenizer = thinkers.tokenizer(OPENED)
    thinkers.assert_budget_holds(train, thinkers.save(tmp_path / "start", tokenizer), tokenizer, episode=asks)


def test_the_endpoint_takes_a_budget_and_streams_the_same_reply(tmp_path):
    tokenizer = thinkers.tokenizer(OPENED)
    start = thinkers.save(tmp_path / "start", tokenizer)
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [[1], [2]]}}}
    keys = {"model": start, "messages": tiny.ROWS[0]["prompt"], "seed": 1, "response_format": schema}
    keys["extra_body"] = {"thinking_budget": BUDGET, "return_token_ids": True}
    with (
        covey.Trainer(model=start, out=tmp_path / "run", device="cpu", dtype="float32") as trainer,
        openai.OpenAI(base_url=trainer.base_url, api_key="none", max_retries=0) as client,
    ):
        (choice,) = client.chat.completions.create(**keys).choices
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**keys, stream=True)]
    assert choice.forced_tokens == list(range(BUDGET, BUDGET + 4))
    assert tokenizer.decode(choice.token_ids[BUDGET : BUDGET + 4]) == CLOSING
    assert json.loads(choice.message.content) in ([1], [2])
    assert "".join(delta.content or "" for delta in deltas) == choice.message.content


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sampling": {"thinking_budget": 12}}, r"sampling.thinking_budget is 12.*Raise sampling.max_tokens"),
        ({"sampling": {"thinking_budget": 8}}, "leaves none for the answer"),
        ({"eval_data": tiny.ROWS, "eval_sampling": {"thinking_budget": 40}}, "eval_sampling.thinking_budget is 40"),
        ({"sampling": {"thinking_budget": -1}}, "thinking_budget"),
        ({"sampling": {"thinking_budget": 1, "regex": "a</think>b"}}, "a regex of the answer alone"),
    ],
)
def test_a_budget_that_cannot_act_is_refused_before_the_weights_load(train, tmp_path, no_weights, keys, message):
    start = thinkers.save(tmp_path / "start", thinkers.tokenizer(OPENED, ()))
    with pytest.raises(InputError, match=message):
        train(model=start, **keys)
