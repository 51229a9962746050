"""Independent answers, computed with stock transformers one sequence at a time."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def load(folder):
    """An adapter's folder gives its peft model."""
    if (Path(folder) / "adapter_config.json").exists():
        base = load(PeftConfig.from_pretrained(folder).base_model_name_or_path)
        return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    kind = (
        AutoModelForImageTextToText
        if hasattr(AutoConfig.from_pretrained(folder), "vision_config")
        else AutoModelForCausalLM
    )
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def distributions(model, tokens, temperature=1.0, inputs=None):
    ids = torch.tensor([tokens], device=model.device)
    return (
        (model(input_ids=ids, use_cache=False, **inputs or {}).logits[0, :-1].float() / temperature)
        .log_softmax(-1)
        .cpu()
    )


def logprobs(model, tokens, mask, temperature=1.0, inputs=None):
    chosen = distributions(model, tokens, temperature, inputs)[range(len(tokens) - 1), list(tokens[1:])]
    return chosen[torch.tensor(mask[1:], dtype=torch.bool)]


def _total(line):
    return sum(filter(None, line["rewards"].values()))


def advantages(rollouts):
    totals = defaultdict(list)
    for line in rollouts:
        totals[line["group"]].append(_total(line))
    return [(_total(line) - fmean(totals[line["group"]])) / (stdev(totals[line["group"]]) + 1e-4) for line in rollouts]


def backward(model, rollouts, temperature=1.0, kl=0.0, reference=None, mask_truncated=False):
    """Leaves the default objective's gradient in `model`, and returns its loss."""
    terms = []
    for line, advantage in zip(rollouts, advantages(rollouts), strict=True):
        for sequence in [] if mask_truncated and line["finish"] == "length" else line["sequences"]:
            p = logprobs(model, sequence["tokens"], sequence["mask"], temperature, sequence.get("inputs"))
            term = -advantage * (p - p.detach()).exp()
            if kl:
                y = logprobs(reference, sequence["tokens"], sequence["mask"], temperature).detach() - p
                term = term + kl * (y.exp() - y - 1).clamp(max=10)
            terms.append(term)
    loss = torch.cat(terms).mean()
    loss.backward()
    return loss.item()


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


def gradient(model):
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def relative_error(got, want):
    assert want.norm() > 0
    return ((got - want).norm() / want.norm()).item()
