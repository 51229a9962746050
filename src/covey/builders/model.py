"""Loading the policy, and starting the engine that samples from it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace

from covey.config import memory
from covey.config.memory import MemoryPlan
from covey.config.plan import Plan
from covey.engines.base import Engine
from covey.errors import InputError
from covey.model.checkpointing import Checkpointing
from covey.model.forward import ForkedForward
from covey.model.runner import ModelRunner, RunnerOptions
from covey.model.weights import Weights, WeightsConfig
from covey.training.learner import Learner, offload_to_host
from covey.training.logprobs import LogprobModel

_UNTRAINED_MICRO_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class LoadedModel:
    """The policy on its device, with the way of running it and the sizes that fit in memory."""

    plan: Plan
    weights: Weights
    runner: ModelRunner
    memory: MemoryPlan | None  # None if it is not trained

    def logprob_model(self, temperature: float) -> LogprobModel:
        """The policy, for computing log-probs at that temperature."""
        return LogprobModel(
            forward=self.runner.forward,
            temperature=temperature,
            micro_batch_tokens=self.memory.micro_batch_tokens if self.memory else _UNTRAINED_MICRO_BATCH_TOKENS,
            share_prefixes=self.plan.run.splits_sequences,
            ranks=self.plan.ranks,
            sharding=self.weights.sharding,
        )

    def offloaded(self, learner: Learner | None = None) -> AbstractContextManager[None]:
        """Under `offload`, keeps what sampling does not need in host memory."""
        if not self.plan.offloads:
            return nullcontext()
        return offload_to_host(self.weights, learner, with_model=not self.plan.run.engine.shares_model)


def build_model(plan: Plan, stack: ExitStack, trainable: bool, sizes: Mapping[str, int] | None = None) -> LoadedModel:
    """Loads the policy, until `stack` closes. `sizes` are those of the checkpoint that the run resumes."""
    run, ranks, sizes = plan.run, plan.ranks, sizes or {}
    available, compact = min(ranks.all_gather(memory.available_memory(plan))), plan.is_compact(sizes)
    if trainable:
        memory.check_weights_fit(plan, available, compact)
    config = WeightsConfig(plan.device, plan.dtype, run.lora, run.quantize, run.vision, run.seed, plan.is_sharded)
    weights = Weights(plan.spec, replace(config, compact=compact), trainable=trainable)
    stack.callback(weights.release)
    if not plan.is_sharded:
        ranks.broadcast(weights.masters.tensors)
        ranks.broadcast(list(weights.masters.residuals.values()))
        weights.masters.copy_to_model()

    with _runnable(plan, weights):
        runner = _build_runner(plan, weights, fork_cache=run.splits_sequences)
        if not trainable:
            return LoadedModel(plan, weights, runner, None)
        fitted = MemoryPlan.estimate(plan, runner, available, sizes)
        if fitted.needed > available and run.gradient_checkpointing and isinstance(runner.forward, ForkedForward):
            runner = _build_runner(plan, weights, fork_cache=False)
            fitted = MemoryPlan.estimate(plan, runner, available, sizes)
    memory.check_fits(plan, fitted.needed, available)
    if runner.forward.checkpointing:
        runner.forward.checkpointing.max_tokens = fitted.activation_tokens
    return LoadedModel(plan, weights, runner, fitted)


def build_engine(model: LoadedModel, stack: ExitStack) -> Engine:
    """Starts the run's engine, until `stack` closes. It is left asleep."""
    plan = model.plan
    context = plan.engine_context
    if model.memory:
        context = replace(context, width=model.memory.width, cache_tokens=model.memory.cache_tokens or None)
    with _runnable(plan, model.weights), model.offloaded():  # vLLM starts only if its whole share of the device is free
        engine = plan.run.engine.start(context, model.weights, model.runner)
        stack.callback(engine.close)
        engine.sleep()
    return engine


def _runnable(plan: Plan, weights: Weights) -> AbstractContextManager[None]:
    """Under FSDP, gathers the weights so that this rank can run the model."""
    return weights.gathered() if plan.run.engine.shares_model else weights.gathered_by_layer()


def _build_runner(plan: Plan, weights: Weights, fork_cache: bool) -> ModelRunner:
    run, sources = plan.run, (plan.prompts, plan.eval_prompts, plan.distillation.demonstrations)
    options = RunnerOptions(
        fast_path=run.fast_path,
        fork_cache=fork_cache,
        image_prompt=next(filter(None, (prompts.first_with_images() for prompts in sources if prompts)), None),
        vision_cache_size=run.prompts_per_step,
        decodes=run.engine.shares_model,
    )
    runner = ModelRunner.build(weights.model, plan.spec.tokenizer, plan.device, plan.dtype, options)
    if run.objective.router_loss:
        runner.check_routers()
    checkpointing = Checkpointing.from_model(weights.model)
    if run.gradient_checkpointing is True and not checkpointing.layers:
        raise InputError(f"gradient_checkpointing: {type(weights.model).__name__} does not support it.")
    # A recomputed layer would append to the model's own cache a second time.
    if not (run.gradient_checkpointing and checkpointing.layers) or isinstance(runner.forward, ForkedForward):
        return runner
    return replace(runner, forward=replace(runner.forward, checkpointing=checkpointing))
