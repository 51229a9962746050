"""Comparing each shortcut with the model's stock forward pass, when the model loads."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey.errors import first_line
from covey.model.attention import Unsupported
from covey.model.patching import attention_named
from covey.model.paths import Continuation, Packed, Path, Tokens

# Root-mean-square difference allowed between two sets of logits, as a share of their spread.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.1}


class Probe:
    """A few short sequences with common prefixes, and the logits that the stock model gives each when alone."""

    def __init__(self, model: Any, tokens: list[int], device: torch.device, dtype: torch.dtype) -> None:
        rng = random.Random(0)

        def some(count: int) -> Tokens:
            return tuple(rng.choices(tokens, k=count))

        stem, first, second = some(5), *rng.sample(tokens, 2)
        self.sequences = [(*stem, first, *some(4)), (*stem, second, *some(4)), some(3)]
        self._tolerance = _TOLERANCE[dtype]
        # Only eager attention is the model's full definition: SDPA leaves out soft-capping.
        with torch.no_grad(), attention_named(model.config.get_text_config(), "eager"):
            self._eager = self._alone(model, device)
        self._model, self._device = model, device

    def fault_in_path(self, path: Path) -> str | None:
        """Why `path` cannot be trusted with this model, if it cannot."""

        def check() -> str | None:
            with path.running():
                with torch.no_grad():
                    hidden, rows = path.hidden(self.sequences)
                    logits = torch.cat([path.head.logits(hidden[row]) for row in rows])
                if isinstance(path, Packed) and self._leaks(path):
                    return "tokens reach each other outside attention (recurrent or convolutional layers)"
            return self._difference(logits, torch.cat(self._eager))

        return _attempt(check)

    def fault_in_cache(self, path: Path) -> str | None:
        """Why the model's own cache cannot be copied for the members of a group, if it cannot."""

        @torch.no_grad()
        def check() -> str | None:
            first, second = self.sequences[:2]
            continuation = Continuation(path, first[:5], cached=True)
            continuation.extend([0, 0], [first[5], second[5]])
            continuation.extend([1, 0], [second[6], first[6]])
            continuation.extend([1], [first[7]])
            stock = self._alone(self._model, self._device)[0][7:8]
            return self._difference(path.head.logits(continuation.hidden), stock)

        return _attempt(check)

    def _alone(self, model: Any, device: torch.device) -> list[Tensor]:
        return [
            model(input_ids=torch.tensor([sequence], device=device), use_cache=False).logits[0].float()
            for sequence in self.sequences
        ]

    def _difference(self, logits: Tensor, stock: Tensor) -> str | None:
        finite = stock.isfinite()
        share = ((logits - stock)[finite].square().mean().sqrt() / stock[finite].std()).item()
        return None if share <= self._tolerance else f"its logits differ from the stock ones by {share:.2%}"

    def _leaks(self, path: Path) -> bool:
        """Whether a sequence depends on a token outside it. Unlike comparing values, this is exact in bfloat16."""
        embedded: list[Tensor] = []

        def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with torch.enable_grad(), self._model.get_input_embeddings().register_forward_hook(watch):
            hidden, rows = path.hidden(self.sequences)
            last = max(rows, key=lambda row: row[-1])
            (gradient,) = torch.autograd.grad(hidden[last, 0].sum(), embedded[0])
        gradient = gradient.flatten(0, 1).clone()
        gradient[last] = 0
        return bool(gradient.any())


def _attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Unsupported as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # arbitrary model code is being run in a way its authors did not plan for
        return f"trying it raised {type(error).__name__}: {first_line(error)}"
