"""Keeps the trainer's model usable when vLLM runs the same transformers classes in the same process."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel


class SharedClasses:
    """The transformers classes of a model, as they were before vLLM started.

    For a model that it has no code for (SmolLM3, OLMo, Phi), vLLM replaces the decoder class's `__init__` and
    `__call__`. Before 0.35, only vLLM can then build or call an instance of that class.
    """

    def __init__(self, model: nn.Module) -> None:
        ancestors = {cls for module in model.modules() for cls in type(module).__mro__}
        self._originals = {cls: (cls.__bases__, cls.__init__) for cls in ancestors if issubclass(cls, PreTrainedModel)}

    def isolate(self) -> None:
        """Limits vLLM's changes to the instances that it has built."""
        for cls in self._changed():
            cls.__init__, cls.__call__ = self._originals[cls][1], _only_for_vllm(cls.__call__)

    def restore(self) -> None:
        """Undoes vLLM's changes, once its model is gone."""
        for cls in self._changed():
            cls.__bases__, cls.__init__ = self._originals[cls]
            del cls.__call__

    def _changed(self) -> list[Any]:
        return [cls for cls, (bases, _) in self._originals.items() if cls.__bases__ != bases]


def _only_for_vllm(compiled_call: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        chosen = compiled_call if "do_not_compile" in vars(module) else nn.Module.__call__  # set by vLLM's `__init__`
        return chosen(module, *args, **kwargs)

    return call
