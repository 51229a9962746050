"""The report's verdict: on curves whose truth is plain, on noise, and on runs that end or change in each way."""

import os
import random
import signal
from statistics import fmean, stdev

import pytest

import covey
from covey import UserCodeError
from covey.observe.report.curves import build_curves
from covey.observe.report.verdict import Context, compute_verdict
from covey.observe.row_scores import Visit
from tests.helpers import projects, tiny
from tests.helpers.reports import embedded, line, shown, start, write


def noisy(values, seed=0, spread=0.05):
    draw = random.Random(seed)
    return [value + draw.gauss(0, spread) for value in values]


def judged(metrics, **context):
    lines = ({"step": step, name: value} for name in metrics for step, value in enumerate(metrics[name], 1))
    return compute_verdict(build_curves(lines), Context(**context))


def two_rewards(correct, tidy):
    total = [a + b for a, b in zip(correct, tidy, strict=True)]
    return {"reward": total, "rewards/correct/mean": correct, "rewards/tidy/mean": tidy}


RISING, FLAT = noisy(step / 50 for step in range(50)), noisy([0.5] * 50, 1)
LONG = noisy(min(step / 500, 0.9) + 0.2 for step in range(980))
UP_ONLY_IN_TRAINING = "Better in training, with no clear change in held-out reward"


@pytest.mark.parametrize(
    ("metrics", "headline"),
    [
        ({"reward": RISING}, "Learning"),
        ({"reward": LONG}, "Learning"),
        ({"reward": [*LONG[:900], 0, 0, 0, 0, *LONG[900:]]}, "Learning"),
        ({"reward": [each - 5 for each in RISING]}, "Learning"),
        ({"reward": [0.1, 0.4, 0.7, 0.9, 1, 1, 1, 1, 1, 1]}, "Learning"),
        ({"reward": RISING[::-1]}, "Getting worse"),
        ({"reward": RISING + RISING[::-1]}, "Learned, then got worse"),
        ({"reward": LONG + [0] * 20}, "Collapsed at step 981"),
        ({"reward": LONG + noisy([0.05] * 20, spread=0.02)}, "Collapsed at step 981"),
        ({"reward": LONG + noisy([0.7] * 20)}, "Learned, then got worse"),
        ({"reward": [each + 4 for each in LONG + noisy([0.1] * 10)]}, "Learned, then got worse"),
        ({"reward": LONG + noisy(1 - step / 40 for step in range(40))}, "Learned, then got worse"),
        ({"reward": noisy([-0.05] * 30 + [-0.1] * 30, spread=0.002)}, "Getting worse"),
        ({"reward": [*LONG, 0, 0, 0, 0], "eval_reward": [0.2, 0.8]}, "Collapsed at step 981"),  # since the evaluations
        (
            {"reward": FLAT + [0] * 9, "eval_reward": [0.2, *[None] * 57, 0.8]},
            "Held-out reward is up, but training is getting worse",
        ),
        ({"reward": [0.9] + [0] * 7, "eval_reward": [1.58, 0]}, "Collapsed at step 2"),
        ({"reward": [0.9] + [0] * 7, "reward_std": [0.5] + [0] * 7}, "Collapsed at step 2"),
        ({"reward": [0.25] + [0] * 7, "reward_std": [0.44] + [0] * 7}, "No clear progress"),  # one lucky group
        (two_rewards(RISING[::-1], [3 * each for each in RISING]), "The reward 'correct' is falling"),
        (two_rewards([1] * 4 + [0] * 4, [0, 0.5, 1, 1.5, 3, 3.5, 4, 4.5]), "The reward 'correct' is falling"),
        (two_rewards(FLAT, RISING), "Learning"),
        (
            {"reward": RISING, "datasets/code/reward": [0.5 - each / 2 for each in RISING]},
            "Reward on 'code' is falling",
        ),
        ({"reward": RISING, "eval_reward": [0.5, 0.2]}, "Better in training, but held-out reward is down"),
        ({"reward": RISING, "eval_reward": [0.5, 0.6, 0.4, 0.6, 0.5, 0.49]}, UP_ONLY_IN_TRAINING),
        ({"reward": RISING, "eval_reward": [0.2, 0.9, 0.5]}, "Learned, then got worse"),
        ({"reward": FLAT, "eval_reward": [0.2, 0.5]}, "Learning"),
        ({"reward": FLAT, "eval_reward": [0.5, 0.2]}, "Getting worse"),
        ({"reward": FLAT, "eval_reward": [1.581, 1.584]}, "No clear progress"),
        (
            {"reward": FLAT, "eval_reward": [0.2, 0.5], "eval_reward_low": [0, 0.2], "eval_reward_high": [0.5, 0.8]},
            "No clear progress",
        ),
        ({"reward": FLAT}, "No clear progress"),
        ({"reward": [0.1] * 50, "frac_reward_zero_std": [1] * 50}, "Not learning"),
        ({"frac_reward_zero_std": [1] * 9, "loss": [0] * 9}, "Not learning"),
        ({"teacher_kl": RISING[::-1], "loss": RISING}, "Learning"),
        ({"loss": RISING[::-1]}, "Learning"),
        ({"loss": [0.3, 0.04, 0.02, 0.03, 0.01, 0.02, 0.01, 0.008, 0.006]}, "Learning"),
        ({"reward": [0, 1, None, None, None, None, None]}, "Too early to tell"),
        ({}, "Too early to tell"),
    ],
)
def test_the_verdict_follows_the_curves(metrics, headline):
    assert judged(metrics).headline == headline


def test_a_penalty_is_judged_by_its_sign_and_drawn_rows_only_by_the_held_out_ones():
    penalised = two_rewards([3 * each for each in RISING], RISING[::-1])
    assert judged(penalised, reward_weights={"correct": 1, "tidy": -1}).headline == "Learning"
    assert judged({"reward": RISING[::-1], "eval_reward": [0.2, 0.5]}, draws_rows=True).headline == "Learning"
    assert judged({"reward": RISING}, draws_rows=True).tone == "unknown"


@pytest.mark.parametrize(("gained", "lost", "headline"), [(8, 0, "Learning"), (30, 18, "No clear progress")])
def test_held_out_rows_are_compared_with_themselves(gained, lost, headline):
    pairs = [(0, 1)] * gained + [(1, 0)] * lost + [(1, 1)] * 50 + [(0, 0)] * (150 - gained - lost)
    rows = {("test", at): [Visit(0, at, a, a), Visit(9, at, b, b)] for at, (a, b) in enumerate(pairs)}
    metrics = {"reward": FLAT, "eval_reward": list(map(fmean, zip(*pairs, strict=True)))}
    assert judged(metrics, held_out=rows).headline == headline


@pytest.mark.parametrize("steps", [8, 30, 300])
@pytest.mark.parametrize("rate", [0.03, 0.5])
def test_a_run_that_does_not_change_is_seldom_said_to(steps, rate):
    """Four groups a step, each all right or all wrong, a second reward of noise, and 64 held-out rows."""

    def simulate(draw):
        groups = [[float(draw.random() < rate) for _ in range(4)] for _ in range(steps)]
        rows = {("t", at): [Visit(s, at, None, float(draw.random() < rate)) for s in (0, 1)] for at in range(64)}
        metrics = {"reward": list(map(fmean, groups)), "reward_std": [0.87 * stdev(each) for each in groups]}
        metrics |= {"rewards/a/mean": metrics["reward"], "rewards/b/mean": noisy([0] * steps, draw.random())}
        metrics["eval_reward"] = [fmean(row[at].reward for row in rows.values()) for at in (0, 1)]
        return judged(metrics, held_out=rows).headline

    headlines = [simulate(random.Random(seed)) for seed in range(200)]
    assert headlines.count("No clear progress") >= 190
    assert sum(each.startswith("Collapsed") for each in headlines) <= 1


def test_nothing_is_compared_across_a_change_of_settings(tmp_path):
    metrics = [line(step, reward=value) for step, value in enumerate(FLAT[:20] + [3 - x for x in RISING], 1)]
    events = [start(), start(20, ["rewards.py has changed."])]
    run = shown(
        write(
            tmp_path,
            metrics=metrics,
            events=[*events, {"step": 70, "event": "end", "status": "finished", "reason": ""}],
        )
    )
    assert (run["verdict"]["headline"], run["marks"]) == (
        "Getting worse",
        [{"step": 20, "changes": events[1]["changes"]}],
    )
    assert run["ends"]["reward"][0] > 2.5


def test_an_edited_reward_is_marked_and_a_longer_run_is_not(covey):
    for steps in (1, 2, 3):
        if steps == 3:
            (covey.folder / "rewards.py").write_text("def length(completion):\n    return -len(completion)\n")
        covey("train", "run.yaml", "--steps", steps, "--print-completions", steps, "--reward-workers", 0, "--out", "o")
    assert shown(covey.folder / "o")["marks"] == [{"step": 2, "changes": ["rewards.py has changed."]}]


def test_a_collapse_is_found_and_easier_rows_are_not_advised(train):
    def ruined(completion, step):
        return (1 + tiny.vowels(completion)) * (step == 1)

    out = train(rewards=[ruined], steps=8, prompts_per_step=4, optimizer={"lr": 1e-3}).out
    verdict, findings = shown(out)["verdict"], tiny.lines(out / "findings.jsonl")
    assert (verdict["headline"], "learning rate (0.001)" in verdict["evidence"]) == ("Collapsed at step 2", True)
    assert any(each["kind"] == "collapse" and "at step 2" in each["evidence"] for each in findings)
    assert "easier" not in str(findings)


def test_a_finding_names_the_reward_that_falls(train):
    def correct(completion, step):
        return 1 - step / 12 + tiny.vowels(completion) / 10

    def tidy(completion, step):
        return step / 4 + len(completion) / 200

    out = train(rewards=[correct, tidy], steps=12, sampling={"max_tokens": 3}).out
    assert "falling/correct" in [each["kind"] for each in tiny.lines(out / "findings.jsonl")]
    assert shown(out)["verdict"] | {"evidence": ""} == {
        "tone": "bad",
        "headline": "The reward 'correct' is falling",
        "evidence": "",
    }


def ending(out):
    """How the run's folder says that it ended, and what the report that it left says."""
    event, (run,) = tiny.lines(out / "events.jsonl")[-1], embedded(out / "report.html")["runs"]
    assert run["status"] == {"state": event["status"], "reason": event["reason"]}
    return event["step"], event["status"], event["reason"], run["verdict"]["headline"]


@pytest.mark.parametrize(("at", "headline"), [(1, "Failed before its first step"), (8, "Failed after step 7")])
def test_a_run_whose_reward_raises_has_failed(train, tmp_path, at, headline):
    with pytest.raises(UserCodeError):
        train(rewards=[lambda step: step + 0 / (step - at)], steps=9, sampling={"max_tokens": 1}, out=tmp_path / "o")
    step, status, reason, shown_headline = ending(tmp_path / "o")
    assert (step, status, "ZeroDivisionError" in reason, shown_headline) == (at - 1, "failed", True, headline)


def test_a_run_that_is_stopped_and_then_finishes(train, tmp_path):
    sent = []

    def interrupts(step):
        if step == 1 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    keys = {"steps": 3, "keep_checkpoints": 1, "callbacks": [interrupts], "out": tmp_path / "o"}
    with pytest.raises(KeyboardInterrupt):
        train(**keys)
    assert ending(tmp_path / "o")[:3] == (1, "stopped", "It was sent SIGINT.")
    assert ending(train(**keys).out)[:3] == (3, "finished", "")


def test_a_loop_of_the_user_s_own_that_raises_has_failed(llama, tmp_path):
    with pytest.raises(KeyError), covey.Trainer(model=llama, out=tmp_path):
        raise KeyError("mine")
    assert ending(tmp_path)[1:3] == ("failed", "KeyError: 'mine'")


@pytest.mark.slow
def test_a_run_that_is_going_and_is_then_killed(tmp_path, llama):
    processes = projects.train(projects.project(tmp_path, llama, steps=10**6, reward_workers=0))
    try:
        projects.wait_until(lambda: projects.steps_logged(tmp_path / "out"), processes)
        assert shown(tmp_path / "out")["status"]["state"] == "running"
    finally:
        processes[0].kill()
        projects.ended(processes)
    assert shown(tmp_path / "out")["verdict"]["headline"].startswith("Not heard from after step")


@pytest.mark.parametrize(("reward", "words"), [("return 1", "Not ready"), ("return len(completion)", "Ready to train")])
def test_check_is_not_ready_without_signal(covey, reward, words):
    (covey.folder / "rewards.py").write_text(f"def length(completion):\n    {reward}\n")
    assert covey("check", "run.yaml", "--reward-workers", 0)[1].splitlines()[-1].startswith(words)
