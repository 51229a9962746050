"""One workload as a plain loop: transformers' `generate`, then a padded update."""

import sys
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import report, wait
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload, hashed


def step(model, tokenizer, optimizer, workload: Workload, rows: list[dict]) -> None:
    """Samples a group for each row, and makes one update."""
    prompts = [row["prompt"] for row in rows for _ in range(GROUP_SIZE)]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    length, inputs = workload.max_tokens, inputs.to(model.device)
    ids = model.generate(**inputs, do_sample=True, top_k=0, min_new_tokens=length, max_new_tokens=length)
    rewards = torch.tensor([hashed(text) for text in tokenizer.batch_decode(ids[:, -length:])]).view(-1, GROUP_SIZE)
    advantages = (
        ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1).to(model.device)
    )
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, length), value=1)
    for part, seen, advantage in zip(
        *(x.split(workload.trl_micro_batch) for x in (ids, mask, advantages)), strict=True
    ):
        positions = (seen.cumsum(1) - 1).clamp(min=0)
        logits = model(part, seen, positions, use_cache=False, logits_to_keep=length + 1).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), part[:, -length:].flatten(), reduction="none"
        )
        ((advantage * losses.view(-1, length)).sum() / (len(ids) * length)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main(name: str, dtype: str, steps: str) -> None:
    workload, seconds = WORKLOADS[name], []
    with tempfile.TemporaryDirectory() as folder:
        source = workload.model(folder)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(
            "cuda" if torch.cuda.is_available() else "cpu"
        )
        tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    rows, size = workload.rows(int(steps)), workload.prompts_per_step
    for start in range(0, len(rows), size):
        started = time.perf_counter()
        step(model, tokenizer, optimizer, workload, rows[start : start + size])
        wait()
        seconds.append(time.perf_counter() - started)
    report({"step": seconds, "length": [workload.max_tokens] * len(seconds)})


if __name__ == "__main__":
    main(*sys.argv[1:])
