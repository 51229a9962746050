"""Sampling alone under vLLM's CPU build, which has an environment of its own."""

import os
import sys
import time

from benchmarks.measure import report
from benchmarks.workloads import GROUP_SIZE, MODEL, VLLM_ENVIRONMENT, WORKLOADS


def main(name: str, dtype: str, steps: str, mode: str) -> None:
    os.environ.update(VLLM_ENVIRONMENT)
    from vllm import LLM, SamplingParams

    workload, seconds = WORKLOADS[name], []
    llm = LLM(MODEL, dtype=dtype, enforce_eager=mode == "eager", max_model_len=2048, generation_config="vllm")
    sampling = SamplingParams(n=GROUP_SIZE, max_tokens=workload.max_tokens, ignore_eos=workload.ignore_eos, logprobs=0)
    rows, size = workload.rows(int(steps)), workload.prompts_per_step
    for start in range(0, len(rows), size):
        llm.reset_prefix_cache()  # as after an update
        started = time.perf_counter()
        llm.chat([row["prompt"] for row in rows[start : start + size]], sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    report({"sample": seconds})


if __name__ == "__main__":
    main(*sys.argv[1:])
