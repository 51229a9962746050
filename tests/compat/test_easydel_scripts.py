"""Scripts written for EasyDeL, run on `covey.compat.easydel`."""

import pytest
import torch

import covey.compat.easydel as ed
from covey import InputError
from tests.helpers import stock, tiny

SMALL = {"total_batch_size": 2, "num_return_sequences": 3, "max_completion_length": 8, "max_prompt_length": 60}


def vowels(completion_texts):
    return list(map(tiny.vowels, completion_texts))


@pytest.fixture
def make(llama, tmp_path):
    def trainer(options=(), **arguments):
        usual = {"max_training_steps": 1, "save_directory": str(tmp_path), "use_wandb": False, "learning_rate": 1e-2}
        given = {"model": llama, "reward_funcs": vowels, "train_dataset": tiny.ROWS} | arguments
        return ed.GRPOTrainer(ed.GRPOConfig(**SMALL | usual | dict(options)), **given)

    return trainer


def test_rewards_get_easydels_keywords_and_the_model_is_trained(make, llama):
    seen = {}

    def everything(**given):
        seen.update(given)
        return [1.0] * len(given["completions"])

    trainer = make({"reward_weights": [1, 2]}, reward_funcs=[vowels, everything], eval_dataset=tiny.ROWS[:1])
    output = trainer.train()
    texts, questions = seen["completion_texts"], [prompt[-1]["content"] for prompt in seen["prompts"]]
    assert (len(texts), seen["max_length"], seen["raw_text"], seen["reasoning"]) == (6, 68, texts, [None] * 6)
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in texts]
    assert seen["batch"]["want"] == [question[0] for question in questions]
    assert seen["prompt_texts"] == [f"<s>s:be brief<end>u:{question}<end>a:" for question in questions]
    assert output.metrics[0]["reward"] == pytest.approx(2 + sum(vowels(texts)) / 6)
    saved = stock.flat(stock.load(output.checkpoint_path).parameters())
    assert torch.equal(saved, stock.flat(trainer.model.parameters()))
    assert not torch.equal(saved, stock.flat(stock.load(llama).parameters()))
    assert next(iter(trainer.eval()))["eval_rewards/everything/mean"] == 1


def test_data_tokenize_fn_decides_what_the_model_reads_and_adds_columns(make, llama):
    tokenizer, model, read = tiny.tokenizer(), stock.load(llama), []

    def tokenize(batch, tokenizer, tools):
        keys = {"return_tensors": "np", "padding": "max_length", "padding_side": "left", "add_special_tokens": False}
        ids = tokenizer([text + "zq" for text in batch["prompt"]], max_length=60, **keys)
        return {**ids, "answer_ids": tokenizer(batch["want"], max_length=3, **keys)["input_ids"]}

    def aligned(prompts, completions, batch):
        answers = tokenizer.batch_decode(batch["answer_ids"], skip_special_tokens=True)
        assert batch["answer_ids"].shape == (6, 3)
        assert completions[0][0]["role"] == "assistant"
        return [prompt[-1]["content"][0] == answer for prompt, answer in zip(prompts, answers, strict=True)]

    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.extend(ids[0].flatten().tolist()))
    rows = [row | {"question": "not the prompt"} for row in tiny.ROWS]
    output = make(model=model, reward_funcs=aligned, train_dataset=rows, data_tokenize_fn=tokenize).train()
    assert output.metrics[0]["reward"] == 1
    assert "<end>a:zq" in tokenizer.decode(read)


def test_a_run_resumes_unless_told_not_to(make):
    first = make({"save_steps": 1}).train()
    longer = make({"save_steps": 1, "max_training_steps": 2}).train()
    fresh = make({"resume_if_possible": False}).train()
    assert longer.metrics[0] == first.metrics[0]
    assert (len(longer.metrics), len(fresh.metrics)) == (2, 1)
    assert first.checkpoint_path == longer.checkpoint_path != fresh.checkpoint_path


def test_the_config_has_easydels_defaults_and_bad_arguments_are_refused(make):
    assert (ed.GRPOConfig().beta, ed.GRPOConfig().num_return_sequences) == (0.04, 4)
    with pytest.raises(InputError, match="covey uses torch"):
        make(model=object())
    with pytest.raises(InputError, match="bet"):
        make({"bet": 1}, model="/nowhere")


def test_remove_unused_columns_leaves_rewards_the_prompt(make):
    seen = set()

    def columns(completions, batch):
        seen.update(batch)
        return list(range(len(completions)))

    make({"remove_unused_columns": True}, reward_funcs=columns).train()
    assert seen == {"prompt"}


def test_gspo_s_config_has_its_own_defaults(llama):
    trainer = ed.GSPOTrainer(ed.GSPOConfig(**SMALL, epsilon=0.1, use_wandb=False), llama, vowels, tiny.ROWS)
    loss = trainer._build_run(evaluates=False).objective
    assert (loss.ratio, loss.reduction, loss.kl, loss.term.bounds) == ("sequence", "row_mean", 0, (0.9, 1 + 4e-4))
