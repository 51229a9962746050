"""Compares runs on several processes with the same runs on one, and checks how they end."""

import json
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch

import covey
from covey.parallel.ranks import Ranks
from tests.helpers import projects, stock, tiny, vision_models
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

SGD = {"name": "sgd", "lr": 0.3, "max_grad_norm": 0.5}
CASES = {
    "kl": {"optimizer": SGD, "objective": {"kl": 0.1, "reference_sync": 1}, "micro_batch_tokens": 50, "passes": 2},
    "idle rank": {"optimizer": SGD, "prompts_per_step": 1, "eval_data": "rows.jsonl", "gradient_checkpointing": True},
    "lora": {"optimizer": SGD, "lora": {"rank": 2, "reference": "base"}, "recipe": "grpo", "prompts_per_step": 5},
    "whole batch": {
        "optimizer": SGD,
        "recipe": "dapo",
        "objective": {"top_entropy": 0.5, "advantage": {"scale": "batch"}},
    },
    "adamw": {"optimizer": {"lr": 1e-2, "eps": 1e-2}, "objective": {"kl": 0.1}, "steps": 4, "save_every": 2},
    "partial": {
        "optimizer": SGD,
        "steps": 5,
        "lag": 2,
        "partial_rollouts": 2,
        "select": "adaptive",
        "prompts_per_step": 2,
        "sampling": {"max_tokens": 24, "stop": ["b", "d"]},
    },
}
# One start-up serves every case.
SCRIPT = "import covey, json, sys\nfor file, keys in json.loads(sys.argv[1]): covey.train(file, **keys)"


def run_all(jobs, ranks):
    return projects.succeed(projects.start(["-c", SCRIPT, json.dumps(jobs, default=str)], ranks))


@pytest.fixture(scope="module")
def single_process(tmp_path_factory, llama):
    """Each case's run file, with the one-process run in `out` beside it."""
    files = {name: projects.project(tmp_path_factory.mktemp("case"), llama, **keys) for name, keys in CASES.items()}
    for file in files.values():
        covey.train(file)
    return files


def assert_same_update(out, single, llama):
    start = stock.load(llama).state_dict()
    ours, theirs = (
        stock.flat(w - start.get(name, 0) for name, w in projects.weights(o).items() if "lora_A" not in name)
        for o in (out, single)
    )
    assert stock.relative_error(ours, theirs) < 1e-4
    has_eval = (single / "eval_rollouts.jsonl").exists()
    for name in ["rollouts.jsonl", "eval_rollouts.jsonl"] if has_eval else ["rollouts.jsonl"]:
        got, want = ([(r["step"], r["group"], r["completion"]) for r in tiny.lines(o / name)] for o in (out, single))
        assert got == want
    for got, want in zip(tiny.lines(out / "metrics.jsonl"), tiny.lines(single / "metrics.jsonl"), strict=True):
        assert projects.untimed(got) == pytest.approx(projects.untimed(want), rel=1e-4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_gives_the_same_run(single_process, llama, tmp_path, ranks):
    jobs = [
        (file, {"parallel": kind, "out": file.parent / f"{kind}{ranks}"})
        for file in single_process.values()
        for kind in ("ddp", "fsdp")
    ]
    output = run_all(jobs, ranks)
    assert output.count(f"{ranks} processes (fsdp)") == len(CASES)
    for file, keys in jobs:
        assert_same_update(keys["out"], file.parent / "out", llama)


def run_split(tmp_path, cases, ranks):
    """Makes one SGD step for each architecture and settings, with every micro-batch split over two ranks."""
    jobs = []
    for number, (architecture, keys) in enumerate(cases):
        start = tiny.save(tmp_path / f"start{number}", architecture)
        keys = {"steps": 1, "optimizer": PLAIN_SGD, "context_parallel": 2, "reward_workers": 0} | keys
        jobs.append((projects.project(tmp_path / f"case{number}", start, **keys), {}))
    assert " ".join(run_all(jobs, ranks).split()).count("2 to each micro-batch") == len(cases)
    for number, (file, _) in enumerate(jobs):
        result = SimpleNamespace(out=file.parent / "out", metrics=tiny.lines(file.parent / "out/metrics.jsonl"))
        assert_step_matches(result, tmp_path / f"start{number}")


def test_a_step_with_sequences_split_over_two_ranks_is_the_stock_step(tmp_path):
    cases = [
        ("llama", {"micro_batch_tokens": 1}),  # one sequence at a time
        ("qwen3_5_moe_text", {"parallel": "fsdp", "gradient_checkpointing": True}),
    ]
    run_split(tmp_path, cases, ranks=2)


@pytest.mark.slow
def test_groups_of_ranks_split_their_own_sequences(tmp_path):
    cases = [
        ("gpt_oss", {"router_replay": True, "micro_batch_tokens": 40}),
        ("llama", {"parallel": "fsdp", "prompts_per_step": 1}),  # one group has no work
        ("bamba", {}),
    ]
    run_split(tmp_path, cases, ranks=4)


@pytest.mark.slow
def test_a_split_sequence_whose_image_alone_has_a_gradient_at_first(tmp_path):
    (folder := tmp_path / "case").mkdir()
    vision_models.picture(0).save(folder / "a.png")
    (folder / "pictures.jsonl").write_text(json.dumps({"question": "what is it " * 9, "image": "a.png"}))
    keys = {"data": "pictures.jsonl", "vision": {"train": True}, "lora": {"rank": 2, "targets": ["v_proj", "qkv"]}}
    keys |= {"prompts_per_step": 1, "optimizer": SGD, "rewards": ["tests.helpers.tiny:ids"], "reward_workers": 0}
    file = projects.project(folder, start := vision_models.save(tmp_path, "qwen2_vl"), **keys)
    covey.train(file)
    run_all([(file, {"context_parallel": 2, "out": folder / "split"})], ranks=2)
    assert_same_update(folder / "split", folder / "out", start)


def test_context_parallelism_needs_its_processes_and_the_fast_path(train, no_weights):
    with pytest.raises(covey.InputError, match="must be a multiple of that, not 1"):
        train(context_parallel=2)
    with pytest.raises(covey.InputError, match="context_parallel needs the fast path"):
        train(context_parallel=2, fast_path=False)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_ranks(single_process, llama, tmp_path):
    file, out = single_process["adamw"], tmp_path / "out"
    covey.train(file, out=out, steps=1)
    run_all([(file, {"out": out, "steps": 2, "parallel": "fsdp"})], 3)
    run_all([(file, {"out": out, "steps": 3, "parallel": "fsdp"})], 2)
    covey.train(file, out=out)
    assert_same_update(out, file.parent / "out", llama)


@pytest.mark.slow
def test_under_torchrun_a_metric_of_one_rank_is_logged(tmp_path, llama):
    rewards = ["rewards.py:vowels", "rewards.py:logs_on_one_rank"]
    file = projects.project(tmp_path, llama, rewards=rewards, out=None, dtype="bfloat16", parallel="fsdp")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    projects.succeed(projects.start([*torchrun, "-m", "covey", "train", file], cwd=tmp_path))
    (out,) = (tmp_path / "runs").iterdir()
    assert [(line["only_here"], line["sampler_gap"] < 0.05) for line in tiny.lines(out / "metrics.jsonl")] == [
        (7, True)
    ] * 2
    assert stock.load(out / "model").dtype == torch.float32


@pytest.mark.slow
def test_when_one_rank_fails_all_end_and_show_why(tmp_path, llama):
    file = projects.project(tmp_path, llama, rewards=["rewards.py:fails_on_one_rank"])
    assert all(
        code == 1 and "the first cause" in output for code, output in projects.ended(projects.train(file, ranks=2))
    )
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-000001"]


@pytest.mark.slow
def test_a_callback_that_raises_on_the_first_rank_makes_all_save(tmp_path, llama, monkeypatch):
    monkeypatch.setenv("STUMBLE_AT", "2")
    file = projects.project(tmp_path, llama, steps=3, callbacks=["rewards.py:stumbles"], parallel="fsdp")
    assert all("the callback's cause" in output for _, output in projects.ended(projects.train(file, ranks=2)))
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-000002"]


def start_long_run(tmp_path, llama):
    processes = projects.train(projects.project(tmp_path, llama, steps=10_000), ranks=2)
    projects.wait_until(lambda: projects.steps_logged(tmp_path / "out") > 1, processes)
    return processes


@pytest.mark.slow
def test_a_signal_to_one_rank_makes_all_save_and_exit(tmp_path, llama):
    processes = start_long_run(tmp_path, llama)
    processes[1].terminate()
    assert [code for code, _ in projects.ended(processes, 60)] == [143, 143]
    assert (tmp_path / f"out/checkpoints/step-{projects.steps_logged(tmp_path / 'out'):06d}").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "kind", "cause"),
    [(1, signal.SIGKILL, "was killed"), (0, signal.SIGKILL, "first machine"), (1, signal.SIGSTOP, "not answered")],
)
def test_when_one_rank_dies_or_freezes_the_other_ends_within_a_minute(tmp_path, llama, rank, kind, cause):
    processes = start_long_run(tmp_path, llama)
    processes[rank].send_signal(kind)
    try:
        ((code, output),) = projects.ended([processes[1 - rank]], 60)
    finally:
        processes[rank].kill()
    assert code == 1
    assert cause in output


def test_work_is_partitioned_by_cost():
    costs = [9, 1, 1, 4, 5, 1, 6]
    shares = [Ranks(rank, 3).partition(costs) for rank in range(3)]
    assert sorted(index for share in shares for index in share) == list(range(7))
    assert [sum(costs[index] for index in share) for share in shares] == [9, 9, 9]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="making network namespaces needs root and `ip`")
def test_a_run_on_two_hosts_is_the_same_run(single_process, llama, tmp_path):
    hosts, file = [f"covey{os.getpid()}{side}" for side in "ab"], single_process["kl"]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    try:
        for host in hosts:
            ip(f"netns add {host}")
        ip(f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for number, host in enumerate(hosts, 1):
            for words in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {host} {words}")
        torchrun = "-m torch.distributed.run --nnodes 2 --master-addr 10.77.0.1 --master-port 29500 --node-rank".split()
        train = ["-m", "covey", "train", file, "--parallel", "fsdp", "--out", tmp_path / "out"]
        inside = [["ip", "netns", "exec", host, "env", "GLOO_SOCKET_IFNAME=wire"] for host in hosts]
        projects.succeed([projects.start([*torchrun, rank, *train], prefixes=[inside[rank]])[0] for rank in (0, 1)])
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], check=False)
    assert_same_update(tmp_path / "out", file.parent / "out", llama)
