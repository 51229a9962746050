"""Learning curves at a rate of 1e-6 in bfloat16, with AdamW's state in 16 bits and in float32.

It fine-tunes, since a loss on fixed data shows a difference that a reward's noise would hide.
"""

import tempfile
from pathlib import Path
from statistics import fmean

import covey
from benchmarks.gpu.workloads import SHAPES, save_random_model

STEPS, WINDOW = 600, 100


def train(folder: str, precision: str) -> list[float]:
    """Teaches a toy model to count on from a word. Returns each step's loss."""
    words = [f"w{index}" for index in range(300, 500)]
    rows = [{"prompt": words[at], "response": " " + " ".join(words[at + 1 : at + 17])} for at in range(180)]
    result = covey.train(
        model=f"{folder}/model",
        tokenizer=f"{folder}/model/tokenizer",
        demonstrations={"data": rows, "weight": 1},
        steps=STEPS,
        dtype="bfloat16",
        optimizer={"lr": 1e-6, "precision": precision},
        micro_batch_tokens=20,
        keep_checkpoints=0,
        out=f"{folder}/{precision}",
    )
    return [line["demonstrations/loss"] for line in result.metrics]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(SHAPES["toy"] | {"vocab_size": 512}, Path(folder, "model"))
        curves = [train(folder, precision) for precision in ("float32", "auto")]
    print("| Steps | Loss, float32 state | Loss, 16-bit state |\n|---|---|---|")
    for start in range(0, STEPS, WINDOW):
        losses = " | ".join(f"{fmean(curve[start : start + WINDOW]):.4f}" for curve in curves)
        print(f"| {start + 1} to {start + WINDOW} | {losses} |")


if __name__ == "__main__":
    main()
