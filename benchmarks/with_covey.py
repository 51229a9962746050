"""One workload under covey. Prints a JSON line with the seconds of each step."""

import json
import sys
import tempfile

import covey
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, MODEL, PROMPTS_PER_STEP, WORKLOADS, hashed


def main(name: str, dtype: str, steps: str) -> None:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as out:
        result = covey.train(
            model=MODEL,
            data=workload.rows(int(steps)),
            rewards=[hashed],
            steps=int(steps),
            prompts_per_step=PROMPTS_PER_STEP,
            group_size=GROUP_SIZE,
            sampling={"max_tokens": workload.max_tokens, "ignore_eos": workload.ignore_eos},
            optimizer={"lr": LEARNING_RATE},
            dtype=dtype,
            shuffle=False,
            out=out,
        )
    keys = {"step": "time/step", "sample": "time/sample", "update": "time/update", "length": "completions/mean_length"}
    print(json.dumps({short: [line[key] for line in result.metrics] for short, key in keys.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
