"""Parsing what an engine has sampled."""

from collections.abc import Sequence
from typing import Any

from covey.data.template import Template
from covey.engines.base import Sampling
from covey.engines.draft import Vocabulary
from covey.records import Reply


def parse_sampled(
    template: Template,
    vocabulary: Vocabulary,
    prompt: tuple[int, ...],
    ids: Sequence[int],
    sampling: Sampling,
    tools: Sequence[dict[str, Any]] = (),
    begun: Sequence[int] = (),
) -> Reply:
    """The reply in the ids that follow a prompt, without the end token or stop string that ended it."""
    if ids and ids[-1] in vocabulary.ends(sampling):
        ids = ids[:-1]
    return template.replies.parse(prompt, ids, sampling.stop, tools, begun)
