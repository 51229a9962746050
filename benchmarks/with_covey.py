"""One workload under covey. Prints a JSON line with the seconds of each step."""

import json
import sys
import tempfile

import covey
from benchmarks.measure import report
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, hashed
from covey.kernels.spans import count_tree_tokens


def main(name: str, dtype: str, steps: str) -> None:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as out:
        result = covey.train(
            model=MODEL,
            data=workload.rows(int(steps)),
            rewards=[hashed],
            steps=int(steps),
            prompts_per_step=workload.prompts_per_step,
            group_size=GROUP_SIZE,
            sampling={"max_tokens": workload.max_tokens, "ignore_eos": workload.ignore_eos},
            optimizer={"lr": LEARNING_RATE},
            lora=workload.lora_rank,
            objective={"kl": workload.kl},
            log_rollouts="tokens",
            dtype=dtype,
            shuffle=False,
            keep_checkpoints=0,
            out=f"{out}/run",
        )
        rollouts = [json.loads(line) for line in (result.out / "rollouts.jsonl").read_text().splitlines()]
    size = sum(parameter.numel() for name, parameter in result.model.named_parameters() if "lora_" not in name)
    # Two operations per parameter and token to sample, and six to train; with LoRA four, and two for the reference.
    operations = [
        8 * size * count_tree_tokens(tuple(r["sequences"][0]["tokens"][:-1]) for r in rollouts if r["step"] == step)
        for step in range(1, int(steps) + 1)
    ]
    keys = {"step": "time/step", "sample": "time/sample", "update": "time/update", "length": "completions/mean_length"}
    report({short: [line[key] for line in result.metrics] for short, key in keys.items()} | {"operations": operations})


if __name__ == "__main__":
    main(*sys.argv[1:])
