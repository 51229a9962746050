"""Defines and loads `Run`, which holds every setting. Each part's own settings are defined beside its code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Predicate

from covey import parts
from covey.config import defaults, runfile
from covey.config.implied import with_implied_entries
from covey.config.sources import lift_own_parts
from covey.data.source import Data
from covey.engines.base import Sampling
from covey.engines.builtin.engine import Builtin
from covey.engines.choice import AnyEngine
from covey.errors import InputError
from covey.model.adapters import Lora
from covey.model.loading import Quantize
from covey.model.vision import Vision
from covey.objectives.objective import Objective
from covey.objectives.recipes import get_recipe
from covey.observe.logs import Detail
from covey.observe.outcomes import PassCriterion
from covey.observe.tracking import AnyTracker
from covey.parts import Count, CountOrShare, CountOrZero, PathField, PathOrName, Positive
from covey.rewards.settings import Reward
from covey.rollout.conversation.recording import Limits
from covey.rollout.endpoint.address import Address
from covey.rollout.episodes.environments import Environment
from covey.rollout.episodes.episode_fn import Episode
from covey.rollout.episodes.tools import ToolField
from covey.rollout.in_flight import PartialRollouts
from covey.rollout.loader import Select
from covey.training.best import KeepBest
from covey.training.demonstrations import Demonstrations
from covey.training.distillation import Teacher
from covey.training.optimizer import AdamW, AdamW8bit, AnyOptimizer

_ACTING_ON_REWARDS = ("advantage", "resample", "off_policy_mask")  # keys of `objective`
_WITH_ROWS = ("data", "eval_data", "demonstrations")
_TRAINING_ONLY = {
    *("recipe", "objective", "steps", "epochs", "prompts_per_step", "updates_per_step", "passes", "optimizer"),
    *("micro_batch_tokens", "gradient_checkpointing", "shuffle", "eval_every", "log_rollouts", "out"),
    *("parallel", "offload", "max_memory", "save_every", "keep_checkpoints", "lag", "teacher", "demonstrations"),
    *("print_completions", "label", "track", "callbacks", "router_replay", "context_parallel"),
    *("partial_rollouts", "select", "keep_best"),
}


def is_epoch_or_its_part(text: str) -> bool:
    """Whether the text is `epoch`, or a part of one such as `epoch/4`."""
    return re.fullmatch(r"epoch(/[1-9][0-9]{0,8})?", text) is not None


Interval = CountOrShare | Annotated[str, Predicate(is_epoch_or_its_part)]  # steps, a share of the run, or `epoch/4`


@dataclass(frozen=True)
class Run:
    """A run's settings. The fields are the top-level keys of a run file, which `docs/settings.md` explains."""

    model: PathOrName
    data: Data
    eval_data: Data | None = None
    rewards: tuple[Reward, ...] = ()
    reward_timeout: Positive | None = 60.0  # seconds for one call
    reward_workers: CountOrZero | None = None  # None suits the machine; with 0, rewards run in the trainer's process
    episode: Episode | None = None
    tools: tuple[Annotated[Any, ToolField()], ...] = ()
    environment: tuple[Environment, ...] = ()
    limits: Limits = field(default_factory=Limits)
    history: Literal["template", "append"] = "template"  # for a chat template that rewrites earlier turns
    endpoint: Address = field(default_factory=Address)
    teacher: tuple[Teacher, ...] = ()
    demonstrations: Demonstrations | None = None
    recipe: str | None = None
    objective: Objective = field(default_factory=Objective)
    steps: Count | None = None
    epochs: Positive | None = None  # with neither, one epoch
    prompts_per_step: Count = 4
    updates_per_step: Count = 1
    passes: Count = 1
    group_size: Count = 8
    sampling: Sampling = field(default_factory=Sampling)
    optimizer: AnyOptimizer = field(default_factory=AdamW)
    lora: Lora | None = None
    quantize: Quantize | None = None
    vision: Vision = field(default_factory=Vision)
    tokenizer: PathOrName = None
    trust_remote_code: bool = False
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    gradient_checkpointing: bool | Literal["auto"] = "auto"  # auto: as many layers as a micro-batch needs to fit
    fast_path: bool = True
    router_replay: bool = False  # the update sends each token to the experts that it took when it was sampled
    engine: AnyEngine = field(default_factory=Builtin)
    lag: CountOrZero = 0
    partial_rollouts: PartialRollouts | None = None
    parallel: Literal["ddp", "fsdp"] = "ddp"
    context_parallel: Count = 1  # processes that split the tokens of each micro-batch
    offload: bool = False
    max_memory: Positive | None = None  # GB on each device; None: what is free
    seed: CountOrZero = 0
    shuffle: bool = True
    select: Select = field(default_factory=Select)
    eval_every: Interval | None = None
    eval_group_size: Count = 1
    eval_sampling: Sampling | None = None  # keys left out are those of `sampling`
    eval_pass: PassCriterion = field(default_factory=PassCriterion)
    save_every: Interval | None = None  # None: by the clock
    keep_checkpoints: CountOrZero = 2  # the newest, besides the best
    keep_best: KeepBest = field(default_factory=KeepBest)
    log_rollouts: Detail = "text"
    print_completions: CountOrZero = 0  # of each step
    label: str | None = None  # before each step's line
    track: tuple[AnyTracker, ...] = ()
    callbacks: tuple[Annotated[Any, PathField(or_plain=True)], ...] = ()
    out: Annotated[str | None, PathField(or_name=False)] = None

    aliases: ClassVar = {
        "dataset": "data",
        "learning_rate": "optimizer.lr",
        "max_steps": "steps",
        "num_generations": "group_size",
        "output_dir": "out",
        "beta": "objective.kl",
        "teacher_model": "teacher",
        "chord": "demonstrations",
        "max_turns": "limits.turns",
        "use_vllm": "engine",
        "async_generate": "lag",
        "save_steps": "save_every",
        "save_total_limit": "keep_checkpoints",
        "report_to": "track",
    }

    def __post_init__(self) -> None:
        self._check_learning_signal()
        self._check_sampling()
        objective = self.objective
        if self.episode and (self.has_tools or self.environment):
            raise InputError("An `episode` runs its own tools and environment. Pass tools to policy.chat instead.")
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give `steps` or `epochs`, not both.")
        if self.group_size == 1 and objective.advantage.compares and not (self.teacher or self.is_sft_only):
            raise InputError(
                "group_size: a completion is compared with the others in its group, so it needs 2 or more."
            )
        units = self.prompts_per_step * (1 if objective.whole_groups else self.group_size)
        if self.updates_per_step > units:
            kind = "groups, which this objective keeps whole" if objective.whole_groups else "completions"
            raise InputError(f"updates_per_step is {self.updates_per_step}, but a step has only {units} {kind}.")
        if self.group_size == 1 and objective.resample:
            raise InputError(
                "objective.resample looks for groups whose rewards differ, so it needs a group_size of 2 or more."
            )
        if self.lora and self.lora.reference != "start" and objective.reference_sync:
            raise InputError(
                "objective.reference_sync blends the policy into its start, so lora.reference must be start."
            )
        if self.save_every and not self.keep_checkpoints:
            raise InputError("save_every has no effect with keep_checkpoints: 0. Leave one of them out.")
        if self.keep_best != KeepBest() and not (self.eval_data or self.data.holdout):
            raise InputError("keep_best goes by a held-out metric, so it needs `eval_data` or `data.holdout`.")
        if self.keep_best != KeepBest() and not (self.eval_every and self.keep_checkpoints):
            raise InputError("keep_best needs `eval_every`, and keep_checkpoints of 1 or more.")
        if len(set(map(type, self.track))) < len(self.track):
            raise InputError("track names a tracker twice. Leave one out.")
        used = {"quantize": self.quantize, "offload": self.offload, "adamw_8bit": isinstance(self.optimizer, AdamW8bit)}
        if self.parallel == "fsdp" and (key := next(filter(used.get, used), None)):
            raise InputError(f"{key} needs whole tensors, which `parallel: fsdp` splits. Use ddp, or leave it out.")
        needing = {"router_replay": self.router_replay, "context_parallel": self.context_parallel > 1}
        if not self.fast_path and (key := next(filter(needing.get, needing), None)):
            raise InputError(f"{key} needs the fast path. Leave it or `fast_path: false` out.")
        if self.router_replay and not self.engine.shares_model:
            raise InputError("router_replay needs the built-in engine, since covey does not read vLLM's routes.")
        if self.lag and objective.old_logprobs == "trainer" and not objective.correction:
            raise InputError(
                "Under `lag` the trainer no longer has the weights that sampled, so the ratio needs the sampler's "
                "log-probs. Set objective.old_logprobs: sampler, or add an objective.correction."
            )
        if self.sampling.temperature == 0 and not self.is_sft_only:
            raise InputError(
                "sampling.temperature: at 0 a group's completions are all the same, and nothing is learnt."
            )

    def _check_sampling(self) -> None:
        """Checks the settings that change which rows are sampled, when, and what is recorded of that."""
        objective, sampling = self.objective, self.sampling
        if self.partial_rollouts and not self.lag:
            raise InputError("partial_rollouts needs `lag`, the most steps for which a group may stay in flight.")
        if self.partial_rollouts and (self.is_sft_only or (objective.gkd and objective.gkd.student_share != 1)):
            raise InputError("partial_rollouts needs every step to sample. Under gkd, set student_share: 1.")
        others = (self.eval_data, self.demonstrations and self.demonstrations.data)
        if self.data.schedule or any(each.schedule for data in others if data for each in (data, *data.members)):
            raise InputError("`schedule` weighs the sources of `data` against each other. Set it on one of those.")
        if self.draws_rows and (self.data.is_stream or not self.shuffle or self.is_sft_only):
            raise InputError(
                "`select: adaptive` and a source's `schedule` draw rows at random for sampling, so they take no "
                "stream, no `shuffle: false`, and no plain fine-tuning."
            )
        if self.select.by == "adaptive" and not (self.has_rewards and self.group_size > 1):
            raise InputError("`select: adaptive` looks for groups whose rewards differ, so it needs both of those.")
        if objective.turn_credit and not self.has_episodes:
            raise InputError("objective.turn_credit has no effect on single turns. Leave it out.")
        if objective.kept_set and not sampling.top_k:
            raise InputError("objective.kept_set has no effect without sampling.top_k, top_p or min_p.")
        if objective.kept_set and (self.teacher or not self.engine.shares_model):
            raise InputError("objective.kept_set needs the built-in engine, and takes no teacher.")

    @property
    def draws_rows(self) -> bool:
        """Whether prompts are drawn at random, rather than epoch by epoch."""
        return self.select.by == "adaptive" or any(each.schedule for each in self.data.members)

    def _check_learning_signal(self) -> None:
        """Checks that there is a reward, a teacher or demonstrations to learn from, and that the objective suits it."""
        objective = self.objective
        if objective.gkd and not self.teacher:
            raise InputError("gkd needs a `teacher`: for example `teacher: {model: ID}`.")
        if not (self.has_rewards or self.teacher or self.is_sft_only):
            advice = " For plain fine-tuning, set demonstrations.weight: 1." if self.demonstrations else ""
            raise InputError(f"'rewards' is required: for example `rewards: [rewards.py:exact]`.{advice}")
        if self.teacher and self.is_sft_only:
            raise InputError("A teacher has no effect while demonstrations.weight stays at 1. Leave one of them out.")
        if self.teacher and (objective.whole_groups or objective.advantage.drops_ties):
            raise InputError("A teacher gives each token an advantage, which `real` and `art` cannot use.")
        if self.teacher and not self.has_rewards:
            used = {key: getattr(objective, key) != getattr(Objective(), key) for key in _ACTING_ON_REWARDS}
            used["kl_in"] = bool(objective.kl_coef_in("reward"))
            if key := next(filter(used.get, used), None):
                raise InputError(f"objective.{key} acts on rewards, and this run has only a teacher. Leave it out.")
            if not objective.teacher_weight:
                raise InputError("With no reward and an objective.teacher_weight of 0, nothing would be learnt.")
        if any(not teacher.when for teacher in self.teacher[:-1]):
            raise InputError("teacher: one without `when` takes every row, so it must come last.")

    @property
    def has_rewards(self) -> bool:
        """Whether completions are scored. Tools must give rewards if nothing else teaches, which the plan checks."""
        return bool(self.rewards or self.episode or self.environment or self.is_rewarded_by_tools)

    @property
    def is_rewarded_by_tools(self) -> bool:
        return self.has_tools and not (self.rewards or self.environment or self.teacher or self.demonstrations)

    @property
    def is_sft_only(self) -> bool:
        return self.demonstrations is not None and self.demonstrations.is_sft_only

    @property
    def demonstrations_per_update(self) -> int:
        return (self.demonstrations.rows_per_update or self.prompts_per_step) if self.demonstrations else 0

    @property
    def has_episodes(self) -> bool:
        return bool(self.episode or self.has_tools or self.environment)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.tools_by_source)

    @property
    def tools_by_source(self) -> dict[str, list[Any]]:
        """The tools of each named source that has its own."""
        return {each.name: each.own_tools for each in self.sources if each.name and each.own_tools}

    @property
    def sources(self) -> list[Data]:
        """The single sources of `eval_data` and of `data`."""
        return [each for data in (self.eval_data, self.data) if data for each in data.members]

    @property
    def full_length(self) -> int:
        """The tokens that length rewards are scaled by. An episode's default limit, a mere backstop, is not used."""
        return (self.has_episodes and self.limits.tokens) or self.sampling.max_tokens

    def longest_completion(self, sampling: Sampling) -> int:
        """Returns the most tokens that a completion, or a whole episode, may have."""
        return self.limits.total(sampling.max_tokens) if self.has_episodes else sampling.max_tokens

    @property
    def splits_sequences(self) -> bool:
        """Whether a prompt and its completion can go through the model in separate passes."""
        is_spread = self.parallel == "fsdp" or self.context_parallel > 1
        return not (self.gradient_checkpointing is True or self.objective.router_loss or is_spread)


def load(file: Path | None, overrides: Mapping[str, Any]) -> Run:
    """Loads the settings from a run file, if there is one, with flags or keywords over them."""
    return from_mapping(runfile.read(file) if file else {}, overrides)


def from_mapping(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> Run:
    """Builds the settings from a run file's keys, with flags or keywords over them."""
    given = dict(keys)
    for one, other in (("steps", "epochs"), ("epochs", "steps")):
        if overrides.get(one) is not None:
            given.pop(other, None)
    for section in ("data", "eval_data"):  # another source has other arguments
        old, new = (parts.as_mapping(each.get(section), "path") for each in (given, overrides))
        if old.get("arguments") and "path" in new and new["path"] != old.get("path"):
            given[section] = old | {"arguments": None}
    if "recipe" in overrides:
        given["objective"] = _without_recipe_keys(given.get("objective"), given.get("recipe"))
    return _build_run(parts.overlay(given, overrides))


def for_evaluation(file: Path | None, overrides: Mapping[str, Any]) -> Run:
    """Loads the settings for `covey eval`, whose flags `data`, `sampling` and `group_size` mean the evaluation's."""
    if unused := sorted(overrides.keys() & _TRAINING_ONLY):
        raise InputError(f"--{unused[0]} has no effect on an evaluation. Leave it out.")
    given, flags = runfile.with_demonstrations_as_data(runfile.read_untrusted(file, overrides)), dict(overrides)
    for key in (*_TRAINING_ONLY, "group_size"):
        given.pop(key, None)
    if "group_size" in flags:
        given["eval_group_size"] = flags.pop("group_size")
    if (data := flags.pop("data", None)) is not None:
        if "path" in parts.as_mapping(data, "path"):
            given["eval_data"] = data
        else:
            key = "data" if given.get("eval_data") is None else "eval_data"
            given[key] = parts.overlay(given.get(key), data)
    asked = parts.overlay(flags.pop("sampling", None) or {}, flags.pop("eval_sampling", None) or {})
    given = parts.overlay(given, flags)
    given.setdefault("data", given.get("eval_data"))
    training = _full_sampling(given.get("sampling"))
    evaluation = parts.overlay(training, given.get("eval_sampling") or {})
    given["eval_sampling"] = _full_sampling(parts.overlay(evaluation, asked))
    # Length rewards are scaled by this limit, as they were in training unless a flag changes it.
    limited = given["eval_sampling"] if "max_tokens" in asked else training
    given["sampling"] = {"max_tokens": limited["max_tokens"]} if "max_tokens" in limited else {}
    lifted = lift_own_parts(with_implied_entries(given))
    has_sources = isinstance(parts.as_mapping(given["data"], "path").get("path"), list)  # which may have tools
    if not (has_sources or any(lifted.get(key) for key in ("rewards", "episode", "environment", "tools"))):
        raise InputError("'rewards' is required to score a model: for example `--rewards exact`.")
    return _build_run(given)


def _build_run(given: dict[str, Any]) -> Run:
    """Fills in the defaults that depend on other keys, which `schema.py` describes, and builds the settings."""
    runfile.check_secrets({key: value for key, value in given.items() if key not in _WITH_ROWS})
    if given.get("recipe") is not None:
        given["objective"] = parts.overlay(get_recipe(given["recipe"]), given.get("objective") or {})
    objective = given.get("objective") or {}
    if given.get("lag") not in (None, 0, "0") and parts.is_mapping(objective) and not objective.get("correction"):
        given["objective"] = {"old_logprobs": "sampler", **objective}
    given = defaults.with_top_k_for_kept_set(defaults.with_stored_defaults(given))
    if given.get("eval_sampling") is not None:
        given["eval_sampling"] = parts.overlay(_full_sampling(given.get("sampling")), given["eval_sampling"])
    run = parts.build(Run, runfile.with_implied_data(given))
    runfile.check_secrets(parts.dump(run, Run))  # now with the data's settings, but without rows passed in Python
    return run


def _full_sampling(keys: Any) -> Any:
    """Spells out all the keys, but for a `max_tokens` that is still to be chosen."""
    sampling = parts.build(Sampling, keys, "sampling")
    dumped = parts.dump(sampling, Sampling)
    return {key: value for key, value in dumped.items() if not isinstance(getattr(sampling, key), parts.Provisional)}


def _without_recipe_keys(objective: Any, former_recipe: str | None) -> Any:
    """Drops what the former recipe implied, since a run folder's file spells out its whole objective."""
    implied = parts.dump(parts.build(Objective, get_recipe(former_recipe) if former_recipe else {}), Objective)
    if not parts.is_mapping(objective) or objective.keys() != implied.keys():
        return objective
    return {key: value for key, value in objective.items() if value != implied[key]}
