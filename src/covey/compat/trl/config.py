"""TRL's `GRPOConfig`."""

from typing import Any

from covey.compat.scripts import Options
from covey.compat.trl.translate import TRL


class GRPOConfig(Options):
    """TRL's options, by keyword. They are checked when a trainer is made, and read again when it trains."""

    _dialect = TRL

    def __init__(self, output_dir: Any = None, **options: Any) -> None:
        super().__init__(**options | ({} if output_dir is None else {"output_dir": output_dir}))
