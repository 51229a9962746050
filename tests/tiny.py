"""Tiny random models, and a tokenizer with one token per character."""

import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from covey.engines.base import Request, Sampling
from covey.engines.builtin import Builtin
from covey.engines.draft import Vocabulary
from covey.model.network import Network

CPU = torch.device("cpu")
START, END, TURN_END = 1, 2, 3
VOCABULARY = ["<unk>", "<s>", "</s>", "<end>", *"abcdefghijklmnopqrstuvwxyz :"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": END,
    "initializer_range": 0.15,
}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}

FAST = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"num_key_value_heads": None},
    "mistral": {"sliding_window": 6},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "phi": {},
}
FALLBACK = {
    "bloom": {"num_key_value_heads": None},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}
ARCHITECTURES = FAST | FALLBACK


def tokenizer(template=TEMPLATE):
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
        chat_template=template,
    )


def model(architecture="llama", seed=0, **changes):
    torch.manual_seed(seed)
    keys = {k: v for k, v in (_COMMON | ARCHITECTURES.get(architecture, {}) | changes).items() if v is not None}
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **keys), attn_implementation="eager")
    with torch.no_grad():  # norms and biases start at values that would hide mistakes
        for parameter in made.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return made.eval()


def save(folder, architecture="llama", **changes):
    model(architecture, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def network(made, fast=True):
    return Network.of(made, tokenizer(), made.device, made.dtype, fast)


def engine(made, fast=True, width=None, ends=(END, TURN_END)):
    return Builtin(width).start(network(made, fast), Vocabulary(tokenizer(), frozenset(ends), len(VOCABULARY)))


def requests(prompts, each=1, seed=0, **sampling):
    settings = Sampling(**sampling)
    return [
        Request(tuple(prompt), settings, (seed, index, member))
        for index, prompt in enumerate(prompts)
        for member in range(each)
    ]


def constant_model(logits):
    """A model that gives these logits at every position. Tokens left out are impossible."""
    made = model("phi")
    with torch.no_grad():
        made.lm_head.weight.zero_()
        made.lm_head.bias.fill_(-60)
        for token, logit in logits.items():
            made.lm_head.bias[token] = logit
    return made


ROWS = [
    {"prompt": [{"role": "system", "content": "be brief"}, {"role": "user", "content": text}], "want": text[0]}
    for text in ("apple", "apple pie with cream", "fig", "grape juice", "kiwi", "lemon")
]


def vowels(completion):
    return sum(map(completion.count, "aeiou")) / (1 + len(completion))


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
