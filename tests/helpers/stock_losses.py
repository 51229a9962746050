"""Steps under a teacher or on demonstrations, recomputed with stock transformers."""

import pytest
import torch

from tests.helpers import stock, tiny


def rollouts(result, step=1):
    return [line for line in tiny.lines(result.out / "rollouts.jsonl") if line["step"] == step]


def assert_step_is(result, start, loss_of, tolerance=1e-4):
    """For a run of one step of plain SGD at a rate of 1."""
    before = stock.load(start)
    (loss := loss_of(before)).backward()
    step = stock.flat(before.parameters()) - stock.flat(stock.load(result.out / "model").parameters())
    assert stock.relative_error(step, stock.gradient(before)) < tolerance
    assert result.metrics[-1]["loss"] == pytest.approx(loss.item(), rel=tolerance, abs=1e-6)


def by(folder):
    """A teacher that reads every sequence as it is."""
    model = stock.load(folder)
    return lambda line, sequence: (model, sequence)


def sampled(model, sequence, temperature):
    """The distributions at the sampled places, and the tokens drawn there."""
    mask = torch.tensor(sequence["mask"][1:], dtype=torch.bool)
    rows = stock.distributions(model, sequence["tokens"], temperature, sequence.get("inputs"))
    return rows[mask], torch.tensor(sequence["tokens"][1:])[mask, None]


def pairs(model, lines, teacher, temperature):
    for line in lines:
        for sequence in line["sequences"]:
            ours, tokens = sampled(model, sequence, temperature)
            yield line, ours, sampled(*teacher(line, sequence), temperature)[0].detach(), tokens


def gaps(model, lines, teacher, temperature=1.0):
    every = pairs(model, lines, teacher, temperature)
    return torch.cat([(theirs - ours).gather(1, tokens) for _, ours, theirs, tokens in every])


def on_policy(lines, teacher, weight=1.0, temperature=1.0, rewarded=False):
    own = dict(zip(map(id, lines), stock.advantages(lines) if rewarded else [0] * len(lines), strict=True))

    def loss(model):
        terms = []
        for line, ours, theirs, tokens in pairs(model, lines, teacher, temperature):
            p, h = ours.gather(1, tokens), theirs.gather(1, tokens)
            terms.append(-(own[id(line)] + weight * (h - p.detach())) * (p - p.detach()).exp())
        return torch.cat(terms).mean()

    return loss


def divergence(lines, teacher, beta=0.5, temperature=1.0, top_k=None):
    def kl(one, other):
        return (one.exp() * (one - other)).sum(1)

    def loss(model):
        terms = []
        for _, q, p, _ in pairs(model, lines, teacher, temperature):
            p = p[:, : q.shape[1]].log_softmax(1)
            if top_k:
                q, p = (each.gather(1, p.topk(top_k).indices).log_softmax(1) for each in (q, p))
            mixed = (beta * p.exp() + (1 - beta) * q.exp()).log()
            ends = {0: kl(p, q), 1: kl(q, p)}
            terms.append(ends.get(beta, beta * kl(p, mixed) + (1 - beta) * kl(q, mixed)))
        return torch.cat(terms).mean()

    return loss


def cross_entropy(model, texts, token_weights=False):
    """In each text, what stands in brackets is trained."""
    values = []
    for text in texts:
        pieces = [
            tiny.tokenizer().encode(piece, add_special_tokens=False) for piece in text.replace("]", "[").split("[")
        ]
        mask = [at % 2 for at, piece in enumerate(pieces) for _ in piece]
        values.append(stock.logprobs(model, [token for piece in pieces for token in piece], mask))
    q = torch.cat(values)
    return (-q * ((q.exp() * (1 - q.exp())).detach() if token_weights else 1)).mean()
