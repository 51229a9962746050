"""Keys and tokens reach no file of a run, nor the terminal, and the run still resumes."""

import json
import shutil
from functools import partial
from traceback import format_exception

import pytest
import yaml

from covey import UserCodeError
from tests.helpers import projects, tiny

KEYS = {
    "accessToken": "Zebra-1",
    "api_keys": ["Zebra-2", "Zebra-3"],
    "credentials": {"openai": "Zebra-4"},
    "headers": {"X-Auth": "Bearer Zebra-5"},
    "url": "https://me:Zebra-6@grader.test/v1?key=Zebra-7&sig=Zebra%2B8",
    "hook": "https://chat.test/services/T01/Zebra9aaaaaaaaaaaaaaaaaaaa",
    "command": "grade --api-key Zebra-10 --fast",
    "mystery": "sk-Zebra11aaaaaaaaaaaaaaaa",
    "jwt": "eyJZebra.eyJZebra.Zebra",
    "API_KEY_PROD": "Zebra-14",
    "db_password": 71230012,
}
PLAIN = {"required_keys": ["name", "age"], "think_token": "<think>", "target_key": "reference", "max_tokens": "4096"}
PLAIN |= {"answer_key": "want", "eos_token": "</s>", "most_tokens": 5, "site": "https://grader.test/v1/models"}
GRADER = f"""
def grader(completion, step, {", ".join(KEYS | PLAIN)}):
    assert [{", ".join(KEYS)}] == {list(KEYS.values())!r} or accessToken == "Zebra-new"
    if os.environ.get("REFUSE") == str(step):
        raise ValueError(f"401 for {{url}} with {{api_keys}} and {{accessToken}}")
    return len(completion)
"""


@pytest.fixture
def file(tmp_path, llama, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    keys = {"rewards": [{"use": "rewards.py:grader", **KEYS, **PLAIN}], "reward_workers": 0, "track": "tensorboard"}
    file = projects.project(tmp_path / "p", llama, **keys)
    (tmp_path / "p/rewards.py").write_text(projects.REWARDS + GRADER)
    return file


def leaks(folder, *said):
    texts = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    texts |= {text: text.encode() for text in said}
    return [name for name, text in texts.items() if b"Zebra" in text or b"71230012" in text]


def test_no_secret_reaches_the_folder_or_the_terminal_and_the_run_resumes(covey, file, tmp_path, monkeypatch):
    out = file.parent / "out"
    monkeypatch.setenv("REFUSE", "2")
    code, failed = covey("train", file)
    assert (code, "401 for" in failed) == (1, True)
    monkeypatch.delenv("REFUSE")
    results = [covey("train", out), covey("eval", out), covey("report", out)]
    file.write_text(file.read_text().replace("Zebra-1\n", "Zebra-new\n").replace("grader.test/v1?", "other.test/v1?"))
    results.append(covey("train", file, "--steps", 3))
    assert [code for code, _ in results] == [0] * 4, results
    assert "other.test" in results[-1][1]
    assert leaks(out, failed, *(said for _, said in results)) == []
    assert PLAIN.items() <= yaml.safe_load((out / "run.yaml").read_text())["rewards"][0].items()
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "state").rglob("*.json")} == {0o600}


def test_on_another_account_the_secret_is_asked_for_only_where_it_is_needed(covey, file, tmp_path):
    out = file.parent / "out"
    covey("train", file)
    shutil.rmtree(tmp_path / "state")
    code, said = covey("train", out, "--steps", 3)
    assert (code, "rewards[0].API_KEY_PROD is a secret" in said) == (2, True), said
    assert covey("export", out, "--out", "plain")[0] == 0
    assert covey("eval", out, "--rewards", "p/rewards.py:vowels")[0] == 0
    code, said = covey("train", file, "--steps", 3)
    assert (code, said.count("Since the checkpoint")) == (0, 1)


def test_a_run_of_format_1_neither_repeats_nor_keeps_its_secrets_when_it_resumes(covey, file):
    out = file.parent / "out"
    covey("train", file)
    state = out / "checkpoints/step-000002/state.json"
    projects.edit_state(state, lambda stored: stored["identity"]["settings"].update({"rewards[0].url": KEYS["url"]}))
    assert "Zebra" in state.read_text()
    code, said = covey("train", file, "--steps", 3)
    assert (code, said.count("Since the checkpoint")) == (0, 1)
    assert leaks(out, said) == []
    assert covey("export", state.parent, "--out", "plain")[0] == 0
    assert json.loads(state.read_text())["state"]["step"] == 2


def test_a_message_about_a_wrong_setting_leaves_its_secret_out(covey):
    code, said = covey("train", "run.yaml", "--engine.url", "ftp://me:Zebra-12@127.0.0.1:1/?key=Zebra-13")
    assert (code, "Zebra" in said) == (2, False), said


def test_a_secret_that_a_function_was_bound_to_stays_out_of_its_traceback(train):
    def grader(completion, url):
        raise ValueError(f"401 for {url}")

    url = "https://grader.test/v1?key=Zebra-15"
    with pytest.raises(UserCodeError) as raised:
        train(rewards=[partial(grader, url=url)])
    assert "Zebra" not in "".join(format_exception(raised.value))


def test_text_for_the_model_is_never_taken_for_a_secret(train):
    system = "Basic geometry2. Cite https://docs.test/search?q=topic1, and write token=x."
    out = train(data={"path": tiny.ROWS, "system": system}).out
    assert yaml.safe_load((out / "run.yaml").read_text())["data"]["system"] == system
