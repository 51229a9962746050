"""One thing that is wrong with a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.observe.terminal import one_line


@dataclass(frozen=True)
class Finding:
    kind: str  # each is told once in a run
    summary: str
    evidence: str = ""
    remedy: str = ""
    examples: Sequence[str] = ()  # of the model's text

    def __str__(self) -> str:
        shown = "".join(f"\n  example: {one_line(text, 160) or '(empty)'}" for text in self.examples)
        return " ".join(filter(None, (self.summary, self.evidence, self.remedy))) + shown
