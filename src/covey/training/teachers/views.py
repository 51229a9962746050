"""Showing a teacher the student's tokens after a privileged prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from covey.control_tokens import replace_last
from covey.data import long_texts
from covey.data.messages import text_of
from covey.data.template import Template
from covey.errors import InputError, brief
from covey.records import Prompt, Row, Transcript


@dataclass(frozen=True)
class View:
    template: Template
    column: str

    def row(self, row: Row) -> Row:
        """As the teacher reads it."""
        told, prompt = self.told(row), row["prompt"]
        if isinstance(prompt, str):
            return row | {"prompt": told}
        at = _last_question(row)
        return row | {"prompt": [*prompt[:at], prompt[at] | {"content": told}, *prompt[at + 1 :]]}

    def told(self, row: Row) -> str:
        if not isinstance(told := row.get(self.column), str) or not told.strip():
            raise InputError(f"teacher.prompt: the column '{self.column}' must hold text, not {brief(told)}.")
        long_texts.check(told, f"teacher.prompt: the column '{self.column}'")
        return told

    def transcripts(self, prompt: Prompt, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """Sampled ids stay as they are. A side conversation, which lacks the question, stays whole."""
        seen = [self._of(prompt, transcript) for transcript in transcripts]
        if not any(seen):
            raise InputError("the episode never put the row's question to the model, so teacher.prompt has no place.")
        return [new or old for new, old in zip(seen, transcripts, strict=True)]

    def _of(self, prompt: Prompt, transcript: Transcript) -> Transcript | None:
        row, start = prompt.row, len(prompt.tokens)
        if transcript.prompt[:start] == prompt.tokens:
            opening = self.template.encode(self.row(row))
        else:  # an episode has added to the question, or put something before it
            start, controls = len(transcript.prompt), self.template.controls
            asked = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][_last_question(row)]["content"]
            told = controls.escape(self.told(row), "user")
            text = replace_last(controls.decode(transcript.prompt), text_of(asked).strip() or "\0", told)
            if text is None:
                return None
            opening = tuple(self.template.ids(text))
        mask, logprobs = (False,) * len(opening), (0.0,) * len(opening)
        return replace(
            transcript,
            tokens=opening + transcript.tokens[start:],
            mask=mask + transcript.mask[start:],
            logprobs=logprobs + transcript.logprobs[start:],
        )


def _last_question(row: Row) -> int:
    asked = [at for at, message in enumerate(row["prompt"]) if message["role"] == "user"]
    if not asked:
        raise InputError("teacher.prompt replaces the last user's message, and this row has none.")
    return asked[-1]
