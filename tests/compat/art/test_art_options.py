"""ART's options, as they are checked and translated before anything loads."""

import pytest

from covey import InputError
from covey.compat import art
from covey.compat.art import options
from covey.compat.art.options import InternalConfig, TrainOptions


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(options, "warn_once", said.append)
    return said


def test_lora_config_and_the_chat_template_reach_the_run(llama, tmp_path):
    adapter = art.dev.LoRAConfig(rank=4, alpha=6, bias="all", modules_to_save=["norm"], init_weights=True)
    keys = InternalConfig.parse({"chat_template": "{{ messages }}"}, adapter).run_keys(llama, tmp_path)
    got = [keys["lora"][key] for key in ("rank", "alpha", "bias", "modules_to_save")]
    assert (got, keys["data"]["chat_template"]) == ([4, 6, "all", ["norm"]], "{{ messages }}")


@pytest.mark.parametrize("is_cached", [True, False])
def test_prefix_caching_reaches_vllm(llama, tmp_path, monkeypatch, is_cached):
    monkeypatch.setattr(options, "find_spec", lambda name: True)
    config = InternalConfig.parse({"init_args": {"gpu_memory_utilization": 0.5, "enable_prefix_caching": is_cached}})
    assert config.run_keys(llama, tmp_path)["engine"]["enable_prefix_caching"] is is_cached


def test_an_option_without_effect_is_reported(warnings):
    assert TrainOptions.parse({"optimizer_save_interval": 5, "kl_penalty_source": "current_learner"}) == TrainOptions()
    assert InternalConfig.parse({"trainer_args": {"logging_steps": 1}}, {"dropout": 0.1}) == InternalConfig()
    named = [each.split()[0] for each in warnings]
    assert named == ["optimizer_save_interval", "trainer_args.logging_steps", "lora_config.dropout"]


def test_all_refusals_come_in_one_message():
    config = {"init_args": {"load_in_8bit": True}, "trainer_args": {"warmup_steps": 3, "optm": "sgd"}}
    with pytest.raises(InputError, match=r"(?s)load_in_8bit: .*warmup_steps: .*optm: .*lora_config\.init_weights: "):
        InternalConfig.parse(config, {"init_weights": "pissa"})
