"""Every setting of a run. Each part's own settings are defined beside its code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from covey import parts
from covey.data.source import Data
from covey.engines.base import Sampling
from covey.engines.builtin import Builtin
from covey.errors import InputError
from covey.objectives.objective import Objective
from covey.observe.folder import Detail
from covey.parts import Choice, Count, Located, Positive, Source, Whole
from covey.rewards.reward import Reward
from covey.run import runfile
from covey.training.optimizer import AdamW, AnyOptimizer


@dataclass(frozen=True)
class Run:
    model: Source
    data: Data
    eval_data: Data | None = None
    rewards: tuple[Reward, ...] = ()
    objective: Objective = field(default_factory=Objective)
    steps: Count | None = None
    epochs: Positive | None = None  # with neither, one epoch
    prompts_per_step: Count = 4
    group_size: Count = 8
    sampling: Sampling = field(default_factory=Sampling)
    optimizer: AnyOptimizer = field(default_factory=AdamW)
    tokenizer: Source = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    gradient_checkpointing: bool = False
    fast_path: bool = True
    engine: Annotated[Builtin, Choice({"builtin": Builtin})] = field(default_factory=Builtin)
    seed: Whole = 0
    shuffle: bool = True
    eval_every: Count | None = None
    eval_group_size: Count = 1
    eval_sampling: Sampling | None = None  # keys left out are those of `sampling`
    log_rollouts: Detail = "text"
    out: Annotated[str | None, Located(or_name=False)] = None

    aliases: ClassVar = {
        "dataset": "data",
        "learning_rate": "optimizer.lr",
        "max_steps": "steps",
        "num_generations": "group_size",
        "output_dir": "out",
        "beta": "objective.kl",
    }

    def __post_init__(self) -> None:
        if not self.rewards:
            raise InputError("'rewards' is required: for example `rewards: [rewards.py:exact]`.")
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give `steps` or `epochs`, not both.")
        if self.group_size == 1:
            raise InputError(
                "group_size: a completion is compared with the others in its group, so it needs 2 or more."
            )
        if self.sampling.temperature == 0:
            raise InputError(
                "sampling.temperature: at 0 a group's completions are all the same, and nothing is learnt."
            )


def load(file: Path | None, overrides: Mapping[str, Any]) -> Run:
    given = runfile.read(file) if file else {}
    for one, other in (("steps", "epochs"), ("epochs", "steps")):
        if overrides.get(one) is not None:
            given.pop(other, None)
    given = parts.overlay(given, overrides)
    if given.get("eval_sampling") is not None:
        sampling = parts.dump(parts.build(Sampling, given.get("sampling"), "sampling"), Sampling)
        given["eval_sampling"] = parts.overlay(sampling, given["eval_sampling"])
    return parts.build(Run, given)
