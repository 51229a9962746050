"""Times a training step under covey and under TRL, one after the other."""

import argparse
from importlib.metadata import version

import torch

from benchmarks.measure import measure, processor
from benchmarks.workloads import GSM8K, WORKLOADS
from covey.model.hardware import choose_device, choose_dtype


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--steps", type=int, choices=range(2, 100), default=2, metavar="N", help="the first is not timed"
    )
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    samplers = ["generate", "continuous"]
    parser.add_argument(
        "--trl", nargs="+", choices=samplers, default=samplers, help="samplers to try; the faster counts"
    )
    options = parser.parse_args()
    device = choose_device("auto")
    dtype = str(choose_dtype(options.dtype, device)).removeprefix("torch.")

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else processor()
    print(f"{hardware}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, {dtype}")
    print(", ".join(f"{name} {version(name)}" for name in ("covey", "trl", "torch", "transformers")))
    print("GSM8K prompts" if GSM8K.exists() else "generated prompts", end="\n\n")
    print("| Workload | TRL | covey (sample + update) | Speed | TRL memory | covey memory | Length: TRL, covey |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in options.workloads:
        ours = measure("with_covey", name, dtype, options.steps)
        tried = {sampler: measure("with_trl", name, dtype, options.steps, sampler) for sampler in options.trl}
        sampler, theirs = min(tried.items(), key=lambda pair: pair[1]["step"])
        print(
            f"| `{name}` | {theirs['step']:.1f} s ({sampler}) "
            f"| {ours['step']:.1f} s ({ours['sample']:.1f} + {ours['update']:.1f}) "
            f"| {theirs['step'] / ours['step']:.1f}x | {theirs['memory']:.1f} GB "
            f"| {ours['memory']:.1f} GB ({ours['memory'] / theirs['memory']:.0%}) "
            f"| {theirs['length']:.0f}, {ours['length']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
