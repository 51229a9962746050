"""Rewards in worker processes. Those here are local functions, so that a worker need not import torch for them."""

import threading

import psutil
import pytest

from covey import InputError, UserCodeError
from tests.helpers import tiny


@pytest.fixture
def train(train):
    return lambda *rewards, **keys: train(**{"rewards": rewards, "reward_workers": 2, "shuffle": False} | keys)


def scores(result, name):
    return [line["rewards"][name] for line in tiny.lines(result.out / "rollouts.jsonl")]


def test_a_reward_that_spins_in_c_is_killed_and_the_others_keep_their_scores(train, tmp_path, capsys):
    mark = str(tmp_path / "spun")

    def spins(completion):
        import os
        import re
        import subprocess

        try:
            file = os.open(mark, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
        except FileExistsError:
            return len(completion)
        os.write(file, f"{os.getpid()} {subprocess.Popen(['sleep', '600'], start_new_session=True).pid}".encode())
        return bool(re.match("(a+)+b", "a" * 99))

    result = train(spins, lambda: 1, reward_timeout=2)
    assert (scores(result, "spins").count(None), scores(result, "lambda")) == (1, [1] * 12)
    assert result.metrics[0]["rewards/spins/timeouts"] == result.metrics[0]["rewards/spins/missing"] == 1
    assert "1 call(s) of the reward 'spins' passed reward_timeout" in capsys.readouterr().out
    for pid in map(int, (tmp_path / "spun").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_reward_may_set_an_alarm_and_print(train):
    def alarmed(completion):
        import signal

        signal.signal(signal.SIGALRM, print)
        signal.alarm(0)
        print("noise")
        return len(completion)

    assert scores(train(alarmed), "alarmed") == scores(train(alarmed, reward_workers=0), "alarmed")


def test_an_exception_stops_the_run_with_its_traceback_unless_told_otherwise(train, capsys):
    def broken(want):
        return 1 / (want != "f")

    with pytest.raises(UserCodeError, match=r"row 3.*fig.*ZeroDivisionError") as caught:
        train(broken)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert 'return 1 / (want != "f")' in caught.value.trace
    for workers in (0, 2):
        result = train({"use": broken, "on_error": "missing"}, reward_workers=workers)
        assert scores(result, "broken") == [1] * 8 + [None] * 4
        assert "4 call(s) of the reward 'broken' raised" in capsys.readouterr().out


def test_a_crashed_worker_is_replaced(train):
    def crashes(want):
        import ctypes

        return ctypes.string_at(0) if want == "f" else 1

    result = train(crashes, prompts_per_step=4, group_size=2)
    assert scores(result, "crashes") == [1] * 4 + [None] * 2 + [1] * 2
    assert result.metrics[0]["rewards/crashes/crashes"] == 2


def test_async_calls_run_together_and_one_that_hangs_or_spins_costs_only_itself(train):
    arrived = []

    async def together():
        import asyncio

        arrived.append(1)
        while len(arrived) < 12:
            await asyncio.sleep(0.01)
        return 1

    async def stuck(want):
        import asyncio

        while want == "f":
            pass
        await asyncio.sleep(600 * (want == "g"))
        return 1

    assert scores(train(together), "together") == [1] * 12
    result = train(stuck, reward_timeout=1, prompts_per_step=5, group_size=1, objective={"advantage": "raw"})
    assert scores(result, "stuck") == [1, 1, None, None, 1]


def test_time_outs_on_most_calls_for_three_steps_stop_the_run(train, tmp_path):
    def sleeps(completions, step):
        import time

        time.sleep(600 * (step != 2))
        return [1] * len(completions)

    with pytest.raises(InputError, match="'sleeps' timed out on more than half its calls for 3 steps running"):
        train(sleeps, reward_timeout=0.5, steps=9, out=tmp_path / "out")
    assert len(tiny.lines(tmp_path / "out/metrics.jsonl")) == 4


def test_batch_rewards_log_from_a_worker(train):
    def batch(completions, log_metric, log_extra, trainer_state):
        import numpy

        log_metric("seen", len(completions) + trainer_state.global_step)
        log_extra("index", range(len(completions)))
        return numpy.arange(len(completions))

    result = train(batch)
    assert (result.metrics[0]["seen"], scores(result, "batch")) == (12, list(range(12)))
    assert [line["extras"]["index"] for line in tiny.lines(result.out / "rollouts.jsonl")] == list(range(12))


def test_a_reward_with_state_runs_here_where_the_deadline_only_warns(train, capsys):
    seen, lock = [], threading.Lock()

    def counts():
        import time

        time.sleep(0.02)
        return seen.append(1) or 1

    def locked():
        with lock:
            return 2

    result = train({"use": counts, "in_process": True}, locked, reward_timeout=0.01)
    assert (len(seen), scores(result, "counts"), scores(result, "locked")) == (12, [1] * 12, [2] * 12)
    output = capsys.readouterr().out
    assert "Reward 'locked' runs in this process" in output
    assert "12 call(s) of the reward 'counts' passed reward_timeout, but cannot be stopped" in output


def test_scoring_begins_while_others_are_still_sampled(train, tmp_path):
    model, mark = tiny.model(), str(tmp_path / "scored")

    def marks():
        return open(mark, "a").close() or 1

    def waits(*_):
        passes.append((tmp_path / "scored").exists())
        threading.Event().wait(0.01)

    passes = []
    model.register_forward_pre_hook(waits)
    train(marks, model=model, tokenizer=tiny.tokenizer(), sampling={"max_tokens": 200}, engine={"width": 2})
    assert sum(passes) > 10  # the update is a single pass


def test_a_reward_that_draws_is_repeated_by_the_seed(train):
    def noise():
        import random

        return random.random()

    first, again, other = (
        scores(train(noise, seed=seed, reward_workers=count), "noise") for seed, count in [(0, 1), (0, 3), (1, 1)]
    )
    assert first == again != other
    assert len(set(first)) > 6


def test_built_ins_and_notebook_functions_run_in_workers(train, capsys):
    cell, children = {"__name__": "__main__"}, psutil.Process().children()
    exec("import os\nHOME = os.getpid()\ndef elsewhere(): return os.getpid() != HOME", cell)
    rows = [{"question": "one", "answer": "1"}]
    builtins = [
        "math",
        "cosine",
        "format",
        "exact",
        "repetition",
        {"use": "regex", "pattern": "a"},
        {"use": "json_schema", "schema": {}},
    ]
    remote, local = (train(cell["elsewhere"], *builtins, data=rows, reward_workers=count) for count in (1, 0))
    assert "runs in this process" not in capsys.readouterr().out
    for got, want in zip(
        tiny.lines(remote.out / "rollouts.jsonl"), tiny.lines(local.out / "rollouts.jsonl"), strict=True
    ):
        assert got["rewards"] == want["rewards"] | {"elsewhere": 1}
    left = set(psutil.Process().children()) - set(children)
    assert [child for child in left if "math_process" not in child.cmdline()[-1]] == []  # which lasts as we do


def test_a_worker_loads_only_the_files_it_needs_as_they_were_at_the_start(train, tmp_path):
    (tmp_path / "heavy.py").write_text(f"open({str(tmp_path / 'loads')!r}, 'a').write('x')\ndef heavy(): return 1")
    edits = (
        "import os\ndef edits(want):\n    open(__file__, 'w').write('broken(')\n    return want != 'a' or os._exit(1)"
    )
    (tmp_path / "edits.py").write_text(edits)
    result = train(
        {"use": f"{tmp_path}/heavy.py:heavy", "in_process": True}, f"{tmp_path}/edits.py:edits", group_size=2
    )
    assert scores(result, "edits") == [None] * 4 + [1] * 2
    assert (tmp_path / "loads").read_text() == "x"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_can_terminate_a_child_that_it_forked(train, workers):
    def forks():
        import multiprocessing
        import time

        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        time.sleep(0.1)
        child.terminate()
        child.join()
        return child.exitcode

    assert scores(train(forks, reward_workers=workers, prompts_per_step=1, group_size=2), "forks") == [-15] * 2
