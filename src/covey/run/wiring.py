"""Loading the model and connecting the parts of a run."""

from dataclasses import replace
from functools import cached_property

from covey import parts
from covey.data.prompts import Prompts
from covey.engines.draft import Vocabulary
from covey.errors import InputError
from covey.model.network import Network
from covey.model.patching import Forwards, recomputed_layers
from covey.model.precision import Masters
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
        self.model = blueprint.load(plan.device, plan.dtype)
        if not trainable:
            self.model.requires_grad_(False)
        elif not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise InputError("model: none of its parameters requires a gradient, so there is nothing to train.")
        self.masters = Masters(self.model, plan.dtype)
        self.network = Network.of(self.model, blueprint.tokenizer, plan.device, plan.dtype, run.fast_path)
        self.panel = Panel(plan.scorers, plan.steps)
        self.engine = run.engine.start(self.network, Vocabulary.of(blueprint))
        self.collector = Collector(self.engine, self.panel, run.sampling, run.group_size, (run.seed, _TRAINING))

    def close(self) -> None:
        self.panel.close()
        self.masters.release()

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
        policy = Scoring(self.network.path, run.sampling.temperature, self.memory.micro_batch_tokens)
        learner = Learner(
            policy=policy,
            reference=replace(policy, path=self.network.frozen_copy().path) if run.objective.kl else None,
            objective=run.objective,
            stepper=Stepper(run.optimizer, self.masters, plan.updates),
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
            "path": self.network.describe(),
            "data": f"{len(plan.prompts):,} prompts{held_out}",
            "rewards": ", ".join(name if w == 1 else f"{w:g} x {name}" for name, w in self.panel.weights.items()),
            "objective": _describe(run.recipe, run.objective),
            "steps": f"{plan.steps:,} ({plan.updates:,} updates), each {batch} of up to {length} tokens",
            "optimizer": f"{type(run.optimizer).__name__}, rate {run.optimizer.lr:g}, {run.optimizer.schedule}",
            "memory": self.memory.describe(),
            "out": str(plan.folder.path),
        }


def _describe(recipe: str | None, objective: Objective) -> str:
    keys = parts.dump(objective, Objective)
    kl = f"KL {objective.kl:g} in the {objective.kl_in}" if objective.kl else "no KL"
    text = f"{keys['advantage']['use']} advantage, {keys['term']['use']} term, {objective.reduction}, {kl}"
    return f"{recipe}: {text}" if recipe else text
