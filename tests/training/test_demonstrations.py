"""CHORD and plain fine-tuning, against stock transformers."""

import pytest
import torch

from covey import InputError
from covey.chat.template import Template
from covey.engines.builtin.engine import BuiltinEngine
from tests.helpers import scripted, stock, stock_losses, tiny
from tests.helpers.agents import thrice
from tests.helpers.sgd_step import PLAIN_SGD
from tests.helpers.stock_losses import assert_step_is, cross_entropy, rollouts


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


SHAPES = {
    "<s>u:a<end>a:[bb<end>]u:c<end>a:[ddd<end>]": {"messages": turns("a", "bb", "c", "ddd")},
    "<s>u:e<end>a:ff<end>u:g<end>a:[h<end>]": {"prompt": turns("e", "ff", "g"), "completion": turns("", "h")[1:]},
    "<s>u:i<end>a:[jj<end>]": {"question": "i", "answer": "jj"},
    "<s>u:k<end>a:[l<end>]u:m<end>a:[n<end>]": {"query": "m", "response": "n", "history": [["k", "l"]]},
    "<s>u:o<end>a:[p<end>]": {"prompt": str(turns("o")), "completion": str(turns("", "p")[1:])},
    "<s>once upon[ a time</s>]": {"prompt": "once upon", "completion": " a time"},
}
SHOWN = {"data": list(SHAPES.values()), "rows_per_update": len(SHAPES)}


@pytest.mark.parametrize(("token_weights", "keys"), [(False, {"micro_batch_tokens": 30}), (True, {"episode": thrice})])
def test_the_step_mixes_both_losses(train, llama, token_weights, keys):
    shown = SHOWN | {"weight": 0.3, "token_weights": token_weights}
    result = train(demonstrations=shown, optimizer=PLAIN_SGD, sampling={"temperature": 0.7}, **keys)
    own = stock_losses.on_policy(rollouts(result), stock_losses.by(llama), 0, 0.7, rewarded=True)
    assert_step_is(result, llama, lambda model: 0.7 * own(model) + 0.3 * cross_entropy(model, SHAPES, token_weights))
    assert result.metrics[0]["demonstrations/loss"] == pytest.approx(cross_entropy(stock.load(llama), SHAPES).item())


@pytest.mark.parametrize("lora", [None, 2])
def test_a_constant_weight_of_one_is_fine_tuning_and_samples_nothing(train, llama, monkeypatch, lora):
    start = train(lora=lora, optimizer=PLAIN_SGD).out / "model"
    monkeypatch.setattr(BuiltinEngine, "generate", None)
    keys = {"data": None, "rewards": [], "steps": None, "prompts_per_step": 6, "optimizer": PLAIN_SGD}
    result = train(model=start, demonstrations={"data": SHOWN["data"], "weight": 1}, **keys)
    assert len(result.metrics) == 1
    assert_step_is(result, start, lambda model: cross_entropy(model, SHAPES))


def test_fine_tuning_is_evaluated_by_its_loss(train, llama):
    keys = {"rewards": [], "eval_data": SHOWN["data"], "steps": 5, "optimizer": {"lr": 1e-2}}
    result = train(demonstrations=SHOWN | {"weight": 1}, **keys)
    for line, folder in ((result.metrics[0], llama), (result.metrics[-1], result.out / "model")):
        assert line["eval_demonstrations/loss"] == pytest.approx(cross_entropy(stock.load(folder), SHAPES).item(), 1e-4)


def test_the_schedule_counts_updates_and_every_row_comes_once_an_epoch(train):
    shown = SHOWN | {"rows_per_update": 1, "weight": 0.8, "warmup": 2, "decay": 2, "final_weight": 0.2}
    keys = {"rewards": [lambda: 0], "demonstrations": shown}
    weights = [0, 0.4, 0.8, 0.5, 0.2, 0.2]
    lines = train(**keys, steps=6, shuffle=False).metrics
    assert [line["demonstrations/weight"] for line in lines] == pytest.approx(weights)
    assert [line["tokens/trained"] for line in lines] == [0, 2, 3, 4, 2, 8]
    (line,) = train(**keys, updates_per_step=3, passes=2).metrics
    assert line["demonstrations/weight"] == pytest.approx(sum(weights) / 6)


def test_chord_learns_where_no_sample_earns_a_reward(train):
    rows = [row | {"response": "yes please"} for row in tiny.ROWS]
    keys = {"data": rows, "rewards": [lambda completion: float(completion == "yes please")], "steps": 30}
    keys |= {"optimizer": {"lr": 1e-2}, "eval_data": [{"prompt": [*rows[0]["prompt"][:1], *turns("melon")]}]}
    keys |= {"eval_sampling": {"temperature": 0}, "prompts_per_step": 2}
    assert train(**keys, demonstrations=rows).metrics[-1]["eval_reward"] == 1
    assert {line["reward"] for line in train(**keys).metrics[1:]} == {0}


def test_the_epochs_of_fine_tuning_are_of_the_demonstrations(train):
    keys = {"steps": None, "epochs": 2, "updates_per_step": 2, "sampling": {"max_tokens": 5000}}
    lines = train(demonstrations=SHOWN | {"weight": 1, "rows_per_update": 1}, **keys).metrics
    assert sum(line["tokens/trained"] for line in lines) == 2 * (7 + 2 + 3 + 4 + 2 + 8)


@pytest.mark.parametrize("own", [{}, {"columns": {"want": "response"}}])
def test_held_out_rows_are_never_demonstrated(train, own):
    rows = [row | {"response": row["want"]} for row in tiny.ROWS]
    shown = {"data": {"path": rows, **own}, "weight": 1, "rows_per_update": 1}
    assert len(train(data={"path": rows, "holdout": 2}, demonstrations=shown, steps=None).metrics) == 1 + 4


def test_a_tool_call_is_written_as_episodes_write_it(train, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    shown = {"data": [{"messages": [*turns("hi"), call]}], "weight": 1, "rows_per_update": 1}
    text = '<tool_call>{"name": "look", "arguments": {}}</tool_call><end>'
    trained = train(model=scripted.save(tmp_path / "bytes"), demonstrations=shown).metrics[0]["tokens/trained"]
    assert trained == len(tiny.byte_tokenizer().encode(text))


def test_a_long_response_is_cut_and_the_user_is_told(train, llama, capsys):
    shown = {"data": [{"question": "a", "response": "bcdefg"}], "weight": 1, "max_tokens": 3}
    result = train(demonstrations=shown, optimizer=PLAIN_SGD, data={"path": tiny.ROWS, "system": "hm"})
    assert_step_is(result, llama, lambda model: cross_entropy(model, ["<s>s:hm<end>u:a<end>a:[bcd]"]))
    assert "cut off at demonstrations.max_tokens" in capsys.readouterr().out


THINKS = tiny.TEMPLATE.replace("a:{% endif", "a:<think>{% endif").replace(
    "m.content", "m.content.split('</think>')[-1]"
)
OPENS = (
    "{% for m in messages %}{{ '<end>' if m.role == 'user' else 'a:' }}{{ m.content }}{% endfor %}"
    "{{ 'a:' * add_generation_prompt }}"
)
CALLS = tiny.TEMPLATE.replace("<end>", "{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}<end> ")


@pytest.mark.parametrize(
    ("template", "message", "text"),
    [
        (THINKS, {"content": "<think>hm</think>so"}, "hm</think>so<end>"),
        (CALLS, {"content": "so", "tool_calls": [{"function": {"name": "look"}}]}, "so(look)<end>"),
        (THINKS, {"content": "so"}, "</think>\n\nso<end>"),
        (THINKS, {"content": "so", "reasoning_content": "hm"}, "hm\n</think>\n\nso<end>"),
        (OPENS, {"content": "so"}, "so<end>"),
        (None, {"content": "so"}, " so</s>"),
    ],
)
def test_a_reply_is_what_the_model_would_have_to_write(template, message, text):
    tokenizer = tiny.byte_tokenizer(template=template)
    ids = Template(tokenizer).encode_response(
        {"prompt": turns("hi")}, {"role": "assistant", **message}, {tiny.END, tiny.TURN_END}
    )
    assert tokenizer.decode(ids) == text


def test_weights_do_not_move_while_neither_part_has_a_gradient(train, llama):
    result = train(demonstrations=SHOWN | {"warmup": 5}, rewards=[lambda: 0], optimizer=PLAIN_SGD)
    assert torch.equal(stock.flat(result.model.parameters()), stock.flat(stock.load(llama).parameters()))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"demonstrations": [*SHOWN["data"], {"question": "a"}]}, "row 7: the row has no response"),
        ({"demonstrations": [{"question": "a", "response": turns("b", "c")}]}, "row 1: .*one message"),
        ({"demonstrations": SHOWN | {"weight": 0}}, "no effect"),
        ({"demonstrations": SHOWN | {"final_weight": 0.1}}, "no `decay`"),
        ({"demonstrations": SHOWN | {"weight": 2}}, r"demonstrations\.weight"),
        ({"demonstrations": SHOWN, "rewards": []}, r"demonstrations\.weight: 1"),
    ],
)
def test_bad_demonstration_settings_are_refused(train, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        train(**keys)
