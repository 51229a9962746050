"""Fast-LLM's `grpo` section, and the little of its other sections that means the same here."""

from covey.compat.options import honoured, idle, refused, spelt, table
from covey.compat.reader import OptionReader, present
from covey.compat.shared.training import optimizer
from covey.compat.translation import Dialect, Keys

SECTIONS = ("model.base_model.grpo.", "grpo.")

OPTIONS = table(
    *honoured(epsilon=0.2, ratio_threshold=1.5, use_advantages=True),
    *(spelt("kl_coef", "beta", 0.1), spelt("pretrained.path", "model"), spelt("training.train_iters", "max_steps")),
    *(spelt("run.experiment_dir", "output_dir"), spelt("model.distributed.seed", "seed")),
    *(spelt("optimizer.learning_rate.base", "learning_rate"), spelt("optimizer.learning_rate.minimum", "min_lr")),
    spelt("optimizer.learning_rate.decay_style", "lr_scheduler_type", "none"),
    spelt("optimizer.learning_rate.warmup_iterations", "warmup_steps"),
    spelt("optimizer.weight_decay", "weight_decay", 0.01),
    *(spelt("optimizer.beta_1", "adam_beta1", 0.9), spelt("optimizer.beta_2", "adam_beta2", 0.999)),
    spelt("optimizer.gradient_norm_clipping", "max_grad_norm", 1.0),
    *refused("covey has no z-loss", "model.base_model.logit_z_loss model.base_model.head.logit_z_loss"),
    *refused(
        "change the model's own files instead",
        "model.base_model.logits_scale_factor model.base_model.head.logits_scale_factor",
        accepted=1.0,
    ),
    *refused(
        "ask for an adapter with --lora.rank", "model.base_model.peft.type model.base_model.transformer.peft.type"
    ),
    *idle(
        "Fast-LLM trains on stored samples, and covey draws its own. Give the model, data, rewards and batch as flags",
        "model.* pretrained.* training.* run.* batch.* data.* schedule.* profiling.* type",
    ),
)


def _training(sheet: OptionReader) -> Keys:
    objective = {
        "advantage": {"use": "group" if sheet["use_advantages"] else "raw"},
        "term": {"use": "clipped", "epsilon": sheet["epsilon"]},
        "kl": sheet["beta"],
        "ratio_stop": sheet["ratio_threshold"],
    }
    keys = present(model=sheet["model"], steps=sheet["max_steps"], seed=sheet["seed"], out=sheet["output_dir"])
    return keys | {"objective": objective, "optimizer": optimizer(sheet)}


FAST_LLM = Dialect("Fast-LLM", OPTIONS, _training)
