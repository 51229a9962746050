"""The work that covey and its peers are timed on, on a CPU."""

import json
import os
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
LEARNING_RATE = 1e-6
SYSTEM = "Solve the problem step by step, then give the final number after ####."
GSM8K = Path(os.environ.get("COVEY_GSM8K", Path(__file__).parents[2] / "shared/data/gsm8k")) / "train.jsonl"
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@dataclass(frozen=True)
class Workload:
    """The prompts and lengths of one timed run."""

    max_tokens: int
    ignore_eos: bool
    worked_examples: int = 0
    lora_rank: int | None = None
    kl: float = 0.0
    prompts_per_step: int = 4
    trl_micro_batch: int = 4

    def rows(self, steps: int) -> list[dict]:
        """Builds the prompts for that many steps."""
        count = steps * self.prompts_per_step
        problems = _problems(count + self.worked_examples)
        worked, asked = problems[: self.worked_examples], problems[self.worked_examples :]
        system = "\n\n".join([SYSTEM, *(f"Problem: {p['question']}\nSolution: {p['answer']}" for p in worked)])
        return [
            {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": p["question"]}]}
            for p in asked
        ]


WORKLOADS = {
    "math": Workload(max_tokens=128, ignore_eos=True),
    "fewshot": Workload(max_tokens=48, ignore_eos=True, worked_examples=4),
    "ragged": Workload(max_tokens=256, ignore_eos=False),
    "lora": Workload(max_tokens=128, ignore_eos=True, lora_rank=16, kl=0.04),
}


def hashed(completion: str) -> float:
    """Computes a reward under which no group ties, so that no tool can skip work."""
    return zlib.crc32(completion.encode()) / 2**32


def _problems(count: int) -> list[dict]:
    if GSM8K.exists():
        return [json.loads(line) for line in GSM8K.read_text(encoding="utf-8").splitlines()[:count]]
    rng = random.Random(0)
    return [_generate_problem(rng) for _ in range(count)]


def _generate_problem(rng: random.Random) -> dict:
    """Generates a word problem about as long as one of GSM8K's."""
    name, thing = rng.choice(["Ada", "Ben", "Cleo", "Dev"]), rng.choice(["apples", "stamps", "books", "shells"])
    start, daily, days = rng.randint(10, 99), rng.randint(2, 9), rng.randint(2, 9)
    gained, total = daily * days, start + daily * days
    return {
        "question": f"{name} has {start} {thing} at the start of the week, and then finds {daily} more {thing} on each "
        f"of the next {days} days. How many {thing} does {name} have at the end of those days?",
        "answer": f"{name} finds {daily} * {days} = <<{daily}*{days}={gained}>>{gained} {thing} over those days.\n"
        f"So {name} ends up with {start} + {gained} = <<{start}+{gained}={total}>>{total} {thing}.\n#### {total}",
    }
