"""LoRA, quantised bases and `covey export`, against peft and stock transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from covey import InputError
from covey.kernels.quantized import stored_bytes
from covey.model.references import ReferenceSnapshot
from tests.helpers import stock, tiny
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

TOKENS = [1, 9, 12, 10, 30, 4, 8]


def adapter(base, folder, seed=0, **config):
    """An adapter that changes the model, saved by peft."""
    torch.manual_seed(seed)
    keys = {"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | config
    get_peft_model(stock.load(base), LoraConfig(task_type="CAUSAL_LM", **keys)).save_pretrained(folder)
    return str(folder)


def kl_between(policy, reference, rollouts):
    sequences = [line["sequences"][0] for line in rollouts]
    y = torch.cat(
        [
            stock.logprobs(reference, s["tokens"], s["mask"]) - stock.logprobs(policy, s["tokens"], s["mask"])
            for s in sequences
        ]
    )
    return (y.exp() - y - 1).clamp(max=10).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_lora_step_is_the_peft_step_on_each_architecture(train, tmp_path, capsys, architecture):
    base = tiny.save(tmp_path / "base", architecture)
    start = train(model=base, lora={"rank": 4}, optimizer=PLAIN_SGD | {"lr": 0.1}).out / "model"
    keys = {"optimizer": PLAIN_SGD, "sampling": {"temperature": 1.3}, "micro_batch_tokens": 70, "seed": 1}
    result = train(model=base, lora={"start": start}, **keys)
    assert_step_matches(result, start, temperature=1.3)
    assert result.metrics[0]["sampler_gap"] < 1e-4
    assert all(weights.any() for weights in load_file(start / "adapter_model.safetensors").values())
    assert ("fast: shared prefixes" in capsys.readouterr().out) == (architecture in tiny.FAST)


@pytest.mark.parametrize(
    "config", [{"use_dora": True}, {"use_rslora": True}, {"target_modules": ["lm_head", "embed_tokens"]}]
)
def test_adapters_of_other_shapes_can_be_trained_further(train, llama, tmp_path, config):
    start = adapter(llama, tmp_path / "start", **config)
    assert_step_matches(train(model=start, optimizer=PLAIN_SGD), start)


@pytest.mark.parametrize(("bias", "layers"), [("all", {"q_proj", "k_proj", "v_proj"}), ("lora_only", {"v_proj"})])
def test_the_base_s_biases_can_be_trained_with_the_adapter(train, tmp_path, bias, layers):
    base = tiny.save(tmp_path / "base", "qwen2")
    lora = {"rank": 2, "targets": ["v_proj"], "bias": bias}
    result = train(model=base, lora=lora, optimizer=PLAIN_SGD, objective={"kl": 0.1})
    model = stock.load(base)
    stock.backward(model, tiny.lines(result.out / "rollouts.jsonl"))  # the adapter starts as the identity
    saved = load_file(result.out / "model/adapter_model.safetensors")
    biases = {name.replace(".base_layer", ""): value for name, value in saved.items() if name.endswith(".bias")}
    assert {name.split(".")[-2] for name in biases} == layers
    before = [model.get_parameter(name.removeprefix("base_model.model.")) for name in biases]
    step = stock.flat(before) - stock.flat(biases.values())
    assert stock.relative_error(step, stock.flat(each.grad for each in before)) < 1e-4
    with pytest.raises(InputError, match=r"lora\.reference must be start"):
        train(model=base, lora=lora | {"reference": "base"})


def test_the_settings_shape_the_adapter(train):
    result = train(lora={"rank": 2, "alpha": 5, "targets": ["v_proj", "1.mlp.up_proj"], "modules_to_save": ["norm"]})
    config = json.loads((result.out / "model/adapter_config.json").read_text())
    saved = load_file(result.out / "model/adapter_model.safetensors")
    assert (config["r"], config["lora_alpha"]) == (2, 5)
    assert {name.removeprefix("base_model.model.model.").split(".lora_")[0] for name in saved} == {
        *("layers.0.self_attn.v_proj", "layers.1.self_attn.v_proj", "layers.1.mlp.up_proj", "norm.weight")
    }
    assert isinstance(result.model, PeftModel)


def test_a_seed_gives_one_adapter_and_leaves_torchs_generator_alone(train):
    state = torch.get_rng_state()
    first, again, other = (stock.flat(train(lora=4, seed=seed).model.parameters()) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("interrupted", [False, True])
def test_sampling_leaves_the_base_weights_exactly_as_they_were(train, llama, tmp_path, stored, interrupted):
    base = stock.load(llama).to(stored)
    before = {parameter: parameter.detach().clone() for parameter in base.parameters()}
    model, calls = PeftModel.from_pretrained(base, adapter(llama, tmp_path / "start")), []

    def interrupt(*_):
        calls.append(1)
        if interrupted and len(calls) == 60:
            raise KeyboardInterrupt

    base.model.layers[1].register_forward_pre_hook(interrupt)
    keys = {"steps": 30, "prompts_per_step": 1, "group_size": 2, "sampling": {"max_tokens": 2}, "dtype": "bfloat16"}
    try:
        train(model=model, optimizer={"lr": 0}, **keys)
    except KeyboardInterrupt:
        assert interrupted
    assert (len(calls) == 60) == interrupted
    assert all(now.dtype == stored and torch.equal(now, then) for now, then in before.items())


@pytest.mark.parametrize("reference", ["start", "base", "other"])
def test_the_reference_is_the_starting_policy_unless_another_is_named(train, llama, tmp_path, reference):
    start, other = adapter(llama, tmp_path / "start"), adapter(llama, tmp_path / "other", 1, target_modules=["v_proj"])
    lora = {"start": start} | {"start": {}, "base": {"reference": "base"}, "other": {"reference": other}}[reference]
    result = train(lora=lora, objective={"kl": 0.5}, optimizer=PLAIN_SGD)
    against = stock.load({"start": start, "base": llama, "other": other}[reference])
    rollouts = assert_step_matches(result, start, kl=0.5, reference=against)
    assert result.metrics[0]["kl"] == pytest.approx(kl_between(stock.load(start), against, rollouts), abs=1e-5)
    assert (result.metrics[0]["kl"] < 1e-10) == (reference == "start")


def test_the_reference_of_an_adapter_copies_no_weight_of_the_base(train, monkeypatch):
    made, original = [], ReferenceSnapshot.__init__
    monkeypatch.setattr(ReferenceSnapshot, "__init__", lambda self, *args: made.append(self) or original(self, *args))
    result = train(lora=2, objective={"kl": 0.1}, steps=2, optimizer={"lr": 1e-2})
    names = {parameter: name for name, parameter in result.model.named_parameters()}
    assert all("lora_" in names[parameter] for parameter in made[0].values)
    assert result.metrics[0]["kl"] < 1e-10 < result.metrics[1]["kl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [({}, True), ({"modules_to_save": ["embed_tokens"]}, True), ({"targets": ["all-linear", "lm_head"]}, False)],
)
def test_adapter_and_merged_model_are_the_trained_one(train, covey, llama, lora, stays_tied):
    result = train(lora={"rank": 4} | lora, steps=15, optimizer={"lr": 1e-2})
    assert covey("export", result.out, "--out", "merged")[0] == 0
    script = (
        "import sys, torch, peft, transformers as t; ids = torch.tensor([eval(sys.argv[3])]);"
        "models = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]),"
        " t.AutoModelForCausalLM.from_pretrained(sys.argv[2]); t.AutoTokenizer.from_pretrained(sys.argv[2]);"
        "tied = models[1].lm_head.weight is models[1].model.embed_tokens.weight;"
        "torch.save((tied, [m(ids).logits[0, :-1].log_softmax(-1) for m in models]), 'seen.pt')"
    )
    subprocess.run([sys.executable, "-c", script, result.out / "model", "merged", str(TOKENS)], check=True)
    tied, seen = torch.load("seen.pt")
    for logprobs in seen:
        torch.testing.assert_close(logprobs, stock.distributions(result.model, TOKENS), atol=1e-4, rtol=0)
        assert (logprobs - stock.distributions(stock.load(llama), TOKENS)).abs().mean() > 0.3
    assert tied == stays_tied


def test_eval_uses_a_runs_adapter(covey):
    covey("train", "run.yaml", "--lora.rank", 2, "--eval-data", "rows.jsonl", "--optimizer.lr", 0.05, "--out", "o")
    last = tiny.lines(covey.folder / "o/metrics.jsonl")[-1]
    assert json.loads(covey("eval", "o")[1])["eval_entropy"] == pytest.approx(last["eval_entropy"], abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_adapter_learns_on_a_quantised_base_and_exports(train, covey, tmp_path, architecture):
    base = tiny.save(tmp_path / "base", architecture, hidden_size=64, intermediate_size=128, initializer_range=0.08)
    result = train(model=base, quantize="nf4", lora=4, steps=15, optimizer={"lr": 1e-2})
    codes = [parameter for parameter in result.model.parameters() if parameter.dtype == torch.uint8]
    assert sum(map(stored_bytes, codes)) == sum(2 * each.numel() for each in codes) * (1 / 2 + 4 / 64) > 0
    assert result.metrics[-1]["reward"] > result.metrics[0]["reward"] + 0.2
    assert max(line["sampler_gap"] for line in result.metrics) < 1e-4
    assert covey("export", shutil.copytree(result.out / "model", tmp_path / "copy"), "--out", "merged")[0] == 0
    merged = stock.distributions(stock.load("merged"), TOKENS)
    torch.testing.assert_close(merged, stock.distributions(result.model, TOKENS), atol=1e-3, rtol=0)


def test_adamw_8bit_follows_adamw(train, tmp_path):
    base = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=128)  # smaller tensors stay in 32 bits
    start = stock.flat(stock.load(base).parameters())
    runs = [train(model=base, steps=3, optimizer={"name": name, "lr": 1e-5}) for name in ("adamw_8bit", "adamw")]
    assert 1e-4 < stock.relative_error(*(stock.flat(run.model.parameters()) - start for run in runs)) < 0.1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantize": "nf4"}, "only an adapter on them"),
        ({"lora": {"start": "/no/such"}}, "has no adapter_config.json"),
        ({"lora": {"r": 4}}, "Did you mean 'lora.rank'"),
        ({"lora": {"reference": "base"}, "objective": {"kl": 1, "reference_sync": 2}}, "must be start"),
        ({"vision": {"train": True}}, "reads only text"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(train, no_weights, keys, message):
    with pytest.raises(InputError, match=message):
        train(**keys)


def test_an_adapter_that_does_not_fit_is_refused(train, llama, tmp_path):
    start = adapter(llama, tmp_path / "start")
    with pytest.raises(InputError, match=r"lora\.rank is fixed by the adapter"):
        train(model=start, lora=8)
    with pytest.raises(InputError, match=r"no module 'q_prj' to train\. Did you mean 'q_proj'"):
        train(lora={"targets": ["q_prj"]})
    file = f"{start}/adapter_model.safetensors"
    save_file({name: value for name, value in load_file(file).items() if "layers.1" not in name}, file)
    for lora in ({"start": start}, {"reference": start}):
        with pytest.raises(InputError, match=r"layers\.1"):
            train(lora=lora)


def test_export_converts_the_dtype_and_overwrites_nothing(train, covey):
    out = train().out
    assert covey("export", out, "--out", "half", "--dtype", "bfloat16")[0] == 0
    assert {value.dtype for value in load_file("half/model.safetensors").values()} == {torch.bfloat16}
    assert covey("export", out, "--out", "half") == (2, "error: --out: half already exists. Name a new folder.\n")
    assert "There is no folder" in covey("export", "nowhere", "--out", "x")[1]


def test_an_adapter_is_exported_only_onto_the_base_it_was_trained_on(train, covey, llama, tmp_path):
    other = tiny.save(tmp_path / "other", seed=1)
    moved = train(model=other, lora={"start": adapter(llama, tmp_path / "start")})
    in_memory = train(model=moved.model.merge_and_unload(), lora=2)
    assert "trained on other weights" in covey("export", in_memory.out, "--out", "wrong")[1]
    shutil.move(other, tmp_path / "elsewhere")
    assert covey("export", moved.out, "--out", "right", "--base", "elsewhere")[0] == 0
    in_memory.model.unload()
    torch.testing.assert_close(*(stock.distributions(m, TOKENS) for m in (stock.load("right"), moved.model)))


def test_a_model_that_holds_an_earlier_runs_adapter_is_refused(train, llama):
    train(model=(model := stock.load(llama)), lora=2)
    with pytest.raises(InputError, match="holds an adapter's layers"):
        train(model=model)


@pytest.mark.parametrize("layers", [1, 3])
def test_an_adapter_for_another_depth_is_refused(train, llama, tmp_path, layers):
    with pytest.raises(InputError, match="Was it made for this model"):
        train(
            model=tiny.save(tmp_path / "base", num_hidden_layers=layers), lora={"start": adapter(llama, tmp_path / "a")}
        )


@pytest.mark.parametrize("targets", [["lm_head"], ["experts.gate_up_proj", "experts.down_proj", "q_proj"]])
def test_the_head_alone_and_stacked_experts_take_adapters(train, tmp_path, targets):
    base = tiny.save(tmp_path / "base", "mixtral")
    start = train(model=base, lora={"rank": 2, "targets": targets}, optimizer=PLAIN_SGD).out / "model"
    assert any(targets[0].split(".")[0] in name for name in load_file(start / "adapter_model.safetensors"))
    assert_step_matches(train(model=start, optimizer=PLAIN_SGD, seed=1), start)
