"""What a run saves renders the prompts that it trained on, and stops where their turns end."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import covey as library
from tests.helpers import tiny

TURNS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}END{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUESTION = [{"role": "user", "content": "fig"}]
# With each template, the one token that the base says again and again, and how many of it end a turn.
ENDS = {"a token": (TURNS.replace("END", "<end>"), "<end>", 1), "text": (TURNS.replace("END", "zzz"), "z", 3)}


@pytest.fixture(params=ENDS)
def base(request, tmp_path):
    """A model without a chat template, a template for it, and the ids at which it should then stop."""
    template, token, times = ENDS[request.param]
    tiny.constant_model({tiny.VOCABULARY.index(token): 0}).save_pretrained(tmp_path / "base")
    tiny.tokenizer(None).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base"), template, [tiny.VOCABULARY.index(token)] * times


def stock_reply(folder, template):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(QUESTION, **options)
    expected = tiny.tokenizer(template).apply_chat_template(QUESTION, **options)
    assert torch.equal(inputs["input_ids"], expected["input_ids"])
    if (folder / "adapter_config.json").exists():
        model = AutoPeftModelForCausalLM.from_pretrained(folder)
        model.get_base_model().generation_config = GenerationConfig.from_pretrained(folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(**inputs, max_new_tokens=9, tokenizer=tokenizer)[0, inputs["input_ids"].shape[1] :].tolist()


def sampled(train, **keys):
    seen = set()

    def note(tokens, completion, truncated):
        seen.add((tuple(tokens), completion, truncated))
        return 0.0

    return train(rewards=[note], **keys), seen


@pytest.mark.parametrize("lora", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_sampling_and_all_that_is_saved_stop_at_the_end_of_the_turn(base, lora, train, covey, tmp_path):
    model, template, ids = base
    (file := tmp_path / "template.jinja").write_text(template)
    data = {"path": tiny.ROWS, "chat_template": str(file)}
    result, seen = sampled(train, model=model, data=data, lora=lora, keep_checkpoints=1)
    assert seen == {(tuple(ids), "", False)}
    file.unlink()
    (checkpoint,) = (result.out / "checkpoints").glob("step-*")
    assert covey("export", result.out, "--out", "of-run")[0] == covey("export", checkpoint, "--out", "of-step")[0] == 0
    for folder in (result.out / "model", tmp_path / "of-run", tmp_path / "of-step"):
        assert stock_reply(folder, template) == ids
    assert sampled(train, model=str(result.out / "model"))[1] == seen


def test_a_tokenizer_passed_as_an_object_is_left_as_it_was(base, train):
    model, template, _ = base
    tokenizer = tiny.tokenizer(None)
    result = train(model=model, tokenizer=tokenizer, data={"path": tiny.ROWS, "chat_template": template})
    assert (tokenizer.chat_template, tokenizer.eos_token) == (None, "</s>")
    assert result.tokenizer.chat_template == template


def test_a_loop_of_ones_own_stops_and_saves_under_the_template(base, tmp_path):
    model, template, ids = base
    with library.Trainer(model=model, data={"chat_template": template}, out=tmp_path / "out", device="cpu") as trainer:
        ((first, second),) = groups = trainer.sample(["fig"], 2, max_tokens=9, stop=["q"])
        assert first.messages[-1]["content"] == ""
        first.reward, second.reward = 0.0, 1.0
        assert trainer.train(groups)["completions/mean_length"] == len(ids)
    assert stock_reply(tmp_path / "out" / "model", template) == ids


def test_a_template_that_only_opens_turns_stops_at_the_next_one(train, tmp_path):
    tiny.constant_model({tiny.VOCABULARY.index("u"): 0}).save_pretrained(tmp_path / "base")
    tiny.tokenizer(None).save_pretrained(tmp_path / "base")
    template = "{% for m in messages %}{{ m.role[0] * 2 + m.content }}{% endfor %}{{ 'aa' * add_generation_prompt }}"
    _, seen = sampled(train, model=str(tmp_path / "base"), data={"path": tiny.ROWS, "chat_template": template})
    assert [(len(tokens), truncated) for tokens, _, truncated in seen] == [(2, False)]
