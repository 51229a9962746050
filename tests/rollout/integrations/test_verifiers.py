"""Environments of both of verifiers' APIs. `make test-slow` also runs this under 0.4, which has only v1."""

import importlib.util
import json
import re
import signal
from pathlib import Path

import pytest

from covey import InputError
from covey.config import settings
from covey.config.holdout import split_rows
from covey.data.rows import Rows
from covey.data.source import Data
from covey.errors import UserCodeError
from tests.helpers import ROOT, scripted, tiny
from tests.helpers.agents import call
from tests.helpers.sgd_step import assert_step_matches, rollouts

FOLDER = Path(__file__).parent / "servers"
V0, V1 = (f"verifiers:{FOLDER}/adding_{api}.py" for api in ("v0", "v1"))
HAS_V0 = importlib.util.find_spec("verifiers.legacy") is not None
needs_v0 = pytest.mark.skipif(not HAS_V0, reason="verifiers 0.4 has no v0")


def script(monkeypatch, tool):
    """Calls the tool, and repeats its result, with a doubt if it is the group's first member."""

    def reply(text, key):
        if not (result := re.search(r"<tool_response>\s*(\d+)", text)):
            return call(json.dumps({"name": tool, "arguments": {"a": int(re.search(r"(\d)\+1", text)[1]), "b": 1}}))
        return result[1] if key[3] else f"{result[1]}?"

    scripted.speak(monkeypatch, reply)


def part(lines, name):
    return [line["reward_parts"]["verifiers"][name] for line in lines]


@needs_v0
def test_v0_has_its_data_turns_tools_and_rubric(play, start, monkeypatch):
    script(monkeypatch, "add")
    handler = signal.getsignal(signal.SIGTERM)
    result = play(data=V0, eval_data=V0, eval_group_size=2)
    lines = assert_step_matches(result, start, rollouts=[each for each in rollouts(result) if "advantage" in each])
    assert [(line["rewards"]["verifiers"], len(line["sequences"])) for line in lines] == [(0, 1), (2, 1)] * 2
    assert (part(lines, "right"), part(lines, "add_calls")) == ([0, 1] * 2, [1] * 4)
    assert [each["role"] for each in lines[0]["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    assert result.metrics[0]["eval_reward"] == 1
    assert signal.getsignal(signal.SIGTERM) is handler


@needs_v0
def test_a_v0_rubric_may_compare_a_group_s_members_beside_the_run_s_rewards(play, monkeypatch):
    script(monkeypatch, "add")
    data, rewards = {"path": V0, "arguments": {"compares": True}}, [lambda completion, answer: completion == answer]
    lines = rollouts(play(data=data, rewards=rewards))
    assert [line["rewards"] for line in lines] == [{"verifiers": 0.5, "lambda": 0}, {"verifiers": 2, "lambda": 1}] * 2
    assert part(lines, "longest") == [1, 0] * 2


@needs_v0
def test_an_environment_that_verifiers_ships_trains_by_its_id(play, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    scripted.speak(monkeypatch, lambda _, key: f"<answer>{'True' if key[-1] else 'False'}</answer>")
    data = {"path": "verifiers:someone/gym-v0@1.0", "arguments": {"task": "isomorphic_strings"}}
    result = play(data=data, steps=3, optimizer={"lr": 1e-4})
    assert [(line["reward"], line["grad_norm"] > 0) for line in result.metrics] == [(0.5, True)] * 3


@needs_v0
def test_a_v0_environment_s_own_failure_is_no_score(play):
    with pytest.raises(UserCodeError, match="no sandbox today"):
        play(data={"path": V0, "arguments": {"is_broken": True}})


@pytest.mark.skipif(HAS_V0, reason="this version has v0")
def test_a_v0_environment_asks_for_an_earlier_version(play, no_weights):
    with pytest.raises(InputError, match=r"verifiers<0\.4"):
        play(data=V0)


def test_v1_has_its_data_turns_tools_and_rewards(play, start, monkeypatch):
    script(monkeypatch, "math_add")
    lines = assert_step_matches(play(data=V1), start)
    assert [(line["rewards"]["verifiers"], len(line["sequences"])) for line in lines] == [(0, 1), (2, 1)] * 2
    assert (part(lines, "right"), part(lines, "turns")) == ([0, 1] * 2, [3] * 4)
    assert [each["content"] for each in lines[0]["messages"]][-2] == "Sure?"


@pytest.mark.slow
@pytest.mark.parametrize(("data", "tool"), [pytest.param(V0, "add", marks=needs_v0), (V1, "math_add")])
def test_an_episode_that_a_limit_ends_is_scored(play, monkeypatch, data, tool):
    script(monkeypatch, tool)
    lines = rollouts(play(data=data, limits={"turns": 1}))
    assert [(line["finish"], line.get("failures")) for line in lines] == [("turns", None)] * 4
    assert part(lines, "right") == [0] * 4


def test_an_episode_whose_harness_fails_at_a_limit_gets_its_group_s_worst(play, monkeypatch):
    async def play_on(self, task, context):
        for _ in range(1 + context.policy.member):
            await context.policy.chat("hi")
        context.rewards["verifiers"] = -3.0

    monkeypatch.setattr("covey.rollout.integrations.verifiers_v1.V1Environment.play", play_on)
    lines = rollouts(play(data=V1, limits={"turns": 1}, sampling={"max_tokens": 2}))
    assert [line["rewards"]["verifiers"] for line in lines] == [-3] * 4


def test_v1_episodes_pass_their_addresses_on_and_mix_with_other_rows(play, monkeypatch):
    from verifiers.v1.clients.eval import EvalClient

    made, init = [], EvalClient.__init__
    monkeypatch.setattr(EvalClient, "__init__", lambda self, config: made.append(config.base_url) or init(self, config))
    scripted.speak(monkeypatch, lambda _, key: "a" * (1 + key[-1]))
    numbers = {"path": f"verifiers:{ROOT}/examples/verifiers/next_number.py", "rows": 2}
    own = {"name": "own", "path": tiny.ROWS[:2], "rewards": [tiny.vowels]}
    lines = rollouts(play(data=[numbers, own], prompts_per_step=4, steps=3, optimizer={"lr": 1e-4}))
    scores = sorted(each for line in lines if (each := line["rewards"]["verifiers"]) is not None)
    assert scores == pytest.approx([0.3 * 48 / 50] * 6 + [0.3 * 49 / 50] * 6)
    assert len(made) <= 4
    assert all(url.startswith("http://127.0.0.1:") for url in made)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"path": "verifiers:no-such-env"}, "no module 'no_such_env'"),
        ({"arguments": {"taskset": "x"}}, "must hold the keys"),
        ({"arguments": {"retries": {"max_retries": 1}}}, "plays an episode once"),
        ({"arguments": {"solver": {"retries": {"max_retries": 1}}}}, r"arguments\.solver\.retries"),
        ({"system": "Be brief."}, "system has no effect"),
        ({"arguments": {"taskset": {"rnus": True}}}, "taskset.rnus"),
        ({"arguments": {"taskset": {"runs": True}}}, "runs commands.*solver: {runtime"),
        ({"arguments": {"solver": {"harness": {"id": "bash"}}}}, "runs commands"),
        ({"arguments": {"solver": {"client": {"type": "eval"}}}}, "the one agent that has no `client`"),
        ({"arguments": {"taskset": {"task": {"judges": [{"id": "reference"}]}}}}, r"judges\.0\.base_url"),
    ],
)
def test_mistakes_and_hosted_defaults_are_refused_before_the_model_loads(play, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        play(data={"path": V1} | keys)


NUMBERS = {"path": f"verifiers:{ROOT}/examples/verifiers/next_number.py", "arguments": {"taskset": {"largest": 4}}}
MORE_NUMBERS = NUMBERS | {"arguments": {"taskset": {"largest": 5}}}
UNSPLIT = {"path": V0, "arguments": {"has_test": False}}


@pytest.mark.parametrize(
    ("data", "held_out"), [pytest.param(UNSPLIT, UNSPLIT, marks=needs_v0), (NUMBERS, MORE_NUMBERS)]
)
def test_training_rows_do_not_pass_for_held_out_ones(data, held_out):
    rows, _ = split_rows(settings.from_mapping({"model": "a/b", "data": data, "eval_data": held_out}, {}))
    assert rows.is_evaluated_on
    with pytest.raises(InputError, match="has no split 'test'"):
        Rows(Data(**data, split="test"))


@pytest.mark.slow
def test_a_library_s_rows_and_others_can_be_evaluated_on_each_other(covey, start):
    sums = {"path": "reasoning-gym:chain_sum", "rows": 2}
    plain = {"path": "rows.jsonl", "system": "Hi.", "rows": 4}
    keys = {"model": start, "steps": 1, "group_size": 2, "sampling": {"max_tokens": 4}, "reward_workers": 0}
    pairs = [(NUMBERS, plain, "length"), (NUMBERS, sums, "reasoning_gym"), (plain, NUMBERS, "verifiers")]
    for at, (data, held_out, reward) in enumerate(pairs):
        given = keys | {"data": data, "eval_data": held_out, "rewards": ["rewards.py:length"], "out": f"out{at}"}
        (covey.folder / "mixed.yaml").write_text(json.dumps(given))
        for words in (("train", "mixed.yaml"), ("train", f"out{at}", "--steps", 2)):
            code, output = covey(*words)
            assert code == 0, output
        assert tiny.lines(covey.folder / f"out{at}/metrics.jsonl")[0][f"eval_rewards/{reward}/mean"] is not None
    (covey.folder / "mixed.yaml").write_text(json.dumps(keys | {"data": NUMBERS, "out": "alone"}))
    assert covey("train", "mixed.yaml")[0] == 0
    for flags in (["rows.jsonl", "--rewards", "rewards.py:length"], [sums["path"], "--data.rows", 2]):
        code, output = covey("eval", "alone", "--data", *flags)
        assert code == 0, output


def test_a_task_that_runs_commands_is_refused_past_the_rows_that_the_plan_checks(play, monkeypatch):
    monkeypatch.setattr("covey.config.tasks._ROWS_CHECKED", 0)
    with pytest.raises(InputError, match="runs commands"):
        play(data={"path": V1, "arguments": {"taskset": {"runs": True}}})


def test_rows_from_elsewhere_cannot_name_an_environment(play, no_weights):
    with pytest.raises(InputError, match="plays only the rows of a source"):
        play(data=[{"prompt": "x", "verifiers": {"environment": "os", "at": 0}}], environment="verifiers")
