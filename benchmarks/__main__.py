"""Times a training step on the CPU under covey and under its peers, one after the other."""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.measure import best_seconds, measure, processor
from benchmarks.workloads import GSM8K, WORKLOADS
from covey.kernels.linear import matmul
from covey.model.hardware import choose_dtype

AGAINST_VLLM = ["math", "fewshot"]


def parse_arguments() -> argparse.Namespace:
    """Parses the command line, whose defaults depend on what is installed."""
    samplers = ["generate", "continuous"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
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


def matrix_rate(dtype: str) -> float:
    """Measures operations a second in large products, under the faster of torch's routine and covey's."""
    left, right = torch.randn(2, 1536, 1536).to(getattr(torch, dtype))
    return 2 * len(left) ** 3 / min(best_seconds(partial(multiply, left, right)) for multiply in (torch.mm, matmul))


def measure_peers(given: tuple[str, str, int], samplers: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each peer's name and figures for a workload, dtype and number of steps. TRL's are its best."""
    if not samplers:
        yield "none", dict.fromkeys(["step", "memory", "length"], float("nan"))
    if tried := {f"TRL, {sampler}": measure("with_trl", *given, sampler) for sampler in samplers}:
        fastest = min(tried, key=lambda sampler: tried[sampler]["step"])
        yield fastest, tried[fastest] | {"memory": min(figures["memory"] for figures in tried.values())}


def main() -> None:
    options = parse_arguments()
    dtype = str(choose_dtype(options.dtype, torch.device("cpu"))).removeprefix("torch.")
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(f"{processor()}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, {dtype}")
    print(", ".join(f"{name} {version(name)}" for name in ("covey", "trl", "torch", "transformers") if find_spec(name)))
    print("GSM8K prompts" if GSM8K.exists() else "generated prompts", end="\n\n")
    print("| Workload | Peer | Its time | covey (sample + update) | Speed | Of limit | Its memory | covey | Lengths |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    compared = {}
    for name in options.workloads:
        given, rate = (name, dtype, options.steps), matrix_rate(dtype)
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

        draw(compared, "TRL", options.picture)


if __name__ == "__main__":
    main()
