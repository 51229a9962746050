"""Sampling from servers, against a stand-in for vLLM."""

import json
import subprocess
import sys
import time
from importlib import metadata
from itertools import count

import pytest
import torch

from covey import InputError
from covey.config.plan import Plan
from covey.engines.vllm import launch, weight_transfer
from covey.engines.vllm.server import Server, ServerEngine
from covey.model.adapters import Lora
from covey.model.loading import ModelSpec
from covey.model.weights import Weights, WeightsConfig
from tests.helpers import projects, stock, stock_losses, tiny
from tests.helpers.clock import Clock
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.samplers import LARGE_SGD, assert_samples_from_new_weights, assert_stops_at_any_of_six_strings
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches


@pytest.fixture
def server(llama):
    started = []
    yield lambda folder=llama, **keys: started.append(FakeVllm(folder, **keys)) or started[-1]
    for each in started:
        each.stop()


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("lora", "sync"), [(None, "auto"), (4, "auto"), (4, "files")])
def test_a_server_samples_from_the_new_weights(train, llama, server, lora, sync, lag):
    engine = {"url": (running := server()).url, "sync": sync}
    result = assert_samples_from_new_weights(train, llama, engine=engine, lora=lora, lag=lag)
    assert [line["lag"] for line in result.metrics[1:]] == [0, lag, lag][: 2 + lag]
    assert (running.asked[-1]["model"] != "base") == (lora is not None and sync == "auto")
    assert list(running.models) == ["base"]
    assert not list(result.out.glob(".covey-*"))


@pytest.mark.parametrize(("mode", "temperature"), [("raw_logprobs", 1.0), ("processed_logprobs", 0.7)])
def test_an_sgd_step_through_a_server_is_the_stock_step(train, llama, server, mode, temperature):
    result = train(engine=server(mode=mode).url, optimizer=PLAIN_SGD, sampling={"temperature": temperature})
    assert_step_matches(result, llama, temperature=temperature)
    assert max(result.metrics[0][name] for name in ("sampler_gap", "sync_gap")) < 1e-5


@pytest.mark.parametrize(("mode", "top_k"), [("raw_logprobs", None), ("processed_logprobs", 3)])
def test_log_probs_that_break_the_rule_are_not_used(train, llama, server, mode, top_k, capsys):
    keys = {"engine": server(mode=mode).url, "sampling": {"temperature": 0.7, "top_k": top_k}}
    result = train(**keys, optimizer=PLAIN_SGD)
    rollouts = assert_step_matches(result, llama, temperature=0.7)
    assert rollouts[0]["sequences"][0]["logprobs"][-1] is None
    assert "sampler_gap" not in result.metrics[0]
    assert "come from the trainer" in capsys.readouterr().out
    for needing in (
        {"lag": 1},
        {"objective": {"correction": "token_mask"}},
        {"objective": {"old_logprobs": "sampler"}},
    ):
        with pytest.raises(InputError, match="needs the sampler's log-probs"):
            train(**keys, **needing)


@pytest.mark.parametrize("keys", [{}, {"lag": 1}, {"sampling": {"temperature": 0.7}}])
def test_a_stale_sampler_stops_the_run_and_loses_nothing(train, server, monkeypatch, tmp_path, keys):
    keys = keys | {
        "engine": server().url,
        "steps": 3,
        "optimizer": LARGE_SGD,
        "keep_checkpoints": 1,
        "out": tmp_path / "o",
    }
    with monkeypatch.context() as patch:
        patch.setattr(weight_transfer.FileSync, "transfer", lambda *_: None)
        with pytest.raises(InputError, match="stale or is another model: after step 1,"):
            train(**keys)
    assert [path.name for path in (tmp_path / "o/checkpoints").iterdir()] == ["step-000001"]
    assert [line["step"] for line in train(**keys).metrics] == [1, 2, 3]


def test_the_batch_s_own_gap_stops_a_run_before_its_update(train, llama, server):
    calls, model = count(), stock.load(llama)

    def spoil_after_the_sync_check(path):
        if path == "/v1/completions" and next(calls) == 1:
            running.models["base"] = tiny.model(seed=1)

    running = server(before=spoil_after_the_sync_check)
    with pytest.raises(InputError, match="sampler_gap is"):
        train(model=model, tokenizer=tiny.tokenizer(), engine=running.url, optimizer=LARGE_SGD)
    assert torch.equal(stock.flat(model.parameters()), stock.flat(stock.load(llama).parameters()))


def test_groups_stay_whole_and_are_shared_out_evenly(train, server):
    servers = [server(), server()]
    result = train(engine=[each.url for each in servers], prompts_per_step=6)
    assert [[body["n"] for body in each.asked] for each in servers] == [[8, 4, 4, 4]] * 2  # the sync check comes first
    alone = train(engine=server().url, prompts_per_step=6)
    assert (result.out / "rollouts.jsonl").read_text() == (alone.out / "rollouts.jsonl").read_text()


def test_one_stale_server_among_several_is_found(train, server):
    stale = server(before=lambda path: 200 if path == "/collective_rpc" else None)
    with pytest.raises(InputError, match="stale"):
        train(engine=[server().url, stale.url], steps=2, optimizer=LARGE_SGD)


def test_weights_go_in_buckets(train, server, tmp_path):
    start = tiny.save(tmp_path / "wide", intermediate_size=4096)
    train(model=start, engine={"url": (running := server(start)).url, "bucket_mb": 1})
    assert len(running.sent) > 2
    assert max(running.sent) < 1.01 * 2**20


def test_weights_pass_through_the_sync_folder(train, server, tmp_path):
    seen = []
    running = server(before=lambda path: seen.extend(tmp_path.rglob("*.safetensors")) if "rpc" in path else None)
    train(engine={"url": running.url, "sync_folder": tmp_path / "exchange"})
    assert {file.relative_to(tmp_path).parts[0] for file in seen} == {"exchange"}


def test_max_gap_is_the_limit(train, server):
    stale = server(before=lambda path: 200 if path == "/collective_rpc" else None)
    assert train(engine={"url": stale.url, "max_gap": 100}, steps=2, optimizer=LARGE_SGD).metrics[1]["sync_gap"] > 0.1
    with pytest.raises(InputError, match="over the limit of 1e-12"):
        train(engine={"url": server().url, "max_gap": 1e-12})


def test_a_passing_failure_is_retried_and_a_lasting_one_is_named(train, server, monkeypatch):
    Clock(monkeypatch)
    statuses = iter([503])
    train(engine=server(before=lambda path: next(statuses, None) if path == "/v1/completions" else None).url)
    broken = server(before=lambda path: 500 if path == "/v1/completions" else None)
    with pytest.raises(InputError, match=f"{broken.url} failed after 2 tries: .*it broke"):
        train(engine={"url": broken.url, "retries": 1})
    slow = server(before=lambda path: time.sleep(3) if path == "/v1/completions" else None)
    with pytest.raises(InputError, match="no answer within 1 s"):
        train(engine={"url": slow.url, "timeout": 1})


@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_dies_ends_the_run_with_a_checkpoint(train, server, tmp_path, lag):
    running, loads = server(), count()
    running.before = lambda path: running.stop() if path == "/resume" and next(loads) == 2 else None
    with pytest.raises(InputError, match=f"server at {running.url} failed"):
        train(engine={"url": running.url, "retries": 0}, steps=5, lag=lag, keep_checkpoints=1, out=tmp_path / "o")
    assert (tmp_path / "o/checkpoints/step-000002").exists()


def test_a_server_that_was_restarted_is_noticed(train, server):
    running, calls = server(), count()
    running.before = lambda path: running.restart() if path == "/v1/completions" and next(calls) == 2 else None
    with pytest.raises(InputError, match="was restarted"):
        train(engine=running.url)


def test_a_server_is_checked_before_the_weights_load(train, server, tmp_path, no_weights):
    gone = server()
    gone.stop()
    cases = {
        "no server answered": gone,
        "is not vLLM": server(before=lambda path: 404),
        "0.32 to 0.35, and the server .* runs 0.11.0": server(version="0.11.0"),
        "VLLM_SERVER_DEV_MODE": server(before=lambda path: 404 if "server_info" in path else None),
        "VLLM_API_KEY": server(before=lambda path: 401 if "v1" in path else None),
        "num_hidden_layers is 3": server(tiny.save(tmp_path / "other", num_hidden_layers=3)),
        "max_model_len of 20": server(context=20),
        "raw_logits in place": server(mode="raw_logits"),
    }
    for words, running in cases.items():
        with pytest.raises(InputError, match=words):
            train(engine={"url": running.url, "start_timeout": 0.2})


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("vlm", "Did you mean 'vllm'"),
        ("ftp://127.0.0.1", "not a server's address"),
        (["127.0.0.1:1", "http://127.0.0.1:1/v1"], "each server once"),
        ({"url": "127.0.0.1:1", "sleep": 1}, "Unknown key 'engine.sleep'"),
        ({"url": "127.0.0.1:1", "sync": "adapter"}, "trains none"),
        ({"use": "vllm", "logprobs_mode": "raw_logits"}, "covey sets"),
        ({"use": "vllm", "sleep": 3}, "engine.sleep"),
    ],
)
def test_bad_settings_are_refused(train, no_weights, engine, words):
    with pytest.raises(InputError, match=words):
        train(engine=engine)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_share_a_server(tmp_path, llama, server, parallel):
    keys = {"engine": server().url, "lag": 1, "steps": 3, "optimizer": LARGE_SGD, "objective": {"kl": 0.1}}
    file = projects.project(tmp_path, llama, **keys, parallel=parallel, reward_workers=0)
    projects.succeed(projects.train(file, "--out", tmp_path / "two", ranks=2))
    projects.succeed(projects.train(file, "--out", tmp_path / "one"))
    one, two = (stock.flat(stock.load(tmp_path / name / "model").parameters()) for name in ("one", "two"))
    start = stock.flat(stock.load(llama).parameters())
    assert stock.relative_error(two - start, one - start) < 1e-3


@pytest.mark.slow
def test_another_release_of_vllm_matters_only_to_runs_that_ask_for_it(tmp_path, llama):
    (tmp_path / "vllm.py").write_text("raise RuntimeError('built for another torch')")
    (tmp_path / "vllm-0.9.1.dist-info").mkdir()
    (tmp_path / "vllm-0.9.1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.9.1\n")
    command = [sys.executable, "-m", "covey", "train", projects.project(tmp_path, llama, steps=1)]
    refused = subprocess.run([*command, "--engine", "vllm"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2
    assert refused.stderr.startswith("error: engine: vllm needs vLLM 0.32 to 0.35, and 0.9.1 is installed.")
    subprocess.run(command, cwd=tmp_path, check=True)


def test_without_vllm_the_error_says_how_to_install_it(train, monkeypatch, no_weights):
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution(f"no-{name}"))
    with pytest.raises(InputError, match=r"none is installed\. Install one with: pip install"):
        train(engine="vllm")


def test_options_become_flags():
    options = {"enforce_eager": True, "enable_prefix_caching": False, "limit_mm_per_prompt": {"image": 2}, "seed": None}
    flags = ["--enforce-eager", "--no-enable-prefix-caching", f"--limit-mm-per-prompt={json.dumps({'image': 2})}"]
    assert launch.build_command("m", options)[-3:] == flags


@pytest.mark.parametrize(
    ("architecture", "lora", "quantize"),
    [
        ("qwen3_moe", None, None),
        ("mixtral", Lora(4, targets=("q_proj", "experts.gate_up_proj", "experts.down_proj")), None),
        ("deepseek_v3", Lora(4), None),
        ("gpt2", Lora(4), None),
        ("qwen2", Lora(4, modules_to_save=("norm",), targets=("embed_tokens", "v_proj")), None),
        ("llama", Lora(4), "nf4"),
    ],
)
def test_the_exported_weights_are_a_checkpoint_of_the_policy(tmp_path, architecture, lora, quantize):
    from safetensors.torch import load_file, save_file

    start = tiny.save(tmp_path / "start", architecture, tie_word_embeddings=False)
    weights = Weights(ModelSpec.resolve(start), WeightsConfig(tiny.CPU, torch.float32, lora, quantize))
    with torch.no_grad():
        for parameter in weights.trained:
            parameter.add_(torch.randn_like(parameter) * 0.05)
    tokens = list(range(4, 20))
    want = stock.distributions(weights.model, tokens)
    exported = {
        name: tensor.contiguous().clone() for name, tensor in weight_transfer.export_weights(weights, torch.float32)
    }
    assert exported.keys() == load_file(tmp_path / "start/model.safetensors").keys()
    save_file(exported, tmp_path / "start/model.safetensors")
    torch.testing.assert_close(
        stock.distributions(stock.load(start), tokens), want, atol=2e-2 if quantize else 1e-4, rtol=0
    )
    assert torch.equal(stock.distributions(weights.model, tokens), want)


def test_weights_are_exported_one_layer_at_a_time(tmp_path, monkeypatch):
    start, layers = tiny.save(tmp_path / "start", num_hidden_layers=23), []

    def convert(_, tensors):
        layers.append({name.split(".")[2] for name in tensors if ".layers." in name})
        return tensors

    monkeypatch.setattr(weight_transfer, "revert_weight_conversion", convert)
    list(
        weight_transfer.export_weights(
            Weights(ModelSpec.resolve(start), WeightsConfig(tiny.CPU, torch.float32)), torch.float32
        )
    )
    assert list(filter(None, layers)) == [{str(index)} for index in range(23)]


def test_entropies_are_logged_on_request_though_a_server_gives_none(train, llama, server):
    result = train(engine=server().url, objective={"log_entropy": True})
    line = tiny.lines(result.out / "rollouts.jsonl")[0]
    rows, _ = stock_losses.sampled(stock.load(llama), line["sequences"][0], 1)
    assert line["extras"]["entropy"] == pytest.approx(-(rows.exp() * rows).sum(1).mean().item(), rel=1e-4)
    assert result.metrics[0]["entropy/min"] <= line["extras"]["entropy"] <= result.metrics[0]["entropy/max"]


def test_offload_is_in_force_while_an_engine_starts_and_until_it_sleeps(train, llama, server, monkeypatch):
    """On a CPU, a tensor that was moved to the host shows only in its new address."""
    model, events = stock.load(llama), []
    before = {parameter: parameter.data for parameter in model.parameters()}

    def note(event):
        events.append((event, all(now.data_ptr() != then.data_ptr() for now, then in before.items())))

    start = Server.start
    monkeypatch.setattr(Plan, "offloads", True)
    monkeypatch.setattr(Server, "start", lambda *arguments: note("start") or start(*arguments))
    monkeypatch.setattr(ServerEngine, "sleep", lambda _: note("sleep"))
    monkeypatch.setattr(ServerEngine, "describe", lambda _: note("started") or "")
    train(model=model, tokenizer=tiny.tokenizer(), engine=server().url)
    assert events[:2] == [("start", True), ("sleep", True)]
    assert events[2][0] == "started"


def test_more_than_four_stop_strings_all_act(train, server):
    assert_stops_at_any_of_six_strings(train, server().url)


@pytest.mark.parametrize(
    ("architecture", "targets", "is_sent_alone"),
    [
        ("qwen3", [], True),
        ("gpt2", [], False),
        ("falcon", [], False),
        ("bloom", [], False),
        ("deepseek_v3", [], False),
        ("llama", ["lm_head", "q_proj"], False),
    ],
)
def test_an_adapter_is_merged_unless_vllm_applies_it(train, server, tmp_path, architecture, targets, is_sent_alone):
    dense = {"first_k_dense_replace": 2} if architecture == "deepseek_v3" else {}
    running = server(start := tiny.save(tmp_path / "start", architecture, tie_word_embeddings=False, **dense))
    train(model=start, engine=running.url, lora={"rank": 2, "targets": targets}, prompts_per_step=1)
    assert (running.asked[-1]["model"] != "base") == is_sent_alone


def test_an_adapter_on_latent_attention_cannot_be_sent_alone(train, server, tmp_path):
    running = server(start := tiny.save(tmp_path / "start", "deepseek_v3"))
    with pytest.raises(InputError, match="kv_b_proj"):
        train(model=start, engine={"url": running.url, "sync": "adapter"}, lora=2)


@pytest.mark.parametrize("cause", ["an earlier run", "another checkpoint"])
def test_an_adapter_is_not_put_on_a_base_that_differs_slightly(train, llama, server, cause):
    running = server()
    nudged = train(engine=running.url, steps=2, optimizer={"lr": 1e-3}, prompts_per_step=1)
    if cause == "another checkpoint":
        running = server(nudged.out / "model")
    assert train(engine=running.url, lora=2, prompts_per_step=1).metrics[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize("temperature", [0.001, 2.5])
def test_a_temperature_that_vllm_would_not_keep_is_refused(train, server, no_weights, temperature):
    with pytest.raises(InputError, match=r"vLLM takes only 0, or 0\.01 to 2"):
        train(engine=server().url, sampling={"temperature": temperature})


def test_a_server_whose_key_leaves_its_weights_open_is_pointed_out(train, server, monkeypatch, capsys):
    (running := server()).key = "sesame"
    monkeypatch.setenv("VLLM_API_KEY", "sesame\n")
    train(engine=running.url, prompts_per_step=1)
    assert "anyone who can reach it can change its weights" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("key", "login"), [("open\nsesame", ""), ("", "me:sesame@")])
def test_an_error_shows_no_key_or_password(train, server, no_weights, monkeypatch, key, login):
    monkeypatch.setenv("VLLM_API_KEY", key)
    url = server(version="0.11.0").url.replace("//", f"//{login}")
    with pytest.raises(InputError, match="VLLM_API_KEY holds" if key else r"runs 0\.11") as raised:
        train(engine={"url": url, "start_timeout": 0.2})
    assert "sesame" not in str(raised.value)
