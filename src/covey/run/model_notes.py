"""What a run notes about its model and tokenizer, so that a checkpoint can be made into a model without them."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

from tokenizers import AddedToken

from covey.model.loading import Blueprint
from covey.run.settings import Run

_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class ModelNotes:
    """How a run's model and tokenizer differ from their files: a chat template, added tokens, a resized embedding."""

    base: str | None = None  # where a model that was passed as an object came from, if only an adapter is trained
    embedded: int | None = None  # the rows of its embedding
    chat_template: str | None = None
    tokens: list[dict[str, Any]] = field(default_factory=list)  # the added ones of a tokenizer passed as an object
    roles: dict[str, str] = field(default_factory=dict)  # its `eos_token` and the like

    @classmethod
    def of(cls, run: Run, blueprint: Blueprint) -> "ModelNotes":
        tokenizer, is_object = blueprint.tokenizer, not isinstance(run.tokenizer, str | None)
        template = tokenizer.chat_template if is_object or blueprint.has_new_template else None
        added = sorted(tokenizer.added_tokens_decoder.items()) if is_object else []
        roles = tokenizer.special_tokens_map if is_object else {}
        base = blueprint.config.name_or_path if run.lora and not isinstance(run.model, str) else None
        return cls(
            base=os.path.abspath(base) if base and os.path.isdir(base) else base or None,
            embedded=blueprint.embedded,
            chat_template=template if isinstance(template, str) else None,
            tokens=[{flag: getattr(token, flag) for flag in _TOKEN_FLAGS} for _, token in added],
            roles={role: token for role, token in roles.items() if isinstance(token, str)},
        )

    def plain(self) -> dict[str, Any]:
        """As JSON can hold them. They are the keywords of this class."""
        return asdict(self)

    def restore_tokens(self, tokenizer: Any) -> None:
        """Adds to the base's tokenizer what the run's had."""
        tokenizer.add_tokens([AddedToken(**token) for token in self.tokens])
        for role, token in self.roles.items():
            setattr(tokenizer, role, token)
