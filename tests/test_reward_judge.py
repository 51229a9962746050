"""`judge`, local and against a loopback server."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from covey import InputError, parts
from covey.rewards.reward import Reward
from covey.run import runfile
from tests.test_reward_builtins import load, score


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, key = self.server, self.headers["Authorization"]
        server.seen.append((self.path, key, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        server.busy.append(self)
        server.most_busy = max(server.most_busy, len(server.busy))
        time.sleep(server.delay)
        server.busy.remove(self)
        status = server.statuses.pop(0) if server.statuses else 200
        body = {"choices": [{"message": {"content": "Reward: 0.25"}}]} if status == 200 else {"error": key}
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("JUDGE_KEY", "sk-made-up")
    monkeypatch.setattr("covey.rewards.remote_chat._FIRST_WAIT", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.seen, made.statuses, made.busy, made.most_busy, made.delay = [], [], [], 0, 0
        made.spec = {"use": "judge", "model": "big", "url": f"http://127.0.0.1:{made.server_port}/v1"}
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("Reward: 1, I thought. But no.\nReward: 0.3", 0.3),
        ("**Reward:** 1.", 1),
        ("reward: 0", 0),
        *[(f"Reward: {text}", None) for text in ("7", "-0.5", "1/10", "0,5", "1e-3", "1.5", "1\nReward: unsure")],
        ("0.5", None),
        (None, None),
    ],
)
def test_reading_the_reply(reply, value):
    def lend(name, max_tokens):
        assert (name, max_tokens) == ("big", 9)
        return lambda chats: [reply] * len(chats)

    assert score({"use": "judge", "model": "big", "max_tokens": 9}, ["a"], lend) == [value]


def test_a_local_judge_that_babbles_gives_no_score(train, llama):
    result = train(rewards=[{"use": "judge", "model": llama, "max_tokens": 2}], prompts_per_step=1)
    assert result.metrics[0]["rewards/judge/missing"] == 4


def test_the_request(server):
    spec = server.spec | {"rubric": "Rhymes.", "column": "gold", "max_tokens": 9, "api_key_env": "JUDGE_KEY"}
    assert score(spec, ["cat", "cat"], prompt=[{"role": "user", "content": "hat?"}], gold="bat") == [0.25, 0.25]
    ((path, key, body),) = server.seen
    assert (path, key, body["model"], body["max_tokens"]) == ("/v1/chat/completions", "Bearer sk-made-up", "big", 9)
    for piece in ("Rhymes.", "user: hat?\nassistant: cat", "Reference answer: bat"):
        assert piece in body["messages"][0]["content"]
    assert score(spec, ["cat"], gold=None) == [None]


def test_the_saved_run_holds_no_key_and_the_servers_own_model_name(server, train, tmp_path):
    (tmp_path / "big").mkdir()
    spec = runfile.parse(json.dumps(server.spec | {"api_key_env": "JUDGE_KEY"}), tmp_path)
    saved = train(rewards=[spec]).out / "run.yaml"
    assert "sk-made-up" not in saved.read_text()
    assert parts.build(Reward, runfile.read(saved)["rewards"][0]).arguments["model"] == "big"


def test_retries_are_bounded_and_errors_hide_the_key(server):
    server.statuses = [429, 503]
    assert score(server.spec, ["a"]) == [0.25]
    assert [key for _, key, _ in server.seen] == [None] * 3
    server.statuses = [500, 500]
    with pytest.raises(InputError, match=r"failed 2 time.*HTTP 500"):
        score(server.spec | {"retries": 1}, ["a"])
    server.statuses = [401]
    with pytest.raises(InputError, match=r"HTTP 401.*Bearer \*\*\*"):
        score(server.spec | {"api_key_env": "JUDGE_KEY"}, ["a"])


def test_concurrency_timeout_and_a_dead_server(server):
    server.delay = 0.3
    score(server.spec | {"concurrency": 2}, "abcd")
    assert server.most_busy == 2
    with pytest.raises(InputError, match=r"no reply within 0\.05 s"):
        score(server.spec | {"timeout": 0.05, "retries": 0}, ["a"])
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match="Check that the server is running"):
        score(server.spec, ["a"])


def test_bad_settings(server):
    for keys, message in [
        ({"url": None, "retries": 0}, "only to a server"),
        ({"url": "nowhere"}, "http or https"),
        ({"url": server.spec["url"] + "?key=sk-made-up"}, "cannot hold"),
        ({"api_key_env": "sk-made-up"}, "not the key itself"),
        ({"api_key_env": "COVEY_UNSET"}, "holds no API key"),
    ]:
        with pytest.raises(InputError, match=message) as caught:
            load(server.spec | keys)
        assert "sk-made-up" not in str(caught.value)
