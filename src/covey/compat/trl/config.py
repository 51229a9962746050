"""TRL's `GRPOConfig`."""

import json
from typing import Any

from covey.compat.scripts import Options
from covey.compat.trl.translate import TRL

_OF_THE_TRAINER = ("logging_steps", "logging_strategy", "logging_first_step", "eval_on_start", "resume_from_checkpoint")


class GRPOConfig(Options):
    """TRL's options, by keyword. They are checked when a trainer is made, and read again when it trains."""

    _dialect = TRL
    logging_steps: float = 10
    logging_strategy = "steps"
    logging_first_step = eval_on_start = False

    def __init__(self, output_dir: Any = None, **options: Any) -> None:
        super().__init__(**options | ({} if output_dir is None else {"output_dir": output_dir}))

    def for_loading(self) -> dict[str, Any]:
        given = self.model_init_kwargs or {}
        return dict(json.loads(given) if isinstance(given, str) else given)

    def for_translation(self) -> dict[str, Any]:
        """Without the options that the trainer acts on itself."""
        options = {name: value for name, value in vars(self).items() if name not in _OF_THE_TRAINER}
        dtypes = {name: value for name, value in self.for_loading().items() if name in ("dtype", "torch_dtype")}
        if self.eval_strategy == "steps" and not self.eval_steps:
            options["eval_steps"] = self.logging_steps
        return options | {"model_init_kwargs": dtypes or None}
