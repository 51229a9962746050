"""How reward functions are called, and what they may return."""

import asyncio
import functools
import math

import numpy as np
import pytest
import torch

from covey import InputError, UserCodeError
from tests.helpers import tiny


def test_parameters_are_filled_by_name(train):
    calls = []

    def spy(completion, prompt, messages, tokens, truncated, step, row, want, unknown="kept"):
        calls.append(locals())
        return 0.0

    rows = [{**tiny.ROWS[0], "step": "a column"}]
    lines = tiny.lines(train(data=rows, rewards=[spy], steps=2, prompts_per_step=1).out / "rollouts.jsonl")
    for call, line in zip(calls, lines, strict=True):
        (sequence,) = line["sequences"]
        assert call["completion"] == line["completion"]
        assert call["messages"] == [*call["prompt"], {"role": "assistant", "content": line["completion"]}]
        assert call["tokens"] == sequence["tokens"][sequence["mask"].index(1) :]
        assert (call["truncated"], call["step"]) == (line["finish"] == "length", line["step"])
        assert (call["row"], call["prompt"], call["want"], call["unknown"]) == (rows[0], rows[0]["prompt"], "a", "kept")


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "reader.csv").write_text(
        "Question,Count,Unit Price ($),Paid,Code\na,14,2.50,FALSE,007\nb,3.0,,Yes,1/2\n"
    )
    return {"data": tmp_path / "reader.csv", "shuffle": False, "prompts_per_step": 2, "group_size": 2}


def test_a_table_s_cells_are_read_as_the_annotations_ask(train, reader):
    calls = []

    def single(count: int, unit_price: "float | None", paid: bool, code: str, row):
        calls.append(repr((count, unit_price, paid, code, row["count"])))
        return 0

    def batch(completions, count: list[int]):
        calls.append(repr(count))
        return [0] * len(completions)

    train(rewards=[single, batch], **reader)
    assert calls[::2] == [
        "(14, 2.5, False, '007', '14')",
        "(3, None, True, '1/2', '3.0')",
        "['14', '14', '3.0', '3.0']",
    ]


def test_a_cell_that_is_no_number_is_refused_before_the_model_loads(train, no_weights, reader):
    def mine(code: int):
        return code

    with pytest.raises(InputError, match=r"'mine', on .*reader.csv, line 3: `code` is '1/2', but .* a whole number"):
        train(rewards=[mine], **reader)


def test_an_empty_cell_takes_the_default_and_without_one_is_refused(train, reader):
    def lenient(unit_price: float = 7):
        return unit_price

    def strict(unit_price: float):
        return unit_price

    assert train(rewards=[lenient], **reader).metrics[0]["reward"] == (2.5 + 7) / 2
    with pytest.raises(InputError, match=r"line 3: .* is '', .* as `float \| None`"):
        train(rewards=[strict], **reader)


def test_a_row_that_lacks_a_column_does_not_get_one_that_looks_like_it(train):
    calls = []

    def single(key, **others):
        calls.append((key, others.get("_key")))
        return 0

    rows = [{"question": "a", "key": 1}, {"question": "b", "_key": 2}]
    train(data=rows, rewards=[single], shuffle=False, prompts_per_step=2, group_size=2)
    assert calls[::2] == [(1, None), (None, 2)]


def test_a_parameter_does_not_guess_between_two_columns(train, no_weights):
    with pytest.raises(InputError, match="`a_b` could be `A b` or `a-b`"):
        train(data=[{"question": "a", "A b": 1, "a-b": 2}], rewards=[lambda a_b: a_b])


@pytest.mark.parametrize("chat", [True, False])
def test_a_batch_reward_is_called_as_trl_calls_it(train, chat):
    calls = []

    def batch(prompts, completions, completion_ids, want, trainer_state, log_metric, **kwargs):
        calls.append((prompts, completions, want, trainer_state.global_step, trainer_state.max_steps))
        log_metric("own", 7)
        kwargs["log_extra"]("note", list(range(len(completions))))
        return np.array([len(ids) for ids in completion_ids])

    rows = tiny.ROWS if chat else [{"prompt": "ab", "want": "x"}]
    result = train(data=rows, rewards=[batch], shuffle=False)
    lines = tiny.lines(result.out / "rollouts.jsonl")
    texts = [[{"role": "assistant", "content": line["completion"]}] if chat else line["completion"] for line in lines]
    assert calls == [([line["prompt"] for line in lines], texts, list("aaaaaaaaffff" if chat else "x" * 12), 0, 1)]
    assert [line["rewards"]["batch"] for line in lines] == [sum(line["sequences"][0]["mask"]) for line in lines]
    assert [line["extras"]["note"] for line in lines] == list(range(12))
    assert result.metrics[0]["own"] == 7


def test_async_rewards_run_together_on_one_loop_even_inside_another(train):
    barrier, loops = asyncio.Barrier(12), set()

    async def meet(completion):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 30)
        return len(completion)

    async def notebook():
        return train(rewards=[meet], steps=2)

    lines = tiny.lines(asyncio.run(notebook()).out / "rollouts.jsonl")
    assert [line["rewards"]["meet"] for line in lines] == [len(line["completion"]) for line in lines]
    assert len(loops) == 1


def test_weights_arguments_and_names(train):
    def scaled(completion, by=1):
        return by

    class Callable:
        def __call__(self, completion):
            return torch.tensor(1.0)

    rewards = [
        {"use": scaled, "by": 3, "weight": 0.5},
        functools.partial(scaled, by=2),
        Callable(),
        {"use": scaled, "name": "own"},
    ]
    result = train(rewards=[*rewards, lambda: True, lambda: math.nan])
    want = {"scaled": 3, "scaled_2": 2, "Callable": 1, "own": 1, "lambda": 1, "lambda_2": None}
    assert tiny.lines(result.out / "rollouts.jsonl")[0]["rewards"] == want
    assert result.metrics[0]["reward"] == 6.5
    assert result.metrics[0]["rewards/lambda_2/missing"] == 12


def test_a_reward_cannot_alter_rows_or_what_others_see(train):
    def vandal(row, prompt, messages):
        for thing in (row, prompt, messages):
            thing.clear()
        return 0

    result = train(data=tiny.ROWS[:1], rewards=[vandal, lambda messages, want: len(messages) + len(want)], steps=2)
    assert [line["reward"] for line in result.metrics] == [4, 4]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completion: "1", "returned the text '1'. A reward is a finite number"),
        (lambda completion: math.inf, "returned inf"),
        (lambda completion: [1, 2], r"returned \[1, 2\]"),
        (lambda completions: [1.0], "returned 1 values for 12 completions"),
        (lambda completions: 1.0, "must return a list"),
    ],
)
def test_a_wrong_return_value_names_the_reward(train, reward, message):
    with pytest.raises(InputError, match=f"Reward 'mine'.*{message}"):
        train(rewards=[{"use": reward, "name": "mine"}])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completion, wants: 0, "takes 'wants', which is no column.*Did you mean 'want'"),
        ({"use": tiny.vowels, "wieght": 2}, "no setting 'wieght'. Did you mean 'weight'"),
        (len, "called by keyword"),
        (3, "not a function"),
        ("missing.py:exact", "missing.py does not exist"),
        ("tests.helpers.tiny.vowel", "Did you mean 'vowels'"),
        ("nowhere.exact", "no module 'nowhere'"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_before_the_model_loads(train, no_weights, reward, message):
    with pytest.raises(InputError, match=message):
        train(rewards=[reward])


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_exception_stops_the_run_and_names_the_row(train, asynchronous):
    def broken(want):
        return 1 / (want != "f")

    async def broken_later(want):
        return broken(want)

    with pytest.raises(UserCodeError, match=r"row 3 .*fig.* raised ZeroDivisionError") as caught:
        train(rewards=[broken_later if asynchronous else broken], shuffle=False)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
