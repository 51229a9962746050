"""Loading the model and connecting the parts of a run."""

from functools import cached_property

from covey import parts
from covey.data.prompts import Prompts
from covey.errors import InputError
from covey.model.network import Needs, Network
from covey.model.patching import Forwards, recomputed_layers
from covey.model.weights import Setup, Weights
from covey.objectives.objective import Objective
from covey.rewards.calling import Panel
from covey.rollout.collector import Collector
from covey.run import runfile
from covey.run.memory import Memory
from covey.run.plan import Plan
from covey.run.settings import Run
from covey.training.evaluation import Evaluation
from covey.training.loop import Loop
from covey.training.optimizer import Stepper
from covey.training.scoring import Scoring
from covey.training.update import Learner

_TRAINING, _EVALUATION = 0, 1  # separate streams of random draws


class Wiring:
    """The loaded model with its engine and rewards. With `trainable` false it costs no more than sampling needs."""

    def __init__(self, plan: Plan, trainable: bool = True) -> None:
        self.plan, run, blueprint = plan, plan.run, plan.blueprint
        setup = Setup(plan.device, plan.dtype, run.lora, run.quantize, run.vision, run.seed)
        self.weights = Weights(blueprint, setup, trainable)
        self.model = self.weights.model
        needs = Needs(
            fast=run.fast_path,
            forks=run.splits_sequences,
            pictured=plan.prompts.first_pictured() or (plan.eval_prompts or plan.prompts).first_pictured(),
            pictures_kept=run.prompts_per_step,
        )
        self.network = Network.of(self.model, blueprint.tokenizer, plan.device, plan.dtype, needs)
        if run.objective.router_loss:
            self.network.check_routers()
        self.panel = Panel(plan.scorers, plan.steps)
        self.engine = run.engine.start(self.network, plan.vocabulary)
        self.collector = Collector(self.engine, self.panel, run.sampling, run.group_size, (run.seed, _TRAINING))

    def close(self) -> None:
        self.panel.close()
        self.weights.release()

    def evaluation(self, prompts: Prompts) -> Evaluation:
        run = self.plan.run
        sampling = run.eval_sampling or run.sampling
        collector = Collector(self.engine, self.panel, sampling, run.eval_group_size, (run.seed, _EVALUATION))
        return Evaluation(prompts, collector, run.eval_pass, run.eval_every)

    @cached_property
    def recomputed(self) -> Forwards:
        if not self.plan.run.gradient_checkpointing:
            return {}
        if not (layers := recomputed_layers(self.model)):
            raise InputError(f"gradient_checkpointing: {type(self.model).__name__} does not support it.")
        return layers

    @cached_property
    def memory(self) -> Memory:
        return Memory.of(self.plan, self.network, self.engine, len(self.recomputed))

    def loop(self) -> Loop:
        plan, run = self.plan, self.plan.run
        policy = Scoring(
            self.network.path, run.sampling.temperature, self.memory.micro_batch_tokens, run.splits_sequences
        )
        learner = Learner(
            policy=policy,
            reference=self.weights.reference() if run.objective.kl else None,
            objective=run.objective,
            stepper=Stepper(run.optimizer, self.weights.masters, plan.updates),
            weights=self.panel.weights,
            max_tokens=run.sampling.max_tokens,
            updates_per_step=run.updates_per_step,
            passes=run.passes,
            recomputed=self.recomputed,
        )
        evaluation = None if plan.eval_prompts is None else self.evaluation(plan.eval_prompts)
        return Loop(plan.steps, plan.batches(), self.collector, learner, evaluation)

    def resolved(self) -> str:
        """The run file with every default and every automatic choice written out."""
        plan = self.plan
        return runfile.render(
            parts.dump(plan.run, Run)
            | {
                "device": plan.device.type,
                "dtype": plan.dtype_name,
                "epochs": None if plan.run.steps else plan.run.epochs or 1,
                "micro_batch_tokens": self.memory.micro_batch_tokens,
                "out": str(plan.folder.path),
            }
        )

    def summary(self) -> dict[str, str]:
        plan, run = self.plan, self.plan.run
        size = sum(parameter.numel() for parameter in self.model.parameters())
        held_out = f"; {len(plan.eval_prompts):,} held out" if plan.eval_prompts else ""
        batch, length = f"{run.prompts_per_step} prompts x {run.group_size} completions", run.sampling.max_tokens
        return {
            "model": f"{plan.blueprint.name}, {size / 1e6:,.1f}M parameters, {plan.dtype_name} on {plan.device.type}",
            "trained": _trained(self.weights),
            "path": self.network.describe(),
            "data": ("a stream" if plan.prompts.size is None else f"{plan.prompts.size:,} prompts") + held_out,
            "rewards": ", ".join(name if w == 1 else f"{w:g} x {name}" for name, w in self.panel.weights.items()),
            "objective": _describe(run.recipe, run.objective),
            "steps": f"{plan.steps:,} ({plan.updates:,} updates), each {batch} of up to {length} tokens",
            "optimizer": f"{type(run.optimizer).__name__}, rate {run.optimizer.lr:g}, {run.optimizer.schedule}",
            "memory": self.memory.describe(),
            "out": str(plan.folder.path),
        }


def _trained(weights: Weights) -> str:
    size = f"{sum(parameter.numel() for parameter in weights.trained) / 1e6:,.1f}M parameters"
    if weights.adapted is None:
        return f"the model's own weights, {size}"
    rank = weights.adapted.active_peft_config.r
    return f"a LoRA adapter of rank {rank}, {size}{f', on a base in {weights.quantize}' if weights.quantize else ''}"


def _describe(recipe: str | None, objective: Objective) -> str:
    keys = parts.dump(objective, Objective)
    kl = f"KL {objective.kl:g} in the {objective.kl_in}" if objective.kl else "no KL"
    text = f"{keys['advantage']['use']} advantage, {keys['term']['use']} term, {objective.reduction}, {kl}"
    return f"{recipe}: {text}" if recipe else text
