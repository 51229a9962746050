"""A Qwen2 with random weights and a made-up tokenizer, for machines without a network."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}assistant"


def save(shape: dict, rows: list[dict], folder: str) -> str:
    """Saves the model. Each word of the rows is one token, so prompts are about as long as under a real tokenizer."""
    splitter = pre_tokenizers.Whitespace()
    texts = [message["content"] for row in rows for message in row["prompt"]]
    known = ["<unk>", "<end>", *(word for text in texts for word, _ in splitter.pre_tokenize_str(text))]
    words = list(dict.fromkeys([*known, *(f"w{index}" for index in range(shape["vocab_size"]))]))
    core = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words[: shape["vocab_size"]])}, "<unk>")
    )
    core.pre_tokenizer = splitter
    special = {"unk_token": "<unk>", "eos_token": "<end>", "pad_token": "<end>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special).save_pretrained(folder)
    torch.manual_seed(0)
    config = Qwen2Config(**shape, eos_token_id=1, pad_token_id=1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
