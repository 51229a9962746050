"""Tiny models that read images, and rows for them."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from covey.model.loading import ModelSpec
from covey.model.vision import load_processor
from tests.helpers import tiny
from tests.helpers.sgd_step import PLAIN_SGD

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 280,
    "bos_token_id": tiny.START,
    "eos_token_id": tiny.END,
    "pad_token_id": tiny.END,
    "initializer_range": 0.15,
}


def template(image):
    parts = f"{{% for p in m.content %}}{{{{ p.text if p.type == 'text' else '{image}' }}}}{{% endfor %}}"
    return tiny.TEMPLATE.replace("{{ m.content }}", parts)


def idefics():
    if getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("this transformers needs torchvision for Idefics3")
    tokenizer = tiny.byte_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>"], template("<image>"))
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tiny.END,
    )
    return config, [processor]


def picture(seed, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (height, 16, 3), np.uint8))


# The first two differ only in their pixels.
PICTURES = [[picture(0)], [picture(1)], [picture(2, 24), picture(3)], []]
ROWS = [{"question": "what is it", "images": images} for images in PICTURES]
KEYS = {
    "data": ROWS,
    "rewards": [tiny.ids],
    "prompts_per_step": 4,
    "group_size": 3,
    "shuffle": False,
    "optimizer": PLAIN_SGD,
}


def with_pixels(result, start):
    """The run's rollouts, each with the other inputs that the model's processor gives for its row."""
    processor, rollouts = (
        load_processor(ModelSpec.resolve(str(start)), None, {}),
        tiny.lines(result.out / "rollouts.jsonl"),
    )
    for line in (line for line in rollouts if PICTURES[line["group"]]):
        images, (sequence,) = PICTURES[line["group"]], line["sequences"]
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": "what is it"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = dict(processor(text=[text], images=[images], return_tensors="pt"))
        ids, _ = inputs.pop("input_ids")[0].tolist(), inputs.pop("attention_mask")
        assert ids == sequence["tokens"][: sequence["mask"].index(1)]
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.tensor(
                [inputs["mm_token_type_ids"][0].tolist() + [0] * (len(sequence["mask"]) - len(ids))]
            )
        sequence["inputs"] = inputs
    return rollouts
