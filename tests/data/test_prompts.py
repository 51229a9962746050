"""From rows to prompt ids."""

import pytest

from covey import InputError
from tests.helpers import stock, tiny
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches


def prompts_of(result, name="rollouts.jsonl"):
    """Each group's prompt as the model saw it."""
    sequences = {(line["step"], line["group"]): line["sequences"][0] for line in tiny.lines(result.out / name)}
    return [tiny.tokenizer().decode(s["tokens"][: s["mask"].index(1)]) for s in sequences.values()]


def test_an_end_id_equal_to_the_pad_id_is_attended_to_and_trained(train, llama):
    result = train(data=[{"prompt": "ab</s>cd"}], optimizer=PLAIN_SGD, group_size=16, sampling={"max_tokens": 30})
    sequences = [line["sequences"][0] for line in assert_step_matches(result, llama)]
    ended = [
        sequence
        for sequence in sequences
        if sequence["tokens"][-1] == tiny.END == stock.load(llama).config.pad_token_id
    ]
    assert ended
    assert all(s["tokens"][3] == tiny.END and s["mask"] == [0] * 6 + [1] * (len(s["mask"]) - 6) for s in ended)


def test_each_prompt_has_one_start_token(train):
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}, {"prompt": "hi"}, {"prompt": "<s>hi"}]
    assert prompts_of(train(data=rows, shuffle=False)) == ["<s>u:hi<end>a:", "<s>hi", "<s>hi"]


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        ({"path": [{"prompt": "hi"}], "chat": True}, "<s>u:hi<end>a:"),
        ({"path": [{"prompt": "hi"}], "system": "be"}, "<s>s:be<end>u:hi<end>a:"),
        ({"path": [{"question": "hi"}]}, "<s>u:hi<end>a:"),
        ({"path": [{"ask": "hi", "prompt": "no"}], "columns": {"ask": "prompt"}}, "<s>hi"),
    ],
)
def test_data_settings_shape_training_and_held_out_prompts_alike(train, data, seen):
    result = train(data=data, eval_data=data["path"], prompts_per_step=1)
    assert {*prompts_of(result), *prompts_of(result, "eval_rollouts.jsonl")} == {seen}


@pytest.fixture
def one_long_row():
    return [{"prompt": "x" * 600 if number == 900 else "ab"} for number in range(1, 1001)]


def test_a_long_prompt_is_skipped_and_counted(train, one_long_row, capsys):
    keys = {"steps": None, "prompts_per_step": 500, "group_size": 2, "sampling": {"max_tokens": 1}}
    result = train(data={"path": one_long_row, "max_prompt_tokens": 512}, **keys)
    assert prompts_of(result) == ["<s>ab"] * 999
    assert "Skipping 1 prompt(s) of over 512 tokens; the first is row 900" in capsys.readouterr().out


def test_a_long_prompt_can_be_refused_by_row(train, one_long_row, no_weights):
    with pytest.raises(InputError, match="row 900: the prompt has 601 tokens, over the limit of 524"):
        train(data={"path": one_long_row, "overlong": "refuse"}, sampling={"max_tokens": 500})


def test_an_epoch_takes_every_row_once_in_an_order_set_by_the_seed(train):
    rows = [{"prompt": letter} for letter in "abcdefg"]

    def order(**keys):
        return "".join(prompt[-1] for prompt in prompts_of(train(data=rows, steps=None, **keys)))

    assert order(shuffle=False) == "abcdefg"
    assert order(shuffle=False, epochs=1.5) == "abcdefgabcd"
    two = order(epochs=2)
    assert sorted(two[:7]) == sorted(two[7:]) == list("abcdefg")
    assert two[:7] != two[7:]
    assert order() == two[:7] != order(seed=1)


def test_a_row_drawn_twice_in_one_step_gives_two_different_groups(train):
    lines = tiny.lines(train(data=tiny.ROWS[:1], prompts_per_step=2).out / "rollouts.jsonl")
    assert [line["completion"] for line in lines[:4]] != [line["completion"] for line in lines[4:]]


def test_no_size_has_to_divide_another(train):
    keys = {"group_size": 8, "prompts_per_step": 5, "micro_batch_tokens": 1, "engine": {"width": 1}}
    result = train(eval_data=tiny.ROWS[:5], **keys)
    assert [line["group"] for line in tiny.lines(result.out / "rollouts.jsonl")] == sorted([*range(5)] * 8)
    held_out = [line["prompt"] for line in tiny.lines(result.out / "eval_rollouts.jsonl") if line["step"] == 1]
    assert held_out == [row["prompt"] for row in tiny.ROWS[:5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": "b"\n', "line 2: not valid JSON"),
        ('{"prompt": "a"}\n\n{"other": "b"}\n', "line 3: there is no prompt"),
        ('{"prompt": ""}', "line 1: the prompt"),
        ('{"prompt": [{"content": "a"}]}', "line 1: a message needs a `role`"),
        ('{"prompt": "a"}\n7', "line 2: a row must be an object"),
        ('{"prompt": "a\\ud83d"}', "line 1: the prompt holds half of a character"),
        ("\n", "no rows"),
    ],
)
def test_a_broken_row_is_named_before_the_model_loads(train, tmp_path, no_weights, text, message):
    (tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        train(data=tmp_path / "rows.jsonl")
