"""A stand-in for the model's choices, since a random one never writes a tool call. All else is real."""

from covey.engines.builtin import scheduler
from tests.helpers import tiny


def save(folder, template=tiny.TEMPLATE):
    tokenizer = tiny.byte_tokenizer(template=template)
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def count_prefills(monkeypatch):
    """Returns a list that gets, for each admitted sequence, how many of its tokens were not cached."""
    counts, prefill = [], scheduler.Scheduler._prefill

    def counting(self, fresh):
        counts.extend(span.count for _, span in fresh)
        prefill(self, fresh)

    monkeypatch.setattr(scheduler.Scheduler, "_prefill", counting)
    return counts


def speak(monkeypatch, reply, spelt=False, tokenizer=None):
    """`reply` takes the text so far and the key of the draws. Log-probs are the model's own.

    With `spelt`, the reply is drawn one character at a time, so it has no special tokens.
    """
    tokenizer = tokenizer or tiny.byte_tokenizer()

    def advance(lanes, logits, vocabulary):
        for lane, logprobs in zip(lanes, logits.log_softmax(-1), strict=True):
            for draft in lane:
                said = reply(tokenizer.decode(draft.request.prompt), draft.request.key)
                ids = [token for piece in (said if spelt else [said]) for token in tokenizer.encode(piece)]
                token = [*ids, tiny.TURN_END][len(draft.tokens)]
                draft.add(token, logprobs[token].item(), 1.0)

    monkeypatch.setattr(scheduler, "advance", advance)
