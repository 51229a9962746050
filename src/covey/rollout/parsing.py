"""Parses the ids that an engine has sampled into a `Reply`."""

from collections.abc import Sequence
from typing import Any

from covey.chat.template import Template
from covey.engines.base import Sampling
from covey.engines.vocabulary import Vocabulary
from covey.records import Reply, Row


def parse_sampled(
    template: Template,
    vocabulary: Vocabulary,
    prompt: tuple[int, ...],
    ids: Sequence[int],
    sampling: Sampling,
    tools: Sequence[dict[str, Any]] = (),
    begun: Sequence[int] = (),
    row: Row | None = None,
) -> Reply:
    """Parses the ids that follow a prompt, without the end token or stop string that ended them.

    A single turn gives its `row`, whose started turn, if it has one, is part of the reply.
    """
    if ids and ids[-1] in vocabulary.stop_tokens(sampling):
        ids = ids[:-1]
    if row is not None:
        return template.parse_reply(row, prompt, ids, sampling.stop, tools)
    return template.parser.parse(prompt, ids, sampling.stop, tools, begun)
