"""Evaluations that are written, compared and started from checkpoints; and keeping the best checkpoint."""

import json
import random
import shutil
from statistics import fmean

import pytest
import torch

import covey as library
from covey import InputError
from covey.observe.statistics import Change, confidence_interval
from tests.helpers import stock, tiny, vision_models
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches, rollouts

SMALL = {"sampling": {"max_tokens": 4}, "reward_workers": 0}


def has_e(completion):
    return {"reward": "e" in completion, "why": f"{len(completion)} letters"}


def test_rows_are_written_in_order_with_their_results_and_can_be_trained_on(llama, train, tmp_path):
    rows = [row | {"reward": "mine"} for row in tiny.ROWS]
    keys = {"model": llama, "rewards": [has_e], "group_size": 8, **SMALL}
    result = library.evaluate(**keys, data=rows, out=tmp_path / "e")
    written = tiny.lines(tmp_path / "e/rows.jsonl")
    assert (written, json.loads((tmp_path / "e/metrics.json").read_text())) == (result.rows, result.metrics)
    for place, (row, given) in enumerate(zip(written, tiny.ROWS, strict=True)):
        assert (row["row"], row["prompt"], row["want"], row["original_reward"]) == (place, *given.values(), "mine")
        rate = fmean("e" in each["completion"] for each in row["completions"])
        assert (row["pass_rate"], row["reward"], row["rewards"], len(row["completions"])) == (
            rate,
            rate,
            {"has_e": rate},
            8,
        )
    assert 0 < result.metrics["eval_pass@1"] == pytest.approx(fmean(row["pass_rate"] for row in written))
    assert library.evaluate(**keys, data=tmp_path / "e/rows.jsonl").rows == written
    trained = rollouts(train(data=tmp_path / "e/rows.jsonl", rewards=[lambda completions, **_: [0] * len(completions)]))
    assert [line["sequences"] for line in trained] == [line["sequences"] for line in rollouts(train())]
    with pytest.raises(InputError, match="would overwrite"):
        library.evaluate(**keys, data=rows, out=tmp_path / "e")


def test_rows_with_images_are_read_back(tmp_path):
    keys = {"model": vision_models.save(tmp_path, "qwen2_vl"), "rewards": [tiny.ids], **SMALL}
    first = library.evaluate(**keys, data=vision_models.ROWS, out=tmp_path / "e")
    assert library.evaluate(**keys, data=tmp_path / "e/rows.jsonl").metrics == first.metrics


def test_each_named_set_has_its_own_scores_and_pass_at_k_counts_every_task(llama):
    always = {"name": "easy", "path": tiny.ROWS[:4], "rewards": {"use": lambda: 1, "name": "a"}}
    never = {"name": "hard", "path": tiny.ROWS[2:], "rewards": {"use": lambda: 0, "name": "b"}}
    metrics = library.evaluate(model=llama, data={"path": [always, never]}, **SMALL).metrics
    assert [metrics[f"eval_{each}pass@1"] for each in ("", "datasets/easy/", "datasets/hard/")] == [0.5, 1, 0]
    interval = [metrics[f"eval_datasets/easy/reward_{end}"] for end in ("low", "high")]
    assert interval == pytest.approx([0.5101, 1], abs=1e-4)  # Wilson's, for 4 of 4
    rewards = [lambda want: 1 if want < "g" else None, lambda want: 0 if want >= "g" else None]
    assert library.evaluate(model=llama, data=tiny.ROWS, rewards=rewards, **SMALL).metrics["eval_pass@1"] == 0.5

    rewards[1] = lambda: 1  # for the format, say
    rewards[0] = lambda want: 0 if want < "g" else None
    assert library.evaluate(model=llama, data=tiny.ROWS, rewards=rewards, **SMALL).metrics["eval_pass@1"] == 0


def test_a_repeated_row_counts_once(llama):
    once, thrice = (
        library.evaluate(
            model=llama, data={"path": tiny.ROWS, "weight": weight}, rewards=[lambda want: want < "g"], **SMALL
        )
        for weight in (1, 3)
    )
    assert [len(row["completions"]) for row in thrice.rows] == [3] * 6
    assert thrice.metrics["eval_reward_low"] == once.metrics["eval_reward_low"]


@pytest.mark.parametrize("rows", [5, 50])
@pytest.mark.parametrize("is_binary", [False, True])
def test_intervals_cover_the_truth_and_noise_is_seldom_beyond_noise(rows, is_binary):
    draw = random.Random(0)

    def sample():
        return [float(draw.random() < 0.3) if is_binary else draw.gauss(0.3, 1) for _ in range(rows)]

    intervals = (confidence_interval(sample()) for _ in range(1000))
    assert 0.92 < fmean(low <= 0.3 <= high for low, high in intervals) < 0.98
    assert fmean(Change.paired(list(zip(sample(), sample(), strict=True))).p_value < 0.05 for _ in range(300)) < 0.07


def test_two_evaluations_are_compared_row_by_row(covey, llama):
    rows = [
        {"prompt": first + second, "n": at}
        for at, (first, second) in enumerate(zip("abcdefghijkl" * 2, "x" * 12 + "y" * 12, strict=True))
    ]
    for out, data, solved in [("a", rows, range(10)), ("b", rows[:0:-1], range(2, 22)), ("c", rows, range(1, 12))]:
        reward = {"use": lambda n, solved=solved: n in solved, "name": "right"}
        library.evaluate(model=llama, data=data, rewards=[reward], out=out, **SMALL)
    summary = json.loads(covey("compare", "a", "b/rows.jsonl", "--json")[1])
    assert (summary["rows"], summary["unmatched"]) == (23, 1)
    assert [[row["row"] for row in summary[kind]] for kind in ("gained", "lost")] == [list(range(10, 22)), [1]]
    wanted = {
        "before": 9 / 23,
        "after": 20 / 23,
        "p": 2 * 14 / 2**13,
        "beyond_noise": True,
    }  # McNemar's, of 12 against 1
    assert summary["scores"]["pass_rate"] == pytest.approx(wanted, abs=1e-5)
    said = covey("compare", "a", "c")[1]
    assert all(words in said for words in ("within noise", "Gained 2 row(s)", "Lost 1 row(s)", "row 0: ax"))
    (covey.folder / "rows.jsonl").write_text(json.dumps(tiny.lines(covey.folder / "a/rows.jsonl")[0] | {"reward": "1"}))
    assert covey("compare", "a", "rows.jsonl") == (
        2,
        "error: rows.jsonl, line 1: this is not a row that `covey eval --out` wrote.\n",
    )


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.slow
def test_a_checkpoint_stands_for_a_model(train, covey, lora):
    keys = {"lora": lora, "optimizer": {"lr": 0.02}, "data": {"path": tiny.ROWS, "holdout": 2}}
    model, run = train(**keys).out / "model", train(**keys, steps=2, save_every=1, keep_checkpoints=2).out
    checkpoint = run / "checkpoints/step-000001"
    flags = "--group-size", 4, "--reward-workers", 0
    wanted = library.evaluate("run.yaml", model=model, group_size=4, reward_workers=0).metrics
    assert covey("eval", "run.yaml", "--model", checkpoint, *flags)[1].endswith(json.dumps(wanted, indent=2) + "\n")
    assert not (run / "exports").exists()

    keys = {"model": checkpoint, "optimizer": PLAIN_SGD, "keep_checkpoints": 1}
    result = train(**keys)
    assert_step_matches(result, model)
    taught, wanted = (train(teacher={"model": each}).metrics[0]["teacher_kl"] for each in (checkpoint, model))
    assert taught == pytest.approx(wanted, rel=1e-5) != 0
    if lora:
        assert_step_matches(train(lora={"start": checkpoint}, optimizer=PLAIN_SGD), model)
        kls = [train(lora={"rank": 2, "reference": each}, objective={"kl": 0.1}) for each in (checkpoint, model)]
        assert kls[0].metrics[0]["kl"] == pytest.approx(kls[1].metrics[0]["kl"], rel=1e-5) != 0
    adapted = train(model=checkpoint, lora=None if lora else 2).out / "model"
    shutil.rmtree(checkpoint)  # as its run will
    assert train(**keys, steps=2, out=result.out).metrics[-1]["step"] == 2
    ids = torch.tensor([[1, 5, 6]])
    torch.testing.assert_close(stock.load(adapted)(ids).logits, stock.load(model)(ids).logits, atol=1e-2, rtol=0)


def by_step(step):
    return {"reward": 0, "error": [5, 4, 1, 3, 0.9, 2, 6, 0][step]}


def test_the_best_checkpoint_is_kept_and_the_run_ends_when_there_is_no_better(train, tmp_path, capsys):
    best = {"metric": "eval_rewards/by_step/error/mean", "mode": "min", "patience": 3, "min_delta": 0.5}
    keys = {"rewards": [by_step], "eval_data": tiny.ROWS[:1], "eval_every": 1, "steps": 7, "keep_checkpoints": 1}
    keys |= {"sampling": {"max_tokens": 1}, "out": tmp_path / "out"}
    for _ in range(2):  # the same call does not go on
        assert train(**keys, keep_best=best).metrics[-1]["step"] == 5
        assert sorted(each.name for each in (tmp_path / "out/checkpoints").iterdir()) == ["step-000004", "step-000005"]
        assert f"{best['metric']} is {tmp_path}/out/checkpoints/step-000004" in capsys.readouterr().out
    assert "had not improved in 3" in tiny.lines(tmp_path / "out/events.jsonl")[-1]["reason"]
    assert train(**keys, keep_best=best | {"patience": 9}).metrics[-1]["step"] == 7


def test_the_best_checkpoints_before_and_after_a_change_are_both_kept(train, tmp_path):
    keys = {"eval_data": tiny.ROWS[:1], "eval_every": 1, "keep_checkpoints": 1, "out": tmp_path / "out"}
    train(**keys, steps=2, rewards=[{"use": lambda step: 9 - step, "weight": 10}])
    train(**keys, steps=5, rewards=[lambda step: 9 - step])
    assert sorted(each.name[-1] for each in (tmp_path / "out/checkpoints").iterdir()) == ["1", "3", "5"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"keep_best": "eval_pas@1"}, "Did you mean 'eval_pass@1'"),
        ({"keep_best": "reward"}, "held-out one"),
        ({"keep_best": {"patience": 2}, "eval_data": None}, "needs `eval_data`"),
        ({"keep_best": {"patience": 2}, "eval_every": None}, "needs `eval_every`"),
    ],
)
def test_a_keep_best_that_cannot_act_is_refused(train, keys, words):
    with pytest.raises(InputError, match=words):
        train(**{"eval_data": tiny.ROWS[:1], "eval_every": 1, "keep_checkpoints": 1} | keys)
