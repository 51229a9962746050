"""The HTML report: what it holds, when it is written, and how it behaves in Chromium."""

import io
import json
import math
import random
import re
import shutil
import subprocess
import sys

import pytest

from covey.api.trainer import Session
from covey.observe import logs
from covey.observe.report.contents import TRAINING_STEPS, build_contents
from covey.observe.report.curves import POINTS, build_curves, compute_verdict
from covey.observe.report.reporter import Reporter, report, write_page

MARKUP = "</script><!--<script>window.ran=1</script><img src=x.png onerror=window.ran=1><b>&amp;</b>"


def rollout(step, group=0, **keys):
    prompt = [{"role": "user", "content": f"question {group}"}]
    scores = {"rewards": {"exact": 1.0}, "advantage": 0.5, "finish": "stop"}
    return {"step": step, "group": group, "prompt": prompt, "completion": f"answer {step}"} | scores | keys


def line(step, **keys):
    times = {"time/step": 4.0, "time/sample": 3.0, "time/sync": 1.0, "time/update": 1.0}
    return {"step": step, "reward": step / 10} | times | keys


def write(folder, settings="model: tiny\nseed: 0\n", **files):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.yaml").write_text(settings)
    for name, lines in ({"metrics": [line(1)]} | files).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    return folder


def embedded(file):
    return json.loads(re.search(r'id="data">(.*?)</script>', file.read_text(encoding="utf-8"))[1])


def shown(folder):
    return embedded(report([folder]))["runs"][0]


def test_a_real_run_is_read_as_it_was_written(train, tmp_path):
    train(steps=2, out=tmp_path / "real")
    run = shown(tmp_path / "real")
    assert run["curves"]["reward"]["steps"] == [step["step"] for step in run["training"]] == [1, 2]
    assert [group["size"] for group in run["training"][0]["groups"]] == [4, 4, 4]
    assert run["settings"]["sampling.max_tokens"] == "12"
    assert {"sample", "update"} <= set(run["phases"])


def test_gaps_and_half_written_lines_are_skipped(tmp_path):
    metrics = [{"step": 0, "eval_reward": 0.25}, line(1, kl=None), line(2, kl=0.5), line(3, kl=math.inf), [], {}]
    rollouts = [rollout(1), rollout(2, advantage=math.nan, rewards={"exact": None})]
    write(tmp_path, "a: [", metrics=metrics, rollouts=rollouts, findings=[])
    for name in ("metrics", "rollouts", "findings"):
        with (tmp_path / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 4, "rew')
    run = shown(tmp_path)
    assert run["step"] == 3
    assert run["curves"]["kl"]["mean"] == [None, 0.5, None]
    assert run["curves"]["eval_reward"]["steps"] == [0]
    assert run["training"][-1]["groups"][0]["members"][0]["rewards"] == [["exact", None]]
    assert run["phases"] == {"sample": 6, "sync": 3, "update": 3}


def test_a_long_run_is_thinned_but_keeps_its_ends_and_spikes(tmp_path):
    steps = range(1, 10_001)
    metrics = [{"step": step, "grad_norm": 99 if step == 4321 else 1} for step in steps]
    run = shown(write(tmp_path, metrics=metrics, rollouts=[rollout(step, group) for step in steps for group in (0, 1)]))
    curve, sampled = run["curves"]["grad_norm"], [step["step"] for step in run["training"]]
    assert len(curve["steps"]) <= POINTS
    assert (curve["steps"][-1], max(curve["high"])) == (10_000, 99)
    assert (sampled[0], sampled[-1], len(sampled)) == (1, 10_000, TRAINING_STEPS)
    assert all(len(step["groups"]) == 2 for step in run["training"])


@pytest.mark.parametrize("length", [10, 100_000], ids=["short lines", "long lines"])
def test_a_step_is_found_without_reading_the_log(length):
    class Counting(io.BytesIO):
        reads = 0

        def __next__(self):
            self.reads += len(text := super().__next__())
            return text

    count = 4_000_000 // (length + 200)
    rest = json.dumps(rollout(0, completion="x" * length, sequences=[{"tokens": [1]}])).removeprefix('{"step": 0')
    file = Counting("".join(f'{{"step": {step}{rest}\n' for step in range(count)).encode())
    for step in (0, 1, count // 3, count - 1):
        found = next(logs.lines_from(file, step))
        assert (found["step"], "sequences" in found) == (step, False)
    assert logs.last_step(file) == count - 1
    assert file.reads < 1_000_000


def test_large_steps_groups_and_texts_are_cut_and_say_so(tmp_path):
    talk = [{"role": "assistant", "content": "start" + "x" * 1000 + "end"}] * 40
    run = shown(write(tmp_path, rollouts=[rollout(1, group, messages=talk) for group in range(3) for _ in range(20)]))
    (step,) = run["training"]
    (group,) = step["groups"]
    assert (step["whole"], len(group["members"]), group["size"]) == (False, 16, 20)
    turns = group["members"][0]["turns"]
    assert turns[12][1] == "[16 turns left out]"
    assert re.fullmatch(r"startx+\n\[… \d+ characters left out …\]\nx+end", turns[-1][1])


def test_images_are_named_and_control_characters_spelt_out(tmp_path):
    parts = [{"type": "image", "image": "data:" + "A" * 999}, {"type": "text", "text": "What?"}]
    odd = rollout(1, prompt=[{"role": "user", "content": parts}], completion="\u202e\ud800é", rewards={"\udc80": 1})
    (group,) = shown(write(tmp_path, rollouts=[odd]))["training"][0]["groups"]
    assert group["prompt"] == [["user", "[image]\nWhat?"]]
    assert group["members"][0]["turns"] == [["assistant", "\\u202e\\ud800é"]]


def says(*roles):
    """`user:a` is a user's message "a"."""
    return [dict(zip(("role", "content"), each.split(":"), strict=True)) for each in roles]


@pytest.mark.parametrize(
    ("prompt", "opening"),
    [
        ([], says("user:task")),
        (says("user:task"), says("system:rules", "user:task")),
        (says("user:example", "assistant:solved"), says("user:example", "assistant:solved", "user:task")),
    ],
    ids=["no prompt", "the agent's own", "an example in the prompt"],
)
def test_what_a_group_s_episodes_began_with_is_its_prompt(tmp_path, prompt, opening):
    talks = [opening + says("assistant:same", "user:again", f"assistant:{last}") for last in "ab"]
    run = shown(write(tmp_path, rollouts=[rollout(1, prompt=prompt, messages=talk) for talk in talks]))
    (group,) = run["training"][0]["groups"]
    assert group["prompt"] == [[*message.values()] for message in opening]
    assert [[text for _, text in each["turns"]] for each in group["members"]] == [["same", "again", x] for x in "ab"]


def test_episodes_that_began_differently_keep_their_beginnings(tmp_path):
    rollouts = [rollout(1, prompt=[], messages=says("system:rules", f"user:{x}", "assistant:so")) for x in "ab"]
    (group,) = shown(write(tmp_path, rollouts=rollouts))["training"][0]["groups"]
    assert group["prompt"] == [["system", "rules"]]
    assert [member["turns"][0] for member in group["members"]] == [["user", "a"], ["user", "b"]]


def test_secrets_stay_out_of_the_file(tmp_path):
    judge = {"use": "judge.py:score", "api_key": "sesame", "apiKey": "sesame", "url": "http://me:a@sesame@here/v1"}
    file = report([write(tmp_path, json.dumps({"rewards": [judge]}))])
    assert "sesame" not in file.read_text(encoding="utf-8")
    assert [*embedded(file)["runs"][0]["settings"].values()] == ["judge.py:score", *["(hidden)"] * 2, "http://here/v1"]


def noisy(values, seed=0):
    draw = random.Random(seed)
    return [value + draw.gauss(0, 0.05) for value in values]


def judged(metrics):
    lines = ({"step": step, name: value} for name in metrics for step, value in enumerate(metrics[name]))
    return compute_verdict(build_curves(lines))


RISING = noisy(step / 50 for step in range(50))


@pytest.mark.parametrize(
    ("metrics", "headline"),
    [
        ({"reward": RISING}, "Learning"),
        ({"reward": RISING[::-1]}, "Getting worse"),
        ({"reward": RISING + RISING[::-1]}, "Learned, then got worse"),
        ({"reward": RISING, "eval_reward": [0.5, 0.2]}, "Learning, but held-out reward is down"),
        ({"reward": RISING, "eval_reward": [0.5, 0.6, 0.4, 0.6, 0.5, 0.49]}, "Learning"),
        ({"reward": [0.5] * 9, "eval_reward": [0.2, 0.5]}, "Held-out reward is up, with no clear trend in training"),
        ({"reward": noisy([0.5] * 50)}, "No clear progress"),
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


@pytest.mark.parametrize(("later", "headline"), [(0, "Learning, but 'right' has always been 0"), (1, "Learning")])
def test_a_reward_that_is_never_earned_qualifies_the_verdict(tmp_path, later, headline):
    metrics = [line(step) | {"rewards/right/mean": later * (step > 5)} for step in range(1, 10)]
    run = shown(write(tmp_path, metrics=metrics, findings=[{"step": 3, "kind": "never_earned/right"}]))
    assert run["verdict"]["headline"] == headline


def test_runs_whose_reward_file_differs_have_different_settings(covey):
    for out in "ab":
        covey("train", "run.yaml", "--steps", 1, "--reward-workers", 0, "--out", out)
        (covey.folder / "rewards.py").write_text("def length(completion):\n    return 0\n")
    a, b = (shown(covey.folder / out)["settings"] for out in "ab")
    assert {key for key in a if a[key] != b[key]} == {"out", "checksum of rewards.py"}


def test_under_resampling_the_reward_is_that_of_all_groups_throughout(tmp_path):
    resumed_with_it = [line(step, reward=0.5) | {"resample/reward": step / 10} for step in range(4, 10)]
    run = shown(write(tmp_path, metrics=[*map(line, (1, 2, 3)), *resumed_with_it]))
    assert run["curves"]["reward"]["mean"] == [step / 10 for step in range(1, 10)]
    assert run["curves"]["resample/kept_reward"]["mean"] == [0.5] * 6
    assert (run["ends"]["reward"], run["verdict"]["headline"]) == ([0.2, 0.8], "Learning")


def test_noise_is_seldom_taken_for_a_trend():
    assert sum(judged({"reward": noisy([0.5] * 100, seed)}).tone != "mixed" for seed in range(200)) <= 8


def test_refreshes_take_under_a_hundredth_of_a_run(tmp_path, monkeypatch):
    now, written = [0.0], []

    def slow_write(data, path):
        now[0] += 0.5
        written.append(data["running"])

    monkeypatch.setattr("covey.observe.report.reporter.monotonic", lambda: now[0])
    monkeypatch.setattr("covey.observe.report.reporter.write_page", slow_write)
    reporter = Reporter(write(tmp_path))
    reporter.on_start(500, 0, {})
    for step in range(500):
        now[0] += 1
        reporter.on_step(step, {}, [])
    reporter.on_end()
    assert written == [True] * 5 + [False]
    assert len(written) * 0.5 < now[0] / 100


def test_a_report_that_cannot_be_written_warns_once(tmp_path, caplog):
    reporter = Reporter(write(tmp_path))
    (tmp_path / "report.html").mkdir()
    reporter.on_step(1, {}, [])
    reporter.on_end()
    assert ["report.html was not written" in warning for warning in caplog.messages] == [True]
    assert not list(tmp_path.glob(".*"))


def test_the_command_writes_a_report_or_a_comparison(covey):
    one, other = write(covey.folder / "a/run"), write(covey.folder / "b/run")
    assert covey("report", one) == (0, f"Wrote {one / 'report.html'}\n")
    assert covey("report", one, other) == (0, "Wrote comparison.html\n")
    assert covey("report", one, other, "--out", "both.html")[0] == 0
    assert [run["name"] for run in embedded(covey.folder / "both.html")["runs"]] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "nowhere is not a folder"),
        ("runs/a run.yaml", "run.yaml is not a folder"),
        ("runs", "Did you mean runs/a?"),
        ("runs/a --out runs/a/metrics.jsonl", "ends in .html"),
        ("runs/a --out nowhere/a.html", "Cannot write nowhere/a.html"),
    ],
)
def test_the_command_explains_mistakes(covey, words, message):
    write(covey.folder / "runs/a")
    code, output = covey("report", *words.split())
    assert code == 2
    assert message in output


def test_the_report_needs_no_torch():
    script = "import sys, covey.cli.main, covey.observe.report.reporter; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails if the page logs an error, or asks for anything but itself."""
    tab = browser.new_page(offline=True)
    tab.set_default_timeout(20_000)
    faults, opened = [], []
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("request", lambda request: request.url in opened or faults.append(request.url))

    def go(file):
        opened.append(file.as_uri())
        tab.goto(opened[-1])
        return tab

    go.faults = faults
    yield go
    tab.close()
    assert not faults


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def test_reasoning_is_shown_apart_beside_lines_that_have_none(visit, tmp_path):
    closed = rollout(1, completion="hm8", reasoning="hm", final_text="8", reasoning_closed=True)
    unclosed = rollout(1, completion="er", reasoning="er", final_text="", reasoning_closed=False, advantage=-1)
    tab = visit(report([write(tmp_path, rollouts=[closed, rollout(1, advantage=0), unclosed])]))
    assert texts(tab, ".member .reasoning pre") == ["hm", "er"]
    assert texts(tab, ".member .turn:not(.reasoning) pre") == ["8", "answer 1", ""]
    assert texts(tab, ".member .chip.mixed") == ["never left its reasoning"]


def test_markup_is_shown_as_text_everywhere(visit, tmp_path):
    prompt = [{"role": "user", "content": MARKUP}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": MARKUP, "arguments": {"a": 1}}}]}
    messages = [*prompt, call, {"role": "tool", "content": MARKUP}]
    rollouts = [
        rollout(1, prompt=prompt, completion=MARKUP, rewards={MARKUP: 1}, finish=MARKUP),
        rollout(1, prompt=prompt, messages=messages, advantage=-0.5),
    ]
    finding = {"step": 1, "examples": [MARKUP]} | dict.fromkeys(["kind", "summary", "evidence", "remedy"], MARKUP)
    metrics = [line(1) | {f"rewards/{MARKUP}/mean": 1, "rewards/exact/mean": 0}]
    files = {"metrics": metrics, "rollouts": rollouts, "findings": [finding]}
    tab = visit(report([write(tmp_path / "<img src=x>", json.dumps({"model": MARKUP}), **files)]))
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    tab.wait_for_selector("#settings td")
    tab.get_by_label("Search").fill("<b>&amp;</b>")

    assert texts(tab, ".turn pre") == [MARKUP, MARKUP, MARKUP + '({"a": 1})', MARKUP]
    assert texts(tab, ".role") == ["user", "call", "tool"]
    assert texts(tab, ".chip") == ["advantage +0.5", f"{MARKUP} 1", MARKUP, "advantage -0.5", "exact 1"]
    assert texts(tab, ".example") == texts(tab, "#settings td") == [MARKUP]
    assert texts(tab, "mark") == ["<b>&amp;</b>"] * 4
    assert tab.evaluate("[window.ran ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]

    # Were markup to get in after all, the policy would refuse it.
    refusal = "() => { try { document.body.innerHTML = '<p>' } catch (error) { return error.name } }"
    with tab.expect_console_message():
        assert tab.evaluate(refusal) == "TypeError"
    assert "default-src 'none'" in tab.locator("meta[http-equiv]").get_attribute("content")
    visit.faults[:] = [fault for fault in visit.faults if "TrustedHTML" not in str(fault)]


def test_browsing_a_run(visit, tmp_path):
    steps = range(1, 11)
    rollouts = [rollout(step, group) for step in steps for group in range(5) for _ in range(2)]
    held_out = [rollout(0, 0), rollout(0, 1), rollout(10, 1), rollout(10, 0, completion="right")]
    write(tmp_path, metrics=map(line, steps), rollouts=rollouts, eval_rollouts=held_out)
    tab = visit(report([tmp_path]))
    assert texts(tab, "#verdict h2") == ["Learning"]
    assert "Sampling 50%" in tab.inner_text("#time")

    plot = tab.locator(".u-over").first
    plot.hover(position={"x": 2, "y": 20})
    assert texts(tab, "figure .legend")[0] == "training 0.1step 1"
    pixels = "document.querySelector('canvas').toDataURL()"
    light = tab.evaluate(pixels)
    tab.emulate_media(color_scheme="dark")
    tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert tab.evaluate(pixels) != light

    tab.get_by_text("Show more (1 left)").click()
    assert texts(tab, ".member pre") == ["answer 10"] * 5
    tab.get_by_label("Step").select_option("Step 3")
    assert set(texts(tab, ".member pre")) == {"answer 3"}
    tab.get_by_label("Search").fill("ANSWER 7")
    assert set(texts(tab, ".member pre")) == {"answer 7"}
    tab.get_by_label("Search").fill("answer.(")
    assert tab.inner_text(".status").startswith("0 groups found.")

    tab.get_by_label("Search").fill("")
    tab.get_by_label("Source").select_option("Held-out")
    tab.get_by_label("View").select_option("First against last")
    assert texts(tab, ".group pre") == ["question 0", "answer 0", "right", "question 1", "answer 0", "answer 10"]
    tab.set_viewport_size({"width": 380, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_finding_that_recurs_is_shown_once_and_hides_no_other(visit, tmp_path):
    skipped = [{"step": step, "kind": f"skipped/{step}", "summary": "Skipped."} for step in range(2, 500)]
    tab = visit(report([write(tmp_path, findings=[*skipped, {"step": 500, "kind": "kl", "summary": "Drifting."}])]))
    assert texts(tab, ".finding h3") == ["Skipped. 498 times, steps 2 to 499", "Drifting. step 500"]


def test_comparing_unlike_runs(visit, tmp_path):
    long = write(tmp_path / "long", metrics=map(line, range(1, 1000)))
    taught = write(tmp_path / "taught", "model: tiny\nseed: 1\nlora: null", metrics=[{"step": 1, "teacher_kl": 2}])
    tab = visit(report([long, taught], tmp_path / "both.html"))
    tab.wait_for_selector("canvas")
    assert texts(tab, "#verdict .tone") == ["Learning", "Too early to tell"]
    assert texts(tab, "#settings tr")[1:] == ["seed01"]
    assert texts(tab, "figure h3") == ["Reward", "KL to the teacher"]


@pytest.mark.parametrize(("keys", "place"), [({"steps": 9}, "step 0 of 9"), ({}, "step 0")])
def test_a_loop_of_your_own_has_a_length_only_if_it_was_given_one(visit, llama, tmp_path, keys, place):
    Session(None, {"model": llama, "device": "cpu", "out": tmp_path, **keys}).close()
    assert f" · {place} · " in visit(tmp_path / "report.html").inner_text("header.top")


def test_a_run_that_has_made_no_step(visit, tmp_path):
    write_page(build_contents([tmp_path], is_running=True), tmp_path / "report.html")
    words = visit(tmp_path / "report.html").inner_text("main")
    assert all(part in words for part in ("still running", "Too early to tell", "No completions were logged"))
