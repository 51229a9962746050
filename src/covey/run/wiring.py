"""Loading the model and connecting the parts of a run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from covey.data.feed import Feed, Place
from covey.data.prompts import Prompts
from covey.engines.base import Request
from covey.engines.builtin import Builtin
from covey.engines.thinking import Thinking, ThinkingEngine
from covey.errors import InputError
from covey.model.network import Needs, Network
from covey.model.patching import Forwards, recomputed_layers
from covey.model.weights import Setup, Weights
from covey.rewards.calling import Panel
from covey.rollout.audit import Audit
from covey.rollout.chat.conversation import Desk
from covey.rollout.collector import Collector
from covey.rollout.endpoint.server import Endpoint
from covey.rollout.episodes.script import Script
from covey.rollout.episodes.stage import Stage
from covey.rollout.supply import Supply
from covey.run import memory, tutors
from covey.run.plan import Plan
from covey.training.evaluation import Evaluation
from covey.training.loop import Loop
from covey.training.offload import on_host
from covey.training.optimizer import Stepper
from covey.training.scoring import Scoring
from covey.training.update import Learner

_TRAINING, _EVALUATION = 0, 1  # separate streams of random draws
_MOST_WORKERS = 8
_LONGEST_CONTEXT = 1 << 20  # for a model that states none
_TOKENS_TO_SCORE = 2048  # at a time, where nothing is trained


class Wiring:
    """The loaded model with its engine and rewards. With no `steps` to train, it costs only what sampling needs."""

    def __init__(self, plan: Plan, steps: int = 0, sizes: Mapping[str, int] | None = None) -> None:
        self.plan, self.steps, run, ranks = plan, steps, plan.run, plan.ranks
        _check_thinking(plan)
        available = min(ranks.gather(memory.available_to(plan)))
        if steps:
            memory.check_weights_fit(plan, available)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = (
            min(_MOST_WORKERS, max(2, cores // ranks.on_this_host))
            if run.reward_workers is None
            else run.reward_workers
        )
        with ExitStack() as stack:
            self.panel = Panel(plan.scorers, steps or 1, workers, run.reward_timeout, run.seed)
            stack.callback(self.panel.close)
            self.panel.given = plan.script.weights if plan.script else {}
            setup = Setup(plan.device, plan.dtype, run.lora, run.quantize, run.vision, run.seed, plan.is_sharded)
            self.weights = Weights(plan.blueprint, setup, trainable=steps > 0)
            stack.callback(self.weights.release)
            if not plan.is_sharded:
                ranks.copy_from_first(self.weights.masters.tensors)
                self.weights.masters.publish()
            engine = run.engine
            with self.weights.gathered() if engine.runs_the_model else self.weights.in_step():
                self._choose_path(available, sizes or {})
                if steps:
                    memory.check_fits(self.plan, self.memory.needed, available)
                    engine = replace(engine, width=self.memory.width) if isinstance(engine, Builtin) else engine
                with self._offloaded():  # vLLM refuses to start unless its whole share of the device is free
                    self._sampler = engine.start(plan.site, self.weights, self.network)
                    self.engine = self._engine_for(plan.prompts)
                    stack.callback(self.engine.close)
                    self.engine.rest()
            self._faculty = tutors.faculty_of(plan, self._scoring(run.sampling.temperature), stack) if steps else None
            stage = stack.enter_context(closing(self._stage(plan.script))) if plan.script else None
            self.close = stack.pop_all().close
        audit = None if self.engine.max_gap is None else Audit(self.engine, self._scoring(1.0).logprobs, ranks)
        self.collector = Collector(
            self.engine,
            self.panel,
            run.sampling,
            run.group_size,
            seed=(run.seed, _TRAINING),
            template=plan.prompts.template,
            vocabulary=plan.vocabulary,
            ranks=ranks,
            ready=self._ready,
            audit=audit,
            stage=stage,
        )

    def evaluation(self, prompts: Prompts, collector: Collector | None = None) -> Evaluation:
        run = self.plan.run
        keys = {
            "sampling": run.eval_sampling or run.sampling,
            "seed": (run.seed, _EVALUATION),
            "template": prompts.template,
            "engine": self.engine if run.has_episodes else self._engine_for(prompts),  # they have training's template
        }
        collector = replace(collector or self.collector, group_size=run.eval_group_size, **keys)  # type: ignore[arg-type]
        return Evaluation(prompts, collector, run.eval_pass, self.plan.interval(run.eval_every, self.steps))

    def loop(self, place: Place, done: int, ahead: Sequence[Any]) -> Loop:
        plan, run, weights = self.plan, self.plan.run, self.weights
        learner = Learner(
            policy=self._scoring(run.sampling.temperature),
            reference=weights.reference() if run.objective.kl else None,
            objective=run.objective,
            stepper=Stepper(run.optimizer, weights.masters, self.updates, plan.ranks),
            weights=self.panel.weights,
            max_tokens=run.full_length,
            updates_per_step=run.updates_per_step,
            passes=run.passes,
            recomputed=self.recomputed,
            faculty=self._faculty,
            syllabus=tutors.syllabus_of(plan),
        )
        # Resampling takes prompts beyond the steps' own, so then the epochs only set the number of steps.
        limit = None if run.objective.resample else plan.total_prompts
        feed = Feed(plan.prompts, run.seed, run.shuffle, run.prompts_per_step, limit, place)
        collector = replace(self.collector, ready=partial(self._ready, learner))
        evaluation = None
        if plan.eval_prompts is not None:
            losses = tutors.held_out_losses(plan, learner)
            evaluation = replace(self.evaluation(plan.eval_prompts, collector), losses=losses)
        supply = Supply(collector, feed, run.lag, ahead, tutors.instead_of_samples(plan, list(learner.weights)))
        return Loop(self.steps, supply, learner, evaluation, done)

    def resolved(self) -> dict[str, Any]:
        return self.plan.resolved() | {"micro_batch_tokens": self.memory.micro_batch_tokens}

    @property
    def updates(self) -> int:
        return self.steps * self.plan.run.updates_per_step * self.plan.run.passes

    def _engine_for(self, prompts: Prompts) -> ThinkingEngine:
        return ThinkingEngine(self._sampler, Thinking(prompts.template, self.plan.vocabulary))

    def _stage(self, script: Script) -> Stage:
        plan, run = self.plan, self.plan.run
        context = min(filter(None, (plan.blueprint.context, self.engine.context, _LONGEST_CONTEXT)))
        shared = plan.blueprint.name, plan.prompts.template, plan.vocabulary, run.sampling, context
        address = replace(run.endpoint, port=run.endpoint.port and run.endpoint.port + plan.ranks.rank)
        return Stage(
            script, Desk(*shared, run.history == "append", run.data.template_args), run.limits, Endpoint(address)
        )

    @contextmanager
    def _ready(self, learner: Learner | None = None) -> Iterator[None]:
        """Makes room for sampling, and gathers the weights if the engine samples from them."""
        whole = self.weights.gathered() if self.plan.run.engine.runs_the_model else nullcontext()
        with self._offloaded(learner), whole:
            yield

    def _offloaded(self, learner: Learner | None = None) -> AbstractContextManager[None]:
        if not self.plan.offloads:
            return nullcontext()
        return on_host(self.weights, learner, with_model=not self.plan.run.engine.runs_the_model)

    def _scoring(self, temperature: float) -> Scoring:
        plan, tokens = self.plan, self.memory.micro_batch_tokens if self.steps else _TOKENS_TO_SCORE
        return Scoring(
            self.network.path, temperature, tokens, plan.run.splits_sequences, plan.ranks, self.weights.sharding
        )

    def _choose_path(self, available: int, sizes: Mapping[str, int]) -> None:
        run = self.plan.run
        self.recomputed, self.network = self._layers_to_recompute(), self._probed()
        if not self.steps:
            return
        self.memory = memory.Memory.of(self.plan, self.network, len(self.recomputed), available, sizes)
        is_tight = self.memory.needed > available
        if is_tight and run.gradient_checkpointing == "auto" and recomputed_layers(self.weights.model):
            self.plan = replace(self.plan, run=replace(run, gradient_checkpointing=True))
            self._choose_path(available, sizes)

    def _probed(self) -> Network:
        plan, run = self.plan, self.plan.run
        sources = plan.prompts, plan.eval_prompts, plan.teaching.demonstrations
        needs = Needs(
            fast=run.fast_path,
            forks=run.splits_sequences,
            pictured=next(filter(None, (each.first_pictured() for each in sources if each)), None),
            pictures_kept=run.prompts_per_step,
        )
        network = Network.of(self.weights.model, plan.blueprint.tokenizer, plan.device, plan.dtype, needs)
        if run.objective.router_loss:
            network.check_routers()
        return network

    def _layers_to_recompute(self) -> Forwards:
        if self.plan.run.gradient_checkpointing is not True:
            return {}
        if not (layers := recomputed_layers(self.weights.model)):
            raise InputError(f"gradient_checkpointing: {type(self.weights.model).__name__} does not support it.")
        return layers


def _check_thinking(plan: Plan) -> None:
    """Refuses a thinking budget, or a grammar after the reasoning, that cannot act."""
    run = plan.run
    uses = [("sampling", run.sampling, plan.prompts)]
    if plan.eval_prompts is not None:
        uses.append(("eval_sampling", run.eval_sampling or run.sampling, plan.eval_prompts))
    for key, sampling, prompts in uses:
        thinking = Thinking(prompts.template, plan.vocabulary)
        thinking.check_budget(sampling, key)
        pictured = None if run.engine.is_local else prompts.first_pictured()
        if pictured and thinking.needs_parts(Request(pictured.tokens, sampling, key=(0,))):
            raise InputError(
                f"{key}: a vLLM server takes images only with text, so it cannot go on from the reasoning's ids, as "
                "thinking_budget must, and regex or json_schema for a model that reasons. Use `engine: vllm`."
            )
