"""Running the model, for prefill and for decode steps."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from covey.engines.builtin.cuda_graphs import CudaGraphRunner
from covey.engines.builtin.sampler import Sample, sample_next
from covey.engines.builtin.sequence import SequenceState
from covey.engines.vocabulary import Vocabulary
from covey.kernels.spans import Span
from covey.model.attention import KVCache
from covey.model.forward import Continuation, Forward, PackedForward

_PREFILL_TOKENS = {"cuda": 8192, "mps": 1024, "cpu": 1024}  # in one forward pass


class Executor:
    """Runs the packed forward on the KV cache. Given `graph_length`, the tokens to plan for, it uses CUDA graphs."""

    def __init__(
        self, forward: PackedForward, kv: KVCache, vocabulary: Vocabulary, graph_length: Callable[[], int] | None
    ) -> None:
        self._forward, self._kv, self._vocabulary, self._graph_length = forward, kv, vocabulary, graph_length
        self._graphs: CudaGraphRunner | None = None

    def prefill(self, sequences: list[SequenceState]) -> None:
        """Computes the keys and values of the tokens that were not cached. A last token is left to `decode`."""
        limit = _PREFILL_TOKENS[self._forward.device.type]
        tokens: list[int] = []
        spans: list[Span] = []
        for sequence in (each for each in sequences if each.table.num_to_prefill):
            for piece in Span(sequence.table.slots, sequence.table.num_to_prefill).split(limit):
                if len(tokens) + piece.count > limit:
                    self._forward.run_spans(tokens, spans, self._kv)
                    tokens, spans = [], []
                tokens += sequence.all_tokens[len(piece.slots) - piece.count : len(piece.slots)]
                spans.append(piece)
        if spans:
            self._forward.run_spans(tokens, spans, self._kv)

    def decode(self, sequences: list[SequenceState]) -> Iterable[Sample]:
        """Samples the next token of each sequence, or the next several through CUDA graphs."""
        if not sequences:
            return ()
        if self._graph_length and (graphs := self._graphs_for(sequences, self._graph_length)):
            return graphs.run(sequences)
        # Sequences that are identical so far get the same slot, and are computed once.
        identical: dict[object, list[SequenceState]] = defaultdict(list)
        for each in sequences:
            identical[each.table.append(each.last_token), each.params, len(each.tokens)].append(each)
        rows = list(identical.values())
        spans = [Span(row[0].table.slots, 1) for row in rows]
        hidden = self._forward.run_spans([row[0].last_token for row in rows], spans, self._kv)
        return sample_next(rows, self._forward.head.logits(hidden), self._vocabulary)

    def close(self) -> None:
        """Frees the cache's tensors, even if a traceback still refers to this object."""
        if self._graphs:
            self._graphs.close()
        self._kv.layers.clear()

    def _graphs_for(self, sequences: list[SequenceState], length: Callable[[], int]) -> CudaGraphRunner | None:
        """Returns graphs for the sequences, unless their settings differ or need the host between two tokens."""
        params, *others = {each.params for each in sequences}
        needs_host = params.is_guided or params.repetition_penalty != 1
        if others or needs_host or any(each.request.top_logprobs for each in sequences):
            return None
        if not (self._graphs and self._graphs.can_run(params, max(each.max_slots for each in sequences))):
            if self._graphs:
                self._graphs.close()
            self._graphs = CudaGraphRunner(self._forward, self._kv, self._vocabulary, params, length())
        return self._graphs


class FallbackExecutor:
    """Without the fast path: runs a prompt through the stock model once, and its completions on copies of its cache."""

    def __init__(self, forward: Forward, vocabulary: Vocabulary, use_cache: bool) -> None:
        self._forward, self._vocabulary, self._use_cache = forward, vocabulary, use_cache
        self._continuation: Continuation | None = None
        self._rows: dict[SequenceState, int] = {}  # in the model's cache; empty after a prefill

    def prefill(self, sequences: list[SequenceState]) -> None:
        """Runs the prompt that the sequences share."""
        if sequences:
            self.close()
            first = sequences[0]
            self._continuation = Continuation(self._forward, first.all_tokens, first.request.media, self._use_cache)

    def decode(self, sequences: list[SequenceState]) -> Iterable[Sample]:
        """Samples the next token of each sequence."""
        if not sequences or self._continuation is None:
            return ()
        if self._rows:
            last = torch.tensor([each.tokens[-1:] for each in sequences], device=self._forward.device)
            self._continuation.extend([self._rows[each] for each in sequences], last)
        self._rows = {each: row if self._rows else 0 for row, each in enumerate(sequences)}
        logits = self._forward.head.logits(self._continuation.hidden[:, -1]).expand(len(sequences), -1)
        return sample_next([[each] for each in sequences], logits, self._vocabulary)

    def close(self) -> None:
        """Frees the model's cache."""
        self._continuation, self._rows = None, {}
