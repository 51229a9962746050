"""Several tasks in one run: sources with their own names, rewards, environments and tools."""

import json
import re
import shutil
from statistics import fmean

import pytest

import covey as library
from covey import InputError
from covey.observe import logs
from tests.helpers import ROOT, pages, scripted, tiny
from tests.helpers.agents import add, call
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches, rollouts

SUMS = [{"question": f"add {'a' * n}", "n": n} for n in (1, 2)]


def scaled(completion, n):
    return n * len(completion)


def by_batch(completions, want):
    return [len(each[0]["content"]) + ord(letter) for each, letter in zip(completions, want, strict=True)]


class Echo:
    def reset(self, secret):
        return secret

    def step(self, action):
        return None, sum(map(ord, action)) % 5, True


def test_each_source_has_its_own_rewards_and_metrics(train, llama):
    sources = [
        {"name": "sums", "path": SUMS, "rewards": [scaled, tiny.ids]},
        {"name": "fruit", "path": tiny.ROWS[:3], "rewards": [by_batch, tiny.ids]},
        {"path": tiny.ROWS[3:]},
    ]
    result = train(data={"path": sources}, prompts_per_step=8, optimizer=PLAIN_SGD)
    lines, (metrics,) = assert_step_matches(result, llama), result.metrics
    scored = {(line["source"], *(k for k, v in line["rewards"].items() if v is not None)) for line in lines}
    assert scored == {
        ("sums", "scaled", "ids", "vowels"),
        ("fruit", "ids", "by_batch", "vowels"),
        ("source_3", "vowels"),
    }
    for name in ("sums", "fruit", "source_3"):
        totals = [sum(filter(None, line["rewards"].values())) for line in lines if line["source"] == name]
        assert (metrics[f"datasets/{name}/reward"], metrics[f"datasets/{name}/groups"]) == pytest.approx(
            (fmean(totals), len(totals) / 4)
        )
    out = train(data={"path": sources}, steps=5, sampling={"max_tokens": 2}).out
    assert [each["kind"] for each in logs.lines(out / "findings.jsonl") if each["kind"].startswith("missing")] == []


def test_an_environment_tools_and_single_turns_in_one_run(train, tmp_path, monkeypatch):
    def reply(context, key):
        return (
            call('{"name": "add", "arguments": {"a": 4}}')
            if "Adds" in context and ">5<" not in context
            else "ab"[key[3] % 2] * key[3]
        )

    scripted.speak(monkeypatch, reply)
    sources = [
        {"name": "game", "path": [{"secret": "plum"}], "environment": Echo},
        {"name": "sums", "path": SUMS[:1], "tools": [add], "rewards": scaled},
        {"name": "fruit", "path": tiny.ROWS[:1], "rewards": tiny.ids},
    ]
    held_out = {"path": [{"name": "sums", "path": SUMS[1:]}, {"name": "game", "path": [{"secret": "pear"}]}]}
    keys = {"data": {"path": sources}, "eval_data": held_out, "rewards": [], "sampling": {"max_tokens": 99}}
    result = train(model=(start := scripted.save(tmp_path / "start")), optimizer=PLAIN_SGD, **keys)
    lines = assert_step_matches(result, start) + tiny.lines(result.out / "eval_rollouts.jsonl")
    found = {
        (
            line["source"],
            "".join(each["role"][0] for each in line["messages"]),
            *(k for k, v in line["rewards"].items() if v is not None),
        )
        for line in lines
    }
    assert {line["source"] for line in lines if line["step"] and line["advantage"]} == {"game", "sums", "fruit"}
    assert found == {("game", "ua", "Echo"), ("sums", "uata", "scaled"), ("fruit", "sua", "ids")}


def test_a_game_is_judged_by_its_environment_and_its_held_out_rows_stay_out_after_filtering(train, llama, tmp_path):
    def game(rows):
        return {"path": [{"name": "game", "path": rows, "environment": Echo}]}

    rows, keys = [{"secret": each} for each in "abc"], {"rewards": [lambda: -1], "eval_pass": {"at_least": 0}}
    found = library.evaluate(
        model=llama, data=game(rows), out=tmp_path / "e", reward_workers=0, sampling={"max_tokens": 4}, **keys
    )
    assert found.metrics["eval_pass@1"] == 1
    result = train(data=game(tmp_path / "e/rows.jsonl"), eval_data=game(rows[:1]), **keys)
    assert {line["columns"]["secret"] for line in rollouts(result)} == {"b", "c"}


def test_a_run_file_s_sources_name_files_beside_it_and_resume_from_the_run_s_folder(covey, llama):
    (folder := covey.folder / "project").mkdir()
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SUMS))
    (folder / "own.py").write_text("def twice(n):\n    return 2 * n\n\ndef look(a: int):\n    return a\n")
    sources = "[{name: sums, path: sums.jsonl, rewards: [own.py:twice], tools: [own.py:look]}, "
    sources += "{name: fruit, path: ../rows.jsonl, rewards: exact}]"
    model = scripted.save(covey.folder / "start")
    (folder / "run.yaml").write_text(
        f"model: {model}\ndata: {{path: {sources}}}\nsampling: {{max_tokens: 2}}\nreward_workers: 0\n"
    )
    assert covey("train", "project/run.yaml", "--steps", 1, "--prompts-per-step", 8, "--out", "o")[0] == 0
    code, said = covey("train", "o", "--steps", 2)
    assert (code, said.count("Since the checkpoint")) == (0, 1), said
    assert tiny.lines(covey.folder / "o/metrics.jsonl")[-1]["datasets/sums/reward"] == 3
    assert ['"look"' in line for line in covey("data", "project/run.yaml")[1].splitlines()] == [True] * 2 + [False] * 6
    assert "twice 4" in covey("score", "o", "--source", "sums", "--row", 1, "--completion", "x")[1]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data": {"path": [{"path": SUMS, "rewards": scaled}]}}, "needs a `name`"),
        ({"data": {"path": SUMS, "rewards": scaled}}, "only a named source in a list"),
        ({"data": {"path": SUMS, "name": "main"}}, "set `subset`"),
        ({"data": {"path": [{"path": SUMS, "name": "a"}] * 2}}, "two sources are called 'a'"),
        ({"data": {"path": [{"path": SUMS, "name": "a/b"}]}}, "letters, digits"),
        ({"data": {"path": [{"path": tiny.ROWS, "name": "a", "rewards": scaled}, SUMS]}}, "no column of a"),
        (
            {"data": {"path": [{"path": SUMS, "name": "a", "rewards": scaled}, SUMS]}, "rewards": []},
            "No reward applies",
        ),
        (
            {"data": {"path": [{"path": SUMS, "name": "a", "rewards": scaled}]}, "eval_data": tiny.ROWS},
            "belongs to none",
        ),
        ({"rewards": [{"use": scaled, "for_sources": "sums"}]}, "there is no source 'sums'"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(train, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        train(**keys)


@pytest.mark.slow
def test_the_manual_s_workbench_goes_the_whole_way(tmp_path):
    folder = shutil.copytree(
        ROOT / "examples/workbench", tmp_path / "workbench", ignore=shutil.ignore_patterns("runs", "evals")
    )
    said = pages.follow("workbench.md", folder)[-1]
    for task in ("middle", "reverse"):
        assert re.search(rf"^datasets/{task}/pass_rate .* \+\S+  beyond noise", said, re.MULTILINE), said
