"""How the tokens that are computed grow with the turns of an episode."""

import json
import tempfile
from collections import Counter
from functools import partial
from unittest.mock import patch

import torch

import covey
from benchmarks.workloads import GROUP_SIZE, MODEL, WORKLOADS, hashed
from covey.engines.builtin.executor import Executor
from covey.model.forward import PackedForward

REPLY = {"role": "user", "content": "Look again at each step, and then go on with the sum."}


async def play(row: dict, policy: covey.Policy, turns: int) -> float:
    """Runs an episode of that many turns."""
    messages = row["prompt"]
    for _ in range(turns):
        messages += [await policy.chat(messages), REPLY]
    return hashed(str(messages))


def count(model: str, turns: int) -> Counter:
    """Counts the tokens per episode that pass through the model, where they enter it."""
    counts, prefill, forward, is_on = Counter(), Executor.prefill, PackedForward._forward, []

    def prefilling(executor, sequences):
        is_on.append(True)  # the checks at load time are over
        counts["prefilled"] += sum(sequence.table.num_to_prefill for sequence in sequences)
        return prefill(executor, sequences)

    def passing(packed, ids, *others, **named):
        if is_on and torch.is_grad_enabled():
            counts["trained"] += len(ids)
        return forward(packed, ids, *others, **named)

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(Executor, "prefill", prefilling),
        patch.object(PackedForward, "_forward", passing),
    ):
        result = covey.train(
            model=model,
            data=WORKLOADS["math"].rows(1)[:1],
            episode=partial(play, turns=turns),
            steps=1,
            prompts_per_step=1,
            sampling={"max_tokens": 16, "ignore_eos": True},
            limits={"tokens": 1024},
            log_rollouts="tokens",
            keep_checkpoints=0,
            out=f"{out}/run",
        )
        for line in map(json.loads, (result.out / "rollouts.jsonl").read_text().splitlines()):
            (mask,) = (sequence["mask"] for sequence in line["sequences"])
            counts["length"] += len(mask)
            counts["contexts"] += sum(at for at in range(1, len(mask)) if mask[at] > mask[at - 1])
    return Counter({name: round(value / GROUP_SIZE) for name, value in counts.items()})


def main() -> None:
    found = {turns: count(MODEL, turns) for turns in (2, 4, 8)}
    print("| Turns | Length | Prefilled | Trained | If each turn began afresh |\n|---|---|---|---|---|")
    for turns, each in found.items():
        print(f"| {turns} | {each['length']} | {each['prefilled']} | {each['trained']} | {each['contexts']} |")


if __name__ == "__main__":
    main()
