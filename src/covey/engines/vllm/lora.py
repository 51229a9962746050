"""Which LoRA adapters vLLM applies as peft does. For any other, it is sent the merged weights.

vLLM cannot start with LoRA for some models (GPT-2, Falcon, Bloom), and silently skips an adapter's layer if its own
model has another name for that layer or never calls it. So `sync: auto` goes by a list of what is known to work.
"""

import re

from covey.model.loading import ModelSpec
from covey.model.weights import Weights

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
MODEL_TYPES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_PROJECTION = re.compile(r"model\.layers\.\d+\.(self_attn\.(q|k|v|qkv|o)|mlp\.(gate|up|gate_up|down))_proj")
_PEFT_EXTRAS = (
    *("modules_to_save", "target_parameters", "use_dora", "rank_pattern", "alpha_pattern", "lora_bias"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_bdlora", "use_qalora"),
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, also change the base


def can_be_enabled(spec: ModelSpec, rank: int) -> bool:
    """Whether the installed vLLM can start on this model with LoRA enabled, for adapters of this rank."""
    from vllm.model_executor.models import ModelRegistry, supports_lora

    # An architecture that is not registered runs on its transformers backend, which supports LoRA.
    registered = ModelRegistry.models.keys() & set(spec.config.architectures or ())
    return rank <= RANKS[-1] and all(supports_lora(ModelRegistry.models[name].load_model_cls()) for name in registered)


def is_known_to_work(spec: ModelSpec, weights: Weights) -> bool:
    """Whether the base's files and the adapter are known to give vLLM the trainer's policy."""
    return (
        why_not_applicable(weights) is None
        and isinstance(spec.source, str)
        and spec.config.model_type in MODEL_TYPES
        and all(map(_PROJECTION.fullmatch, _adapted_layers(weights)))
    )


def why_not_applicable(weights: Weights) -> str | None:
    """The reason why vLLM cannot apply the run's adapter to any model, or None if there is none."""
    if weights.peft_model is None:
        return "the run trains no adapter"
    if weights.is_resized:
        return "the embeddings were resized"
    config, model = weights.peft_model.active_peft_config, weights.model
    if used := next((key for key in _PEFT_EXTRAS if getattr(config, key, None)), None):
        return f"the adapter has {used}"
    if config.r > RANKS[-1]:
        return f"the adapter's rank is over {RANKS[-1]}"
    if config.bias != "none":
        return "the adapter has bias"
    if config.init_lora_weights not in _PLAIN_INITS:
        return f"the adapter has init_lora_weights: {config.init_lora_weights}"
    if any(hasattr(layer, "base_layer") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        return "the adapter changes the embedding or the output layer"
    if any(name.endswith(".kv_b_proj") for name in _adapted_layers(weights)):
        return "the adapter changes kv_b_proj, which vLLM folds into its latent attention (MLA) when it loads the base"
    return "the base is rounded by `quantize`" if weights.quantize else None


def adapter_rank(weights: Weights) -> int:
    """The rank of the run's adapter, which it must have."""
    assert weights.peft_model is not None
    return int(weights.peft_model.active_peft_config.r)


def _adapted_layers(weights: Weights) -> list[str]:
    return [name for name, module in weights.model.named_modules() if hasattr(module, "base_layer")]
