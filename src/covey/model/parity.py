"""Comparing each shortcut with the model's stock forward pass, when the model loads."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from covey.errors import InputError, first_line
from covey.kernels.patching import attention_named
from covey.model.attention import KVCache, PagedLayout, Unsupported
from covey.model.forward import Continuation, Forward, PackedForward, Tokens
from covey.records import Prompt, Transcript

# Root-mean-square difference allowed between two sets of logits, as a share of their spread.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.1}
_COMPARED = 10  # the last positions of each sequence


class ParityCheck:
    """A few short sequences with common prefixes, and the logits that the stock model gives each when alone.

    With a `pictured` prompt, two of the sequences open with it.
    """

    def __init__(self, stock: Forward, tokens: list[int], dtype: torch.dtype, pictured: Prompt | None = None) -> None:
        rng = random.Random(0)

        def some(count: int) -> Tokens:
            return tuple(rng.choices(tokens, k=count))

        stem, media = (some(5), None) if pictured is None else (pictured.tokens, pictured.media)
        tails = [(first, *some(5)) for first in rng.sample(tokens, 2)]
        self.transcripts = [Transcript.from_completion(stem, tail, [0.0] * 6, media) for tail in tails]
        self.transcripts.append(Transcript.from_completion(some(2), some(2), [0.0] * 2))
        self._stock, self._tolerance = stock, _TOLERANCE[dtype]
        # Only eager attention is the model's full definition: SDPA leaves out soft-capping.
        with attention_named(stock.model.config.get_text_config(), "eager"):
            try:
                self._eager = torch.cat([self._alone(transcript) for transcript in self.transcripts])
            except (RuntimeError, ValueError) as error:
                if pictured is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise InputError(
                    f"{pictured.where}: the model cannot read what its processor made of the images "
                    f"({first_line(error)}). Check vision.processor."
                ) from None

    def check_forward(self, path: Forward) -> str | None:
        """Why `path` cannot be trusted with this model, if it cannot."""

        def check() -> str | None:
            with path.activate():
                with torch.no_grad():
                    hidden, rows, _ = path.run(self.transcripts)
                    logits = torch.cat([path.head.logits(hidden[row[-_COMPARED:]]) for row in rows])
                if isinstance(path, PackedForward) and self._leaks(path):
                    return "tokens reach each other outside attention (recurrent or convolutional layers)"
            return self._difference(logits, self._eager)

        return _attempt(check)

    def check_cache(self, path: Forward) -> str | None:
        """Why the model's own cache cannot be copied for the members of a group, if it cannot."""

        @torch.no_grad()
        def check() -> str | None:
            stem, media = self.transcripts[0].prompt, self.transcripts[0].media
            first, second = (transcript.tokens[len(stem) :] for transcript in self.transcripts[:2])
            steps = [([0, 0], [first[0], second[0]]), ([1, 0], [second[1], first[1]]), ([1], [first[2]])]
            with path.activate():
                continuation = Continuation(path, stem, media, cached=True)
                for parents, tokens in steps:
                    continuation.extend(parents, torch.tensor(tokens, device=path.device)[:, None])
                logits = path.head.logits(continuation.hidden[0])
            return self._difference(logits, self._eager[: min(len(self.transcripts[0].inputs), _COMPARED)][-3:-2])

        return _attempt(check)

    def check_paged_decode(self, path: PackedForward) -> str | None:
        """Why decoding in fixed shapes cannot be trusted with this model on this device, if it cannot."""

        @torch.no_grad()
        def check() -> str | None:
            ids = torch.tensor([transcript.inputs for transcript in self.transcripts[:2]], device=path.device)
            table, store = torch.arange(ids.numel(), device=path.device).view_as(ids), KVCache(ids.numel())
            with path.activate():
                steps = [
                    path.run_layout(ids[:, at], PagedLayout(table, ids.new_full([2], at), store))
                    for at in table[0].tolist()
                ]
                logits = path.head.logits(torch.stack(steps, 1).flatten(0, 1))
            return self._difference(logits, self._eager[: len(logits)])

        return _attempt(check)

    @torch.no_grad()
    def _alone(self, transcript: Transcript) -> Tensor:
        ids = torch.tensor([transcript.inputs], device=self._stock.device)
        with self._stock.image_inputs(transcript.media, ids.shape[1]) as seen:
            logits: Tensor = self._stock.model(input_ids=ids, use_cache=False, **seen).logits
        return logits[0, -_COMPARED:].float()

    def _difference(self, logits: Tensor, stock: Tensor) -> str | None:
        finite = stock.isfinite()
        share = ((logits - stock)[finite].square().mean().sqrt() / stock[finite].std()).item()
        return None if share <= self._tolerance else f"its logits differ from the stock ones by {share:.2%}"

    def _leaks(self, path: Forward) -> bool:
        """Whether a sequence depends on a token outside it. Unlike comparing values, this is exact in bfloat16."""
        embedded: list[Tensor] = []

        def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with torch.enable_grad(), _frozen(path.model), path.model.get_input_embeddings().register_forward_hook(watch):
            hidden, rows, _ = path.run(self.transcripts)
            last = max(rows, key=lambda row: row[-1])
            (gradient,) = torch.autograd.grad(hidden[last, 0].sum(), embedded[0])
        gradient = gradient.flatten(0, 1).clone()
        gradient[last] = 0
        return bool(gradient.any())


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """Layers that add their gradient in place would otherwise make one for every weight."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        model.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_()


def _attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Unsupported as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # arbitrary model code is being run in a way its authors did not plan for
        return f"trying it raised {type(error).__name__}: {first_line(error)}"
