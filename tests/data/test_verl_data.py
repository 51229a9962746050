"""verl's Parquet files, which keep the answer in `reward_model.ground_truth`."""

import pyarrow
import pyarrow.parquet
import pytest

from covey.data.rows import Rows
from covey.data.source import Data
from tests.helpers import tiny


def verl_row(truth):
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "hi"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"split": "train", "index": 0},
    }


def test_built_in_rewards_read_the_ground_truth_and_users_rewards_the_whole_column(train, tmp_path):
    def own(completion, reward_model):
        return completion.strip() == reward_model["ground_truth"] and reward_model["style"] == "rule"

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl_row("a")]), tmp_path / "train.parquet")
    keys = {"group_size": 128, "prompts_per_step": 1, "sampling": {"max_tokens": 1, "temperature": 5.0}}
    result = train(data=tmp_path / "train.parquet", rewards=["exact", own], **keys)
    lines = tiny.lines(result.out / "rollouts.jsonl")
    right = [line["completion"] == "a" for line in lines]
    assert any(right)
    assert [line["rewards"]["exact"] for line in lines] == [line["rewards"]["own"] for line in lines] == right


@pytest.mark.parametrize(
    ("changes", "answer"),
    [
        ({"reward_model": "{'ground_truth': '72', 'style': 'rule'}"}, "72"),  # as pandas writes it to CSV
        ({"solution": ""}, "72"),
        ({"answer": "7"}, "7"),
        ({"solution": "7"}, None),
        ({"reward_model": "org/name"}, None),
    ],
)
def test_the_ground_truth_stands_in_only_for_a_missing_answer(changes, answer):
    ((_, row),) = Rows(Data([verl_row("72") | changes]))
    assert row.get("answer") == answer


def test_a_run_that_was_stored_without_the_answer_column_has_the_same_rows():
    assert Rows(Data([verl_row("72")])).checksum(0) == 301408978  # as format 1 folders hold it
