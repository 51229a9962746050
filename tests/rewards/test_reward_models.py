"""`reward_model`, against transformers' own forward pass on one unpadded input."""

import pytest
from transformers import LlamaForSequenceClassification

from covey import InputError
from tests.helpers import tiny
from tests.helpers.reward_checks import CHAT, classifier, load, score

TEXTS = ["a", "a longer one", "a", "", "mid end"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("pad", [tiny.END, None])
def test_scores_do_not_depend_on_batching(tmp_path, architecture, pad):
    spec, alone = classifier(tmp_path, architecture, pad_token_id=pad)
    for size in (1, 3, 8):
        sized = spec | {"batch_size": size}
        assert score(sized, TEXTS, prompt=CHAT) == alone(*(f"<s>u:hi<end>a:{text}<end>" for text in TEXTS))
        assert score(sized, TEXTS) == alone(*(f"<s>q{text}" for text in TEXTS))


def test_batches_hold_each_conversation_once(tmp_path, monkeypatch):
    spec, _ = classifier(tmp_path)
    sizes, forward = [], LlamaForSequenceClassification.forward

    def counting(self, **inputs):
        sizes.append(len(inputs["input_ids"]))
        return forward(self, **inputs)

    monkeypatch.setattr(LlamaForSequenceClassification, "forward", counting)
    score(spec | {"batch_size": 3}, TEXTS)
    assert sizes == [3, 1]


def test_templates_and_long_inputs(tmp_path):
    spec, alone = classifier(tmp_path, template=None, max_position_embeddings=8)
    assert score(spec, ["a"], prompt=CHAT) == alone("<s>hi\n\na")
    template = "{% for m in messages %}{{ m.content }}:{% endfor %}"
    (tmp_path / "own.jinja").write_text(template)
    assert score(spec | {"chat_template": template}, ["a"], prompt=CHAT) == alone("hi:a:")
    assert score(spec | {"chat_template": str(tmp_path / "own.jinja")}, ["a"]) == alone("q:a:")
    assert score(spec, ["abcdefghij"]) == [None]
    assert score(spec | {"max_len": 8}, ["abcdefghij"]) == alone("<s>defghij")
    assert score(spec, [""], prompt="q</s>") == alone("<s>q</s>")
    assert score(spec | {"max_len": 3}, ["abcdef"]) == alone("<s>ef")
    for keys, message in [
        ({"max_len": 9}, "at most 8"),
        ({"chat_template": "chatml"}, "neither a file"),
        ({"chat_template": "{{ broken"}, "template failed"),
        ({"plugin": "own.py:Own", "batch_size": 2}, "its own cutting"),
    ]:
        with pytest.raises(InputError, match=message):
            load(spec | keys)


def test_a_plugin_gets_the_model_and_the_rows(tmp_path):
    spec, _ = classifier(tmp_path)
    (tmp_path / "own.py").write_text(
        "class Own:\n"
        "    def __init__(self, model, tokenizer):\n"
        "        self.base = model.config.hidden_size + tokenizer.eos_token_id\n"
        "    def __call__(self, rows):\n"
        "        return [self.base + row['bonus'] + len(row['messages'][-1]['content']) for row in rows]\n"
    )
    assert score(spec | {"plugin": f"{tmp_path}/own.py:Own"}, ["a", "abc"], bonus=100) == [135, 137]


def test_an_untrained_head_is_refused_and_weights_load_late(llama, tmp_path):
    with pytest.raises(InputError, match="no trained classification head"):
        load({"use": "reward_model", "model": llama})
    spec, _ = classifier(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    load(spec)
    tiny.save(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(InputError, match=r"lack score\.weight"):
        score(spec, ["a"])
