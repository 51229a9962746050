"""How evenly a mixture of experts spreads its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey.errors import InputError
from covey.kernels.spans import Indices


def request(routing: bool) -> dict[str, bool]:
    return {"output_router_logits": True} if routing else {}


def logits(outputs: Any, positions: int) -> Tensor:
    if not (layers := [layer for layer in outputs.get("router_logits") or () if isinstance(layer, Tensor)]):
        raise InputError("objective.router_loss: this model reports no router logits. Leave the setting out.")
    return torch.stack([layer.reshape(positions, -1) for layer in layers], 1)


def imbalance(model: Any, routing: Tensor, paths: Sequence[Indices]) -> Tensor:
    """transformers' load-balancing loss, for each sequence alone, so that it does not depend on its neighbours."""
    shares = routing.float().softmax(-1)
    chosen = shares.topk(model.config.get_text_config().num_experts_per_tok).indices
    load, share = torch.zeros_like(shares).scatter_(-1, chosen, 1).mean(1), shares.mean(1)
    rows = [torch.from_numpy(path).to(routing.device) for path in paths]
    return torch.stack([load[at].mean(0) @ share[at].mean(0) for at in rows]) * routing.shape[-1]
