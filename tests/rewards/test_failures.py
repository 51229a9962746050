"""A reward or an episode that fails never helps its completion, in training or in evaluation."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from itertools import count, groupby
from statistics import fmean

import pytest

from covey import Advantage, InputError, UserCodeError
from tests.helpers import tiny


def rollouts(result, name="rollouts.jsonl"):
    return tiny.lines(result.out / name)


def is_odd(tokens):
    return sum(tokens) % 2


def fails_on_odd(value):
    def penalty(tokens):
        if is_odd(tokens):
            raise ValueError("cannot grade this")
        return value(tokens)

    return {"use": penalty, "on_error": "missing"}


def assert_failures_rank_last(lines, reward="penalty"):
    mixed = 0
    for _, group in groupby(lines, lambda line: (line["step"], line["group"])):
        group = list(group)
        failed = [line["advantage"] for line in group if line["rewards"][reward] is None]
        scored = [line["advantage"] for line in group if line["rewards"][reward] is not None]
        assert max(failed, default=-1e9) <= min([0, *scored])
        mixed += bool(failed and scored)
    assert mixed


@dataclass(frozen=True)
class Reversed(Advantage):
    def of(self, rewards):
        return -rewards.centred


def test_crashing_the_worker_does_not_dodge_a_penalty(train, capsys):
    def penalty(tokens):
        import os

        return os._exit(1) if sum(tokens) % 2 else -1 - len(tokens) % 3

    result = train(rewards=[lambda: 1, penalty], reward_workers=1, prompts_per_step=1, group_size=6)
    assert_failures_rank_last(lines := rollouts(result))
    failed = [line for line in lines if "failures" in line]
    assert [line["failures"] for line in failed] == [{"penalty": "crashed its worker"}] * len(failed)
    assert result.metrics[0]["rewards/penalty/failed"] == result.metrics[0]["completions/failed"] == len(failed)
    assert f"{len(failed)} failed" in capsys.readouterr().out
    assert "crashed its worker" in (result.out / "report.html").read_text()


@pytest.mark.parametrize(
    "objective",
    [
        *({"advantage": name} for name in ("group", "leave_one_out", "reinforce++", "raw", "gdpo", "art")),
        {"advantage": {"use": "group", "scale": "batch"}, "resample": 1},
        {"advantage": Reversed()},
        {"kl": 50, "kl_in": "reward"},
    ],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_failure_ranks_last_under_every_estimator(train, objective, sign):
    penalty = fails_on_odd(lambda tokens: -sign * (1 + sum(tokens) % 3)) | {"weight": sign}
    keys = {"steps": 2, "optimizer": {"lr": 0.01}} if "kl" in objective else {}
    assert_failures_rank_last(rollouts(train(rewards=[tiny.vowels, penalty], objective=objective, **keys)))


def test_a_failure_counts_as_the_worst_of_every_reward_and_none_still_means_does_not_apply(train):
    def skips(want):
        return None

    objective = {"advantage": {"use": "group", "scale": "none"}}
    result = train(rewards=[lambda: 1, fails_on_odd(lambda _: -0.25), skips], objective=objective, prompts_per_step=1)
    totals = [-0.25 if "failures" in line else 0.75 for line in rollouts(result)]
    assert len(set(totals)) == 2
    assert [line["advantage"] for line in rollouts(result)] == [total - fmean(totals) for total in totals]
    assert result.metrics[0]["reward"] == fmean(totals)


def test_without_groups_to_compare_a_failure_ranks_below_the_whole_batch(train):
    penalty = fails_on_odd(lambda tokens: -len(tokens))
    lines = rollouts(train(rewards=[penalty], objective={"advantage": "raw"}, group_size=1, prompts_per_step=6))
    assert_failures_rank_last([line | {"group": 0} for line in lines])


def test_a_reward_without_weight_can_fail_without_changing_training(train):
    watched = train(rewards=[tiny.vowels, fails_on_odd(len) | {"weight": 0}])
    assert [line["advantage"] for line in rollouts(watched)] == [line["advantage"] for line in rollouts(train())]
    assert watched.metrics[0]["rewards/penalty/failed"] > 0


def evaluated(train, rewards, failing, size=1):
    """The evaluation before training, in which the last reward raises on the rows in `failing`."""
    *others, last = rewards

    def graded(row, step):
        if row["n"] in failing and not step:
            raise ValueError("cannot grade this")
        return last[row["n"]]

    rows = [{"prompt": "fig", "n": n} for n in range(4)]
    specs = [*others, {"use": graded, "on_error": "missing"}]
    return train(rewards=specs, data=rows, eval_data=rows, eval_group_size=size, prompts_per_step=1).metrics[0]


@pytest.mark.parametrize("size", [1, 2])
def test_a_failure_is_unsolved_in_evaluation(train, size):
    line = evaluated(train, [[1, 0, 0, 1]], failing={1, 3}, size=size)
    assert [line[f"eval_{key}"] for key in ("reward", "rewards/graded/mean", f"pass@{size}")] == [0.25] * 3
    assert line["eval_completions/failed"] == 2 * size


def test_a_failed_penalty_costs_the_other_rewards_and_the_pass(train):
    line = evaluated(train, [lambda: 1, [0, -2, -2, -2]], failing={2, 3})
    assert (line["eval_reward"], line["eval_rewards/graded/mean"], line["eval_pass@1"]) == (-1, -1.5, 0.5)


def test_an_evaluation_in_which_everything_failed_has_no_mean_and_no_pass(train):
    line = evaluated(train, [lambda: 1, [-5] * 4], failing={0, 1, 2, 3})
    assert line["eval_pass@1"] == 0
    assert not line.keys() & {"eval_reward", "eval_rewards/graded/mean"}


def test_a_penalty_that_fails_wherever_it_would_bite_gives_no_perfect_mean(train):
    line = evaluated(train, [[0, 0, -1, -1]], failing={2, 3})
    assert not line.keys() & {"eval_reward", "eval_rewards/graded/mean"}


def test_errors_that_persist_stop_the_run_with_the_traceback(train, tmp_path):
    def broken(step):
        return 1 / (step == 1)

    with pytest.raises(UserCodeError, match=r"'broken' failed .* 3 steps running.*ZeroDivisionError") as caught:
        train(rewards=[{"use": broken, "on_error": "auto"}], steps=9, out=tmp_path / "out")
    assert "return 1 / (step == 1)" in caught.value.trace
    assert len(tiny.lines(tmp_path / "out/metrics.jsonl")) == 3
    with pytest.raises(UserCodeError, match="raised ZeroDivisionError"):
        train(rewards=[{"use": lambda: 1 / 0, "on_error": "auto"}])


async def gives_up(row, policy):
    """Member 0 raises before its first turn, and member 1 after it."""
    if policy.member:
        await policy.chat(row["prompt"])
    if policy.member < 2:
        raise RuntimeError("max turns exceeded")
    return -policy.member


def test_an_episodes_exception_is_a_failure_and_the_run_continues(train, capsys):
    def replies(completions):
        return [len(each[0]["content"]) for each in completions]

    result = train(episode=gives_up, rewards=[lambda: 1, replies], eval_data=tiny.ROWS, eval_group_size=4, steps=4)
    assert_failures_rank_last(lines := rollouts(result), "gives_up")
    assert lines[0]["failures"] == {"(episode)": "raised RuntimeError: max turns exceeded"}
    assert 'raise RuntimeError("max turns exceeded")' in lines[0]["reward_notes"]["(episode)"]
    assert (result.metrics[-1]["episodes/failed"], result.metrics[0]["eval_pass@1"]) == (6, 0.5)
    assert result.metrics[0]["eval_rewards/gives_up/mean"] == fmean([-3, -3, -2, -3])
    assert "max turns exceeded" in capsys.readouterr().out


def test_an_episode_obeys_on_error_and_failures_that_persist_stop_the_run(train):
    async def mostly(row, policy):
        return 1 / (policy.member == 0)

    with pytest.raises(UserCodeError, match="raised RuntimeError: max turns"):
        train(episode={"use": gives_up, "on_error": "stop"})
    with pytest.raises(UserCodeError, match=r"episodes failed for 3 steps running") as caught:
        train(episode=mostly, steps=9)
    assert "return 1 / (policy.member == 0)" in caught.value.trace


class Costly:
    """Each step costs 1, so an episode that ends early would have the best total."""

    made = count()

    def reset(self, trouble):
        self.left, self.trouble = 2, trouble if next(self.made) % 2 else None
        return "go"

    async def step(self, action):
        if self.trouble == "hang":
            await asyncio.sleep(600)
        if self.trouble:
            raise {"raise": OSError, "cancel": asyncio.CancelledError}[self.trouble]
        self.left -= 1
        return "again", -1, not self.left


@pytest.mark.parametrize("trouble", ["raise", "cancel", "hang"])
def test_an_environment_that_raises_or_hangs_does_not_save_its_episode_the_cost(train, trouble):
    data, limits = [{"trouble": trouble}], {"seconds": 2 if trouble == "hang" else 600}
    result = train(environment=Costly, rewards=[], data=data, limits=limits, prompts_per_step=1)
    assert result.metrics[0]["episodes/failed"] == 2
    assert result.metrics[0]["reward"] == -2
    assert {line["advantage"] for line in rollouts(result)} == {0}


def test_under_a_negative_weight_running_out_of_turns_gets_the_highest_cost(train):
    async def cost(row, policy):
        for _ in range(1 if policy.member else 9):
            await policy.chat(row["prompt"])
        return policy.member

    result = train(episode={"use": cost, "weight": -1}, rewards=[], limits={"turns": 1}, prompts_per_step=1)
    assert [line["rewards"]["cost"] for line in rollouts(result)] == [3, 1, 2, 3]


def test_a_signal_ends_a_run_whose_async_reward_hangs(covey):
    (covey.folder / "rewards.py").write_text(
        "import asyncio, os, signal\n"
        "async def hangs(completions):\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "    await asyncio.sleep(20)\n"
        "    raise SystemExit('it was left to wait')\n"
    )
    assert covey("train", "run.yaml", "--rewards", "rewards.py:hangs", "--reward-workers", 0)[0] == 128 + signal.SIGTERM


def test_check_shows_a_failure_and_its_cause(covey):
    (covey.folder / "rewards.py").write_text("def picky(tokens):\n    return 1 / (sum(tokens) % 2)\n")
    _, output = covey(
        "check", "run.yaml", "--rewards", "{use: 'rewards.py:picky', on_error: auto}", "--reward-workers", 0
    )
    assert "call(s) of the reward 'picky' raised" in output
    assert "raised ZeroDivisionError" in output


def test_math_works_without_alarm_signals_as_on_windows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import signal\ndel signal.SIGALRM, signal.alarm\n")
    code = (
        "import json; from covey.rewards.builtin.rules import Math\n"
        "from covey.compat.trl.rewards import accuracy_reward\n"
        "from covey.records import Reply\n"
        "score, texts = Math().scorer(None).function, ['The answer is $0.5$', 'The answer is $3$']\n"
        "print(json.dumps([[score(Reply(t), {'answer': '1/2'}) for t in texts],"
        "accuracy_reward(texts, ['$1/2$'] * 2)]))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    output = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout
    assert json.loads(output) == [[1, 0], [1, 0]]


def test_a_value_that_is_no_number_still_stops_an_episode(train):
    with pytest.raises(InputError, match="finite number"):
        train(episode=lambda row, policy: "good" if policy.member else 1)
