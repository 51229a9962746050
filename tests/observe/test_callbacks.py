"""The user's functions that follow a run, and can end it."""

import pytest

from covey import InputError, UserCodeError
from tests.helpers import projects, tiny

HOOKS = """
import os

def enough(step, stop, out, at):
    with (out / "calls").open("a") as file:
        file.write(f"{os.environ.get('RANK', 0)}:{step} ")
    if step == at:
        stop()
"""
ENOUGH = {"use": "hooks.py:enough", "at": 2}


def test_parameters_are_filled_by_name_after_each_step(train):
    calls, steps = [], []

    def meddles(metrics, rollouts, mine=1):
        metrics.clear()
        rollouts[0]["prompt"][0].clear()

    callbacks = [meddles, lambda **given: calls.append(given), lambda step: steps.append(step)]
    result = train(steps=2, callbacks=callbacks, eval_data=tiny.ROWS[:1])
    assert (steps, calls[0]["out"], [call["metrics"] for call in calls]) == ([1, 2], result.out, result.metrics[1:])
    assert [line for call in calls for line in call["rollouts"]] == tiny.lines(result.out / "rollouts.jsonl")


def test_rollouts_are_given_though_none_are_logged(train):
    lines = []
    train(log_rollouts="none", callbacks=lambda rollouts: lines.extend(rollouts))
    assert len(lines) == 12


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_that_a_callback_ended_is_saved_and_can_resume(train, tmp_path, capsys, lag):
    keys = {"steps": 3, "lag": lag, "keep_checkpoints": 1, "optimizer": {"lr": 1e-3}}
    ended = train(**keys, callbacks=lambda stop: stop())
    assert (len(ended.metrics), (ended.out / "model").is_dir(), len([*ended.out.glob("checkpoints/*")])) == (1, True, 1)
    train(**keys, out=ended.out)
    assert "Since the checkpoint" not in capsys.readouterr().out
    projects.assert_same_run(ended.out, train(**keys).out)


def test_a_run_file_names_a_callback_with_its_own_keys(covey):
    (covey.folder / "hooks.py").write_text(HOOKS)
    with (covey.folder / "run.yaml").open("a") as file:
        file.write(f"callbacks: [{ENOUGH}]\nreward_workers: 0\n")
    assert covey("train", "run.yaml", "--steps", 5, "--out", "out")[0] == 0
    assert (covey.folder / "out/calls").read_text() == "0:1 0:2 "
    assert f"{covey.folder}/hooks.py:enough" in (covey.folder / "out/run.yaml").read_text()


@pytest.mark.slow
def test_the_first_rank_alone_calls_and_tracks_and_all_stop(llama, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    file = projects.project(tmp_path, llama, steps=9, callbacks=[ENOUGH], track="tensorboard", reward_workers=0)
    projects.succeed(projects.train(file, ranks=2))
    out = tmp_path / "out"
    assert ((out / "calls").read_text(), projects.steps_logged(out), (out / "model").is_dir()) == ("0:1 0:2 ", 2, True)
    assert len([*out.glob("tensorboard/*")]) == len([*out.glob("checkpoints/*")]) == 1


def test_an_exception_is_the_user_s(train):
    def broken(metrics):
        return metrics["absent"]

    with pytest.raises(UserCodeError, match="Callback 'broken', after step 1, raised KeyError") as caught:
        train(callbacks=[broken])
    assert isinstance(caught.value.__cause__, KeyError)


async def awaited(step):
    pass


@pytest.mark.parametrize(
    ("callback", "words"),
    [(lambda metric: 0, "Did you mean 'metrics'"), (awaited, "async"), (InputError, "a class"), (3, "not a function")],
)
def test_a_mistake_is_reported_before_the_weights_load(train, no_weights, callback, words):
    with pytest.raises(InputError, match=words):
        train(callbacks=[callback])
