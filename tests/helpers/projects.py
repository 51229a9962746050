"""Small projects on disk, and covey started on them as real processes."""

import json
import os
import socket
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager

import pytest
import yaml
from safetensors.torch import load_file

from covey.training.checkpoints.manager import CheckpointManager
from covey.training.learner import Learner
from tests.helpers import tiny

REWARDS = """
import os, random, time

def vowels(completion):
    return sum(map(completion.count, "aeiou")) / (1 + len(completion))

def noisy(completion):
    return random.random()

def logs_on_one_rank(completions, log_metric):
    if os.environ["RANK"] == "1":
        log_metric("only_here", 7)
    return [0.0] * len(completions)

def stumbles(step):
    if os.environ.get("STUMBLE_AT") == str(step):
        raise ValueError("the callback's cause")

def fails_on_one_rank(completion, step):
    if os.environ["RANK"] == "1" and step == 2:
        raise ValueError("the first cause")
    return len(completion)
"""


def project(folder, model, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.ROWS))
    (folder / "rewards.py").write_text(REWARDS)
    defaults = {
        "model": str(model),
        "data": "rows.jsonl",
        "rewards": ["rewards.py:vowels"],
        "steps": 2,
        "prompts_per_step": 4,
        "group_size": 4,
        "sampling": {"max_tokens": 12},
        "optimizer": {"lr": 1e-3},
        "device": "cpu",
        "dtype": "float32",
        "log_rollouts": "tokens",
        "out": "out",
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(defaults | keys))
    return folder / "run.yaml"


def start(words, ranks=1, prefixes=None, address="127.0.0.1", cwd=None):
    """One process per rank, with the variables that torchrun would set, but nobody to end the others if one dies."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": address, "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    return [
        subprocess.Popen(
            [*(prefixes[rank] if prefixes else ()), sys.executable, *map(str, words)],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
        )
        for rank in range(ranks)
    ]


def train(file, *flags, ranks=1):
    return start(["-m", "covey", "train", file, *flags], ranks)


def ended(processes, seconds=240):
    """Each one's exit code and output."""
    try:
        outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def succeed(processes):
    results = ended(processes)
    assert [code for code, _ in results] == [0] * len(results), "\n".join(output for _, output in results)
    return results[0][1]


def wait_until(condition, processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), ended(processes, 60)
        time.sleep(0.002)


@contextmanager
def as_if_killed():
    """A run that ends meanwhile saves no last checkpoint, as after SIGKILL."""
    save = CheckpointManager.save
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointManager, "save", lambda *given, is_last: None if is_last else save(*given, is_last))
        yield


def crash(train, updates, **keys):
    """Runs in this process, and is killed once that many updates are made."""
    learn = Learner.update
    with as_if_killed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Learner,
            "update",
            lambda self, *given, **keys: 1 / (self.optimizer.updates_done - updates) and learn(self, *given, **keys),
        )
        with pytest.raises(ZeroDivisionError):
            train(**keys)


def edit_state(file, edit):
    """Changes a checkpoint's `state.json`, and its checksum to match."""
    stored = json.loads(file.read_text())
    edit(stored["state"])
    file.write_text(json.dumps(stored | {"checksum": zlib.crc32(json.dumps(stored["state"]).encode())}))


def steps_logged(out):
    return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0


def weights(out):
    (file,) = (out / "model").glob("*.safetensors")
    return load_file(file)


def assert_same_run(out, unbroken):
    assert all(value.equal(weights(out)[name]) for name, value in weights(unbroken).items())
    assert (out / "rollouts.jsonl").read_text() == (unbroken / "rollouts.jsonl").read_text()
    ours, theirs = ([untimed(line) for line in tiny.lines(each / "metrics.jsonl")] for each in (out, unbroken))
    assert ours == theirs


def untimed(line):
    return {name: value for name, value in line.items() if not name.startswith(("time/", "engine/"))}
