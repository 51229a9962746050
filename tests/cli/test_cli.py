"""The commands and the run folder, as a user meets them."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch

from covey import InputError
from covey.cli import orders
from covey.cli.orders.rewards import exact, fields
from tests.helpers import tiny


def test_train_writes_the_run_folder(covey, tmp_path):
    code, output = covey("train", "run.yaml")
    (out,) = (tmp_path / "runs").iterdir()
    metrics, rollouts = tiny.lines(out / "metrics.jsonl"), tiny.lines(out / "rollouts.jsonl")
    assert code == 0
    assert "step 2/2  reward" in output
    assert "\x1b" not in output
    assert [(line["step"], line["lag"]) for line in metrics] == [(1, 0), (2, 0)]
    assert (
        metrics[0]["reward"]
        == metrics[0]["rewards/length/mean"]
        == sum(len(r["completion"]) for r in rollouts[:32]) / 32
    )
    assert metrics[0].keys() >= {"grad_norm", "completions/mean_length", "sampler_gap", "time/step", "time/update"}
    keys = "step group source row prompt columns completion rewards reward solved advantage finish length"
    assert list(rollouts[0]) == keys.split()
    assert (out / "model/model.safetensors").exists()


def test_the_resolved_run_file_repeats_the_run(covey, tmp_path):
    covey("train", "run.yaml", "--out", "first", "--seed", "3")
    covey("train", "first/run.yaml", "--out", "second")
    automatic = re.findall(r"(\w+): auto$", (tmp_path / "first/run.yaml").read_text(), re.MULTILINE)
    assert automatic == ["precision", "gradient_checkpointing"]  # with these, no other machine gives another result
    for name in ("rollouts.jsonl", "model/model.safetensors"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


def test_rollouts_can_be_left_out(train):
    assert not (train(log_rollouts="none").out / "rollouts.jsonl").exists()


def test_a_setting_that_has_no_effect_is_reported(train, capsys):
    train(eval_every=1)
    assert "eval_every has no effect without eval_data" in capsys.readouterr().out


def test_check_tries_the_rewards_and_writes_nothing(covey, tmp_path):
    before = set(tmp_path.iterdir())
    code, output = covey("check", "run.yaml")
    assert (code, set(tmp_path.iterdir())) == (0, before)
    assert all(word in output for word in ("fast: shared prefixes", "GB available", "length ", "Ready to train"))
    assert covey("check", "run.yaml", "--rewards", "rewards.py:broken")[0] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing.yaml"], "Cannot read nothing.yaml"),
        (["rows.jsonl"], "rows.jsonl, line 2"),
        (["run.yaml", "--stpes", "3"], "Did you mean 'steps'"),
        (["run.yaml", "--steps"], "steps cannot be true"),
        (["run.yaml", "steps=3"], "Unexpected 'steps=3'"),
        (["run.yaml", "--data", "gone.jsonl"], "gone.jsonl"),
        (["run.yaml", "--model", "./gone"], "not a folder with a config.json"),
        (["run.yaml", "--out", "."], "would overwrite"),
        (["run.yaml", "--out", "rows.jsonl/run"], "is a file"),
        (["run.yaml", "--sampling.max_tokens", "5000"], "whole context is 1024"),
        ([], "'model' is required"),
    ],
)
def test_a_users_mistake_exits_2_without_a_traceback(covey, no_weights, words, message):
    code, output = covey("train", *words)
    assert (code, message in output, "Traceback" in output) == (2, True, False), output


def test_a_failure_in_user_code_shows_that_code_and_the_row_and_the_folder_can_be_reused(covey):
    code, output = covey("train", "run.yaml", "--rewards", "rewards.py:broken", "--shuffle", "false", "--out", "o")
    assert code == 1
    assert all(text in output for text in ("return int(want)", "rows.jsonl, line 1", "apple"))
    assert "calling.py" not in output
    assert covey("train", "run.yaml", "--out", "o")[0] == 0


def test_a_finished_run_is_never_overwritten(train):
    out = train().out
    with pytest.raises(InputError, match="already holds a run"):
        train(out=out)


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    def intruder():
        return train(out=tmp_path / "shared")

    with pytest.raises(InputError, match="another run is using"):
        train(out=tmp_path / "shared", rewards=[intruder])


def test_a_model_object_trains_the_same_whatever_state_it_is_in(train):
    model = tiny.model()
    model(torch.tensor([[4, 5]])).logits.sum().backward()
    model.generation_config.temperature = 0.6
    with torch.no_grad():
        result = train(model=model, tokenizer=tiny.tokenizer())
    assert result.metrics[0]["grad_norm"] == pytest.approx(train().metrics[0]["grad_norm"])
    assert (result.out / "model/model.safetensors").exists()


def test_a_tokenizer_with_ids_that_the_model_lacks_is_refused(train, no_weights):
    with pytest.raises(InputError, match="no embedding for token"):
        train(model=tiny.model(vocab_size=20), tokenizer=tiny.tokenizer())


def test_damaged_weights_are_a_users_mistake(train, tmp_path):
    folder = tiny.save(tmp_path / "damaged")
    os.truncate(f"{folder}/model.safetensors", 100)
    with pytest.raises(InputError, match="could not load"):
        train(model=folder)


@pytest.mark.slow
def test_a_terminal_gets_a_live_panel_in_which_text_stays_text(covey, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "[/bold]\x1b]0;title\x07"}))
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-m", "covey", "train", "run.yaml"]
    shown = b""
    with (
        subprocess.Popen(command, stdout=writer, stderr=writer, env=environment) as process,
        open(reader, "rb", 0) as screen,
    ):
        os.close(writer)
        while chunk := _read(screen):
            shown += chunk
    assert process.returncode == 0
    assert all(text in shown for text in (b"left; last step: sample", b"completion", rb"[/bold]\x1b]0;title\x07"))
    assert b"\x1b]0;" not in shown


def _read(screen):
    try:
        return screen.read(4096)
    except OSError:  # how Linux says that the other end has closed
        return b""


def test_help_does_not_import_torch():
    script = "import sys, covey.cli.main; assert not {'torch', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_demo_leaves_files_that_train_again_and_never_replaces_edits(covey, llama, tmp_path):
    small = ["--model", llama, "--steps", "1"]
    code, output = covey("demo", "--out", "d", *small)
    assert (code, "64 unseen orders: 0% before" in output) == (0, True)
    assert covey("train", "d/demo.yaml", *small)[0] == 0
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/rewards.py").write_text("# mine")
    assert covey("demo", "--out", "mine", *small)[0] == 2
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["# mine"]


def test_the_demo_holds_out_other_orders_and_gives_partial_credit():
    training, held_out = orders.rows()
    assert not {row["want"] for row in training} & {row["want"] for row in held_out}
    want = '{"name": "Ada", "item": "cups", "count": 3}'
    answers = [want + "\n", 'Sure: {"name": "Ada", "count": "3"}', "{oops}", "none"]
    assert [(exact(text, want), fields(text, want)) for text in answers] == [(1, 1), (0, 1 / 3), (0, 0), (0, 0)]
