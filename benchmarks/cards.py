"""Computes which size of Qwen3 fits which GPU, with covey's own memory plan. It needs no GPU and no download.

The weights are counted on the meta device. What a token takes, in activations and in the KV cache, is measured on the
CPU in models of one and two layers of the real width, and extended to the real depth.
"""

import argparse
from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from covey.config import settings
from covey.config.memory import MemoryPlan
from covey.config.plan import Plan
from covey.kernels.fusion import Fusion
from covey.model.adapters import Lora
from covey.model.checkpointing import Checkpointing
from covey.model.forward import PackedForward
from covey.model.head import LMHead
from covey.model.precision import cast_parameters
from covey.model.recurrent import RecurrentFunctions
from covey.model.runner import ModelRunner
from covey.parallel.ranks import Ranks


def qwen3(layers: int, width: int, heads: int, mlp: int, **keys: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": mlp}
    return {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8} | sizes | keys


_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "0.6B": qwen3(28, 1024, 16, 3072, tie_word_embeddings=True),
    "1.7B": qwen3(28, 2048, 16, 6144, tie_word_embeddings=True),
    "4B": qwen3(36, 2560, 32, 9728, tie_word_embeddings=True),
    "8B": qwen3(36, 4096, 32, 12288),
    "14B": qwen3(40, 5120, 40, 17408),
    "30B-A3B": qwen3(48, 2048, 32, 6144, num_key_value_heads=4, **_EXPERTS),
    "32B": qwen3(64, 5120, 64, 25600),
}
CARDS = {16: "float16", 24: "bfloat16", 48: "bfloat16", 80: "bfloat16", 141: "bfloat16"}  # by GB. A T4 has no bfloat16
METHODS = {"Full": {}, "LoRA": {"lora": 16}, "4-bit": {"lora": 16, "quantize": "nf4"}}  # from the most memory down
USABLE_SHARE = 0.95
_FOUR_BIT_BYTES = 1 / 2 + 4 / 64  # for each weight: its code, and its share of a block's float32 scale


@dataclass(frozen=True)
class MetaRunner(ModelRunner):
    """A runner of a model on the meta device, which is told what it would otherwise measure."""

    activation_bytes: int = 0
    cache_bytes: int = 0

    def activation_bytes_per_token(self) -> int:
        return self.activation_bytes

    def measure_cache(self) -> tuple[int, int]:
        return self.cache_bytes, 0


def build_forward(shape: dict[str, Any], is_adapted: bool, device: str) -> PackedForward:
    """Builds a float32 model whose weights are all zero, with an adapter on its linear layers if `is_adapted`."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, max_position_embeddings=40960)).eval()
    if is_adapted:
        linear = {name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)}
        Lora(targets=tuple(sorted(linear)))._create_adapter(model, frozen=set(), with_experts=False)
    if device != "meta":
        for tensor in (*model.to_empty(device=device).parameters(), *model.buffers()):
            tensor.data.zero_()
    head, recurrent = LMHead(model.lm_head, shape["vocab_size"]), RecurrentFunctions.from_model(model)
    return PackedForward(model, head, torch.device(device), recurrent=recurrent)


def measure_token(shape: dict[str, Any], is_adapted: bool) -> tuple[int, int]:
    """Returns a token's bytes of activations and of KV cache, in 16 bits.

    They are half of those in float32, which is the dtype in which attention on a CPU saves what it does on CUDA.
    """

    def measure(layers: int) -> tuple[int, int]:
        forward = build_forward(shape | {"num_hidden_layers": layers, "vocab_size": 16}, is_adapted, "cpu")
        runner = ModelRunner(replace(forward, fusion=Fusion.from_model(forward.model)))
        return runner.activation_bytes_per_token(), runner.measure_cache()[0]

    further = shape["num_hidden_layers"] - 1
    activations, cache = ((one + further * (two - one)) // 2 for one, two in zip(measure(1), measure(2), strict=True))
    return activations, cache


def build_runner(shape: dict[str, Any], method: str, token_bytes: tuple[int, int]) -> MetaRunner:
    """Builds the whole model on the meta device, with tensors of the sizes that a run in 16 bits would hold."""
    forward = build_forward(shape, "lora" in METHODS[method], "meta")
    cast_parameters(forward.model, torch.bfloat16)
    if "quantize" in METHODS[method]:
        for module in forward.model.model.layers.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                is_quantized = weight.ndim == 3 or isinstance(module, torch.nn.Linear)  # experts, but not their router
                if is_quantized and not weight.requires_grad:
                    codes = torch.empty(int(weight.numel() * _FOUR_BIT_BYTES), dtype=torch.uint8, device="meta")
                    setattr(module, name, torch.nn.Parameter(codes, requires_grad=False))
    checkpointing = replace(Checkpointing.from_model(forward.model, is_packed=True), can_offload=True)
    activations, cache = token_bytes
    return MetaRunner(replace(forward, checkpointing=checkpointing), activation_bytes=activations, cache_bytes=cache)


def plan_run(shape: dict[str, Any], method: str, prompt_tokens: int, max_tokens: int) -> Plan:
    """Plans a run of 16 prompts x 8 completions, as if on CUDA."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate("abc")}, "a"))
    keys = {
        "model": build_forward(shape, is_adapted=False, device="meta").model,
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=core, eos_token="a"),
        "data": [{"input_ids": [1] * prompt_tokens, "answer": "b"}],
        "rewards": "exact",
        "lora": METHODS[method].get("lora"),
        "prompts_per_step": 16,
        "sampling": {"max_tokens": max_tokens},
        "device": "cpu",
    }
    return replace(Plan.create(settings.load(None, keys), Ranks()), device=torch.device("cuda"))


def describe_fits(shape: dict[str, Any], prompt_tokens: int, max_tokens: int) -> list[str]:
    """Returns for each card the first of the methods that fits, with a star if it is slowed for lack of memory."""
    token_bytes = {is_adapted: measure_token(shape, is_adapted) for is_adapted in (False, True)}
    fits = {}
    for method, keys in METHODS.items():
        runner = build_runner(shape, method, token_bytes["lora" in keys])
        plan = plan_run(shape, method, prompt_tokens, max_tokens)
        for card, dtype in CARDS.items():
            available = int(USABLE_SHARE * card * 1e9)
            memory = MemoryPlan.estimate(replace(plan, dtype=getattr(torch, dtype)), runner, available, {})
            holds_group = memory.cache_tokens >= prompt_tokens + plan.run.group_size * max_tokens
            if memory.needed <= available:
                fits.setdefault(card, method if holds_group and not memory.savings.recomputed else rf"{method}\*")
    return [fits.get(card, "No") for card in CARDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", default=list(SHAPES), help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=2048)
    options = parser.parse_args()
    if unknown := [size for size in options.sizes if size not in SHAPES]:
        parser.error(f"there is no Qwen3-{unknown[0]}. Choose from {', '.join(SHAPES)}")
    print(f"| Qwen3 | {' | '.join(f'{card} GB' for card in CARDS)} |\n|---{'|---' * len(CARDS)}|")
    for size in options.sizes:
        fits = describe_fits(SHAPES[size], options.prompt_tokens, options.max_tokens)
        print(f"| {size} | {' | '.join(fits)} |", flush=True)


if __name__ == "__main__":
    main()
