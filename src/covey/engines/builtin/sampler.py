"""Choosing the next token from the logits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from covey.engines.base import Sampling
from covey.engines.builtin.sequence import SequenceState
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError
from covey.kernels.softmax import Softmax

_BLOCK = 128  # most vocabularies are padded to a multiple of this


def advance(lanes: Sequence[Sequence[SequenceState]], logits: Tensor, vocabulary: Vocabulary) -> None:
    """Adds one token to every draft. The drafts of lane i have the same history and settings, and share `logits[i]`."""
    by_settings: dict[Sampling, list[int]] = defaultdict(list)
    for index, lane in enumerate(lanes):
        if _can_continue(lane):
            by_settings[lane[0].manner].append(index)
    for sampling, chosen in by_settings.items():
        _advance(
            [lanes[i] for i in chosen], logits if len(chosen) == len(lanes) else logits[chosen], sampling, vocabulary
        )


def _can_continue(lane: Sequence[SequenceState]) -> bool:
    """Whether the lane's grammar, if it has one, allows a next token. If not, its drafts fail."""
    try:
        if lane[0].guide:
            lane[0].guide.forbidden()
    except InputError as error:
        for draft in lane:
            draft.order.fail(error)
        return False
    return True


def _advance(lanes: list[Sequence[SequenceState]], logits: Tensor, sampling: Sampling, vocabulary: Vocabulary) -> None:
    drafts = [draft for lane in lanes for draft in lane]
    rows = [row for row, lane in enumerate(lanes) for _ in lane]
    scores = logits
    if sampling.repetition_penalty != 1:
        seen = [list(lane[0].context) for lane in lanes]
        scores = _penalised(logits, seen, sampling.repetition_penalty)
    scores = drawable(scores, vocabulary)
    if guides := [lane[0].guide for lane in lanes if lane[0].guide]:
        forbidden = torch.from_numpy(np.stack([guide.forbidden()[: scores.shape[1]] for guide in guides]))
        scores = scores.masked_fill(forbidden.to(scores.device), -torch.inf)
    uniforms = logits.new_tensor([draft.uniforms(1)[0] for draft in drafts])
    drawn = draw(logits, scores, torch.tensor(rows, device=logits.device), uniforms, sampling)
    for draft, row, token, logprob, entropy in zip(drafts, rows, *(column.tolist() for column in drawn), strict=True):
        count = draft.request.top_logprobs
        draft.add(token, logprob, entropy, _likeliest(logits[row], count, sampling.temperature) if count else None)


def _likeliest(logits: Tensor, count: int, temperature: float) -> dict[int, float]:
    top = (logits / (temperature or 1)).log_softmax(0).topk(min(count, len(logits)))
    return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def drawable(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    if vocabulary.size >= logits.shape[1] and not vocabulary.banned:
        return logits
    scores = logits[:, : vocabulary.size].clone()
    for token in vocabulary.banned:
        scores[:, token].fill_(-torch.inf)
    return scores


def draw(
    logits: Tensor, scores: Tensor, rows: Tensor, uniforms: Tensor, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """A token, its log-prob and the entropy, for each of `rows`. `scores` decide only the draw."""
    softmax = Softmax.from_logits(logits, sampling.temperature, entropy=True)
    assert softmax.entropy is not None
    if sampling.temperature == 0:
        tokens = scores.argmax(-1)[rows]
    else:
        weights = (
            softmax.exp_logits
            if scores is logits
            else Softmax.from_logits(scores, sampling.temperature, overwrite=True).exp_logits
        )
        tokens = _invert(_truncated(weights, sampling), rows, uniforms)
    return tokens, softmax.logprobs(rows, logits[rows, tokens]), softmax.entropy[rows]


def _penalised(logits: Tensor, seen: list[list[int]], penalty: float) -> Tensor:
    width = max(map(len, seen))
    index = torch.tensor([tokens + tokens[:1] * (width - len(tokens)) for tokens in seen], device=logits.device)
    repeated = logits.gather(1, index)
    return logits.scatter(1, index, torch.where(repeated > 0, repeated / penalty, repeated * penalty))


def _truncated(weights: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p, then min-p, as transformers orders them. Each is a floor under the weights."""
    if sampling.top_k and sampling.top_k < weights.shape[1]:
        weights = weights * (weights >= weights.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        weights = weights * (weights >= _nucleus_floor(weights, sampling.top_p))
    if sampling.min_p > 0:
        weights = weights * (weights >= sampling.min_p * weights.amax(-1, keepdim=True))
    return weights


def _nucleus_floor(weights: Tensor, share: float) -> Tensor:
    """The least weight inside the nucleus. It is usually among the top few, so the vocabulary is rarely sorted."""
    # A GPU sorts quickly, and looking at the result in between would make it wait.
    needed, count = share * weights.sum(-1, keepdim=True), 64 if weights.is_cpu else weights.shape[1]
    while True:
        top = weights.topk(min(count, weights.shape[1])).values
        short = top.cumsum(-1) < needed
        if count >= weights.shape[1] or not short[:, -1].any():
            return top.gather(1, short.sum(-1, keepdim=True).clamp(max=top.shape[1] - 1))
        count *= 16


def _invert(weights: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Where each uniform falls in its row's cumulative weights: first which block, then which token in it."""
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, within = _locate(blocks.sum(-1)[rows], uniforms)
    return block * _BLOCK + _locate(blocks[rows, block], within)[0]


def _locate(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The index on which each uniform falls, never one of weight zero, and how far into that weight it falls."""
    ends = weights.cumsum(-1)
    target = uniforms[:, None] * ends[:, -1:]
    candidates = weights > 0
    passed = (ends > target) & candidates
    # Rounding can put the target at the very end, where the last candidate is meant.
    index = torch.where(passed.any(-1), passed.byte().argmax(-1), candidates.cumsum(-1).argmax(-1))[:, None]
    into = 1 - (ends.gather(1, index) - target) / weights.gather(1, index)
    return index[:, 0], into[:, 0].clamp(0, 1)
