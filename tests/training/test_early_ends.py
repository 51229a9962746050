"""However a run ends, its last whole step is saved, and a rerun deletes nothing."""

import os
import random
import shutil
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import covey
from covey import InputError, UserCodeError
from tests.helpers import projects, tiny

KEYS = {"steps": 5, "keep_checkpoints": 2, "prompts_per_step": 2, "optimizer": {"lr": 1e-2}}
HELD_OUT = [{"prompt": [{"role": "user", "content": "plum"}], "want": "p"}]


def saved_steps(out):
    return sorted(int(folder.name[5:]) for folder in out.glob("checkpoints/step-*"))


class Fault:
    """Does something at one step, until it is mended."""

    def __init__(self, step, action):
        self.step, self.action, self.is_mended, self.now = step, action, False, 1

    def at(self, step):
        if step == self.step and not self.is_mended:
            self.action()


def fail():
    raise ValueError("it broke")


def places(fault):
    """Settings that meet the fault in each piece of the user's code."""

    def reward(completion, step):
        return tiny.vowels(completion) + random.random() / 100

    def faulty(completion, step):
        fault.at(step)
        return reward(completion, step)

    def in_evaluation(completion, step, want):
        return faulty(completion, step) if want == "p" else reward(completion, step)

    def count(step):
        fault.now = step + 1

    async def episode(row, policy):
        fault.at(fault.now)
        return tiny.vowels((await policy.chat(row["prompt"]))["content"])

    @dataclass(frozen=True)
    class Plain(covey.Term):
        def loss(self, tokens):
            fault.at(fault.now)
            return -tokens.ratio * tokens.advantage

    return {
        "reward": {"rewards": [faulty]},
        "evaluation": {"rewards": [in_evaluation], "eval_data": HELD_OUT, "eval_every": 3},
        "callback": {"callbacks": [lambda step: fault.at(step)]},
        "episode": {"episode": {"use": episode, "on_error": "stop"}, "rewards": [], "callbacks": [count]},
        "term": {"objective": {"term": Plain()}, "callbacks": [count]},
    }


def finish_and_compare(train, fault, keys, out):
    fault.is_mended = True
    random.seed(1)
    train(**keys, out=out)
    random.seed(0)
    unbroken = train(**keys).out
    projects.assert_same_run(out, unbroken)
    if "eval_data" in keys:
        assert (out / "eval_rollouts.jsonl").read_text() == (unbroken / "eval_rollouts.jsonl").read_text()
    assert not (out / "superseded").exists()


@pytest.mark.parametrize(
    ("place", "step", "saved"),
    [
        ("reward", 3, 2),
        ("evaluation", 3, 3),
        ("evaluation", 5, 5),
        ("callback", 3, 3),
        ("episode", 3, 2),
        ("term", 3, 2),
    ],
)
def test_an_error_saves_the_last_whole_step_and_the_rerun_ends_as_if_unbroken(train, tmp_path, place, step, saved):
    fault, out = Fault(step, fail), tmp_path / "out"
    keys = KEYS | places(fault)[place]
    random.seed(0)
    with pytest.raises(UserCodeError, match="it broke"):
        train(**keys, out=out)
    assert max(saved_steps(out)) == saved
    finish_and_compare(train, fault, keys, out)


def test_under_lag_an_error_in_a_batch_sampled_ahead_saves_the_steps_before_it(train, tmp_path):
    fault, out = Fault(3, fail), tmp_path / "out"
    keys = KEYS | places(fault)["reward"] | {"lag": 1, "out": out}
    with pytest.raises(UserCodeError, match="it broke"):
        train(**keys)
    assert saved_steps(out) == [2]
    fault.is_mended = True
    assert [line["step"] for line in train(**keys).metrics] == [1, 2, 3, 4, 5]


def test_episodes_that_keep_failing_end_the_run_with_a_checkpoint(train, tmp_path):
    fault, out = Fault(2, fail), tmp_path / "out"
    keys = places(fault)["episode"]
    keys |= {"episode": keys["episode"]["use"], "callbacks": [lambda: setattr(fault, "now", 2)]}
    with pytest.raises(UserCodeError, match="it broke"):
        train(**KEYS | keys, out=out)
    assert saved_steps(out) == [projects.steps_logged(out)]


@pytest.mark.parametrize("kind", [signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_that_would_kill_the_process_saves(train, tmp_path, kind):
    def send():
        assert signal.getsignal(kind) != signal.SIG_DFL  # or this would end the tests
        os.kill(os.getpid(), kind)

    with pytest.raises(SystemExit) as ended:
        train(**KEYS | places(Fault(3, send))["callback"], out=tmp_path / "out")
    assert (ended.value.code, saved_steps(tmp_path / "out")) == (128 + kind, [3])
    assert signal.getsignal(kind) == signal.SIG_DFL


def test_under_nohup_a_hangup_is_still_ignored(train, request):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, usual))
    assert len(train(**KEYS | places(Fault(1, lambda: os.kill(os.getpid(), signal.SIGHUP)))["callback"]).metrics) == 5


def test_a_second_ctrl_c_drops_the_step_and_saves_the_one_before(train, tmp_path):
    def press_twice():
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)

    fault, out = Fault(3, press_twice), tmp_path / "out"
    keys = KEYS | places(fault)["reward"]
    random.seed(0)
    with pytest.raises(KeyboardInterrupt):
        train(**keys, out=out)
    assert saved_steps(out) == [2]
    finish_and_compare(train, fault, keys, out)


def between_two_updates():
    updates = iter(range(1, 100))
    fault = Fault(3, lambda: fail() if next(updates) == 2 else None)
    return fault, KEYS | places(fault)["term"] | {"passes": 2}


def test_an_error_between_two_updates_saves_the_step_before_them(train, tmp_path):
    (fault, keys), out = between_two_updates(), tmp_path / "out"
    with pytest.raises(UserCodeError):
        train(**keys, out=out)
    assert saved_steps(out) == [2]
    finish_and_compare(train, fault, keys, out)


def test_large_weights_that_have_had_part_of_a_step_are_not_saved_as_a_whole_one(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("covey.training.checkpoints.manager._MOST_COPIED_BYTES", 0)
    with pytest.raises(UserCodeError):
        train(**between_two_updates()[1], out=tmp_path / "out")
    assert saved_steps(tmp_path / "out") == []
    assert "only part of step 3" in capsys.readouterr().out


def test_a_checkpoint_whose_evaluation_was_made_up_can_be_the_best(train, tmp_path):
    fault = Fault(2, fail)
    keys = KEYS | {"eval_data": HELD_OUT, "eval_every": 1, "keep_checkpoints": 1, "out": tmp_path / "out"}
    keys["rewards"] = [lambda step, want: (want == "p" and fault.at(step)) or float(step == 2)]
    with pytest.raises(UserCodeError):
        train(**keys)
    fault.is_mended = True
    assert saved_steps(train(**keys).out) == [2, 5]


@pytest.mark.parametrize(("save_every", "kept"), [(100, 0), (2, 2)])
def test_a_rerun_after_a_kill_sets_aside_the_lines_that_it_replaces(train, tmp_path, save_every, kept):
    keys, out = KEYS | {"save_every": save_every}, tmp_path / "out"
    projects.crash(train, 3, **keys, out=out)
    with (out / "rollouts.jsonl").open("a") as log:
        log.write('{"step": 4, "gro')
    before = {name: (out / name).read_text() for name in ("metrics.jsonl", "rollouts.jsonl")}
    train(**keys, out=out)
    for name, text in before.items():
        aside = (out / "superseded/1" / name).read_text()
        assert aside.startswith(f'{{"step": {kept + 1},')
        assert text.endswith(aside)
        assert (out / name).read_text().startswith(text.removesuffix(aside))
    projects.assert_same_run(out, train(**keys).out)


OWN_LOOP = """
import os, signal, sys, covey

def step(trainer):
    groups = trainer.sample(["apple"], max_tokens=4)
    for at, policy in enumerate(groups[0]):
        policy.reward = at
    trainer.train(groups)

failing = covey.Trainer(model=sys.argv[1], out=sys.argv[2] + "/never-closed")
step(failing)
with covey.Trainer(model=sys.argv[1], out=sys.argv[2] + "/in-a-block") as trainer:
    step(trainer)
    step(trainer)
    os.kill(os.getpid(), signal.SIGTERM)
    step(trainer)
"""


@pytest.mark.slow
def test_sigterm_saves_a_trainer_whether_or_not_its_script_closes_it(llama, tmp_path):
    ((code, output),) = projects.ended(projects.start(["-c", OWN_LOOP, llama, tmp_path]))
    assert code == 143, output
    assert [saved_steps(tmp_path / name) for name in ("never-closed", "in-a-block")] == [[1], [2]]
    assert (tmp_path / "never-closed/model/config.json").exists()


def room(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def test_a_disk_that_cannot_hold_the_checkpoints_is_refused_before_the_weights_load(
    train, tmp_path, monkeypatch, request
):
    size = sum(tensor.numel() for tensor in train().model.parameters())
    room(monkeypatch, (4 * 12 + 4) * size)  # two kept, the best and one being written, at 12 bytes; and the model
    train(**KEYS, save_every=1)
    room(monkeypatch, (4 * 12 + 4) * size - 1)
    train(**KEYS | {"keep_checkpoints": 1}, save_every=1)
    request.getfixturevalue("no_weights")
    with pytest.raises(InputError, match=r"up to 4 checkpoint.*lower keep_checkpoints"):
        train(**KEYS, save_every=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_needs_room_only_for_itself(train, monkeypatch):
    size = sum(tensor.numel() for tensor in train(lora=1).model.parameters() if tensor.requires_grad)
    room(monkeypatch, 16 * size)
    train(lora=1, keep_checkpoints=1)
    room(monkeypatch, 15 * size)
    with pytest.raises(InputError, match="of disk"):
        train(lora=1, keep_checkpoints=1)
