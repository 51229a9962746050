"""Loading the model and connecting the parts of a run."""

from dataclasses import replace
from itertools import islice

from covey import parts
from covey.engines.draft import Vocabulary
from covey.errors import InputError
from covey.model.network import Network
from covey.model.patching import recomputed_layers
from covey.model.precision import Masters
from covey.rewards.calling import Panel
from covey.rollout.collector import Collector
from covey.run import runfile
from covey.run.memory import Memory
from covey.run.plan import Plan
from covey.run.settings import Run
from covey.training.loop import Evaluation, Loop
from covey.training.optimizer import Stepper
from covey.training.update import Learner

_TRAINING, _EVALUATION = 0, 1  # separate streams of random draws


class Wiring:
    def __init__(self, plan: Plan) -> None:
        self.plan, run, blueprint = plan, plan.run, plan.blueprint
        self.model = blueprint.load(plan.device, plan.dtype)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise InputError("model: none of its parameters requires a gradient, so there is nothing to train.")
        recomputed = recomputed_layers(self.model) if run.gradient_checkpointing else {}
        if run.gradient_checkpointing and not recomputed:
            raise InputError(f"gradient_checkpointing: {type(self.model).__name__} does not support it.")
        self.masters = Masters(self.model, plan.dtype)
        self.network = Network.of(self.model, blueprint.tokenizer, plan.device, plan.dtype, run.fast_path)
        self.panel = Panel(plan.scorers, plan.steps)
        engine = run.engine.start(self.network, Vocabulary.of(blueprint))
        self.memory = Memory.of(plan, self.network, engine, len(recomputed))

        collector = Collector(engine, self.panel, run.sampling, run.group_size, (run.seed, _TRAINING))
        evaluation = None
        if plan.eval_prompts is not None:
            examiner = Collector(
                engine, self.panel, run.eval_sampling or run.sampling, run.eval_group_size, (run.seed, _EVALUATION)
            )
            evaluation = Evaluation(plan.eval_prompts, examiner, run.eval_every)
        learner = Learner(
            policy=self.network.path,
            reference=self.network.frozen_copy().path if run.objective.kl else None,
            objective=run.objective,
            stepper=Stepper(run.optimizer, self.masters, plan.steps),
            weights=self.panel.weights,
            temperature=run.sampling.temperature,
            micro_batch_tokens=self.memory.micro_batch_tokens,
            recomputed=recomputed,
        )
        prompts = islice(plan.prompts.endless(run.seed, run.shuffle), plan.total_prompts)
        self.loop = Loop(plan.steps, prompts, run.prompts_per_step, collector, learner, evaluation)

    def close(self) -> None:
        self.panel.close()
        self.masters.release()

    def resolved(self) -> str:
        """The run file with every default and every automatic choice written out."""
        plan = self.plan
        run = replace(
            plan.run,
            device=plan.device.type,  # type: ignore[arg-type]
            dtype=plan.dtype_name,  # type: ignore[arg-type]
            epochs=None if plan.run.steps else plan.run.epochs or 1,
            micro_batch_tokens=self.memory.micro_batch_tokens,
            out=str(plan.folder.path),
        )
        return runfile.render(parts.dump(run, Run))

    def summary(self) -> dict[str, str]:
        plan, run = self.plan, self.plan.run
        size = sum(parameter.numel() for parameter in self.model.parameters())
        held_out = f"; {len(plan.eval_prompts):,} held out" if plan.eval_prompts else ""
        batch = f"{run.prompts_per_step} prompts x {run.group_size} completions"
        return {
            "model": f"{plan.blueprint.name}, {size / 1e6:,.1f}M parameters, {plan.dtype_name} on {plan.device.type}",
            "path": self.network.describe(),
            "data": f"{len(plan.prompts):,} prompts{held_out}",
            "rewards": ", ".join(
                name if weight == 1 else f"{weight:g} x {name}" for name, weight in self.panel.weights.items()
            ),
            "steps": f"{plan.steps:,}, each {batch} of up to {run.sampling.max_tokens} tokens",
            "optimizer": f"{type(run.optimizer).__name__}, rate {run.optimizer.lr:g}, {run.optimizer.schedule}",
            "memory": self.memory.describe(),
            "out": str(plan.folder.path),
        }
