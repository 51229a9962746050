"""Scripts written for TRL, run on `covey.compat.trl`."""

import asyncio
import dataclasses
import itertools
import json

import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback, TrainerState

from covey import InputError
from covey.compat.trl import GRPOConfig, GRPOTrainer
from covey.compat.trl.config import options_to_translate
from tests.helpers import scripted, stock, tiny

SMALL = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 10, "max_steps": 1}
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1, "save_strategy": "no"}
SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def vowels(completions, **_):
    return [tiny.vowels(each[0]["content"]) for each in completions]


@pytest.fixture
def make(llama, tmp_path):
    def trainer(options=(), **arguments):
        args = GRPOConfig(str(tmp_path / "out"), **SMALL | PLAIN | dict(options))
        return GRPOTrainer(
            **{"model": llama, "reward_funcs": vowels, "train_dataset": tiny.ROWS} | arguments, args=args
        )

    return trainer


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("speaker"))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_a_script_makes_the_step_that_stock_transformers_would(make, llama, tmp_path):
    seen = {}

    def recorded(**given):
        seen.update(given)
        return vowels(**given)

    async def lengths(completion_ids, **_):
        await asyncio.sleep(0)
        return list(map(len, completion_ids))

    rows = Dataset.from_list([row | {"step": "a column"} for row in tiny.ROWS])
    trainer = make(SGD | {"reward_weights": [1, 0.1]}, reward_funcs=[recorded, lengths], train_dataset=rows)
    output = trainer.train()
    trainer.save_model(tmp_path / "final")
    extras = {"trainer_state", "log_metric", "log_extra"}
    assert seen.keys() == {"prompts", "completions", "completion_ids", "want", "step", *extras}
    assert (seen["step"], seen["trainer_state"].global_step) == (["a column"] * 8, 0)
    totals = torch.tensor([v + 0.1 * len(ids) for v, ids in zip(vowels(**seen), seen["completion_ids"], strict=True)])
    groups = totals.view(2, 4)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    before, tokenizer = stock.load(llama), tiny.tokenizer()
    for prompt, ids, advantage in zip(seen["prompts"], seen["completion_ids"], advantages, strict=True):
        context = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        logprobs = before(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        (-advantage * logprobs[range(len(ids)), ids].sum() / sum(map(len, seen["completion_ids"]))).backward()
    step = stock.flat(before.parameters()) - stock.flat(stock.load(tmp_path / "final").parameters())
    assert stock.relative_error(step, stock.gradient(before)) < 1e-4
    logged, summary = trainer.state.log_history
    assert logged["reward"] == pytest.approx(totals.mean().item())
    assert (output.global_step, output.training_loss) == (1, logged["loss"]) == (summary["step"], summary["train_loss"])

    trainer.log_metrics("train", output.metrics)
    trainer.save_metrics("train", output.metrics)
    trainer.save_state()
    assert json.loads((tmp_path / "out/all_results.json").read_text()) == output.metrics
    assert TrainerState.load_from_json(tmp_path / "out/trainer_state.json").log_history == [logged, summary]


def test_the_config_has_defaults_and_can_change_until_training(make):
    assert (GRPOConfig().num_generations, GRPOConfig(beta=0.1).beta) == (8, 0.1)
    assert not hasattr(GRPOConfig(), "betta")
    trainer = make(train_dataset=Dataset.from_list(tiny.ROWS).to_iterable_dataset())
    trainer.args.max_steps = 2
    assert trainer.train().global_step == 2


def test_an_adapter_is_trained_after_an_evaluation_and_peft_loads_it(make, llama, tmp_path, caplog):
    config = peft.LoraConfig(r=2, target_modules=r".*\.1\..*v_proj", lora_dropout=0.1, task_type="CAUSAL_LM")
    held_out = {"first": tiny.ROWS[:1], "rest": Dataset.from_list(tiny.ROWS[1:]).to_iterable_dataset()}
    trainer = make(SGD, model=stock.load(llama), peft_config=config, eval_dataset=held_out)
    assert {"eval_first_reward", "eval_rest_rewards/vowels/mean"} <= trainer.evaluate().keys()
    trainer.train()
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(stock.load(llama), tmp_path / "out")
    (trained,) = [weight for name, weight in loaded.named_parameters() if "lora_B" in name]
    assert trained.any()
    ids = torch.tensor([[1, 5, 6]])
    assert torch.allclose(loaded(ids).logits, trainer.model(ids).logits, atol=1e-5)
    assert "lora_dropout has no effect" in caplog.text


def test_a_classifier_scores_alike_by_id_and_loaded(make, llama, tmp_path):
    classifier = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    classifier.save_pretrained(tmp_path / "judge")
    tiny.tokenizer().save_pretrained(tmp_path / "judge")
    other = tiny.tokenizer("{% for m in messages %}{{ m.content }}:{% endfor %}")
    make(reward_funcs=[str(tmp_path / "judge"), classifier], reward_processing_classes=[None, other]).train()
    for line in tiny.lines(tmp_path / "out/rollouts.jsonl"):
        messages = [*line["prompt"], {"role": "assistant", "content": line["completion"]}]
        inputs = [each.apply_chat_template(messages, return_tensors="pt") for each in (tiny.tokenizer(), other)]
        wanted = [classifier(**each).logits.item() for each in inputs]
        assert list(line["rewards"].values()) == pytest.approx(wanted, abs=1e-5)


def test_a_second_run_keeps_the_first_and_resumes_only_when_told(make, tmp_path):
    options, out = SGD | {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}, tmp_path / "out"
    with pytest.raises(InputError, match="holds no checkpoint"):
        make(options).train(resume_from_checkpoint=True)
    (whole := make(options | {"max_steps": 2})).train()
    first = (out / "metrics.jsonl").read_text()
    make(options).train()
    (resumed := make(options | {"max_steps": 2})).train(resume_from_checkpoint=True)
    assert (out / "metrics.jsonl").read_text() == first
    assert len(tiny.lines(out / "run-2/metrics.jsonl")) == 2
    assert torch.equal(stock.flat(resumed.model.parameters()), stock.flat(whole.model.parameters()))
    assert [line.get("reward") for line in resumed.state.log_history] == [
        line.get("reward") for line in whole.state.log_history
    ]
    with pytest.raises(InputError, match="newest checkpoint"):
        resumed.train(out / "checkpoints/step-000001")


def test_callbacks_follow_the_run_in_optimiser_steps_and_can_stop_it(make, tmp_path, caplog):
    events = []

    class Listener(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            control.should_training_stop = state.global_step == 4

        def on_optimizer_step(self, *_, **__):
            pass

    for name in ("train_begin", "step_begin", "log", "evaluate", "save", "train_end"):
        setattr(Listener, f"on_{name}", lambda _, a, state, c, name=name, **k: events.append((name, state.global_step)))
    intervals = {"logging_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps"}
    trainer = make(intervals | {"max_steps": 8, "num_iterations": 2}, callbacks=[Listener], eval_dataset=tiny.ROWS[:2])
    assert trainer.train().global_step == 4
    assert events == [
        *[("train_begin", 0), ("step_begin", 0), ("step_begin", 2)],
        *[(name, 4) for name in ("log", "log", "evaluate", "save", "log", "train_end")],
    ]
    _, one, two = tiny.lines(tmp_path / "out/metrics.jsonl")
    assert trainer.state.log_history[0]["reward"] == pytest.approx((one["reward"] + two["reward"]) / 2)
    assert trainer.state.log_history[1]["eval_reward"] == two["eval_reward"]
    assert "on_optimizer_step is never called" in caplog.text


def test_the_older_name_of_eval_strategy_evaluates_too(make):
    (trainer := make({"evaluation_strategy": "steps", "max_steps": 2}, eval_dataset=tiny.ROWS[:1])).train()
    assert [line["step"] for line in trainer.state.log_history if "eval_reward" in line] == [1, 2]


def test_tools_answer_as_in_trl_for_as_many_rounds_as_allowed(make, speaker, monkeypatch, tmp_path):
    asked, seen = [], []

    async def invert(x: int):
        """Inverts."""
        asked.append(x)
        return {"is": 1 / x}

    def reward(completions, **_):
        seen.extend(completions)
        return list(range(len(completions)))

    scripted.speak(monkeypatch, lambda *_: call("invert", x=2) + call("invert", x=0) + call("nope"))
    options = {"max_tool_calling_iterations": 1, "max_completion_length": 900}
    options |= {"per_device_train_batch_size": 2, "num_generations": 2}
    (trainer := make(options, model=speaker, tools=[invert], reward_funcs=reward)).train()
    assert [message["role"] for message in seen[0]] == ["assistant", "tool", "tool", "tool", "assistant"]
    results = ["{'is': 0.5}", "{'error': 'division by zero'}", "{'error': 'Tool nope not found.'}"]
    assert [message["content"] for message in seen[0][1:4]] == results
    assert sorted(asked) == [0, 0, 2, 2]
    assert trainer.state.log_history[0]["tools/failure_frequency"] > 0


def test_each_rollout_has_its_own_environment_which_is_used_again(make, speaker, monkeypatch, tmp_path):
    made, numbers = [], itertools.count()

    class Counter:
        def __init__(self):
            made.append(self)

        def reset(self, **row):
            self.total = self.start = 10 * next(numbers)
            return f"from {self.start}"

        async def add(self, amount: int):
            """Adds."""
            await asyncio.sleep(0.02 / (1 + amount))  # so that rollouts end in another order than they began
            self.total += amount
            return "added"

        def get_reward(self):
            return self.total - self.start

    async def matches(environments, prompts, **_):
        return [p[0]["content"] == f"from {e.start}" for e, p in zip(environments, prompts, strict=True)]

    scripted.speak(monkeypatch, lambda text, key: "ok" if "added" in text else call("add", amount=key[3]))
    options = {"max_steps": 2, "max_completion_length": 200, "reward_weights": [0.5]}
    options |= {"per_device_train_batch_size": 4, "num_generations": 2}
    trainer = make(options, model=speaker, environment_factory=Counter, train_dataset=None, reward_funcs=matches)
    trainer.train()
    lines = tiny.lines(tmp_path / "out/rollouts.jsonl")
    assert [(line["rewards"]["Counter"], line["rewards"]["matches"]) for line in lines] == [(0, 1), (1, 1)] * 4
    assert (len(made), trainer.state.log_history[0]["reward"]) == (4, 1)


def test_a_row_chooses_its_environment_and_sees_only_its_tools(make, speaker, monkeypatch, tmp_path):
    class Sea:
        def reset(self, level):
            self.level = level

        def swim(self):
            """Swims."""

        async def get_reward(self):
            return self.level

    class Land:
        def reset(self, **row):
            return f"has {sorted(row)}"

    scripted.speak(monkeypatch, lambda text, _: str("swim" in text))
    rows = [{"environment": "sea", "level": 3}, {"environment": "land", "level": 5}]
    arguments = {"environment_factory": {"sea": Sea, "land": Land}, "train_dataset": rows, "reward_funcs": None}
    make({"shuffle_dataset": False}, model=speaker, **arguments).train()
    sea, land = tiny.lines(tmp_path / "out/rollouts.jsonl")[::4]
    assert (sea["completion"], sea["rewards"]["Sea"]) == ("True", 3)
    assert ([m["content"] for m in land["messages"]], land["rewards"]["Sea"]) == (["has ['level']", "False"], None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"rollout_func": print}, "episode"),
        ({"optimizers": (object(), None)}, "optim"),
        ({"peft_config": peft.IA3Config()}, "LoRA only"),
        ({"reward_funcs": None}, "no reward"),
        ({"train_dataset": None}, "train_dataset is required"),
        ({"environment_factory": object}, "reset"),
        ({"reward_processing_classes": [None, None]}, "needs 1 entries"),
        ({"options": {"lerning_rate": 1}}, "lerning_rate"),
    ],
)
def test_what_cannot_act_is_refused_before_the_model_loads(make, arguments, words):
    with pytest.raises(InputError, match=words):
        make(model="/nowhere", **arguments)


def test_a_subclass_that_replaces_part_of_the_loop_is_refused():
    with pytest.raises(InputError, match=r"Mine\.compute_loss would never be called"):
        type("Mine", (GRPOTrainer,), {"compute_loss": print})("model")


def test_a_reward_that_wants_a_missing_column_is_told_the_nearest(make):
    with pytest.raises(InputError, match="Did you mean 'want'"):
        make(reward_funcs=lambda completions, wants, **_: wants).train()


def test_the_config_is_a_dataclass_that_can_be_parsed_and_extended():
    trl = pytest.importorskip("trl")

    @dataclasses.dataclass
    class Mine(GRPOConfig):
        learning_rate: float = 0.5
        note: str = "mine"

    class Plain(GRPOConfig):
        beta = 0.25

    words = ["--max_steps", "3", "--bf16", "false", "--reward_weights", "2", "--dataset_name", "d", "--use_peft"]
    _, args, _ = trl.TrlParser((trl.ScriptArguments, Mine, trl.ModelConfig)).parse_args_and_config(words)
    options = options_to_translate(dataclasses.replace(args, seed=7))
    want = {"learning_rate": 0.5, "max_steps": 3, "bf16": False, "reward_weights": ["2"], "seed": 7}
    assert options == want | {"model_init_kwargs": None}
    assert options_to_translate(Plain())["beta"] == 0.25
