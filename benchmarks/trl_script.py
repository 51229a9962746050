"""One TRL script on the demo task, under `trl` or `covey.compat.trl`. Prints a JSON line for each seed."""

import argparse
import json
import tempfile
import time
from importlib import import_module
from pathlib import Path

from datasets import Dataset

from covey.api.evaluate import evaluate
from covey.cli import orders
from covey.cli.orders import rewards
from covey.config import settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exact(completions, want, **_):
    return [rewards.exact(each[0]["content"], wanted) for each, wanted in zip(completions, want, strict=True)]


def fields(completions, want, **_):
    return [rewards.fields(each[0]["content"], wanted) for each, wanted in zip(completions, want, strict=True)]


def script(trl, seed: int, out: str) -> None:
    """Trains as a TRL user's script would, with `trl` standing for either module."""
    args = trl.GRPOConfig(
        output_dir=out,
        max_steps=8,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=40,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        seed=seed,
    )
    trainer = trl.GRPOTrainer(
        MODEL, reward_funcs=[exact, fields], args=args, train_dataset=Dataset.from_list(orders.rows()[0])
    )
    trainer.train()
    trainer.save_model(f"{out}/final")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trl_script", description=__doc__)
    parser.add_argument("module", choices=["trl", "covey.compat.trl"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter(), time.process_time()
            script(import_module(given.module), seed, f"{folder}/out")
            seconds = {"seconds": time.perf_counter() - started[0], "cpu_seconds": time.process_time() - started[1]}
            run = settings.for_evaluation(orders.write(Path(folder)), {"model": f"{folder}/out/final"})
            print(
                json.dumps({"seed": seed, "exact": evaluate(run)["eval_rewards/exact/mean"], **seconds}),
                flush=True,
            )


if __name__ == "__main__":
    main()
