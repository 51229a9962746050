"""TRL's and open-r1's named rewards, against real TRL and against values worked out by hand."""

import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.compat.trl import open_r1, rewards
from tests.helpers import tiny

CASES = [
    (r"so \boxed{\frac{1}{3}}", r"\frac{1}{3}"),
    (r"<think>\boxed{2}</think> The final answer is \boxed{0.5}", r"$\frac{1}{2}$"),
    (r"<think>\boxed{7}", "7"),
    (r"<think>a</think><think>b</think> \boxed{8}", "7"),
    ("42", "42"),
    (r" <think></think> \boxed{5 \text{ cm}}", "5"),
    (r"<think>\boxed{1}</think>", "no idea"),
]
BATCH = {
    "completions": [[{"role": "assistant", "content": text}] for text, _ in CASES],
    "solution": [solution for _, solution in CASES],
    "completion_ids": [[], [1], [1, 2] * 2, [5] * 7, [1, 2, 3] * 3, list(range(10)), [4] * 30],
}
LAID_OUT = "<think>\nhm\n</think>\n<answer>\n{}\n</answer>"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("accuracy_reward", None),
        ("reasoning_accuracy_reward", None),
        ("think_format_reward", None),
        ("get_cosine_scaled_reward", (8, -2, -1, 0.25, 3)),
        ("get_repetition_penalty_reward", (2, -0.5)),
        ("get_soft_overlong_punishment", (10, 4)),
        ("get_soft_overlong_punishment", (9, 0)),
    ],
)
def test_a_reward_has_the_signature_name_values_and_logs_of_real_trl(name, settings, monkeypatch):
    real = pytest.importorskip("trl.rewards")
    marker = pytest.importorskip("trl.rewards.accuracy_rewards")
    monkeypatch.setattr(marker._grader, "grade", marker._grade)  # the same marking, without starting a process

    def outcome(module):
        given, logs = getattr(module, name), {}
        function = pickle.loads(pickle.dumps(given(*settings) if settings else given))
        values = function(**BATCH, log_extra=logs.__setitem__, prompts=None)
        return (
            values,
            logs,
            function.__name__,
            [(p.name, p.default) for p in inspect.signature(given).parameters.values()],
        )

    (values, *rest), (wanted, *expected) = outcome(rewards), outcome(real)
    assert values == pytest.approx(wanted)
    assert rest == expected
    assert len(set(values)) > 1
    modules = {"accuracy_rewards", "format_rewards", "other_rewards"}
    for_run_files = {"cosine_scaled_reward", "repetition_penalty_reward", "soft_overlong_punishment_reward"}
    assert set(rewards.__all__) == set(real.__all__) - modules | for_run_files


@pytest.mark.parametrize(
    ("text", "laid_out", "code", "tags"),
    [
        (LAID_OUT.format("4"), 1, 0, 1),
        (LAID_OUT.format("```python\nx\n```") + "\nmore", 1, 1, 1),
        (LAID_OUT.format("```python\nx"), 1, 0, 1),
        (LAID_OUT.format("4") + "!", 0, 0, 1),
        ("<think>hm</think>\n<answer>\n4\n</answer>", 0, 0, 0.5),
        (" " + LAID_OUT.format("<think>\n"), 0, 0, 0.75),
    ],
)
def test_open_r1_layouts(text, laid_out, code, tags):
    assert (open_r1.format(text), open_r1.code_format(text, {}), open_r1.tag_count(text)) == (laid_out, code, tags)
    assert open_r1.code_format(text.replace("python", "c++"), {"language": "c++"}) == code
    assert open_r1.code_format(text, {}, language="rust") == 0


def test_open_r1_steps_and_lengths():
    texts = ["none", "1. a\n2. b", "Step 1: a\n- b", "First, Second, Next, Finally,"]
    assert list(map(open_r1.reasoning_steps, texts)) == [0, 1 / 3, 2 / 3, 1]
    texts = [r"\boxed{1}", r"\boxed{2}", r"\boxed{2}", r"\boxed{1} ", r"\boxed{2}    "]
    assert open_r1.length(texts, ["$1$", "$1$", "?", "$1$", "$1$"]) == [0.5, 0, 0.5, 0.25, -0.5]
    assert open_r1.length(texts[:2], ["$1$"] * 2) == [0, 0]
    values = [open_r1.cosine(r"\boxed{1}", solution, max_len=27) for solution in ("$1$", "$2$", "?")]
    assert values == pytest.approx([0.875, -0.125, 1])


def test_grading_works_on_any_thread_and_outlasts_an_answer_that_hangs(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("covey.rewards.builtin.math_process.SECONDS", 0.05)
        assert rewards.grade("1", r"\boxed{5^{5^{5^{5^5}}}}") == (0, "[timeout]", "[timeout]")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(rewards.accuracy_reward, [r"\boxed{1}"], ["1"]).result() == [1]


def test_a_run_file_can_name_them(train):
    overlong = {"max_completion_len": 12, "soft_punish_cache": 12}
    named = [{"use": "covey.compat.trl.rewards.soft_overlong_punishment_reward", **overlong}]
    result = train(rewards=[*named, "covey.compat.trl.rewards.think_format_reward", "covey.compat.trl.open_r1.format"])
    for line in tiny.lines(result.out / "rollouts.jsonl"):
        penalty = -sum(line["sequences"][0]["mask"]) / 12
        assert line["rewards"] == {"soft_overlong_punishment_reward": penalty, "think_format_reward": 0, "format": 0}


def test_importing_them_does_not_import_torch():
    code = "import sys, covey.compat.trl.open_r1, covey.compat.trl.rewards; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
