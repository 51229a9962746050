"""Checks that every engine must pass."""

import pytest
import torch

from tests.helpers import stock, tiny

LARGE_SGD = {"name": "sgd", "lr": 0.5, "max_grad_norm": 1.0}
SYSTEM = "be brief, and kind to all who ask " * 6  # longer than a block of vLLM's cache of prefixes
ROWS = [{"prompt": [{"role": "system", "content": SYSTEM}, row["prompt"][1]]} for row in tiny.ROWS]


def gap(model, rollouts, temperature=1.0):
    """Between the recorded log-probs and those of a stock model."""
    sequences = [sequence for line in rollouts for sequence in line["sequences"]]
    with torch.no_grad():
        want = torch.cat([stock.logprobs(model, s["tokens"], s["mask"], temperature) for s in sequences])
    got = [value for s in sequences for value, sampled in zip(s["logprobs"], s["mask"], strict=True) if sampled]
    return (torch.tensor(got) - want).abs().mean().item()


def assert_samples_from_new_weights(train, start, tolerance=1e-4, temperature=1.0, **keys):
    """The last evaluation follows large updates, and has a prefix that was cached before."""
    defaults = {
        "model": start,
        "data": ROWS,
        "eval_data": ROWS[:2],
        "eval_group_size": 4,
        "steps": 2 + keys.get("lag", 0),
    }
    sampling = {"temperature": temperature} | keys.pop("sampling", {})
    result = train(**defaults | {"optimizer": LARGE_SGD, "sampling": sampling} | keys)
    lines = tiny.lines(result.out / "eval_rollouts.jsonl")
    last = [line for line in lines if line["step"] == lines[-1]["step"]]
    assert gap(stock.load(result.out / "model"), last, temperature) == pytest.approx(0, abs=tolerance)
    assert gap(stock.load(start), last, temperature) > max(0.1, 5 * tolerance)
    return result


def assert_stops_at_any_of_six_strings(train, engine):
    """vLLM takes only four. Each completion is the start of the one drawn without stop strings, up to the first."""
    stops, tokenizer, keys = ["zzz", "d", "j", "r", "b", "o"], tiny.tokenizer(), {"engine": engine}
    free, stopped = (
        tiny.lines(train(**keys, sampling={"stop": stop, "max_tokens": 24}).out / "rollouts.jsonl")
        for stop in ([], stops)
    )
    last = set()
    for whole, cut in zip(free, stopped, strict=True):
        tokens, start = whole["sequences"][0]["tokens"], whole["sequences"][0]["mask"].index(True)
        ends = [
            end for end in range(start, len(tokens)) if any(s in tokenizer.decode(tokens[start:end]) for s in stops)
        ]
        assert cut["sequences"][0]["tokens"] == tokens[: min(ends, default=None)]
        assert not any(stop in cut["completion"] for stop in stops)
        last.add(tokenizer.decode(cut["sequences"][0]["tokens"][-1]))
    assert last & {"d", "j", "r"}
    assert last & {"b", "o"}
