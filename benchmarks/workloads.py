"""The work that covey and its peers are timed on."""

import json
import os
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 4
GROUP_SIZE = 8
LEARNING_RATE = 1e-6
SYSTEM = "Solve the problem step by step, then give the final number after ####."
GSM8K = Path(os.environ.get("COVEY_GSM8K", Path(__file__).parents[2] / "shared/data/gsm8k")) / "train.jsonl"


@dataclass(frozen=True)
class Workload:
    max_tokens: int
    ignore_eos: bool
    worked_examples: int = 0

    def rows(self, steps: int) -> list[dict]:
        problems = _problems(steps * PROMPTS_PER_STEP + self.worked_examples)
        asked, worked = problems[: steps * PROMPTS_PER_STEP], problems[steps * PROMPTS_PER_STEP :]
        system = "\n\n".join([SYSTEM, *(f"Problem: {p['question']}\nSolution: {p['answer']}" for p in worked)])
        return [
            {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": p["question"]}]}
            for p in asked
        ]


WORKLOADS = {
    "math": Workload(max_tokens=128, ignore_eos=True),
    "fewshot": Workload(max_tokens=48, ignore_eos=True, worked_examples=4),
    "ragged": Workload(max_tokens=256, ignore_eos=False),
}


def hashed(completion: str) -> float:
    """A reward under which no group ties, so that no tool can skip work."""
    return zlib.crc32(completion.encode()) / 2**32


def _problems(count: int) -> list[dict]:
    if GSM8K.exists():
        return [json.loads(line) for line in GSM8K.read_text(encoding="utf-8").splitlines()[:count]]
    rng = random.Random(0)
    return [_stand_in(rng) for _ in range(count)]


def _stand_in(rng: random.Random) -> dict:
    """A word problem about as long as one of GSM8K's."""
    name, thing = rng.choice(["Ada", "Ben", "Cleo", "Dev"]), rng.choice(["apples", "stamps", "books", "shells"])
    start, daily, days = rng.randint(10, 99), rng.randint(2, 9), rng.randint(2, 9)
    gained, total = daily * days, start + daily * days
    return {
        "question": f"{name} has {start} {thing} at the start of the week, and then finds {daily} more {thing} on each "
        f"of the next {days} days. How many {thing} does {name} have at the end of those days?",
        "answer": f"{name} finds {daily} * {days} = <<{daily}*{days}={gained}>>{gained} {thing} over those days.\n"
        f"So {name} ends up with {start} + {gained} = <<{start}+{gained}={total}>>{total} {thing}.\n#### {total}",
    }
