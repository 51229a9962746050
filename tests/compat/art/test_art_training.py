"""ART's training calls, through the real openai client, against stock transformers."""

import asyncio
import copy
import json
from pathlib import Path
from statistics import fmean, linear_regression, pstdev

import openai
import pytest
import torch

from covey import InputError
from covey.compat import art
from covey.model import head
from tests.helpers import stock, tiny

LR = 0.05
CONFIG = {
    "trainer_args": {"optim": "sgd", "max_grad_norm": 0, "weight_decay": 0},
    "covey": {"device": "cpu", "dtype": "float32"},
}
REWARDS = [[0, 1, 5], [0.5, 0.1, 0.3, 0.0], [2, 2]]


class Rig:
    def __init__(self, base, path, config=CONFIG):
        self.runner, self.backend = asyncio.Runner(), art.LocalBackend(path=path)
        self.model = art.TrainableModel(name="m", project="p", base_model=base, _internal_config=config)
        self.run = self.runner.run
        self.run(self.model.register(self.backend))

    async def ask(self, messages, **keys):
        keys = {"model": self.model.get_inference_name(), "messages": messages, "max_tokens": 6} | keys
        return (await self.model.openai_client().chat.completions.create(**keys)).choices[0]

    async def rollout(self, reward, seed, turns=1, **keys):
        trajectory = art.Trajectory(messages_and_choices=[], reward=reward)
        for word in ["fig", "kiwi", "lime"][:turns]:
            trajectory.messages_and_choices.append({"role": "user", "content": word})
            trajectory.messages_and_choices.append(await self.ask(trajectory.messages(), seed=seed, **keys))
        return trajectory

    def groups(self, rewards=REWARDS, **keys):
        groups = (
            art.TrajectoryGroup(self.rollout(reward, 10 * g + at, **keys) for at, reward in enumerate(each))
            for g, each in enumerate(rewards)
        )
        return self.run(art.gather_trajectory_groups(groups, pbar_desc=None))

    def train(self, groups, **options):
        return self.run(self.backend.train(self.model, groups, **{"learning_rate": LR} | options))

    def weights(self, step=None):
        return stock.load(self.model._folder.checkpoint(self.model._folder.newest if step is None else step))

    def close(self):
        self.run(self.backend.close())
        self.runner.close()


@pytest.fixture(scope="module")
def rig(llama, tmp_path_factory):
    made = Rig(llama, tmp_path_factory.mktemp("art"))
    for _ in range(2):  # so that the adapter differs from its base, and from step 1
        made.train(made.groups(), learning_rate=0.3)
    yield made
    made.close()


def adapter(model):
    return stock.flat(p for p in model.parameters() if p.requires_grad)


def compute_logprobs(model, choices):
    def one(c):
        mask = [0] * len(c.prompt_token_ids) + [1] * len(c.token_ids)
        return stock.logprobs(model, c.prompt_token_ids + c.token_ids, mask, c.temperature)

    return torch.cat([one(choice) for choice in choices])


def choices(trajectory):
    histories = [trajectory, *trajectory.additional_histories]
    return [item for each in histories for item in each.messages_and_choices if not isinstance(item, dict)]


def expected_change(model, groups, reference=None, **o):
    """The change of the adapter, from ART's formulas, with each turn's log-probs computed alone."""
    rows = []
    for group in groups:
        rewards = [t.reward for t in group]
        scale = pstdev(rewards) + 1e-6 if o.get("scale_rewards", True) and o.get("normalize_advantages", True) else 1
        rows += [(choices(t), (t.reward - fmean(rewards)) / scale) for t in group if t.reward != fmean(rewards)]
    rows = [(row, a * (1 - o.get("advantage_balance", 0)) if a < 0 else a) for row, a in rows]
    unit, ppo = fmean(abs(a) for _, a in rows), o.get("ppo") or o.get("loss_fn") == "ppo"
    low, high = 1 - o.get("epsilon", 0.2 if ppo else 1), 1 + o.get("epsilon_high", 0.2 if ppo else 4)
    with torch.no_grad():
        gaps = [
            compute_logprobs(model, row) - compute_logprobs(reference, row) if reference else torch.zeros(1)
            for row, _ in rows
        ]
    for (row, advantage), gap in zip(rows, gaps, strict=True):
        p, s = (
            compute_logprobs(model, row),
            torch.tensor([e.logprob for choice in row for e in choice.logprobs.content]),
        )
        cap = o.get("truncated_importance_sampling")
        d = p - (p.detach() if cap or o.get("precalculate_logprobs") else s)
        ratio = (d.mean().expand_as(d) if o.get("importance_sampling_level") else d).exp()
        a = advantage / unit - o.get("kimi_k2_tau", 0) * d.detach()
        a = a + o.get("kl_penalty_coef", 0) * (torch.cat(gaps).mean() - gap)
        ratio = torch.where(
            a < 0, ratio.clamp(max=o.get("max_negative_advantage_importance_sampling_weight", 99)), ratio
        )
        held = ratio.clamp(low, high)
        loss = -torch.minimum(ratio * a, held * a) if ppo else -held.detach() * a * p
        loss = loss * ((low < ratio) & (ratio < high)) if o.get("mask_prob_ratio") else loss
        loss = loss * (p.detach() - s).exp().clamp(max=cap) if cap else loss
        (loss.mean() / len(rows)).backward()
    gradient = stock.flat(p.grad for p in model.parameters() if p.requires_grad)
    model.zero_grad()
    rate = o.get("learning_rate", LR) * len(rows) ** o.get("num_trajectories_learning_rate_multiplier_power", 0)
    return -rate * gradient


def train_and_diff(rig, groups, **options):
    before = adapter(rig.weights())
    result = rig.train(groups, **options)
    return adapter(stock.load(result.checkpoint_path)) - before, result


def off_policy(groups):
    for trajectory in (trajectory for group in groups for trajectory in group):
        for at, entry in enumerate(choices(trajectory)[0].logprobs.content):
            entry.logprob += [-2.0, 0.7, -0.1, 0.4, -0.5, 0.1][at]
    return groups


def test_three_turns_and_a_further_history_make_the_stock_step(rig):
    groups = rig.groups(turns=3, temperature=0.8)
    aside = rig.run(rig.rollout(0, 99)).messages_and_choices
    groups[0].trajectories[0].additional_histories.append(art.trajectories.History(messages_and_choices=aside))
    want, step = expected_change(rig.weights(), groups), rig.run(rig.model.get_step())
    got, result = train_and_diff(rig, groups)
    assert stock.relative_error(got, want) < 1e-3
    assert (result.step, Path(result.checkpoint_path).name) == (step + 1, f"{step + 1:04d}")
    entries = [e for group in groups[:2] for t in group for choice in choices(t) for e in choice.logprobs.content]
    assert result.metrics["data/step_trainer_tokens"] == len(entries)
    assert result.metrics["loss/entropy"] == pytest.approx(-fmean(entry.logprob for entry in entries))
    assert result.metrics["loss/grad_norm"] == pytest.approx(want.norm().item() / LR, rel=1e-3)
    assert result.metrics["data/step_num_groups_trainable"] == 2
    assert not (rig.model._folder.path / "history.jsonl").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.02},
        {"advantage_balance": 0.6},
        {"scale_rewards": False},
        {"normalize_advantages": False},
        {"importance_sampling_level": "sequence"},
        {"mask_prob_ratio": True},
        {"ppo": True},
        {"loss_fn": "ppo"},
        {"precalculate_logprobs": True},
        {"epsilon": 0.05},
        {"epsilon_high": 0.3},
        {"max_negative_advantage_importance_sampling_weight": 1.2},
        {"kimi_k2_tau": 0.5},
        {"truncated_importance_sampling": 1.5},
        {"num_trajectories_learning_rate_multiplier_power": -0.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_changes_the_step_as_its_formula_says(rig, options):
    groups, model = off_policy(rig.groups()), rig.weights()
    want = expected_change(model, groups, **options)
    assert stock.relative_error(expected_change(model, groups), want) > 0.02
    assert stock.relative_error(train_and_diff(rig, groups, **options)[0], want) < 1e-3


@pytest.mark.parametrize("key", [None, "kl_ref_adapter_path", "kl_penalty_reference_step"])
def test_the_kl_penalty_reads_its_reference(rig, llama, key):
    groups, model, base = rig.groups(), rig.weights(), stock.load(llama)
    want = expected_change(model, groups, rig.weights(1) if key else base, kl_penalty_coef=2)
    assert stock.relative_error(expected_change(model, groups, base if key else None, kl_penalty_coef=2), want) > 0.02
    options = {key: 1 if key.endswith("step") else rig.model._folder.checkpoint(1)} if key else {}
    got, result = train_and_diff(rig, groups, kl_penalty_coef=2, **options)
    assert stock.relative_error(got, want) < 1e-3
    assert "loss/kl_policy_ref" in result.metrics


def test_ids_are_read_from_the_logprobs_of_a_choice_without_extras(rig):
    groups = rig.groups(turns=2)
    want = expected_change(rig.weights(), groups)
    for choice in (choice for group in groups for t in group for choice in choices(t)):
        choice.model_extra.clear()
    assert stock.relative_error(train_and_diff(rig, groups)[0], want) < 1e-3


@pytest.mark.parametrize("options", [{}, {"truncated_importance_sampling": 2}])
def test_written_replies_are_trained_only_on_request(rig, caplog, options):
    replies, model = {"yes": 1, "no way": -1}, rig.weights()
    asked = {"role": "user", "content": "fig"}
    group = art.TrajectoryGroup(
        art.Trajectory(messages_and_choices=[asked, {"role": "assistant", "content": text}], reward=reward)
        for text, reward in replies.items()
    )
    assert not train_and_diff(rig, [group])[0].any()
    assert "Nothing is trained" in caplog.text
    for text, advantage in replies.items():
        tokens = tiny.tokenizer().encode(f"u:fig<end>a:{text}<end>")
        mask = [at >= len(tokens) - len(text) - 1 for at in range(len(tokens))]
        (advantage * stock.logprobs(model, tokens, mask).mean() / 2).backward()
    want = LR * stock.flat(p.grad for p in model.parameters() if p.requires_grad)
    assert (
        stock.relative_error(train_and_diff(rig, [group], allow_training_without_logprobs=True, **options)[0], want)
        < 1e-3
    )


def test_the_chunk_size_bounds_the_logits_and_keeps_the_step(rig, monkeypatch):
    heights, pick = [], head.pick
    monkeypatch.setattr(head, "pick", lambda logits, *rest: heights.append(len(logits)) or pick(logits, *rest))
    groups = rig.groups(turns=2)
    want = expected_change(rig.weights(), groups)
    assert stock.relative_error(train_and_diff(rig, groups, logprob_calculation_chunk_size=3)[0], want) < 1e-3
    assert max(heights) == 3
    rig.train(groups)
    assert max(heights) > 3


def test_the_output_and_packing_options_act(rig, capsys, caplog):
    result = rig.train(rig.groups(), plot_tensors=True, save_checkpoint=False, verbose=True)
    assert (rig.model._folder.path / f"plots/{result.step:04d}.png").read_bytes().startswith(b"\x89PNG")
    assert result.checkpoint_path is None
    assert f"Step {result.step}" in capsys.readouterr().out
    groups = rig.groups([[0, 1, 3, 7]], extra_body={"ignore_eos": True})  # 15 tokens each
    for options, updates in [({}, 2), ({"grad_accumulation_sequences": 2}, 1)]:
        metrics = rig.train(groups, packed_sequence_length=30, **options).metrics
        assert metrics["data/step_num_gradient_steps"] == updates
    assert not train_and_diff(rig, groups, packed_sequence_length=14)[0].any()
    assert "4 trajectories are longer than 14" in caplog.text


def test_a_step_with_nothing_to_learn_still_makes_a_checkpoint(rig):
    for groups in ([], rig.groups([[1, 1]]), [art.TrajectoryGroup([ValueError("lost")])]):
        step = rig.run(rig.model.get_step())
        change, result = train_and_diff(rig, groups, kl_penalty_coef=0.1)
        assert (result.step, change.any(), result.metrics["data/step_num_gradient_steps"]) == (step + 1, False, 0)


def test_mistakes_are_named_and_cost_no_step(rig):
    groups, step = rig.groups([[0, 1]]), rig.run(rig.model.get_step())
    for options, words in [
        ({"learning_rat": 1}, "learning_rate"),
        ({"advantage_balance": 2}, "advantage_balance"),
        ({"ppo": True, "loss_fn": "cispo"}, "contradicts"),
        ({"kl_penalty_coef": 1, "kl_penalty_reference_step": 999}, "no checkpoint 999"),
        ({"kl_penalty_coef": 1, "kl_ref_adapter_path": rig.model._folder.path / "nowhere"}, "nowhere"),
    ]:
        with pytest.raises(InputError, match=words):
            rig.train(groups, **options)
    with pytest.raises(InputError, match="TrajectoryGroup"):
        rig.train(groups[0].trajectories)
    groups[0].trajectories[1].reward = float("nan")
    with pytest.raises(InputError, match="Trajectory 1 of group 0: its reward"):
        rig.train(groups)
    with pytest.raises(InputError, match="Only the newest step"):
        rig.model.get_inference_name(0)
    with pytest.raises(openai.NotFoundError):
        rig.run(rig.ask([{"role": "user", "content": "a"}], model=f"m@{step + 1}"))
    assert rig.run(rig.model.get_step()) == step


def test_a_registered_model_has_a_name_to_ask_for_and_its_copy_has_none(rig, caplog):
    assert rig.run(rig.ask([{"role": "user", "content": "a"}], model=rig.model.inference_model_name)).token_ids
    assert rig.model.inference_model_name == "m"
    other = rig.model.model_copy(update={"name": "n"}, deep=True)
    other._internal_config["covey"].clear()
    assert (other.get_inference_name(), other.inference_base_url) == ("n@0", None)
    assert rig.model._internal_config["covey"]
    plain = art.Model(name="o", project="p")
    rig.run(plain.register(rig.backend, _openai_client_config={"server_args": {"port": 1}}))
    assert "_openai_client_config has no effect" in caplog.text


def test_captured_calls_make_the_stock_step(rig):
    async def agent(seed):
        client, keys = rig.model.openai_client(), {"model": "m", "max_tokens": 5, "seed": seed}
        messages = [{"role": "user", "content": "fig"}]
        stream = await client.chat.completions.create(messages=messages, stream=True, **keys)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "more"}]
        await client.chat.completions.create(messages=messages, **keys)
        with openai.OpenAI(base_url=rig.model.inference_base_url, api_key="default") as blocking:
            blocking.chat.completions.create(messages=[{"role": "user", "content": "aside"}], **keys)
        art.auto_trajectory(required=True).reward = seed**2

    async def collect():
        return await art.TrajectoryGroup(art.capture_auto_trajectory(agent(seed)) for seed in range(3))

    group = rig.run(collect())
    assert {(len(t.messages()), len(t.additional_histories), len(choices(t))) for t in group} == {(4, 1, 3)}
    assert art.auto_trajectory() is None
    want = expected_change(rig.weights(), [group])
    assert stock.relative_error(train_and_diff(rig, [copy.deepcopy(group)])[0], want) < 1e-3


def test_model_train_uses_the_defaults_logs_and_resumes(llama, tmp_path):
    config = {"init_args": {"max_seq_length": 40}, "covey": CONFIG["covey"]}
    rig, spreads = Rig(llama, tmp_path, config), [4.0, 3.5, 1.0]
    folder = tmp_path / "p/models/m"
    shape = json.loads((folder / "checkpoints/0000/adapter_config.json").read_text())
    assert (shape["r"], shape["lora_alpha"], rig.run(rig.model.get_step())) == (8, 16, 0)
    choice = rig.run(rig.ask([{"role": "user", "content": "a"}], max_tokens=None, extra_body={"ignore_eos": True}))
    assert len(choice.prompt_token_ids + choice.token_ids) == 40
    assert [entry.token for entry in choice.logprobs.content] == [f"token_id:{token}" for token in choice.token_ids]
    for step, spread in enumerate(spreads):
        if step == 2:
            rig.close()
            rig = Rig(llama, tmp_path, config)
            assert rig.model.get_inference_name() == "m@2"
        groups = rig.groups([[-spread, spread]])
        sampled = choices(groups[0].trajectories[0])
        logprobs = [entry.logprob for entry in sampled[0].logprobs.content]
        assert compute_logprobs(rig.weights(), sampled).tolist() == pytest.approx(logprobs, abs=1e-4)
        follows = {"scale_learning_rate_by_reward_std_dev": True}
        rig.run(rig.model.train(groups, config=art.TrainConfig(learning_rate=0.01), _config=follows))
        rig.run(rig.model.log(metrics={"reward": -step}))
    slope, start = linear_regression(range(3), spreads)
    rates = [line["loss/learning_rate"] for line in tiny.lines(folder / "history.jsonl")[::2]]
    assert rates == pytest.approx([0.01, 0.01 * 3.5 / 4, 0.01 * (start + 2 * slope) / start])
    rig.run(rig.model.delete_checkpoints())
    assert sorted(each.name for each in (folder / "checkpoints").iterdir()) == ["0001", "0003"]
    rig.close()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"trainer_gpu_ids": [0]}, "CUDA_VISIBLE_DEVICES"),
        ({"peft_args": {"lora_alfa": 1}}, "lora_alpha"),
        ({"trainer_args": {"optim": "lion"}}, "trainer_args.optim"),
        ({"covey": {"out": "x"}}, "covey.out"),
    ],
)
def test_a_bad_internal_config_is_refused(llama, tmp_path, no_weights, config, words):
    model = art.TrainableModel(name="m", project="p", base_model=llama, _internal_config=config)
    with pytest.raises(InputError, match=words):
        asyncio.run(model.register(art.LocalBackend(path=tmp_path)))
    with pytest.raises(InputError, match="not registered"):
        model.openai_client()
