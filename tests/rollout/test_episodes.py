"""Episodes, against stock transformers and against what the model was really shown."""

import asyncio
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from covey import InputError, LimitReached, UserCodeError
from covey.model.runner import ModelRunner
from tests.helpers import projects, scripted, stock, tiny
from tests.helpers.agents import openai_client, thrice, thrice_over_http, turns_of
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.samplers import LARGE_SGD, assert_samples_from_new_weights, gap
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches, rollouts


def thrice_blocking(row, policy):
    client, messages = openai_client(policy.base_url, policy.api_key), list(row["prompt"])
    for _ in range(3):
        chunks = client.chat.completions.create(model="any name", messages=messages, stream=True)
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        messages += [{"role": "assistant", "content": text.strip()}, {"role": "user", "content": "again"}]
    return len(text)


@pytest.mark.parametrize("episode", [thrice, thrice_over_http, thrice_blocking])
@pytest.mark.parametrize("keys", [{}, {"micro_batch_tokens": 70, "sampling": {"temperature": 0.7}}])
def test_an_sgd_step_on_three_turns_is_the_stock_step(train, llama, episode, keys):
    result = train(episode=episode, optimizer=PLAIN_SGD, **keys)
    lines = assert_step_matches(result, llama, **keys.get("sampling", {}))
    assert [list(map(len, map(turns_of, line["sequences"]))) for line in lines] == [[3]] * 12
    assert result.metrics[0]["sampler_gap"] < 1e-5
    assert result.metrics[0]["num_turns"] == 3
    assert [message["role"][0] for message in lines[0]["messages"]] == list("suauaua")
    assert lines[0]["completion"] == lines[0]["messages"][-1]["content"]


@pytest.mark.parametrize("architecture", ["gemma2", "lfm2"])
def test_an_episode_makes_the_stock_step_on_other_architectures(train, tmp_path, architecture):
    start = tiny.save(tmp_path / "start", architecture)
    assert_step_matches(train(model=start, episode=thrice, optimizer=PLAIN_SGD), start)


def test_one_turn_is_a_plain_run(train):
    async def once(row, policy):
        await policy.chat(row["prompt"])

    runs = [train(recipe="dr_grpo", episode=episode) for episode in (None, once)]
    plain, episodes = map(rollouts, runs)
    assert runs[1].metrics[0]["grad_norm"] == pytest.approx(runs[0].metrics[0]["grad_norm"])
    assert [line["sequences"][0]["tokens"] for line in episodes] == [line["sequences"][0]["tokens"] for line in plain]
    assert [line["advantage"] for line in episodes] == [line["advantage"] for line in plain]


def test_sampled_ids_stay_though_their_text_has_a_shorter_encoding(train):
    tokenizer = tiny.byte_tokenizer()
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    model = tiny.constant_model({a: 0, b: 0}, vocab_size=len(tokenizer))
    lines = rollouts(train(model=model, tokenizer=tokenizer, episode=thrice_over_http))
    assert ab in tokenizer.encode("".join(line["messages"][2]["content"] for line in lines))
    for line in lines:
        (sequence,) = line["sequences"]
        assert len(sequence["tokens"]) == len(sequence["mask"]) == len(sequence["logprobs"])
        said = [message["content"] for message in line["messages"][2::2]]
        assert turns_of(sequence) == [tokenizer.convert_tokens_to_ids(list(text)) for text in said]
        assert tokenizer.decode(sequence["tokens"]) + "<end>" == tokenizer.apply_chat_template(
            line["messages"], tokenize=False
        )


FORGETS = tiny.TEMPLATE.replace("m.content", "m.content.split('z')[-1] if m.role == 'assistant' else m.content")


@pytest.mark.parametrize("history", ["template", "append"])
def test_a_template_that_deletes_reasoning_splits_a_sequence_unless_history_appends(train, tmp_path, history):
    """All up to a `z` is reasoning here."""
    tokenizer, model = tiny.tokenizer(FORGETS), tiny.model("phi")
    with torch.no_grad():
        model.lm_head.bias[:3], model.lm_head.bias[tiny.VOCABULARY.index("z")] = -60, 1
    model.save_pretrained(start := tmp_path / "start")
    keys = {"model": start, "tokenizer": tokenizer, "history": history, "micro_batch_tokens": 90}
    result = train(**keys, episode=thrice, optimizer=PLAIN_SGD)
    lines = assert_step_matches(result, start)
    assert gap(stock.load(start), lines) < 1e-5
    assert {sum(len(turns_of(sequence)) for sequence in line["sequences"]) for line in lines} == {3}
    for line in lines:
        said, last = [message["content"] for message in line["messages"][2::2]], line["sequences"][-1]
        assert len(line["sequences"]) == 1 + (history == "template") * sum("z" in text for text in said[:2])
        shown = tokenizer.decode(last["tokens"][: -len(turns_of(last)[-1])])
        template = FORGETS if history == "template" else tiny.TEMPLATE
        keys = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        assert shown == tokenizer.apply_chat_template(line["messages"][:-1], **keys)
    assert (result.metrics[0]["episodes/sequences"] > 1) == (history == "template")


def test_each_turn_is_trained_at_its_own_temperature_and_a_greedy_one_not_at_all(train, llama, capsys):
    async def episode(row, policy):
        messages = row["prompt"]
        for temperature in (0.5, 0, 1):
            messages += [await policy.chat(messages, temperature=temperature), {"role": "user", "content": "more"}]
        return policy.member

    result, model, terms = train(episode=episode, optimizer=PLAIN_SGD), stock.load(llama), []
    for line, advantage in zip(lines := rollouts(result), stock.advantages(lines), strict=True):
        (sequence,) = line["sequences"]
        first, _ = map(len, turns_of(sequence))
        cold, warm = (stock.logprobs(model, sequence["tokens"], sequence["mask"], t) for t in (0.5, 1))
        terms.append(-advantage * torch.cat([cold[:first], warm[first:]]))
    torch.cat(terms).mean().backward()
    step = stock.flat(model.parameters()) - stock.flat(stock.load(result.out / "model").parameters())
    assert stock.relative_error(step, stock.gradient(model)) < 1e-4
    assert "temperature 0 have no gradient" in capsys.readouterr().out


@pytest.mark.parametrize("multi_step", [False, True])
def test_earlier_turns_are_not_computed_again(train, llama, monkeypatch, multi_step):
    prefilled, build = scripted.count_prefills(monkeypatch), ModelRunner.build
    monkeypatch.setattr(ModelRunner, "build", lambda *given: replace(build(*given), multi_step=multi_step))
    result = train(episode=thrice, sampling={"max_tokens": 40}, optimizer=PLAIN_SGD)
    lines = assert_step_matches(result, llama)
    assert result.metrics[0]["sampler_gap"] < 1e-5
    openings = {tuple(s["tokens"][: s["mask"].index(1)]) for line in lines for s in line["sequences"]}
    assert sum(prefilled) <= sum(map(len, openings)) + len(lines) * 2 * len("..<u:again<a:")


def test_a_slow_episode_holds_up_no_other(train):
    finished, released = [], threading.Event()

    async def episode(row, policy):
        if policy.member == 0:
            assert await asyncio.to_thread(released.wait, 60)
        await thrice(row, policy)
        finished.append(policy.member)
        if len(finished) == 9:
            released.set()

    train(episode=episode)
    assert finished[9:] == [0] * 3


def test_at_once_limits_the_episodes_under_way(train):
    running, counts = [], []

    async def episode(row, policy):
        running.append(policy)
        counts.append(len(running))
        await policy.chat(row["prompt"])
        running.remove(policy)

    train(episode=episode, limits={"at_once": 5})
    assert (len(counts), max(counts)) == (12, 5)


def test_the_endpoint_listens_where_it_is_told(train):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, urls = probe.getsockname()[1], []

    async def episode(row, policy):
        urls.append(policy.base_url)
        return await thrice_over_http(row, policy)

    train(episode=episode, endpoint={"host": "localhost", "port": port}, prompts_per_step=1)
    assert {url.split("/")[2] for url in urls} == {f"localhost:{port}"}


class PaysTwo:
    def reset(self):
        return None

    def step(self, action):
        return None, 2, True


@pytest.mark.parametrize(("key", "use"), [("episode", lambda row, policy: 2), ("environment", PaysTwo)])
def test_a_reward_weight_scales_an_episode_s_own_reward(train, key, use):
    assert train(rewards=[], **{key: {"use": use, "weight": 0.25}}).metrics[0]["reward"] == 0.5


def test_members_may_open_differently_and_cannot_alter_the_rows(train, llama):
    seeds = set()

    async def episode(row, policy):
        seeds.add((row["want"], policy.seed))
        assert len(row["prompt"]) == 2
        row["prompt"].append({"role": "user", "content": "x" * policy.member})
        await policy.chat(row["prompt"])

    def untouched(prompt, completion):
        return len(completion) if len(prompt) == 2 else 1 / 0

    assert_step_matches(result := train(episode=episode, rewards=[untouched], optimizer=PLAIN_SGD), llama)
    assert [line["messages"][2]["content"] for line in rollouts(result)[:4]] == ["", "x", "xx", "xxx"]
    assert len(seeds) == len({seed for _, seed in seeds}) == 3


async def for_ever(row, policy):
    policy.reward, messages = -1, row["prompt"]
    while True:
        messages += [await policy.chat(messages), {"role": "user", "content": "more"}]


async def for_ever_over_http(row, policy):
    policy.reward = -1
    while True:
        await thrice_over_http(row, policy)


async def never_gives_up(row, policy):
    while True:
        with suppress(LimitReached):
            await for_ever(row, policy)


@pytest.mark.parametrize("episode", [for_ever, for_ever_over_http, never_gives_up])
def test_limits_end_an_episode_that_is_still_scored(train, episode):
    for line in rollouts(train(episode=episode, limits={"turns": 2}, prompts_per_step=1)):
        assert (line["finish"], len(turns_of(line["sequences"][0]))) == ("turns", 2)
        assert line["rewards"] == {episode.__name__: -1, "vowels": tiny.vowels(line["completion"])}
    result = train(episode=episode, limits={"tokens": 30}, prompts_per_step=1)
    for sequence in (sequence for line in rollouts(result) for sequence in line["sequences"]):
        assert len(sequence["tokens"]) - sequence["mask"].index(1) <= 30
    assert result.metrics[0]["episodes/out_of_tokens"] == result.metrics[0]["completions/clipped_ratio"] == 1


def test_the_time_limit_ends_only_the_episode_that_hangs(train):
    async def episode(row, policy):
        await policy.chat(row["prompt"], ignore_eos=True)
        await asyncio.sleep(600 * (policy.member == 1))

    assert [line["finish"] for line in rollouts(train(episode=episode, limits={"seconds": 1}))[:3]] == [
        "length",
        "time",
        "length",
    ]


def test_an_episode_may_leave_the_policy_unused(train, llama, capsys):
    async def sometimes(row, policy):
        return await thrice(row, policy) if policy.member else 0

    assert_step_matches(train(episode=sometimes, optimizer=PLAIN_SGD), llama)
    train(episode=lambda row, policy: policy.member)
    assert "no episode sampled from the policy" in capsys.readouterr().out


def test_failures_name_the_row(train):
    async def asks_badly(row, policy):
        await policy.chat([*"text"])

    with pytest.raises(UserCodeError, match=r"episode on .*row.* raised KeyError") as caught:
        train(episode=lambda row, policy: row["absent"])
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(InputError, match=r"episode on .*data\.chat: true"):
        train(episode=asks_badly)
    with pytest.raises(InputError, match="finite number"):
        train(episode=lambda row, policy: "good")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"episode": lambda row: 0}, "two arguments"),
        ({"episode": thrice, "tools": [time.sleep]}, "runs its own tools"),
        ({"episode": {"use": thrice, "name": "vowels"}}, "Two rewards"),
        ({"episode": thrice, "max_turns": 3}, r"limits\.turns"),
        ({"environment": dict}, "method `reset`"),
    ],
)
def test_bad_episode_settings_are_refused(train, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        train(**keys)


def test_256_clients_lose_no_trajectory(train, llama):
    together = asyncio.Barrier(256)

    async def episode(row, policy):
        await together.wait()
        return await thrice_over_http(row, policy)

    result = train(episode=episode, prompts_per_step=8, group_size=32, sampling={"max_tokens": 4})
    assert [len(turns_of(sequence)) for line in rollouts(result) for sequence in line["sequences"]] == [3] * 256
    assert all(line["rewards"]["episode"] == len(line["completion"]) for line in rollouts(result))
    assert result.metrics[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("where", ["builtin", "server", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_episodes_follow_the_weights(train, llama, where, lag):
    server = FakeVllm(llama)
    keys = {"builtin": {}, "server": {"engine": server.url}, "cuda": {"device": "cuda"}}[where]
    result = assert_samples_from_new_weights(
        train,
        llama,
        episode=thrice,
        lag=lag,
        data=tiny.ROWS,
        eval_group_size=2,
        prompts_per_step=2,
        sampling={"max_tokens": 5},
        **keys,
    )
    server.stop()
    assert (result.metrics[-1]["lag"], result.metrics[-1]["episodes/sequences"]) == (lag, 1)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path, lag):
    keys = {"episode": thrice, "steps": 4, "lag": lag, "save_every": 2, "keep_checkpoints": 1, "optimizer": LARGE_SGD}
    unbroken = train(**keys)
    projects.crash(train, 2, **keys, out=tmp_path / "broken")
    resumed = train(**keys, out=tmp_path / "broken")
    assert [line["messages"] for line in rollouts(resumed)] == [line["messages"] for line in rollouts(unbroken)]
    assert stock.relative_error(*(stock.flat(each.model.parameters()) for each in (resumed, unbroken))) < 1e-5


@pytest.mark.slow
def test_episodes_on_two_ranks_make_the_stock_step(tmp_path, llama):
    keys = {"episode": "tests.helpers.agents.thrice_over_http", "steps": 1, "optimizer": PLAIN_SGD, "reward_workers": 0}
    projects.succeed(projects.train(projects.project(tmp_path, llama, **keys, parallel="fsdp"), ranks=2))
    result = SimpleNamespace(out=tmp_path / "out", metrics=tiny.lines(tmp_path / "out/metrics.jsonl"))
    assert len(assert_step_matches(result, llama)) == 16


def test_an_episode_stopped_before_it_returns_gets_the_worst_reward(train, capsys):
    async def episode(row, policy):
        try:
            for _ in range(3 if policy.member > 1 else 1):
                await policy.chat(row["prompt"])
        except LimitReached:
            if policy.member == 3:
                return row["typo"]
            raise
        return policy.member - 5 if row["want"] == "f" else 1

    lines = rollouts(train(episode=episode, limits={"turns": 2}, shuffle=False))
    assert [line["rewards"]["episode"] for line in lines[4:]] == [1, 1, 0, 0, -5, -4, -5, -5]
    assert ["KeyError" in str(line.get("extras")) for line in lines[:4]] == [False] * 3 + [True]
    assert "raised after its limit" in capsys.readouterr().out


def test_a_shorter_request_may_follow_one_that_is_too_long(train):
    async def episode(row, policy):
        with pytest.raises(LimitReached):
            await policy.chat("x" * 2000)
        await policy.chat("x", ignore_eos=True)

    assert {line["finish"] for line in rollouts(train(episode=episode))} == {"length"}


def test_episodes_are_not_charged_for_one_that_blocks(train):
    async def episode(row, policy):
        time.sleep(3 * (policy.member == 0))
        await asyncio.sleep(0.01)
        return await thrice(row, policy)

    assert train(episode=episode, prompts_per_step=1, limits={"seconds": 2}).metrics[0]["episodes/out_of_time"] == 0


def test_lag_refuses_turns_that_have_no_log_probs(train, llama):
    async def episode(row, policy):
        await policy.chat(row["prompt"], temperature=0.5)

    with pytest.raises(InputError, match="need the sampler's log-probs"):
        train(episode=episode, lag=1, engine=(server := FakeVllm(llama)).url)
    server.stop()
