"""Loading the policy, and starting the engine that samples from it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace

from covey.config import memory
from covey.config.memory import MemoryPlan
from covey.config.plan import Plan
from covey.engines.base import Engine
from covey.errors import InputError
from covey.kernels.patching import ForwardPatches, checkpointed_layers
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
    recomputed: ForwardPatches  # the layers under gradient checkpointing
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
    run, ranks = plan.run, plan.ranks
    available = min(ranks.all_gather(memory.available_memory(plan)))
    if trainable:
        memory.check_weights_fit(plan, available)
    config = WeightsConfig(plan.device, plan.dtype, run.lora, run.quantize, run.vision, run.seed, plan.is_sharded)
    weights = Weights(plan.spec, config, trainable=trainable)
    stack.callback(weights.release)
    if not plan.is_sharded:
        ranks.broadcast(weights.masters.tensors)
        weights.masters.copy_to_model()

    def prepare(plan: Plan) -> LoadedModel:
        recomputed, runner = _layers_to_recompute(plan, weights), _build_runner(plan, weights)
        fitted = MemoryPlan.estimate(plan, runner, len(recomputed), available, sizes or {}) if trainable else None
        return LoadedModel(plan, weights, runner, recomputed, fitted)

    with _runnable(plan, weights):
        model = prepare(plan)
        is_tight = model.memory and model.memory.needed > available
        if is_tight and run.gradient_checkpointing == "auto" and checkpointed_layers(weights.model):
            model = prepare(replace(plan, run=replace(run, gradient_checkpointing=True)))
    if model.memory:
        memory.check_fits(model.plan, model.memory.needed, available)
    return model


def build_engine(model: LoadedModel, stack: ExitStack) -> Engine:
    """Starts the run's engine, until `stack` closes. It is left asleep."""
    plan = model.plan
    context = replace(plan.engine_context, width=model.memory.width if model.memory else None)
    with _runnable(plan, model.weights), model.offloaded():  # vLLM starts only if its whole share of the device is free
        engine = plan.run.engine.start(context, model.weights, model.runner)
        stack.callback(engine.close)
        engine.sleep()
    return engine


def _runnable(plan: Plan, weights: Weights) -> AbstractContextManager[None]:
    """Under FSDP, gathers the weights so that this rank can run the model."""
    return weights.gathered() if plan.run.engine.shares_model else weights.gathered_by_layer()


def _build_runner(plan: Plan, weights: Weights) -> ModelRunner:
    run, sources = plan.run, (plan.prompts, plan.eval_prompts, plan.distillation.demonstrations)
    options = RunnerOptions(
        fast_path=run.fast_path,
        fork_cache=run.splits_sequences,
        image_prompt=next(filter(None, (prompts.first_with_images() for prompts in sources if prompts)), None),
        vision_cache_size=run.prompts_per_step,
    )
    runner = ModelRunner.build(weights.model, plan.spec.tokenizer, plan.device, plan.dtype, options)
    if run.objective.router_loss:
        runner.check_routers()
    return runner


def _layers_to_recompute(plan: Plan, weights: Weights) -> ForwardPatches:
    if plan.run.gradient_checkpointing is not True:
        return {}
    if not (layers := checkpointed_layers(weights.model)):
        raise InputError(f"gradient_checkpointing: {type(weights.model).__name__} does not support it.")
    return layers
