"""The one message that lists every refusal, and the flag `--leave-out`."""

import os
import shlex

import pytest
import yaml

from covey import InputError
from covey.api import serve
from tests.helpers import tiny
from tests.helpers.dialects import translated

FAULTS = """
use_dora: true
my_own_option: 3
lr_scheduler_kwargs: {min_lr_rate: 0.25, power: 2}
generation_kwargs: {top_k: 7, num_beams: 4, min_tokens: 3}
datasets: [{path: rows.jsonl, colour: red}]
"""
NAMES = {
    *("use_dora", "my_own_option", "lr_scheduler_kwargs.power"),
    *("generation_kwargs.num_beams", "generation_kwargs.min_tokens", "datasets.colour"),
}


@pytest.fixture
def covey(covey, llama, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    least = f"model_name_or_path: {llama}\nreward_funcs: [think_format_reward]\nmax_completion_length: 4\nmax_steps: 1"
    (covey.folder / "c.yaml").write_text(least + FAULTS)
    return covey


def suggested(text):
    """The flag on the last line."""
    words = shlex.split(text.strip().splitlines()[-1])
    assert words[0] == "--leave-out"
    return words


@pytest.mark.parametrize("command", ["train", "check"])
def test_one_message_has_every_refusal_and_ends_with_a_flag_that_works(covey, command):
    code, text = covey(command, "c.yaml", "--reward-workers", 0)
    assert (code, set(suggested(text)[1:])) == (2, NAMES)
    assert all(f"\n  {name}: " in text for name in NAMES)
    flag = suggested(text)
    code, text = covey(command, "c.yaml", "--reward-workers", 0, *flag)
    assert (code, f"Left out, as asked: {', '.join(flag[1:])}." in text) == (0, True), text[-500:]
    if command == "train":
        assert [line["step"] for line in tiny.lines(covey.folder / "trainer_output/metrics.jsonl")] == [1]


def test_leaving_a_key_out_keeps_the_rest_of_its_option(covey):
    text = covey("convert", "c.yaml", "--leave-out", ",".join(NAMES))[1]
    keys = yaml.safe_load(text)
    assert (keys["sampling"]["top_k"], keys["optimizer"]["min_lr_ratio"]) == (7, 0.25)
    assert (keys["data"]["path"], "NOT CONVERTED" in text) == ([{"path": "rows.jsonl"}], False)


def test_an_option_that_is_left_out_takes_its_default(covey):
    keys = yaml.safe_load(covey("convert", "c.yaml", "--leave_out", "max_completion_length")[1])
    assert keys["sampling"]["max_tokens"] == 512


def test_the_suggested_flag_keeps_the_names_so_far_and_drops_a_misspelt_one(covey):
    code, text = covey("train", "c.yaml", "--leave-out", "use_dora", "--leave-out", "my_own_opton", "datasets.color")
    assert (code, set(suggested(text)[1:])) == (2, NAMES)
    assert "--leave-out my_own_opton: the config has no such option. Did you mean 'my_own_option'" in text
    assert "--leave-out datasets.color: the config has no such option." in text


def test_a_converted_file_shows_the_flag_too(covey):
    assert "\n#   --leave-out use_dora my_own_option " in covey("convert", "c.yaml")[1]


@pytest.mark.parametrize("command", [["swift", "rollout"], ["serve", "serve.sh"]])
def test_a_server_takes_the_flag(covey, llama, monkeypatch, command):
    served = []
    monkeypatch.setattr(serve, "serve", lambda settings, _: served.append(settings))
    (covey.folder / "serve.sh").write_text("swift rollout --port 8123")
    words = [*command, "--model", llama, "--ssl_keyfile", "key.pem"]
    assert covey(*words, *suggested(covey(*words)[1]))[0] == 0
    assert [each.model for each in served] == [str(llama)]


def test_a_variable_that_only_a_shell_knows_can_be_left_out_alone(covey):
    (covey.folder / "run.sh").write_text("export A=$(date) B=1\nswift rlhf --rlhf_type grpo --num_generations 1")
    assert suggested(covey("swift", "rlhf", "run.sh")[1]) == ["--leave-out", "ENV.A"]
    assert "# Set in the environment: B.\n" in covey("convert", "run.sh", "--leave-out", "ENV.A")[1]


def test_what_a_run_cannot_lack_is_not_offered(covey):
    text = covey("swift", "rlhf", "--rlhf_type", "dpo", "--num_generations", 3, "--use_dora", "true")[1]
    assert ("rlhf_type: " in text, "num_generations: " in text) == (True, True)
    assert suggested(text) == ["--leave-out", "use_dora"]


def test_a_python_script_is_offered_no_flag():
    with pytest.raises(InputError, match=r"use_dora: [^\n]*\Z"):
        translated("trl", {"use_dora": True}).accept()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["run.yaml", "--leave-out", "steps"], "is for other tools' configs"), (["c.yaml", "--leave-out"], "needs the")],
)
def test_a_misuse_of_the_flag_is_named(covey, words, message):
    code, text = covey("train", *words)
    assert (code, f"--leave-out {message}" in text) == (2, True)
