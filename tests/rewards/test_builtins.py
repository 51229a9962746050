"""The rule-based rewards, and how built-ins are named in a run file."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey import InputError
from covey.config import runfile
from tests.helpers import tiny
from tests.helpers.reward_checks import score, scored


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        ("6 * 7 = <<6*7=42>>42\n#### 42", "I get 42.", "I get 7."),
        ("42", "Not $7$.\n#### 42", "$42$ is near.\n#### 7"),
        ("42", "#### Step 1\nSo it is 42", "#### Step 42\nSo it is 1"),
        (r"So $\boxed{\frac12}$, of 3.", r"\boxed{0.5} after 2 tries", r"\boxed{2}, not 0.5"),
        ("<answer>3</answer> of 4", "<answer>1</answer><answer>3</answer> 9", "3 <answer>4</answer>"),
        ("3", r"<think>\boxed{4}</think>3", r"<think>\boxed{3}</think>4"),
        ("#### 1,000", "1000", "1"),
        (1000, "It costs $1,000.", ""),
        (1000.0, "1,000", "100"),
        (1e-5, "0.00001", "1"),
        (0, "0", "1"),
        (5, "A: 5", "A: 6"),
        (-3, "#### -3", "#### 3"),
        (r"2\sqrt{3}", r"<answer>\sqrt{12}</answer>", "2"),
        (18, "#### 18 dollars", "no idea"),
    ],
)
def test_math_compares_the_final_answers(solution, right, wrong):
    assert score("math", [right, wrong], answer=solution) == [1, 0]


def test_math_columns_and_unreadable_solutions():
    assert score("accuracy", ["1", "2"], answer=1, solution=2) == [1, 0]
    assert score("math", ["1", "2"], answer=None, solution=2) == [0, 1]
    assert score({"use": "math", "column": "gold"}, ["1", "2"], answer=1, gold=2) == [0, 1]
    assert [score("math", ["1"], answer=cell) for cell in ("no idea", "", None)] == [[None]] * 3


def test_math_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, "math", ["1/2", "3"], answer="0.5").result(60) == [1, 0]


def test_format_wants_one_think_block_and_then_one_answer_block():
    good = "<think>a\nb</think>\n<answer>c</answer>"
    bad = [good + "!", "!" + good, good * 2, good.replace(">\n<", ">x<"), "<answer>c</answer><think>a</think>"]
    assert score("format", [good, good + "\n", *bad]) == [1, 1, 0, 0, 0, 0, 0]
    assert score({"use": "format", "think_tag": "a", "answer_tag": "b"}, ["<a></a><b></b>", good]) == [1, 0]


def test_exact_compares_stripped_texts():
    assert score("exact", [" Hi\n", "hi", "x"], want="Hi", answer="x") == [1, 0, 0]
    assert score({"use": "exact", "ignore_case": True}, ["hI"], solution="Hi") == [1]
    assert score({"use": "exact", "column": "n"}, ["0", "x"], want="x", n=0) == [1, 0]
    assert score("exact", ["None"], want=None) == [None]


@pytest.mark.parametrize("name", ["exact", "math"])
@pytest.mark.parametrize("blank", ["", " \n", float("nan")])
def test_a_blank_answer_is_no_answer(name, blank):
    assert score(name, ["", "nan", "NaN"], answer=blank) == [None] * 3
    assert score(name, ["", "2"], answer=blank, solution="2") == [0, 1]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (2.0, ["2", "2.0"], ["20", "02", "2.", ""]),
        ("-20.0", ["-20", "-20.0"], ["-2", "20"]),
        (1e-5, ["0.00001", "1e-05"], ["0"]),
        (1e16, ["10000000000000000"], ["1"]),
        ("1.10", ["1.10"], ["1.1"]),
        ("007", ["007"], ["7"]),
    ],
)
def test_exact_takes_a_number_that_pandas_stored_as_a_float(answer, right, wrong):
    assert score("exact", [*right, *wrong], answer=answer) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    "spec",
    [
        "cosine",
        {"use": "covey.compat.trl.rewards.cosine_scaled_reward", "max_len": 9},
        {"use": "covey.compat.swift.runtime.reward.Reward", "key": "cosine", "args": {"cosine_max_len": 9}},
    ],
    ids=["covey", "trl", "ms-swift"],
)
def test_an_answer_that_math_verify_cannot_finish_is_a_failure(monkeypatch, spec):
    monkeypatch.setattr("covey.rewards.builtin.math_process.SECONDS", 0.05)
    (attempt,) = scored(spec, [r"\boxed{5^{5^{5^{5^5}}}}"], solution="$1$")
    assert list(attempt.rewards.values()) == [None]
    assert list(attempt.failures.values()) == ["math-verify gave no verdict within 0.05 s"]


def test_regex_searches_or_matches_in_full_under_a_time_limit(monkeypatch):
    assert score({"use": "regex", "pattern": r"\d+"}, ["12", "a12", "a"]) == [1, 1, 0]
    assert score({"use": "regex", "pattern": r"\d+", "match": "full"}, ["12", "12a"]) == [1, 0]
    monkeypatch.setattr("covey.rewards.builtin.rules._MATCH_SECONDS", 0.05)
    slow, quick = scored({"use": "regex", "pattern": "(a|aa)+$"}, ["a" * 60 + "!", "a"])
    assert ("took over" in slow.failures["regex"], quick.rewards) == (True, {"regex": 1})


def test_json_schema_wants_the_whole_text_to_fit():
    schema = {"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "number"}}}
    texts = [" [1]\n", '["1"]', "[NaN]", "[1] ok", "[" * 5000]
    assert score({"use": "json_schema", "schema": schema}, texts) == [1, 0, 0, 0, 0]


def test_repetition_penalises_repeated_runs_of_words():
    assert score("repetition", ["a b", "a b c", "A b a b a b"]) == [0, 0, -0.5]
    assert score({"use": "repetition", "n": 1, "max_penalty": -2}, ["a a a b"]) == [-1]


def test_soft_overlong_falls_to_minus_one_at_max_len():
    texts = ["x" * length for length in (8, 9, 12, 20)]
    assert score({"use": "soft_overlong", "cache_len": 4}, texts) == [0, -0.25, -1, -1]
    assert score({"use": "soft_overlong", "cache_len": 2, "max_len": 9}, texts) == [-0.5, -1, -1, -1]


def test_cosine_scales_any_accuracy_reward_by_length():
    assert score("cosine", ["7".ljust(6), "8".ljust(6), "7".ljust(24)], answer=7) == pytest.approx([0.75, -0.25, 0.5])
    assert score("cosine", ["7"], answer="no idea") == [None]

    async def decide(completions):
        return [0.9 if "w" in text else 1 for text in completions]

    ends = {"correct_short": 8, "correct_long": 4, "wrong_short": -8, "wrong_long": -4}
    spec = {"use": "cosine", "max_len": 3, "accuracy": decide, **ends}
    assert score(spec, ["r", "rrr", "w", "wwww"]) == pytest.approx([7, 4, -7, -4])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fromat", "Did you mean 'format'"),
        ({"use": "format", "wieght": 1}, "Did you mean 'weight'"),
        ({"use": "exact", "colum": "x"}, "Did you mean 'column'"),
        ({"use": "format", "think_tag": "<t>"}, "without brackets"),
        ({"use": "exact", "column": "wants"}, "reads the column 'wants'.*Did you mean 'want'"),
        ("math", "'answer' or 'solution'"),
        ("cosine", "'answer' or 'solution'"),
        ({"use": "cosine", "accuracy": {"use": "exact", "weight": 2}}, "no weight"),
        ("soft_overlong", "cache_len' is required"),
        ({"use": "soft_overlong", "cache_len": 12}, "below sampling.max_tokens"),
        ({"use": "repetition", "max_penalty": 1}, "max_penalty cannot be 1"),
        ({"use": "regex", "pattern": "("}, "not a regular expression"),
        ({"use": "json_schema", "schema": "none.json"}, "not a file"),
        ({"use": "json_schema", "schema": {"type": "text"}}, "schema is invalid"),
        ({"use": "json_schema", "schema": {"items": {"$ref": "other.json"}}}, "nothing is fetched"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(train, no_weights, spec, message):
    with pytest.raises(InputError, match=message):
        train(rewards=[spec])


def test_paths_follow_the_run_file_and_the_saved_one_loads_again(train, tmp_path):
    (tmp_path / "format").mkdir()
    (tmp_path / "shape.json").write_text(json.dumps({"type": "object"}))
    (tmp_path / "own.py").write_text("def right(completion, value):\n    return value\n")
    text = """
    - format
    - {use: json_schema, schema: shape.json, name: shape}
    - {use: cosine, weight: 2, max_len: 1, accuracy: {use: own.py:right, value: 1}}
    """
    first = train(rewards=runfile.parse(text, tmp_path))
    again = train(rewards=runfile.read(first.out / "run.yaml")["rewards"])
    for result in (first, again):
        assert tiny.lines(result.out / "rollouts.jsonl")[0]["rewards"] == {"format": 0, "shape": 0, "cosine": 0.5}
        assert result.metrics[0]["reward"] == 1


def test_a_reward_imports_only_its_own_libraries():
    code = (
        "import sys; from covey.rewards.settings import Reward; Reward('format');"
        "assert not {'math_verify', 'jsonschema', 'httpx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
