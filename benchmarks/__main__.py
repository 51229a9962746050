"""Times a training step under covey and under its peers, one after the other."""

import argparse
import os
import time
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.measure import measure, processor, wait
from benchmarks.workloads import GSM8K, WORKLOADS
from covey.kernels.linear import matmul
from covey.model.hardware import choose_device, choose_dtype

ON_CPU = ["math", "fewshot", "ragged", "lora"]
AGAINST_VLLM = ["math", "fewshot"]


def parse_arguments(on_gpu: bool) -> argparse.Namespace:
    """Parses the command line, whose defaults depend on the hardware and on what is installed."""
    samplers = ["generate", "continuous", *(["vllm"] if on_gpu and find_spec("vllm") else [])]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["gpu"] if on_gpu else ON_CPU)
    parser.add_argument(
        "--steps", type=int, choices=range(2, 100), default=2, metavar="N", help="the first is not timed"
    )
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument(
        "--trl",
        nargs="*",
        choices=samplers,
        default=samplers if find_spec("trl") else [],
        help="samplers; the best counts",
    )
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter with vLLM's CPU build, to compare sampling")
    parser.add_argument("--picture", type=Path, help="where to save a chart")
    return parser.parse_args()


def matrix_rate(device: torch.device, dtype: str) -> float:
    """Measures operations a second in large products, under the faster of torch's routine and covey's."""
    size, best = 8192 if device.type == "cuda" else 1536, float("inf")
    left, right = torch.randn(2, size, size, device=device).to(getattr(torch, dtype))
    for multiply in [torch.mm, matmul] * 12:
        started = time.perf_counter()
        multiply(left, right)
        wait()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def measure_peers(given: tuple[str, str, int], samplers: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each peer's name and figures for a workload, dtype and number of steps. TRL's are its best."""
    if WORKLOADS[given[0]].random_qwen:
        yield "generate, padded update", measure("with_generate", *given)
    elif not samplers:
        yield "none", dict.fromkeys(["step", "memory", "length"], float("nan"))
    if tried := {f"TRL, {sampler}": measure("with_trl", *given, sampler) for sampler in samplers}:
        fastest = min(tried, key=lambda sampler: tried[sampler]["step"])
        yield fastest, tried[fastest] | {"memory": min(figures["memory"] for figures in tried.values())}


def main() -> None:
    device = choose_device("auto")
    options = parse_arguments(device.type == "cuda")
    dtype = str(choose_dtype(options.dtype, device)).removeprefix("torch.")
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    if os.environ.get("HF_HUB_OFFLINE"):  # on CUDA, transformers would fail to fetch its kernels
        os.environ.setdefault("USE_HUB_KERNELS", "0")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else processor()
    print(f"{hardware}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, {dtype}")
    print(", ".join(f"{name} {version(name)}" for name in ("covey", "trl", "torch", "transformers") if find_spec(name)))
    print("GSM8K prompts" if GSM8K.exists() else "generated prompts", end="\n\n")
    print("| Workload | Peer | Its time | covey (sample + update) | Speed | Of limit | Its memory | covey | Lengths |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    compared = {}
    for name in options.workloads:
        given, rate = (name, dtype, options.steps), matrix_rate(device, dtype)
        ours = measure("with_covey", *given)
        limit = f"{ours['operations'] / rate / ours['step']:.0%} at {rate / 1e9:,.0f} GFLOP/s"
        if options.vllm and name in AGAINST_VLLM:
            modes = {
                mode: measure("with_vllm", *given, mode, python=options.vllm)["sample"]
                for mode in ("eager", "compiled")
            }
            best = min(modes, key=modes.get)
            print(
                f"| `{name}`, sampling alone | vLLM, {best} | {modes[best]:.1f} s | {ours['sample']:.1f} s "
                f"| {modes[best] / ours['sample']:.1f}x | | | | |",
                flush=True,
            )
        for peer, theirs in measure_peers(given, options.trl):
            compared[name] = ours, theirs
            print(
                f"| `{name}` | {peer} | {theirs['step']:.1f} s "
                f"| {ours['step']:.1f} s ({ours['sample']:.1f} + {ours['update']:.1f}) "
                f"| {theirs['step'] / ours['step']:.1f}x | {limit} | {theirs['memory']:.1f} GB "
                f"| {ours['memory']:.1f} GB ({ours['memory'] / theirs['memory']:.0%}; estimated {ours['estimate']}) "
                f"| {theirs['length']:.0f}, {ours['length']:.0f} |",
                flush=True,
            )
    if options.picture:
        from benchmarks.chart import draw

        draw(compared, "TRL" if options.trl else "generate", options.picture)


if __name__ == "__main__":
    main()
