"""Episodes with real OpenEnv servers."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from covey import InputError
from tests.helpers import scripted
from tests.helpers.agents import call
from tests.helpers.sgd_step import assert_step_matches, rollouts

APPS = Path(__file__).parent / "servers/openenv_apps.py"
GRID = {"use": "openenv", "app": f"{APPS}:grid"}


def member(key):
    return key[3]


def contents(line):
    return [each["content"] for each in line["messages"]]


def test_the_library_s_own_echo_environment_trains(play, tmp_path, monkeypatch):
    """It takes one session at a time and never ends, and it pays 0.1 for each character."""
    without_uv = {"PATH": ""}  # with which it would also resolve the dependencies
    subprocess.run([sys.executable, "-m", "openenv.cli", "init", "echo_env"], cwd=tmp_path, check=True, env=without_uv)
    scripted.speak(monkeypatch, lambda text, key: "hello"[: 1 + member(key)])
    environment = {"use": "openenv", "app": tmp_path / "echo_env", "observation": "echoed_message", "weight": 2}
    result = play(data="seeds:6", environment=environment, limits={"turns": 2}, steps=3, optimizer={"lr": 1e-4})
    lines = rollouts(result)
    assert [line["rewards"]["openenv"] for line in lines] == pytest.approx([0.2, 0.4] * 6)
    assert contents(lines[1])[1:4] == ["he", "he", "he"]
    assert [line["reward"] for line in result.metrics] == pytest.approx([0.6] * 3)


@pytest.mark.slow
def test_actions_of_several_fields_are_json_and_a_wrong_one_is_told_so(play, start, monkeypatch):
    def reply(text, key):
        return ["north", '{"x": "far"}', f'```json\n{{"x": {member(key)}, "y": 1}}\n```'][text.count("Error")]

    scripted.speak(monkeypatch, reply)
    environment = GRID | {"reset": {"size": 9}, "servers": 2}
    lines = assert_step_matches(play(data="seeds:2", environment=environment, shuffle=False), start)
    assert [(line["rewards"]["openenv"], len(line["sequences"])) for line in lines] == [(0, 1), (1, 1)] * 2
    observation, schema = contents(lines[2])[0].split("\n\n")
    assert json.loads(observation) == {"text": "seed 1", "size": 9}
    assert json.loads(schema.partition("schema: ")[2])["required"] == ["x", "y"]


@pytest.mark.slow
def test_an_environment_s_tools_are_called_as_tools(play, start, monkeypatch):
    def reply(text, key):
        number = ["few", 1, 6 + member(key)][text.count("</tool_response>")]
        return call(json.dumps({"name": "buy", "arguments": {"number": number}}))

    scripted.speak(monkeypatch, reply)
    result = play(data=[{"question": "Shop."}], environment=GRID | {"app": f"{APPS}:shop"}, prompts_per_step=1)
    lines = assert_step_matches(result, start)
    assert [line["turn_rewards"] for line in lines] == [[{}, {"openenv": 1}, {"openenv": last}] for last in (6, 7)]
    assert (contents(lines[0])[2].startswith("Error"), contents(lines[0])[4]) == (True, "bought 1")


@pytest.mark.slow
def test_a_dead_server_fails_its_episode_and_is_started_again(play, monkeypatch):
    scripted.speak(
        monkeypatch, lambda text, key: json.dumps({"x": -1 if "seed 1" in text and member(key) else 1, "y": 1})
    )
    lines = rollouts(play(data="seeds:3", environment=GRID, prompts_per_step=1, steps=3, shuffle=False))
    (failure,) = lines[3]["failures"].values()
    assert all(words in failure for words in ("openenv_apps.py:grid", "stopped answering", "out of luck"))
    assert [line["rewards"]["openenv"] for line in lines[4:]] == [1, 1]
    assert ["sleep", "9191"] not in (each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))


@pytest.mark.slow
def test_a_server_that_hangs_is_started_again(play, monkeypatch):
    scripted.speak(monkeypatch, lambda text, _: json.dumps({"x": 99 if "seed 1" in text else 1, "y": 1}))
    keys = {"prompts_per_step": 1, "group_size": 2, "steps": 3, "shuffle": False, "limits": {"seconds": 40}}
    lines = rollouts(play(data="seeds:3", environment=GRID | {"servers": 2}, **keys))
    assert [line["finish"] for line in lines] == ["stop", "stop", "time", "time", "stop", "stop"]


@pytest.mark.slow
def test_paused_episodes_give_way_to_those_that_wait_for_their_sessions(play, monkeypatch):
    scripted.speak(monkeypatch, lambda *_: '{"x": 1, "y": 1}')
    keys = {"lag": 1, "partial_rollouts": True, "steps": 2, "limits": {"seconds": 10**6}}
    assert [line["reward"] for line in play(data="seeds:6", environment=GRID, **keys).metrics] == [1, 1]


@pytest.mark.slow
def test_a_server_ends_when_covey_is_killed():
    code = (
        "import asyncio, sys; from covey.rollout.integrations.openenv_server import *\n"
        "server = OpenEnvServer(OpenEnv(sys.argv[1])); asyncio.run(server.start()); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code, GRID["app"]], **pipes) as parent:
        parent.stdout.readline()
        (server,) = parent.children()
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        parent.kill()
    assert psutil.wait_procs([server], timeout=30)[1] == [] or server.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "either an `app`"),
        ({"app": "no_such_module:app"}, "did not start .it exited with status .*no_such_module"),
        ({"app": str(APPS.parent)}, "openenv.yaml"),
        (GRID | {"python": "/no/python"}, "did not start"),
        ({"url": "http://127.0.0.1:1", "servers": 2}, "no effect on a running server"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(play, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        play(data="seeds:2", environment={"use": "openenv"} | keys)
