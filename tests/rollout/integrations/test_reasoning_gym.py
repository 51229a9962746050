"""Rows and scores from reasoning-gym."""

import json
from contextlib import closing
from itertools import islice

import pytest
import reasoning_gym

from covey import InputError
from covey.config import settings
from covey.data.rows import EVAL_SPLITS, Rows
from covey.data.source import Data
from tests.helpers import reward_checks, scripted, tiny
from tests.helpers.sgd_step import assert_step_matches, rollouts

LEGS = {"path": "reasoning-gym:leg_counting", "rows": 6, "arguments": {"min_animals": 1, "max_animals": 2}}
TASK = reasoning_gym.create_dataset("leg_counting", seed=0, size=6, min_animals=1, max_animals=2)


@pytest.fixture
def half_right(monkeypatch):
    def reply(context, key):
        answer = next((each["answer"] for each in TASK if each["question"] in context), "?")
        return f"It is <answer>{answer if key[-1] else 'none'}</answer>"

    scripted.speak(monkeypatch, reply)


def test_naming_a_task_is_enough_to_train_with_its_scorer(play, start, half_right):
    lines = assert_step_matches(play(data=LEGS), start)
    assert [line["rewards"] for line in lines] == [{"reasoning_gym": 0}, {"reasoning_gym": 1}] * 2


@pytest.mark.slow
def test_a_run_resumes_and_is_evaluated_from_its_folder(covey, start, half_right):
    keys = {"model": start, "data": LEGS, "eval_data": LEGS | {"rows": 2}, "steps": 2, "group_size": 2}
    (covey.folder / "gym.yaml").write_text(json.dumps(keys | {"sampling": {"max_tokens": 40}, "out": "out"}))
    assert covey("train", "gym.yaml")[0] == covey("train", "out", "--steps", 3)[0] == covey("eval", "out")[0] == 0
    trained = [line for line in tiny.lines(covey.folder / "out/metrics.jsonl") if "reward" in line]
    assert [line["reward"] for line in trained] == [0.5] * 3


def test_rows_are_the_library_s_and_the_test_split_has_others():
    rows, held_out = ([row for _, row in Rows(Data(**LEGS), 0, splits)] for splits in (["train"], EVAL_SPLITS))
    assert [(row["prompt"][1]["content"], row["answer"]) for row in rows] == [
        (x["question"], x["answer"]) for x in TASK
    ]
    assert "<answer>" in rows[0]["prompt"][0]["content"]
    assert [row["question"] for row in held_out] != [row["question"] for row in rows]
    assert len(Rows(Data("reasoning-gym:leg_counting"))) == 500
    assert Rows(Data(**LEGS, system="Count."))[0][1]["prompt"][0]["content"] == "Count."


@pytest.mark.parametrize("task", ["ransom_note", "list_functions"])
def test_rows_repeat_whatever_the_hash_seed_and_the_global_generator(monkeypatch, task):
    def read(seed):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        return [row for _, row in Rows(Data(f"reasoning-gym:{task}", rows=5))]

    assert read("1") == read("2")


def test_a_stream_goes_past_the_default_number_of_rows():
    with closing(iter(Rows(Data("reasoning-gym:gsm_symbolic", stream=True)))) as rows:
        assert sum(1 for _ in islice(rows, 600)) == 600


@pytest.mark.parametrize(("task", "junk"), [("prime_factorization", "no idea"), ("game_of_life", "{}")])
def test_an_answer_that_a_scorer_cannot_parse_scores_0(task, junk):
    row = Rows(Data(f"reasoning-gym:{task}", rows=1))[0][1]
    assert reward_checks.score("reasoning_gym", [row["answer"], junk], **row) == [1, 0]


def test_another_seed_gives_other_rows():
    sources = (Data("reasoning-gym:leg_counting", arguments={"seed": seed}, rows=20) for seed in (0, 1))
    assert len({row["question"] for source in sources for _, row in Rows(source)}) == 40


def test_a_flag_that_names_another_source_drops_the_arguments():
    assert settings.from_mapping({"model": "a/b", "data": LEGS}, {"data": "reasoning-gym:ab"}).data.arguments is None


def test_in_a_mix_the_scorer_takes_only_its_own_rows(play, half_right):
    own = {"name": "own", "path": tiny.ROWS[:2], "rewards": [tiny.vowels]}
    lines = rollouts(play(data=[LEGS | {"rows": 2}, own], prompts_per_step=4))
    scored = {tuple(name for name, value in line["rewards"].items() if value is not None) for line in lines}
    assert scored == {("reasoning_gym",), ("vowels",)}
    with pytest.raises(InputError, match="No reward applies"):
        play(data=[LEGS, {"path": tiny.ROWS}])


def test_listing_the_reward_sets_its_weight(play, half_right):
    assert play(data=LEGS, rewards=[{"use": "reasoning_gym", "weight": 4}]).metrics[0]["reward"] == 2


@pytest.mark.parametrize("task", ["countdown", "n_queens", "simple_integration"])
def test_an_answer_is_never_run_as_python(tmp_path, task):
    (_, row), file = Rows(Data(f"reasoning-gym:{task}", rows=1))[0], tmp_path / "written"
    code = f"open({str(file)!r}, 'w')"
    spelt = "+".join(f"chr({ord(each)})" for each in code)
    answers = [row["answer"], code, f"[{code}]", f"eval({spelt})", f"\N{FULLWIDTH LATIN SMALL LETTER E}val({spelt})"]
    assert reward_checks.score("reasoning_gym", answers, **row) == [1, 0, 0, 0, 0]
    assert not file.exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"path": "reasoning-gym:leg_countng"}, "Did you mean 'leg_counting'"),
        (LEGS | {"arguments": {"max_animal": 2}}, "Did you mean 'max_animals'"),
        (LEGS | {"arguments": {"min_animals": 0}}, "min_animals must be positive"),
        (LEGS | {"arguments": {"size": 3}}, "as `rows`"),
        (LEGS | {"columns": {"answer": "solution"}}, "reads `answer`"),
        (LEGS | {"subset": "easy"}, "subset has no effect"),
        ({"path": "rows.jsonl", "arguments": {}}, "`arguments` are for"),
        ({"path": "seeds:many"}, "number of rows"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(train, no_weights, data, words):
    with pytest.raises(InputError, match=words):
        train(data=data)


def test_a_missing_library_is_named(play, no_weights, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install reasoning-gym"):
        play(data=LEGS)
