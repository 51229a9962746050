"""Held-out rows are fixed for good, and no copy of one is trained on."""

import json
import shutil

import pytest
from PIL import Image

from covey import InputError, parts
from covey.data.rows import Rows
from covey.data.source import Data
from tests.helpers import projects, tiny

WORDS = [a + b for a in "abcde" for b in "fghi"]
SEEN = """
def seen(completion, word):
    print(word, file=open(os.environ["SEEN"], "a"))
    return len(completion)
"""


def write_rows(folder, words):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"question": w, "word": w}) + "\n" for w in words))


@pytest.fixture
def run(covey, tmp_path, llama, monkeypatch):
    """A trained run, and a function that gives the words on which a command calls the reward."""
    keys = {"data": {"path": "rows.jsonl", "holdout": 0.25}, "rewards": ["rewards.py:seen"], "reward_workers": 0}
    file = projects.project(tmp_path / "p", llama, **keys, steps=None, epochs=1, prompts_per_step=15, group_size=2)
    (tmp_path / "p/rewards.py").write_text(projects.REWARDS + SEEN)
    write_rows(tmp_path / "p", WORDS)
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    covey("train", file, "--seed", 7)

    def scored(*words):
        (tmp_path / "seen").write_text("")
        code, said = covey(*words)
        return sorted((tmp_path / "seen").read_text().split()) if code == 0 else said

    trained = {line["prompt"][-1]["content"] for line in tiny.lines(tmp_path / "p/out/rollouts.jsonl")}
    return tmp_path / "p/out", sorted(set(WORDS) - trained), scored


def test_an_evaluation_scores_the_rows_that_the_run_held_out(run):
    out, held_out, scored = run
    assert len(held_out) == 5
    assert scored("eval", out, "--seed", 1) == held_out
    assert scored("eval", out.parent / "run.yaml", "--model", out / "model") == held_out
    assert scored("eval", out, "--data.system", "be brief") == held_out
    assert "trained on all the other rows" in scored("eval", out, "--data.holdout", 10)
    write_rows(out.parent, ["new", *reversed(WORDS), "newer"])
    assert scored("eval", out) == held_out
    write_rows(out.parent, set(WORDS) - {held_out[0]})
    assert scored("eval", out) == held_out[1:]


def test_a_run_of_format_1_has_its_rows_drawn_as_they_were_or_says_that_it_cannot(run):
    out, held_out, scored = run
    marker = json.loads((out / "covey.json").read_text())
    (out / "covey.json").write_text(json.dumps({"format": 1, "identity": marker["identity"]}))
    assert scored("eval", out, "--seed", 1) == held_out
    write_rows(out.parent, ["new", *WORDS])
    assert "no telling which it held out" in scored("eval", out)


def asked(rows):
    return [" ".join(row["prompt"][-1]["content"].split()) for _, row in rows]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["file", "two sources", "weighted", "repeated", "stream", "episodes"])
def test_no_copy_of_a_held_out_row_is_among_the_training_rows(kind, seed):
    once = [{"question": word, "id": at} for at, word in enumerate(WORDS)]
    again = [{"question": f" {word}\n", "id": 100 + at} for at, word in enumerate(WORDS[:15])]
    keys = {
        "file": {"path": once + again},
        "two sources": {"path": [{"path": once, "system": "one"}, {"path": again, "system": "other"}]},
        "weighted": {"path": once + again, "weight": 2.5},
        "repeated": {"path": once + again, "rows": 70, "repeat": True},
        "stream": {"path": iter(once * 6 + again)},
        "episodes": {"path": once + again * 3, "needs_prompt": False},
    }[kind]
    rows = Rows(parts.build(Data, keys | {"holdout": 6}), seed)
    assert set(asked(rows)) == set(WORDS) - set(asked(rows.held_out))


def test_rows_that_share_a_prompt_differ_by_their_images_or_for_an_episode_by_their_columns(tmp_path):
    for shade in range(4):
        Image.new("L", (2, 2), shade).save(tmp_path / f"{shade}.png")
        shutil.copy(tmp_path / f"{shade}.png", tmp_path / f"{shade}-copy.png")
    pictured = [{"question": "what?", "images": [str(file)]} for file in sorted(tmp_path.iterdir())]
    assert len(Rows(parts.build(Data, {"path": pictured, "holdout": 1}))) == 6
    games = [{"question": "guess", "secret": number % 4} for number in range(8)]
    assert len(Rows(parts.build(Data, {"path": games, "holdout": 1, "needs_prompt": False}))) == 6
    assert Rows(parts.build(Data, {"path": games, "holdout": 1})).is_evaluated_on


def test_a_long_stream_leaves_out_copies_that_come_at_any_place():
    every = [{"question": f"q{number}"} for number in range(400)]
    evaluated = Rows(parts.build(Data, {"path": every[:150] + every[-5:], "system": "be brief"}))
    assert asked(Rows(parts.build(Data, {"path": iter(every)})).without(evaluated)) == [
        f"q{n}" for n in range(150, 395)
    ]
    with pytest.raises(InputError, match="only rows that are evaluated on"):
        list(Rows(parts.build(Data, {"path": iter(every[:150])})).without(evaluated))


def test_rows_of_eval_data_are_left_out_of_training_unless_that_leaves_none(train, capsys):
    def trained(result):
        return {line["prompt"][-1]["content"] for line in tiny.lines(result.out / "rollouts.jsonl")}

    result = train(eval_data=tiny.ROWS[:2], steps=3, keep_checkpoints=1)
    assert trained(result) == {"fig", "grape juice", "kiwi", "lemon"}
    assert "Leaving out 2 row(s)" in capsys.readouterr().out
    assert len(train(eval_data=tiny.ROWS[:3], steps=4, keep_checkpoints=1, out=result.out).metrics) == 5
    assert len(trained(train(eval_data=tiny.ROWS, steps=2))) == 6
    assert "not held-out ones" in capsys.readouterr().out
