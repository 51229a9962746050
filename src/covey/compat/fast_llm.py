"""Translates Fast-LLM's policy loss, and the few keys of its other sections that mean the same here."""

import re
from collections.abc import Mapping
from typing import Any

from covey.compat.options import Alias, honoured, ignored, refused, table
from covey.compat.reader import Keys, OptionReader, present
from covey.compat.shared import training
from covey.compat.shared.options import MODEL_FILES
from covey.compat.translation import Dialect

_GRPO_SECTION = re.compile(r"^(model\.base_model\.)?grpo(\.|$)")
_LOSS_TYPE = re.compile(r"(model\.base_model\.head\.losses\.[^.]+\.)type")
_LOSSES = {"grpo": {}, "gspo": {"ratio": "sequence", "reduction": "row_mean"}}

OPTIONS = table(
    honoured(epsilon=0.2, ratio_threshold=1.5, use_advantages=True, kl_coef=Alias("beta", 0.1)),
    honoured("loss.", type=Alias("loss_type"), epsilon_low=Alias("epsilon", 0.2), epsilon_high=0.2),
    refused("covey does not scale the loss. Scale the learning rate", "loss.weight", accepted=1.0),
    ignored("covey chooses its own kernels and metrics", "loss.use_triton loss.metrics"),
    honoured("pretrained.", path=Alias("model")),
    honoured("training.", train_iters=Alias("max_steps")),
    honoured("run.", experiment_dir=Alias("output_dir")),
    honoured("model.distributed.", seed=Alias("seed")),
    honoured("optimizer.learning_rate.", base=Alias("learning_rate"), minimum=Alias("min_lr")),
    honoured("optimizer.learning_rate.", decay_style=Alias("lr_scheduler_type", "none")),
    honoured("optimizer.learning_rate.", warmup_iterations=Alias("warmup_steps")),
    honoured("optimizer.", weight_decay=Alias("weight_decay", 0.01), beta_1=Alias("adam_beta1", 0.9)),
    honoured("optimizer.", beta_2=Alias("adam_beta2", 0.999), gradient_norm_clipping=Alias("max_grad_norm", 1.0)),
    honoured("optimizer.", epsilon=Alias("adam_epsilon")),
    honoured("optimizer.learning_rate.", decay_iterations=Alias("decay_end")),
    refused("covey takes one loss, of the type grpo or gspo", "model.base_model.head.losses.*"),
    refused("covey has no z-loss", "model.base_model.logit_z_loss model.base_model.head.logit_z_loss"),
    refused(
        MODEL_FILES,
        "model.base_model.logits_scale_factor model.base_model.head.logits_scale_factor",
        accepted=1.0,
    ),
    refused("ask for an adapter with --lora.rank", "model.base_model.peft.type model.base_model.transformer.peft.type"),
    ignored(
        "Fast-LLM trains on stored samples, and covey draws its own. Give the model, data, rewards and batch as flags",
        "model.* pretrained.* training.* run.* batch.* data.* schedule.* profiling.* type",
    ),
)


def find_options(flat: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the options among a file's dotted keys, with its policy loss's as `loss.KEY`. None if it has none."""
    for name, value in flat.items():
        if (match := _LOSS_TYPE.fullmatch(name)) and str(value) in _LOSSES:
            return {key.replace(match[1], "loss.", 1): each for key, each in flat.items()}
    if not any(map(_GRPO_SECTION.match, flat)):
        return None
    return {_GRPO_SECTION.sub("", key, 1): each for key, each in flat.items() if not _GRPO_SECTION.fullmatch(key)}


def _objective(opts: OptionReader) -> Keys:
    if "loss_type" in opts:
        term = {"use": "clipped", "epsilon": opts["epsilon"], "epsilon_high": opts["epsilon_high"]}
        return {"term": term, **opts.choice("loss_type", _LOSSES, {})}
    return {
        "advantage": {"use": "group" if opts["use_advantages"] else "raw"},
        "term": {"use": "clipped", "epsilon": opts["epsilon"]},
        "kl": opts["beta"],
        "ratio_stop": opts["ratio_threshold"],
    }


def _training(opts: OptionReader) -> Keys:
    keys = present(model=opts["model"], steps=opts["max_steps"], seed=opts["seed"], out=opts["output_dir"])
    return keys | {"objective": _objective(opts), "optimizer": training.optimizer_keys(opts)}


FAST_LLM = Dialect("Fast-LLM", OPTIONS, _training)
