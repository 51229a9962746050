"""How a step's time and memory grow, on a small random model: with the prompts, and with long completions."""

import sys
import tempfile
from pathlib import Path

import covey
from benchmarks.gpu.workloads import SHAPES, Workload, save_random_model
from benchmarks.measure import measure, report
from benchmarks.workloads import hashed


def run(prompts: int, group_size: int, tokens: int, vocabulary: int, steps: int) -> None:
    """Trains a toy model at these sizes, and reports each step's seconds."""
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(SHAPES["toy"] | {"vocab_size": vocabulary}, Path(folder, "model"))
        result = covey.train(
            model=f"{folder}/model",
            tokenizer=f"{folder}/model/tokenizer",
            data=Workload("toy", prompts, 70, tokens).rows(steps),
            rewards=[hashed],
            keep_checkpoints=0,
            steps=steps,
            prompts_per_step=prompts,
            group_size=group_size,
            sampling={"max_tokens": tokens, "ignore_eos": True},
            out=f"{folder}/run",
        )
    report({"step": [line["time/step"] for line in result.metrics]})


def main() -> None:
    print("| Prompts | Group | Tokens each | Vocabulary | Step | Peak memory |\n|---|---|---|---|---|---|")
    for case in [
        (16, 8, 64, 8000, 4),
        (160, 8, 64, 8000, 3),
        (1, 2, 256, 150_000, 2),
        (1, 2, 2048, 150_000, 2),
    ]:
        figures = measure("scaling", *case)
        print(
            f"| {' | '.join(f'{n:,}' for n in case[:4])} | {figures['step']:.2f} s | {figures['memory']:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        run(*map(int, sys.argv[1:]))
    else:
        main()
