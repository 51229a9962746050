"""Trackers, read back from what the real libraries wrote. wandb is always offline."""

import html
import json
import os
import re
import shutil
import struct
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from covey import InputError
from covey.api.trainer import Session
from covey.compat.dialects import DIALECTS
from covey.observe.tracking import Wandb
from covey.records import Group, Prompt, Trajectory
from tests.helpers import tiny
from tests.helpers.dialects import LEAST, translated

MARKUP = "</pre>\n\n<script>x</script> ![a](b.png) **c** &amp;"
ROWS = [{"prompt": [{"role": "user", "content": f"{word} {MARKUP}"}]} for word in ("fig", "kiwi", "lime")]


@pytest.fixture
def logged_out(monkeypatch, tmp_path):
    """For asking whether wandb could run, which does not start it."""
    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb(logged_out, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    import wandb

    yield wandb
    wandb.teardown()


def board(out):
    return EventAccumulator(str(out / "tensorboard")).Reload()


def series(events, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]


def records(folder, kind):
    """wandb's log is in LevelDB's format: blocks of 32 KiB, in which each piece of a record has 7 bytes before it."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("*.wandb")
    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, place = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if place in (1, 4):  # whole, or last
            record, pieces = Record.FromString(pieces), b""
            if record.HasField(kind):
                yield getattr(record, kind)


def history(folder):
    return [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in line.item}
        for line in records(folder, "history")
    ]


def test_tensorboard_has_each_step_once_after_a_resume_and_text_as_text(train, tmp_path):
    keys = {"track": {"use": "tensorboard", "completions": True, "completions_every": 2}, "out": tmp_path / "out"}
    keys |= {"data": ROWS, "eval_data": ROWS[:1], "save_every": 1, "keep_checkpoints": 9}
    train(**keys, steps=2)
    shutil.rmtree(max((tmp_path / "out/checkpoints").iterdir()))
    result = train(**keys, steps=3, rewards=[{"use": lambda completion: len(completion), "name": "vowels"}])
    events = board(result.out)
    assert series(events, "reward") == [(line["step"], pytest.approx(line["reward"])) for line in result.metrics[1:]]
    assert [step for step, _ in series(events, "eval_reward")] == [0, 3]
    assert [step for step, _ in series(events, "eval_completions/text_summary")] == [0, 3]
    ((step, text),) = series(events, "completions/text_summary")
    page = markdown_to_safe_html(text)
    assert (step, set(re.findall(r"<(\w+)", page)), html.unescape(page).count(MARKUP)) == (2, {"pre"}, 12)


def test_wandb_gets_metrics_tables_and_settings_and_resumes_the_same_run(wandb, train, tmp_path):
    def secretive(completion, api_key, url):
        return len(completion)

    named = {"project": "p", "entity": "e", "name": "n", "group": "g", "tags": ["t"]}
    keys = {"track": {"use": "wandb", "completions": True, "unique_prompts": True, **named}, "out": tmp_path / "out"}
    keys |= {"rewards": {"use": secretive, "api_key": "sesame", "url": "http://me:sesame@here"}}
    keys |= {"data": ROWS, "save_every": 1, "keep_checkpoints": 9}
    train(**keys, steps=2)
    shutil.rmtree(max((tmp_path / "out/checkpoints").iterdir()))
    result = train(**keys, steps=3)
    wandb.teardown()
    first, second = sorted((result.out / "wandb").glob("offline-run-*"))
    one, other = next(records(first, "run")), next(records(second, "run"))
    assert (one.run_id, one.project, one.entity, one.display_name, one.run_group) == (other.run_id, *"peng")
    lines = history(first) + history(second)
    assert [(line["step"], line["reward"]) for line in lines] == [(m["step"], m["reward"]) for m in result.metrics]
    config = "".join(map(str, records(first, "config")))
    assert ("group_size" in config, "sesame" in config, list(one.tags)) == (True, False, ["t"])
    table = json.loads((second / "files" / lines[-1]["completions/path"]).read_text())
    assert table["columns"] == ["step", "prompt", "completion", "rewards/secretive", "advantage", "finish"]
    assert [row[1:3] for row in table["data"]] == [
        [f"user: {line['prompt'][0]['content']}", line["completion"]]
        for line in tiny.lines(result.out / "rollouts.jsonl")[-12::4]
    ]


def test_a_wandb_run_that_the_script_began_is_used_and_left_open(wandb, train, tmp_path, capsys):
    with wandb.init(dir=tmp_path) as run:
        train(track={"use": "wandb", "project": "p"}, steps=2, callbacks=lambda step: run.log({"mine": step}))
        assert wandb.run is run
    assert "so project must be set in its wandb.init" in capsys.readouterr().out
    wandb.teardown()
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert [(line["step"], line.get("mine")) for line in history(folder)] == [(1, None), (1, 1), (2, None), (2, 2)]


def test_a_table_has_each_episode_s_own_prompt_and_every_turn():
    def group(task, where):
        call = {"function": {"name": "look", "arguments": {"at": 1}}}
        reply = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]}
        messages = [{"role": "user", "content": task}, reply, {"role": "tool", "content": "seen"}]
        return Group(Prompt({"prompt": []}, (), where, 0), [Trajectory([], messages, "", "stop", opening=1)] * 2)

    groups = [group("fig", "row 1"), group("kiwi", "row 2"), group("fig", "row 1")]
    rows = Wandb(completions=True, unique_prompts=True).table(1, groups)
    assert [row["prompt"] for row in rows] == ["user: fig", "user: kiwi"]
    assert rows[0]["completion"] == 'reasoning: Hm.\ncall: look({"at": 1})\ntool: seen'


def test_a_loop_of_your_own_is_tracked(llama, tmp_path):
    Session(None, {"model": llama, "device": "cpu", "out": tmp_path, "track": "tensorboard"}).close()
    assert "settings/text_summary" in board(tmp_path).Tags()["tensors"]


def test_a_tracker_that_fails_warns_and_the_run_continues(train, monkeypatch, capsys, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tensorboard").touch()
    assert len(train(track="tensorboard", out=tmp_path / "out").metrics) == 1
    assert "warning: tensorboard could not start" in capsys.readouterr().out
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    assert len(train(track="tensorboard", steps=5).metrics) == 5
    assert re.findall(r"tensorboard failed at step (\d)", capsys.readouterr().out) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("track", "words"),
    [
        ("tensorboard", "track: tensorboard is not installed: pip install tensorboard"),
        ("wandb", "track: wandb has no login"),
        ("wnadb", "Did you mean 'wandb'"),
        (["wandb", "wandb"], "twice"),
        ({"use": "wandb", "unique_prompts": True}, "Set `completions: true`"),
        ({"use": "tensorboard", "project": "p"}, "Unknown key 'track.project'"),
    ],
)
def test_a_mistake_is_reported_before_the_weights_load(train, no_weights, logged_out, monkeypatch, track, words):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=words):
        train(track=track)


def test_wandb_s_login_and_mode_are_found_where_it_keeps_them(logged_out, tmp_path):
    assert Wandb(offline=True).why_unavailable(os.environ) is None
    assert Wandb().why_unavailable({**os.environ, "WANDB_API_KEY": "k"}) is None
    (tmp_path / "NETRC").write_text("machine mine:8080 login user password k\n")
    assert Wandb().why_unavailable({**os.environ, "WANDB_BASE_URL": "http://mine:8080"}) is None
    assert "no login" in Wandb().why_unavailable(os.environ)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\n")
    assert Wandb().why_unavailable(os.environ) is None


@pytest.mark.parametrize(
    ("dialect", "options", "track", "idle"),
    [
        ("swift", {}, None, []),
        ("swift", {"report_to": ["tensorboard", "swanlab"]}, ["tensorboard"], ["report_to.swanlab"]),
        ("swift", {"report_to": "swanlab", "run_name": "n"}, None, ["report_to", "run_name"]),
        ("trl", {"report_to": "none", "wandb_project": "p"}, None, ["wandb_project"]),
        ("trl", {"report_to": "all", "log_unique_prompts": True}, ["tensorboard", {}], ["log_unique_prompts"]),
        (
            "trl",
            {"report_to": "wandb", "run_name": "n", "wandb_run_group": "g", "log_completions": True},
            [{"name": "n", "group": "g", "completions": True}],
            [],
        ),
        (
            "axolotl",
            {"wandb_project": "p", "wandb_entity": "e", "wandb_name": "n", "wandb_mode": "offline"},
            [{"project": "p", "entity": "e", "name": "n", "offline": True}],
            [],
        ),
        (
            "axolotl",
            {"wandb_project": "p", "wandb_mode": "disabled", "use_tensorboard": True},
            ["tensorboard"],
            ["wandb_mode", "wandb_project"],
        ),
        ("easydel", {"use_wandb": False}, None, []),
        (
            "easydel",
            {"use_wandb": True, "wandb_kwargs": {"group": "g", "notes": "x"}},
            [{"group": "g"}],
            ["wandb_kwargs.notes"],
        ),
    ],
)
def test_peers_options_become_track(dialect, options, track, idle):
    found = translated(dialect, options)
    want = track and [each if isinstance(each, str) else {"use": "wandb", **each} for each in track]
    assert (found.keys.get("track"), sorted(found.no_effect), len(found.to_run().track)) == (
        want,
        idle,
        len(track or ()),
    )


def test_a_peer_s_config_runs_without_a_tracker_that_cannot(logged_out, monkeypatch):
    def live(**options):
        return DIALECTS["swift"].translate(LEAST["swift"] | options, {})

    assert live().keys["track"] == ["tensorboard"]
    assert translated("trl", {"report_to": "wandb"}, track="tensorboard").no_effect == {
        "report_to": "--track replaces them"
    }
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert (live().to_run().track, live().no_effect) == ((), {})
    found = live(report_to=["tensorboard", "wandb"])
    assert found.to_run().track == ()
    assert "not installed" in found.no_effect["report_to.tensorboard"]
    assert "no login" in found.no_effect["report_to.wandb"]
