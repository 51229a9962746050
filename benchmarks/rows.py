"""Time and peak memory to load rows and check them against a prompt limit: python -m benchmarks.rows [MODEL]."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (100_000, 1_000_000)
LIMIT = 1024


def write(path: Path, size: int) -> None:
    """Writes a file of that many generated questions."""
    with path.open("w", encoding="utf-8") as file:
        for number in range(size):
            story = f"A shop sells {number} apples on Monday and twice as many on Tuesday. " * (1 + number % 5)
            print(json.dumps({"question": story + "How many in all?", "answer": str(3 * number)}), file=file)


def peak_mib() -> float:
    """Returns this process's peak resident memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(model: str, path: str) -> None:
    """Loads one file, and prints its line of the table."""
    from transformers import AutoTokenizer

    from covey.chat.template import Template
    from covey.data.prompts import Prompts
    from covey.data.rows import Rows
    from covey.data.source import Data

    template = Template(AutoTokenizer.from_pretrained(model))
    template.encode({"prompt": [{"role": "user", "content": "warm up"}]})
    before, start = peak_mib(), time.process_time()
    rows = Rows(Data(path))
    read = time.process_time()
    prompts = Prompts(rows, template, LIMIT)
    next(prompts.cycle(seed=0, shuffle=True))
    print(
        f"| {len(prompts):,} | {Path(path).stat().st_size / 2**20:.0f} MiB | {read - start:.1f} s "
        f"| {time.process_time() - read:.1f} s | {before:.0f} MiB | {peak_mib():.0f} MiB |"
    )


def main(model: str = MODEL) -> None:
    print("| Rows | File | Read | Check and shuffle | Peak memory before | Peak memory after |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            write(path := Path(folder, "rows.jsonl"), size)
            # A process for each size, because a peak never falls.
            subprocess.run([sys.executable, "-m", "benchmarks.rows", model, str(path)], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(*sys.argv[1:])
    else:
        main(*sys.argv[1:])
