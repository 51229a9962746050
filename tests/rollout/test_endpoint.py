"""OpenAI's API, through its own client, and a loop of one's own."""

import asyncio
import json
import re
import signal
import subprocess
import sys

import httpx
import openai
import pytest
import torch

import covey
from covey import InputError
from covey.rollout.endpoint.server import MAX_BODY_BYTES
from tests.helpers import scripted, stock, tiny
from tests.helpers.agents import add, call, openai_client, thrice, thrice_over_http, turns_of
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.samplers import LARGE_SGD, gap
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

HELLO = [{"role": "user", "content": "hello"}]
KEYS = {"device": "cpu", "dtype": "float32", "sampling": {"max_tokens": 12}, "group_size": 4, "log_rollouts": "tokens"}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture
def client(trainer):
    with openai_client(trainer.base_url) as client:
        yield client


@pytest.fixture
def ask(client, start):
    return lambda **keys: client.chat.completions.create(**{"model": start, "messages": HELLO} | keys)


def test_log_probs_are_the_model_s(ask, start):
    reply = ask(n=3, logprobs=True, top_logprobs=2, temperature=0.7, extra_body={"return_token_ids": True})
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    assert reply.usage.completion_tokens == sum(len(choice.token_ids) for choice in reply.choices)
    for choice in reply.choices:
        ids, entries = choice.token_ids, choice.logprobs.content
        want = stock.distributions(stock.load(start), choice.prompt_token_ids + ids, 0.7)[-len(ids) :].detach()
        assert [entry.logprob for entry in entries] == pytest.approx(want[range(len(ids)), ids].tolist(), abs=1e-4)
        tops = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(tops, want.topk(2).values, atol=1e-4, rtol=0)


def streamed(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk.choices if choice.index == index]


@pytest.mark.parametrize("stop", [None, ["a", "Zq", "~"]])
def test_a_stream_adds_up_to_the_whole_reply(ask, stop):
    keys = {"n": 2, "seed": 5, "max_completion_tokens": 300, "stop": stop, "extra_body": {"ignore_eos": True}}
    whole, chunks = ask(**keys), list(ask(**keys, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        pieces = streamed(chunks, choice.index)
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [choice.finish_reason]
        assert stop or len(pieces) > 2
    assert chunks[-1].usage == whole.usage
    assert ask(**keys | {"seed": 6}).choices[0].message != whole.choices[0].message


def test_response_format_constrains_the_reply(ask):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    reply = ask(response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}, max_tokens=30)
    assert json.loads(reply.choices[0].message.content) in ({"n": 1}, {"n": 2})
    assert ask(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_come_back_as_text_and_still_join(trainer, monkeypatch, stream):
    said = "I will add those two for you now. " + call('{"name":"add","arguments":{"b":2,"a":1}}')
    scripted.speak(monkeypatch, lambda context, _: "three" if "<tool_response>3" in context else said)
    (policy,), messages = trainer.group(1), list(HELLO)
    chat = openai_client(policy.base_url, policy.api_key).chat.completions
    keys = {"model": policy.model, "messages": messages, "tools": [ADD], "max_tokens": 200}
    if stream:
        pieces = streamed(chat.create(**keys, stream=True))
        calls, reason = pieces[-1].delta.tool_calls, pieces[-1].finish_reason
        message = {"role": "assistant", "content": "".join(p.delta.content for p in pieces), "tool_calls": calls}
        assert message["content"] == "I will add those two for you now."
    else:
        (choice,) = chat.create(**keys).choices
        message, calls, reason = choice.message, choice.message.tool_calls, choice.finish_reason
    assert reason == "tool_calls"
    result = add(**json.loads(calls[0].function.arguments))
    messages += [
        message,
        {"role": "tool", "tool_call_id": calls[0].id, "content": [{"type": "text", "text": str(result)}]},
    ]
    assert chat.create(**keys).choices[0].message.content == "three"
    (transcript,) = policy._recording.trajectory({}).transcripts
    assert tiny.byte_tokenizer().decode(turns_of(vars(transcript))[0]) == f"{said}<end>"


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"model": "other"}, 404, "no model 'other'"),
        ({"messages": []}, 400, "at least one message"),
        ({"messages": [{"role": "king", "content": "x"}]}, 400, "role must be"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "x"}]}]}, 400, "tool call needs"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, 400, "context of 4096 tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]}, 400, "data:"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 1000}, 400, "n cannot be 1000"),
        ({"presence_penalty": 0.5}, 400, "does not support 'presence_penalty'"),
        ({"extra_body": {"best_of": 2}}, 400, "Unknown key 'best_of'"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "a.json"}}}, 400, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "cannot be used"),
    ],
)
def test_errors_have_openai_s_shape(ask, keys, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        ask(**keys)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert ask(presence_penalty=0, user="me").choices


def test_malformed_oversized_and_cross_origin_requests_are_refused(trainer, client, start):
    url, body = f"{trainer.base_url}/chat/completions", {"messages": HELLO}
    assert [model.id for model in client.models.list()] == [start]
    assert httpx.post(url, content=b"{").status_code == 400
    assert httpx.post(url, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert httpx.post(url, json=body, headers={"origin": "http://localhost"}).status_code == 403
    assert httpx.post(url, json=body, headers={"host": "elsewhere.test"}).status_code == 403
    assert "error" in httpx.post(url.replace("/v1", "/episodes/gone/v1"), json=body).json()


def test_a_reply_that_nobody_waited_for_is_not_recorded(trainer):
    (policy,) = trainer.group(1)
    body = {"messages": HELLO, "max_tokens": 4000, "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{policy.base_url}/chat/completions", json=body, timeout=httpx.Timeout(30, read=0.3))
    trainer.sample([HELLO], 1)
    trainer._session.export(trainer.out / "idle").result()  # waits for all that is being sampled
    assert policy.messages == []


def test_another_address_needs_a_key(covey, llama, no_weights, monkeypatch):
    monkeypatch.delenv("COVEY_API_KEY", raising=False)
    for engine in ("builtin", "vllm"):
        code, output = covey("serve", "--model", llama, "--host", "0.0.0.0", "--engine", engine)
        assert (code, "set COVEY_API_KEY" in output) == (2, True)


@pytest.mark.slow
def test_the_command_serves_a_trained_run(train, monkeypatch):
    result = train(optimizer=LARGE_SGD, lora=2)
    monkeypatch.setenv("COVEY_API_KEY", "secret")
    command = [sys.executable, "-m", "covey", "serve", result.out, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key="wrong").models.list()
            client = openai.OpenAI(base_url=url, api_key="secret")
            keys = {"messages": HELLO, "logprobs": True, "extra_body": {"return_token_ids": True}}
            (choice,) = client.chat.completions.create(model=client.models.list().data[0].id, **keys).choices
        finally:
            server.send_signal(signal.SIGTERM)
    mask = [0] * len(choice.prompt_token_ids) + [1] * len(choice.token_ids)
    want = stock.logprobs(stock.load(result.out / "model"), choice.prompt_token_ids + choice.token_ids, mask)
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(want.tolist(), abs=1e-4)


def scored(groups):
    for policy in (policy for group in groups for policy in group):
        policy.reward = tiny.vowels(policy.messages[-1]["content"])
    return groups


@pytest.mark.parametrize("episode", [thrice, thrice_over_http])
def test_a_loop_of_one_s_own_makes_the_stock_step(llama, tmp_path, episode):
    async def run_episodes(groups):
        await asyncio.gather(*(episode(row, p) for row, group in zip(tiny.ROWS, groups, strict=False) for p in group))

    with covey.Trainer(model=llama, out=tmp_path / "out", optimizer=PLAIN_SGD | {"lr": 9}, **KEYS) as trainer:
        asyncio.run(run_episodes(groups := [trainer.group(), trainer.group(3)]))
        trainer.metrics = [trainer.train(scored(groups), optimizer={"lr": 1}, logits_per_pass=5)]
    assert [len(line["sequences"]) for line in assert_step_matches(trainer, llama)] == [1] * 7


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.slow
def test_a_loop_of_one_s_own_follows_its_weights_and_resumes(llama, tmp_path, remote):
    server = FakeVllm(llama)

    def loop(out, steps):
        keys = {"engine": server.url} if remote else {}
        with covey.Trainer(model=llama, out=tmp_path / out, optimizer={"lr": 1e-2}, **KEYS, **keys) as trainer:
            while trainer.step < steps:
                assert trainer.train(scored(trainer.sample(["hello", HELLO])))["sampler_gap"] < 1e-4
        return stock.flat(stock.load(tmp_path / out / "model").parameters())

    after_two = loop("broken", 2)
    assert stock.relative_error(loop("broken", 3) - after_two, loop("whole", 3) - after_two) < 1e-3
    server.stop()
    assert gap(stock.load(llama), tiny.lines(tmp_path / "whole/rollouts.jsonl")[-8:]) > 0.05


def test_old_samples_are_weighed_against_the_weights_that_drew_them(llama, tmp_path):
    with covey.Trainer(model=llama, out=tmp_path / "out", optimizer=LARGE_SGD, **KEYS) as trainer:
        first, second = (scored(trainer.sample(["hello"])) for _ in range(2))
        assert trainer.train(first)["clip_ratio/region_mean"] == 0
        metrics = trainer.train(second)
    assert (metrics["lag"], metrics["clip_ratio/region_mean"] > 0) == (1, True)


def test_mistakes_in_a_loop_of_one_s_own_are_named(trainer, llama):
    for keys, words in {"rewards": [len], "lag": 1, "data": tiny.ROWS}.items():
        with pytest.raises(InputError, match=f"`{keys}` has no effect"):
            covey.Trainer(model=llama, **{keys: words})
    groups = trainer.sample(["hello"])
    with pytest.raises(InputError, match="No policy has a reward"):
        trainer.train(groups)
    with pytest.raises(InputError, match="list of groups"):
        trainer.train(groups[0])
    for changes in ({"lora": 2}, {"optimizer": {"betas": [0, 0]}}, {"objective": {"kl": 1}}):
        with pytest.raises(InputError, match=r"cannot change|needs a reference"):
            trainer.train(scored(groups), **changes)
    assert trainer.step == 0
