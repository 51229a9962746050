"""Sampling on the model's stock forward pass, for when the fast path does not hold."""

from collections.abc import Iterator, Sequence

import torch

from covey.engines.draft import Draft, Vocabulary
from covey.engines.draw import advance
from covey.model.paths import Continuation, Path


class PromptByPrompt:
    """Continuations of one prompt are equally long, so the stock model needs no padding."""

    def __init__(self, path: Path, vocabulary: Vocabulary, width: int, cached: bool) -> None:
        self._path, self._vocabulary, self._width, self._cached = path, vocabulary, width, cached
        self._waiting: dict[object, list[Draft]] = {}
        self._running: list[Draft] = []
        self._rows: list[int] = []
        self._continuation: Continuation | None = None

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values())) + len(self._running)

    def __iter__(self) -> Iterator[Draft]:
        return iter(self._running)

    def add(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            self._waiting.setdefault((draft.request.prompt, draft.request.media), []).append(draft)

    def step(self) -> None:
        drafts = self._running
        if self._continuation and drafts:
            last = torch.tensor([draft.tokens[-1:] for draft in drafts], device=self._path.device)
            self._continuation.extend(self._rows, last)
            rows = list(range(len(drafts)))
        else:
            drafts = self._next()
            self._continuation = Continuation(
                self._path, drafts[0].request.prompt, drafts[0].request.media, self._cached
            )
            rows = [0] * len(drafts)
        logits = self._path.head.logits(self._continuation.hidden[:, -1]).expand(len(drafts), -1)
        advance([[draft] for draft in drafts], logits, self._vocabulary)
        going = [(row, draft) for row, draft in zip(rows, drafts, strict=True) if not draft.is_over]
        self._rows, self._running = [row for row, _ in going], [draft for _, draft in going]

    def close(self) -> None:
        self._continuation = None

    def _next(self) -> list[Draft]:
        self.close()
        prompt, members = next(iter(self._waiting.items()))
        drafts, members[: self._width] = members[: self._width], []
        if not members:
            del self._waiting[prompt]
        return drafts
