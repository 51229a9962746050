"""Runs one of Axolotl's dataset transforms. Run files name this module, so it cannot move."""

import inspect
from typing import Any

from covey import plugins
from covey.errors import InputError, short_repr
from covey.records import Row

__all__ = ["Transform"]


class _Config(dict[str, Any]):
    """Axolotl's `cfg`: keys are attributes too, and a missing one is None."""

    def __getitem__(self, name: str) -> Any:
        return _wrapped(self.get(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]


def _wrapped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_wrapped, value))
    return _Config(value) if isinstance(value, dict) else value


class Transform:
    """A `data.transform` that calls the function which an Axolotl dataset's `type` returns."""

    def __init__(self, factory: str, config: dict[str, Any], index: int = 0) -> None:
        made = plugins.load_callable(factory, "datasets.type")(_Config(config), dataset_idx=index)
        self._function, options = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
        if not callable(self._function):
            raise InputError(f"{factory} must return a function, or that and its options, not {short_repr(made)}.")
        self._removed = options.get("remove_columns") or ()
        self._is_batched = bool(options.get("batched"))
        self._keywords = dict(options.get("fn_kwargs") or {})
        if "tokenizer" in inspect.signature(self._function).parameters:
            from covey.model.loading import ModelSpec

            tokenizer, remote_code = config.get("tokenizer_config"), bool(config.get("trust_remote_code"))
            self._keywords["tokenizer"] = ModelSpec.resolve(config["base_model"], tokenizer, remote_code).tokenizer

    def __call__(self, row: Row) -> Row:
        removed = list(row) if self._removed == "__all__" else self._removed
        removed = [removed] if isinstance(removed, str) else removed
        if self._is_batched:
            columns = self._function({name: [cell] for name, cell in row.items()}, **self._keywords)
            changes = {name: cells[0] for name, cells in columns.items()}
        else:
            changes = self._function(row, **self._keywords)
        return dict.fromkeys(removed, ...) | dict(changes or {})
