"""Decoding attention in fixed shapes, as a CUDA graph needs: row i sees `table[i, : positions[i] + 1]`."""

import torch
from torch import Tensor

from covey.kernels.spans import AttentionParams


def attend(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, style: AttentionParams
) -> Tensor:
    if not query.is_cuda:
        return plain(query, keys, values, table, positions, style)
    from covey.kernels.cuda import paged_triton

    return paged_triton.attend(query, keys, values, table, positions, style)


def plain(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, style: AttentionParams
) -> Tensor:
    back = positions[:, None] - torch.arange(table.shape[1], device=table.device)
    hidden = (back < 0) | (back >= (style.window or table.shape[1]))
    slots = torch.where(hidden, table[:, :1], table)  # a slot that was never written may hold NaN
    grouped = query.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("bhgd,bkhd->bhgk", grouped, keys[slots]).float() * style.scale
    if style.cap is not None:
        scores = torch.tanh(scores / style.cap) * style.cap
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    if style.sinks is not None:
        scores = torch.cat([scores, style.sinks.view(*scores.shape[1:3], 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : table.shape[1]].to(values.dtype)
    return torch.einsum("bhgk,bkhd->bhgd", weights, values[slots]).flatten(1, 2)
