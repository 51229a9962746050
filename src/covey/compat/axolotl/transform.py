"""Running one of Axolotl's dataset transforms. Run files keep this path, so it cannot change."""

import inspect
from typing import Any

from covey import plugins
from covey.errors import InputError, short_repr
from covey.records import Row

__all__ = ["Transform"]


class _Config(dict[str, Any]):
    """Keys are attributes too, and one that is missing is None."""

    def __getitem__(self, name: str) -> Any:
        return _wrapped(self.get(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]


def _wrapped(value: Any) -> Any:
    return (
        _Config(value) if isinstance(value, dict) else list(map(_wrapped, value)) if isinstance(value, list) else value
    )


class Transform:
    def __init__(self, factory: str, config: dict[str, Any], index: int = 0) -> None:
        made = plugins.load_callable(factory, "datasets.type")(_Config(config), dataset_idx=index)
        self._function, options = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
        if not callable(self._function):
            raise InputError(f"{factory} must return a function, or that and its options, not {short_repr(made)}.")
        self._removed, self._is_batched = options.get("remove_columns") or (), bool(options.get("batched"))
        self._keywords = dict(options.get("fn_kwargs") or {})
        if "tokenizer" in inspect.signature(self._function).parameters:
            from covey.model.loading import ModelSpec

            found = config["base_model"], config.get("tokenizer_config"), bool(config.get("trust_remote_code"))
            self._keywords["tokenizer"] = ModelSpec.resolve(*found).tokenizer

    def __call__(self, row: Row) -> Row:
        removed = (
            list(row)
            if self._removed == "__all__"
            else [self._removed]
            if isinstance(self._removed, str)
            else self._removed
        )
        changes = self._function(
            {name: [cell] for name, cell in row.items()} if self._is_batched else row, **self._keywords
        )
        if self._is_batched:
            changes = {name: cells[0] for name, cells in changes.items()}
        return dict.fromkeys(removed, ...) | dict(changes or {})
