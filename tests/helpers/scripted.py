"""A stand-in for the model's choices, since a random one never writes a tool call. All else is real."""

from covey.engines.builtin import executor
from tests.helpers import tiny


def save(folder, template=tiny.TEMPLATE):
    tokenizer = tiny.byte_tokenizer(template=template)
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def count_prefills(monkeypatch):
    """Returns a list that gets, for each admitted sequence, how many of its tokens were not cached."""
    counts, prefill = [], executor.Executor.prefill

    def counting(self, sequences):
        counts.extend(sequence.table.num_to_prefill for sequence in sequences)
        prefill(self, sequences)

    monkeypatch.setattr(executor.Executor, "prefill", counting)
    return counts


def speak(monkeypatch, reply, spelt=False, tokenizer=None):
    """`reply` takes the text so far and the key of the draws. Log-probs are the model's own.

    With `spelt`, the reply is drawn one character at a time, so it has no special tokens.
    """
    tokenizer = tokenizer or tiny.byte_tokenizer()

    def sample_next(rows, logits, vocabulary):
        for row, logprobs in zip(rows, logits.log_softmax(-1), strict=True):
            for sequence in row:
                said = reply(tokenizer.decode(sequence.request.prompt), sequence.request.key)
                ids = [token for piece in (said if spelt else [said]) for token in tokenizer.encode(piece)]
                token = [*ids, tiny.TURN_END][len(sequence.tokens)]
                yield sequence, token, logprobs[token].item(), 1.0, None

    monkeypatch.setattr(executor, "sample_next", sample_next)
