"""What a client or an episode can do with a reply's reasoning, and how it controls that."""

import logging
import threading

import openai
import pytest

import covey
from covey.engines.builtin.sequence import SequenceState
from tests.helpers import scripted, tiny
from tests.helpers.agents import openai_client
from tests.helpers.families import FAMILIES

QUESTION = [{"role": "user", "content": "Add 1 to 2."}]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
KEYS = {"device": "cpu", "dtype": "float32", "sampling": {"max_tokens": 100}}
TAGS, CHANNELS = FAMILIES["plain-tags"], FAMILIES["channels"]


def opened(start, out):
    with covey.Trainer(model=start, out=out, **KEYS) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    yield from opened(TAGS.save(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def with_channels(tmp_path_factory):
    yield from opened(CHANNELS.save(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("out"))


def asker(trainer):
    client = openai_client(trainer.base_url)
    model = client.models.list().data[0].id

    def ask(messages=QUESTION, stream=False, **body):
        extra = body | {"return_token_ids": True}
        return client.chat.completions.create(model=model, messages=messages, stream=stream, extra_body=extra)

    return ask


def prompt_of(response, family=TAGS):
    return family.tokenizer.decode(response.choices[0].prompt_token_ids)


def test_replies_that_differ_only_in_their_reasoning_are_told_apart(trainer, monkeypatch):
    scripted.speak(monkeypatch, lambda _, key: TAGS.reasoned(f"way {key[-1]}", TAGS.call), tokenizer=TAGS.tokenizer)
    ask, result = asker(trainer), {"role": "tool", "content": "3"}
    choices = ask(tools=[ADD], n=2).choices
    for number, choice in enumerate(choices):
        whole = choice.message.model_dump(exclude_none=True)
        without = {key: value for key, value in whole.items() if key != "reasoning_content"}
        other_id = whole | {"tool_calls": [whole["tool_calls"][0] | {"id": "other"}]}
        for back in (whole, without, other_id):
            context = ask([*QUESTION, back, result], tools=[ADD]).choices[0].prompt_token_ids
            sampled = choice.prompt_token_ids + choice.token_ids
            assert (context[: len(sampled)], whole["reasoning_content"]) == (sampled, f"way {number}")
    unknown = without | {"tool_calls": other_id["tool_calls"]}
    assert "way" not in prompt_of(ask([*QUESTION, unknown, result], tools=[ADD]))
    assert "way" not in prompt_of(ask([*QUESTION, whole | {"reasoning_content": ""}, result], tools=[ADD]))
    edited = prompt_of(ask([*QUESTION, whole | {"reasoning_content": "my own"}, result], tools=[ADD]))
    assert ("way" in edited, "<think>my own</think>" in edited) == (False, True)


def test_a_stream_sends_reasoning_and_text_while_they_are_sampled(trainer, monkeypatch):
    scripted.speak(monkeypatch, lambda *_: "<think>We add.</think>It is 3.<end>", tokenizer=TAGS.tokenizer)
    add, received = SequenceState.add, {"reasoning_content": threading.Event(), "content": threading.Event()}
    pauses = {len("<think>We add.</th"): "reasoning_content", len("<think>We add.</think>It is"): "content"}

    def pausing(sequence, *sample):
        if key := pauses.get(len(sequence.tokens)):
            assert received[key].wait(20)
        add(sequence, *sample)

    monkeypatch.setattr(SequenceState, "add", pausing)
    texts = dict.fromkeys(received, "")
    for chunk in asker(trainer)(stream=True):
        for key, event in received.items():
            if piece := getattr(chunk.choices[0].delta, key, None):
                texts[key] += piece
                event.set()
    assert texts == {"reasoning_content": "We add.", "content": "It is 3."}


def test_reasoning_effort_goes_to_a_template_that_reads_it(with_channels):
    assert "<|message|>high" in prompt_of(asker(with_channels)(reasoning_effort="high", max_tokens=1), CHANNELS)


def test_thinking_can_be_switched_off(trainer):
    ask = asker(trainer)
    assert prompt_of(ask(max_tokens=1)).endswith("assistant\n")
    for body in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert prompt_of(ask(max_tokens=1, **body)).endswith("assistant\n<think></think>")


@pytest.mark.parametrize(
    "body", [{"reasoning_effort": "low"}, {"verbosity": "low"}, {"chat_template_kwargs": {"x": 1}}]
)
def test_what_has_no_effect_is_logged_once(trainer, caplog, body):
    ask, name = asker(trainer), next(iter(body.get("chat_template_kwargs", body)))
    with caplog.at_level(logging.WARNING):
        assert len({prompt_of(ask(max_tokens=1, **keys)) for keys in (body, body, {})}) == 1
    assert [f"'{name}'" in message for message in caplog.messages if "no effect" in message] == [True]


def test_a_top_p_of_0_takes_the_likeliest_token(trainer):
    ask = asker(trainer)
    greedy = ask(temperature=0, max_tokens=6).choices[0].token_ids
    assert [choice.token_ids for choice in ask(top_p=0, n=2, max_tokens=6).choices] == [greedy] * 2


def test_vllm_s_keys_set_a_thinking_budget_and_continue_a_started_turn(trainer):
    ask, started = asker(trainer), [*QUESTION, {"role": "assistant", "content": "<think>So"}]
    keys = {"continue_final_message": True, "add_generation_prompt": False}
    response = ask(started, **keys, thinking_token_budget=3, max_tokens=16, ignore_eos=True, seed=0)
    assert prompt_of(response).endswith("assistant\n<think>So")
    assert TAGS.tokenizer.decode(response.choices[0].token_ids[3:]).startswith("</think>")
    assert response.usage.completion_tokens_details.reasoning_tokens == 3 + len("</think>")
    with pytest.raises(openai.BadRequestError, match="last message"):
        ask(**keys)


class Echo:
    def reset(self):
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        return "again", float(action == "3"), len(self.actions) == 2


def test_an_environment_gets_the_final_text_and_a_plain_template_keeps_the_reasoning(train, tmp_path, monkeypatch):
    seen = []

    def record(completions, completion):
        seen.extend(zip(completion, ([each["content"] for each in turns] for turns in completions), strict=True))
        return [0] * len(completions)

    said = ["<think>Maybe 4.</think>3", "<think>3"]
    scripted.speak(monkeypatch, lambda _, key: said[key[3]])
    keys = {"group_size": 2, "prompts_per_step": 1, "sampling": {"max_tokens": 40}}
    rewards = [{"use": record, "in_process": True}, tiny.ids]
    result = train(model=scripted.save(tmp_path / "start"), environment=Echo, rewards=rewards, **keys)
    assert (result.metrics[0]["rewards/Echo/mean"], result.metrics[0]["episodes/sequences"]) == (1, 1)
    assert seen == [(text, [text, "again", text]) for text in said]
