"""The tools of real MCP servers."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from covey import InputError
from covey.redaction import HIDDEN, redacted
from tests.helpers import scripted, tiny
from tests.helpers.agents import call
from tests.helpers.sgd_step import assert_step_matches, rollouts

SERVER = str(Path(__file__).parent / "servers/counter_mcp.py")
COUNTER = {"use": "mcp", "command": "python", "args": [SERVER]}


def calling(name, **arguments):
    return call(json.dumps({"name": name, "arguments": arguments}))


def script(monkeypatch, choose):
    """Makes the call that `choose` gives for an episode's key, and then answers with as many letters as its member."""
    scripted.speak(monkeypatch, lambda text, key: "a" * (1 + key[3]) if "</tool_response>" in text else choose(key))


def results(lines):
    return [each["content"] for line in lines for each in line["messages"] if each["role"] == "tool"]


@pytest.fixture
def play(play):
    return lambda **keys: play(**{"rewards": [tiny.vowels], "limits": {"turns": 2}} | keys)


def test_the_reference_time_server_trains(play, start, monkeypatch):
    zones = {"source_timezone": "UTC", "time": "10:00", "target_timezone": "Asia/Tokyo"}
    script(monkeypatch, lambda _: calling("convert_time", **zones))
    server = {"use": "mcp", "command": "python", "args": ["-m", "mcp_server_time"], "only": ["convert_time"]}
    result = play(tools=[server], sampling={"max_tokens": 150}, steps=3, optimizer={"lr": 1e-4})
    assert ["T19:00:00+09:00" in each for each in results(rollouts(result))] == [True] * 12
    assert all(line["grad_norm"] > 0 for line in result.metrics)
    shown = tiny.byte_tokenizer().decode(rollouts(result)[0]["sequences"][0]["tokens"])
    assert ("source_timezone" in shown, "get_current_time" in shown) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("per_episode", "want"), [(False, ["#1", "#2"]), (True, ["#1", "#1"])])
def test_episodes_share_a_server_or_get_their_own(play, start, monkeypatch, per_episode, want):
    script(monkeypatch, lambda _: calling("count", step=1))
    monkeypatch.setenv("SIGN", "#")
    result = play(
        tools=[COUNTER | {"type": "stdio", "env": {"UNIT": "${SIGN}"}, "per_episode": per_episode}], prompts_per_step=1
    )
    assert sorted(results(assert_step_matches(result, start))) == want


def test_a_tool_s_error_goes_to_the_model_and_a_dead_server_fails_the_episode_and_is_started_again(play, monkeypatch):
    said = iter([calling("count", step="many"), calling("die"), calling("count", step=1)])
    by_step = {}
    script(monkeypatch, lambda key: by_step.get(key[:-1]) or by_step.setdefault(key[:-1], next(said)))
    lines = rollouts(play(tools=[COUNTER], prompts_per_step=1, steps=3))
    assert [each.startswith("Error:") and "valid integer" in each for each in results(lines[:2])] == [True, True]
    for line in lines[2:4]:
        (failure,) = line["failures"].values()
        assert all(words in failure for words in ("counter_mcp.py", "stopped answering", "out of luck"))
    assert sorted(results(lines[4:])) == ["1", "2"]


@pytest.mark.slow
def test_a_server_that_hangs_is_replaced(play, monkeypatch):
    said, by_step = iter([calling("count", step=1), calling("hang"), calling("count", step=1)]), {}
    script(monkeypatch, lambda key: by_step.get(key[:3]) or by_step.setdefault(key[:3], next(said)))
    lines = rollouts(play(tools=[COUNTER], prompts_per_step=1, steps=3, limits={"seconds": 20}))
    assert ([line["finish"] for line in lines[2:4]], sorted(results(lines[4:]))) == (["time"] * 2, ["1", "2"])


def test_a_secret_among_a_server_s_arguments_is_hidden(play, no_weights):
    server = {"use": "mcp", "command": "python", "args": ["-c", "exit(1)", "--password", "Hunter2xyz!", "--port", "80"]}
    assert redacted(server)["args"] == ["-c", "exit(1)", "--password", HIDDEN, "--port", "80"]
    with pytest.raises(InputError, match="did not start") as caught:
        play(tools=[server])
    assert "Hunter2" not in str(caught.value)


@pytest.mark.slow
def test_an_image_reaches_the_conversation(play, monkeypatch):
    script(monkeypatch, lambda _: calling("draw"))
    with pytest.raises(InputError, match="the messages have an image"):
        play(tools=[COUNTER])


@pytest.mark.slow
def test_a_running_server_is_reached_at_its_url_until_it_dies(play, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    tools = [{"use": "mcp", "url": f"http://127.0.0.1:{port}/mcp"}]
    with pytest.raises(InputError, match="is down"):
        play(tools=tools)
    with subprocess.Popen([sys.executable, SERVER, str(port)], stderr=subprocess.DEVNULL, env={}) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            said, by_step = iter([calling("count", step=1), calling("die")]), {}
            script(monkeypatch, lambda key: by_step.get(key[:-1]) or by_step.setdefault(key[:-1], next(said)))
            lines = rollouts(play(tools=tools, prompts_per_step=1, steps=2, limits={"seconds": 100}))
        finally:
            server.kill()
    assert sorted(results(lines[:2])) == ["1", "2"]
    assert ["stopped answering" in str(line["failures"]) for line in lines[2:]] == [True, True]


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({"command": "no-such-program"}, "`no-such-program` did not start"),
        ({"command": "python", "args": ["-c", "exit('bad config')"]}, "did not start.*bad config"),
        (COUNTER | {"only": ["cont"]}, "Did you mean 'count'"),
        (COUNTER | {"env": {"A": "${NOT_SET}"}}, "variable NOT_SET"),
        ({}, "either a `command`"),
        ({"url": "http://127.0.0.1:1", "args": ["x"]}, "args has no effect"),
        ({"comand": "x"}, "Did you mean 'tools.command'"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(play, no_weights, server, words):
    with pytest.raises(InputError, match=words):
        play(tools=[{"use": "mcp"} | server])
