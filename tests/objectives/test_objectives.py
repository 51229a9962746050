"""Properties of the objectives, and how the loop serves them."""

import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey import InputError, UserCodeError
from covey.config import settings
from covey.engines.builtin.sequence import SequenceState
from covey.objectives.advantages import ADVANTAGES
from covey.objectives.batch import floats
from covey.objectives.objective import Objective
from covey.objectives.recipes import RECIPES
from covey.objectives.terms import TERMS
from covey.observe.metrics import group_metrics
from tests.helpers import stock, table, tiny
from tests.helpers.sgd_step import PLAIN_SGD

ART = {"advantage": "art", "term": "art_cispo", "reduction": "row_mean", "old_logprobs": "sampler"}
REWARDED = {name: keys for name, keys in RECIPES.items() if name != "gkd"}
OBJECTIVES = REWARDED | {
    "masks": {"top_entropy": 0.4, "off_policy_mask": 0.05, "correction": "sequence_mask", "ratio_stop": 9},
    "art": ART | {"kimi_tau": 0.2, "kl": 0.1, "kl_in": "advantage"},
    "raw": {"advantage": "raw", "ratio": "sequence_token", "log_mismatch": True},
}
COMPARING = [{"use": name} for name in ADVANTAGES if name != "raw"] + [
    {"use": name, "scale": scale}
    for name in ("group", "leave_one_out", "reinforce++")
    for scale in ("group", "batch", "none")
]


def random_step(objective, seed, rows):
    """The gradient and metrics of an off-policy update with ragged masks, ties, missing rewards and truncation."""
    rng = random.Random(seed)

    def near(values, spread):
        return [[value + rng.gauss(0, spread) for value in row] for row in values]

    old = near([[-2] * 7] * 12, 0.5)
    mask = [[True] + [rng.random() < 0.7 for _ in range(6)] for _ in range(12)]
    rewards = [[0.5, 1]] * 4 + [[0, 0], [1, 1], [0.5, 0.5], [0.5, 0.5]]
    rewards += [[rng.choice([0, 1, None]), rng.choice([0.3, 0.9, None])] for _ in range(4)]
    groups = table.groups(rewards, 4, mask, near(old, 0.2), [row > 5 and rng.random() < 0.3 for row in range(12)])
    policy = table.Table(old, near(old, 1))
    learner = table.learner(objective, policy, (1, 0.5), near(old, 0.3), rows, max_tokens=7)
    batch = table.prepare(learner, groups)
    policy.logprobs = floats(near(old, 0.3)).requires_grad_()
    metrics = learner.compute_gradient(replace(batch, old=table.column(old, batch)))
    del metrics["tokens/trained"]
    return table.gradient(policy), metrics


@pytest.mark.parametrize("name", OBJECTIVES)
@given(seed=st.integers(0, 999), rows=st.integers(1, 11))
def test_neither_micro_batches_nor_skipping_completions_changes_the_gradient(name, seed, rows):
    gradient, metrics = random_step(OBJECTIVES[name], seed, rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Objective, "has_gradient", lambda self, batch: batch.lengths > 0)
        whole_gradient, whole_metrics = random_step(OBJECTIVES[name], seed, 1000)
    torch.testing.assert_close(gradient, whole_gradient, rtol=1e-9, atol=1e-12)
    assert metrics.keys() == whole_metrics.keys()
    exact = metrics.keys() - {"fipo/influence_weight_mean"}  # a skipped row counts as not having moved
    assert {key: metrics[key] for key in exact} == pytest.approx({key: whole_metrics[key] for key in exact})


@pytest.mark.parametrize("recipe", REWARDED)
@pytest.mark.slow
def test_micro_batches_change_no_recipes_step_on_a_model(train, llama, recipe):
    start = stock.flat(stock.load(llama).parameters())
    keys = {"recipe": recipe, "updates_per_step": 2, "optimizer": PLAIN_SGD | {"lr": 0.1}}
    one, whole = (stock.flat(train(**keys, micro_batch_tokens=n).model.parameters()) - start for n in (1, 9999))
    assert stock.relative_error(one, whole) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("recipe", REWARDED)
def test_every_recipe_learns(train, recipe):
    keys = {"steps": 15, "updates_per_step": 2, "group_size": 8, "prompts_per_step": 2, "optimizer": {"lr": 5e-3}}
    result = train(
        recipe=recipe,
        eval_data=tiny.ROWS,
        eval_group_size=8,
        sampling={"max_tokens": 30},
        rewards=[wanted_start],
        **keys,
    )
    assert result.metrics[0]["eval_reward"] < 0.3
    assert result.metrics[-1]["eval_reward"] > 0.7


def wanted_start(completion):
    return float(completion[:1] in set("aeiou"))


def advantages_of(rewards, advantage, weights=(1,), size=None):
    groups = table.groups([row if isinstance(row, list) else [row] for row in rewards], size or len(rewards))
    learner = table.learner({"advantage": advantage}, table.Table([[0]] * len(rewards)), weights)
    learner.compute_advantages(groups)
    return [t.advantage for group in groups for t in group.trajectories], group_metrics(groups, learner.reward_weights)


@pytest.mark.parametrize("advantage", COMPARING, ids=str)
def test_rounding_is_no_signal(advantage):
    for rewards, weights in [
        ([0.35] * 8, [1]),
        ([0.1] * 3, [1]),
        ([[0.1, 0.2], [0.2, 0.1]], [1, 1]),
        ([[0.3, 0.1], [0.9, 0.3], [2.1, 0.7]], [1, -3]),
    ]:
        if advantage["use"] == "gdpo" and -3 in weights:
            weights = [1, -1]  # the columns cancel once standardised
            assert advantages_of(rewards, advantage, weights)[0] == [0] * len(rewards)
            continue
        values, metrics = advantages_of(rewards, advantage, weights)
        assert (values, metrics["frac_reward_zero_std"]) == ([0] * len(rewards), 1)
    assert advantages_of([0.1, 0.4, 0.7], advantage)[0][1] == 0


def test_one_odd_reward_stays_of_order_one():
    values, _ = advantages_of([0.95] * 7 + [0.35], {"use": "leave_one_out", "scale": "group"})
    spread = 0.6 / math.sqrt(8) + 1e-4
    assert values == pytest.approx([0.6 / 7 / spread] * 7 + [-0.6 / spread], rel=1e-9)


@pytest.mark.parametrize("advantage", COMPARING, ids=str)
def test_a_missing_reward_is_neither_zero_nor_contagious(advantage):
    values, _ = advantages_of([-1, -0.5, None, -1.5, None, 3, None, None], advantage, size=4)
    assert values[1] == pytest.approx(-values[3])
    assert values[1] > 0
    assert [values[row] for row in (0, 2, 4, 5, 6, 7)] == [0] * 6


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_reward_of_none_or_nan_is_missing(train, missing):
    scores = iter([-1, -0.5, missing, -1.5])
    result = train(rewards=[lambda: next(scores)], prompts_per_step=1, recipe="dr_grpo")
    assert [line["advantage"] for line in tiny.lines(result.out / "rollouts.jsonl")] == [0, 0.5, 0, -0.5]
    assert all(map(math.isfinite, result.metrics[0].values()))


def test_missing_rewards_are_counted_per_function():
    _, metrics = advantages_of([[-1, None], [-0.5, None], [None, None], [-1.5, 1]], "group", (1, 0))
    assert (metrics["reward"], metrics["rewards/0/missing"], metrics["rewards/1/missing"]) == (-1, 1, 3)


@pytest.mark.parametrize("term", [name for name in TERMS if name != "gkd"])
@pytest.mark.parametrize("column", ["reference", "old"])
@pytest.mark.parametrize("gap", [100, -100])
def test_a_huge_gap_stays_finite_and_a_masked_one_changes_nothing(term, column, gap):
    def step(position):
        logprobs = [[-101.0] * 3] * 2
        shifted = [[value + gap * (at == position) for at, value in enumerate(row)] for row in logprobs]
        policy = table.Table(logprobs)
        objective = {"term": term, "kl": 0.1, "advantage": {"scale": "none"}}
        learner = table.learner(objective, policy, reference=shifted if column == "reference" else logprobs)
        batch = table.prepare(learner, table.groups([[0], [1]], 2, [[1, 0, 1]] * 2))
        metrics = learner.compute_gradient(
            replace(batch, old=table.column(shifted if column == "old" else logprobs, batch))
        )
        return metrics["loss"], table.gradient(policy).float()

    loss, gradient = step(0)
    assert math.isfinite(loss)
    assert gradient.square().sum().isfinite()
    assert step(1)[0] == step(None)[0]
    assert torch.equal(step(1)[1], step(None)[1])


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_correction_keeps_long_answers(mode):
    policy = table.Table([[-1.002] * 2000] * 2)
    learner = table.learner({"correction": mode, "advantage": "raw"}, policy)
    groups = table.groups([[1], [1]], 2, [[1] * 20 + [0] * 1980, [1] * 2000], [[-1.0] * 2000] * 2)
    metrics = learner.compute_gradient(table.prepare(learner, groups))
    assert (-2020 * table.gradient(policy)[:, 0]).tolist() == pytest.approx([math.exp(-0.002)] * 2)
    assert metrics["rollout_correction/is_weight_mean"] == pytest.approx(math.exp(-0.002))


@pytest.mark.parametrize(
    ("objective", "keys", "scored"),
    [
        ({}, {}, []),
        (RECIPES["gspo"], {}, []),
        ({"kl": 0.1}, {}, []),
        (ART, {"passes": 2}, []),
        ({}, {"passes": 2}, []),
        ({}, {"updates_per_step": 3}, [2, 3]),
        ({"top_entropy": 0.5}, {}, [0, 1, 2, 3, 4, 5]),
        (RECIPES["rloo"], {}, [0, 1, 2, 3, 4, 5]),
        ({"log_mismatch": True}, {}, [4, 5]),
    ],
)
def test_the_policy_is_run_without_a_gradient_only_when_a_part_needs_it(objective, keys, scored):
    logprobs = [[-1.0]] * 6
    policy = table.Table(logprobs, logprobs)
    groups = table.groups([[0], [1], [0], [1], [1], [1]], 2, sampler=logprobs)
    learner = table.learner(objective, policy, reference=logprobs, **keys)
    learner.update(learner.compute_advantages(groups))
    assert [row for with_gradient, rows in policy.calls if not with_gradient for row in rows] == scored


def test_updates_and_passes_match_stock_transformers(train, llama):
    result = train(updates_per_step=2, passes=2, optimizer=PLAIN_SGD | {"lr": 0.2}, micro_batch_tokens=50)
    rollouts, model = tiny.lines(result.out / "rollouts.jsonl"), stock.load(llama)
    start, optimizer = stock.flat(model.parameters()), torch.optim.SGD(model.parameters(), lr=0.2)
    sequences = [(line["sequences"][0]["tokens"], line["sequences"][0]["mask"]) for line in rollouts]
    old, advantages = [stock.logprobs(model, *sequence).detach() for sequence in sequences], stock.advantages(rollouts)
    for rows in [range(6), range(6, 12)] * 2:
        ratios = [(stock.logprobs(model, *sequences[row]) - old[row]).exp() for row in rows]
        terms = [
            -torch.min(r * advantages[row], r.clamp(0.8, 1.2) * advantages[row])
            for r, row in zip(ratios, rows, strict=True)
        ]
        torch.cat(terms).mean().backward()
        optimizer.step(), optimizer.zero_grad()
    assert (
        stock.relative_error(stock.flat(result.model.parameters()) - start, stock.flat(model.parameters()) - start)
        < 1e-4
    )
    assert result.metrics[0]["clip_ratio/region_mean"] > 0
    assert result.metrics[0]["sampler_gap"] < 1e-5


def test_the_schedule_counts_updates(train):
    result = train(steps=2, updates_per_step=2, optimizer={"lr": 1e-3, "schedule": "linear"})
    assert [line["learning_rate"] for line in result.metrics] == pytest.approx([0.875e-3, 0.375e-3])


def test_the_ratio_stop_skips_the_update_momentum_included(train):
    keys = {
        "optimizer": {"lr": 0.05},
        "objective": {"ratio_stop": 1.000001, "advantage": "raw"},
        "rewards": [lambda: 1],
    }
    stopped, once = train(passes=3, **keys), train(**keys)
    assert stopped.metrics[0]["ratio_stopped"] == pytest.approx(2 / 3)
    assert torch.equal(stock.flat(stopped.model.parameters()), stock.flat(once.model.parameters()))


def test_a_batch_of_ties_under_art_makes_no_update(train, llama):
    result = train(objective=ART, rewards=[lambda: 0.1], optimizer={"lr": 0.1, "weight_decay": 0.5}, updates_per_step=2)
    assert torch.equal(stock.flat(result.model.parameters()), stock.flat(stock.load(llama).parameters()))


def test_the_reference_follows_the_policy_when_synced(train):
    objective = {"kl": 0.1, "reference_sync": {"every": 2, "alpha": 1}}
    kl = [line["kl"] for line in train(steps=4, objective=objective, optimizer={"lr": 1e-2}).metrics]
    assert [value > 1e-8 for value in kl] == [False, True, False, True]


def test_resampling_replaces_groups_without_signal_from_fresh_prompts(train):
    def hard(completion, want):
        return len(completion) if want in "gl" else 0

    objective = {"resample": {"reward": "hard"}}
    result = train(rewards=[tiny.vowels, hard], objective=objective, prompts_per_step=2, shuffle=False, group_size=8)
    asked = [line["prompt"][-1]["content"] for line in tiny.lines(result.out / "rollouts.jsonl")[::8]]
    assert (asked, result.metrics[0]["resample/rounds"]) == (["grape juice", "lemon"], 3)
    assert result.metrics[0]["resample/reward"] < result.metrics[0]["reward"]


OWN_PARTS = """
from dataclasses import dataclass
import covey

@dataclass(frozen=True)
class Scaled(covey.Term):
    by: float = 1.0

    def loss(self, tokens):
        return -self.by * tokens.advantage * tokens.logprobs + 0 / self.by

@dataclass(frozen=True)
class Sign(covey.Advantage):
    def of(self, rewards):
        return rewards.centred.sign()
"""


def test_users_own_parts_are_named_in_the_settings(train, llama, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_PARTS)
    start = stock.flat(stock.load(llama).parameters())
    own = train(objective={"term": {"use": f"{tmp_path}/mine.py:Scaled", "by": 3}}, optimizer=PLAIN_SGD)
    usual = stock.flat(train(optimizer=PLAIN_SGD).model.parameters()) - start
    assert stock.relative_error(stock.flat(own.model.parameters()) - start, 3 * usual) < 1e-5
    assert f"use: {tmp_path}/mine.py:Scaled" in (own.out / "run.yaml").read_text()
    signs = tiny.lines(train(objective={"advantage": f"{tmp_path}/mine.py:Sign"}).out / "rollouts.jsonl")
    assert {line["advantage"] for line in signs} - {0} == {-1, 1}
    with pytest.raises(UserCodeError, match="Scaled raised ZeroDivisionError"):
        train(objective={"term": {"use": f"{tmp_path}/mine.py:Scaled", "by": 0}})


def load(**keys):
    return settings.load(None, {"model": "m", "data": "d", "rewards": "format"} | keys)


def test_objective_keys_override_single_parts_of_a_recipe():
    objective = load(recipe="dapo", objective={"term": {"epsilon": 0.1}, "resample": None}).objective
    assert (objective.term.bounds, objective.resample, objective.mask_truncated) == ((0.9, 1.28), None, True)
    assert load(recipe="dapo", objective={"term": "sapo"}).objective.term == TERMS["sapo"]()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"recipe": "drgrpo"}, "Did you mean 'dr_grpo'"),
        ({"recipe": "gdpo", "objective": {"kl": 0.1, "kl_in": "reward"}}, "no sum to take KL from"),
        ({"recipe": "gdpo", "objective": {"advantage": {"scale": "batch"}}}, "Unknown key 'objective.advantage.scale'"),
        ({"recipe": "real", "objective": {"top_entropy": 0.2}}, "cannot use that `top_entropy`"),
        ({"recipe": "real", "objective": {"correction": "token_mask"}}, "cannot use that `correction`"),
        ({"recipe": "real", "updates_per_step": 5}, "only 4 groups"),
        ({"recipe": "cispo", "objective": {"term": {"epsilon_high": 5}}}, "Did you mean 'objective.term.cap'"),
        ({"recipe": "sapo", "objective": {"term": {"epsilon": 0.2}}}, "Unknown key 'objective.term.epsilon'"),
        ({"objective": {"reference_sync": 5}}, "without `kl` there is none"),
        ({"objective": {"old_logprobs": "sampler", "correction": "token_mask"}}, "already corrects"),
        ({"objective": {"ratio_stop": 0.9}}, "would skip every update"),
        ({"objective": {"term": "builtins.dict"}}, "not a subclass of Term"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load(**keys)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"recipe": "gspo"}, "no effect on the gradient: objective.term, objective.ratio"),
        ({"objective": {"term": {"use": "cispo", "cap": 0.2}}, "passes": 2}, "cap is below 1"),
        ({"objective": {"kl_in": "reward"}}, "kl_in has no effect"),
        ({"recipe": "gspo", "passes": 2}, None),
        ({"objective": {"advantage": "raw"}, "group_size": 1}, None),
    ],
)
def test_a_part_that_cannot_act_is_reported(train, capsys, keys, warning):
    train(**keys)
    shown = capsys.readouterr().out
    assert warning in shown if warning else "warning" not in shown


def test_a_reference_that_syncs_within_a_step_is_computed_again(train):
    objective = {"kl": 0.1, "reference_sync": {"every": 1, "alpha": 1.0}}
    assert train(objective=objective, passes=3, optimizer={"lr": 1e-2}).metrics[0]["kl"] < 1e-10


def test_a_recipe_given_over_a_run_folders_file_replaces_its_recipe(train):
    file = train(recipe="dapo", objective={"kl": 0.5}).out / "run.yaml"
    keys = {"data": tiny.ROWS, "rewards": [tiny.vowels]}
    objective = settings.load(file, keys | {"recipe": "gspo"}).objective
    assert objective == load(recipe="gspo", objective={"kl": 0.5}).objective


def test_the_sampler_is_still_checked_when_its_log_probs_are_the_old_ones(train, monkeypatch):
    add = SequenceState.add
    monkeypatch.setattr(
        SequenceState, "add", lambda self, token, logprob, *rest: add(self, token, logprob - 0.02, *rest)
    )
    result = train(objective={"old_logprobs": "sampler", "kl": 0.1, "kl_in": "reward"}, passes=2)
    assert result.metrics[0]["sampler_gap"] == pytest.approx(0.02, abs=1e-5)


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        ("Term", {}, "Mine must define the method `loss`"),
        ("Term", {"loss": lambda _, t: t.logprobs.mean()}, "Mine.loss must return a tensor of one value per token"),
        ("Term", {"loss": lambda _, t: t.advantage}, "Mine.loss has no gradient"),
        ("Advantage", {"of": lambda _, r: r.total[:2]}, r"one value per completion \(12\), not the shape \[2\]"),
    ],
)
def test_a_mistake_in_a_users_part_is_named(train, base, methods, message):
    with pytest.raises(InputError, match=message):
        train(objective={base.lower(): {"use": type("Mine", (getattr(covey, base),), methods)}})


def test_a_part_that_can_be_left_out_is_switched_by_a_boolean():
    assert load(recipe="dapo", objective={"resample": False}).objective.resample is None
    assert load(objective={"resample": True}).objective.resample.rounds == 3
