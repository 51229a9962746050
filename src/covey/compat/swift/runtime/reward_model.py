"""A class in `rm_plugins`, with its model, as one of a run's rewards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch

from covey.compat.swift.runtime import arguments
from covey.compat.swift.runtime.inference import Template, chat_model
from covey.compat.swift.runtime.loading import Plugins, construct
from covey.compat.swift.runtime.rm_plugins import DefaultRMPlugin, GenRMPlugin
from covey.errors import InputError
from covey.kernels.patching import MODEL_LOCK
from covey.model.loading import ModelSpec, explain_load_errors
from covey.parts import PathField
from covey.rewards.builtin import Builtin
from covey.rewards.classifier import Classifier
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer


@dataclass(frozen=True)
class RewardModel(Builtin):
    model: Annotated[str, PathField()]
    key: str = "default"
    plugins: tuple[str, ...] = ()
    args: dict[str, Any] = field(default_factory=dict)

    holds_state: ClassVar[bool] = True

    def scorer(self, context: RewardContext) -> Scorer:
        kind = Plugins.at(self.plugins).find("rm_plugins", self.key)
        if not (isinstance(kind, type) and "__call__" in dir(kind)):
            raise InputError(f"rm_plugins['{self.key}'] must be a class with a method `__call__(self, inputs)`.")
        remote_code = bool(self.args.get("trust_remote_code"))
        load: Callable[[], Any]
        if kind is DefaultRMPlugin or self._classifies(remote_code):
            if issubclass(kind, GenRMPlugin):
                raise InputError(f"reward_model_plugin {self.key} needs a chat model; {self.model} is a classifier.")
            classifier = Classifier(self.model, context.device, context.dtype, remote_code)
            template, load = Template(classifier.tokenizer, classifier), lambda: classifier.model
        else:
            spec = ModelSpec.resolve(self.model, None, remote_code)
            template, load = Template(spec.tokenizer), lambda: chat_model(spec, context.device, context.dtype)
        plugin = cache(lambda: construct(kind, {"model": load(), "template": template}, {}))

        def score(completions: list[str], **keywords: Any) -> Any:
            made = plugin()
            with MODEL_LOCK, torch.no_grad():
                return arguments.call(made, arguments.rows_of(keywords), keywords)

        score.__module__ = kind.__module__  # so that a resumed run notices an edit to the plugin
        return arguments.scorer_for(score, Path(self.model).name, kind.__call__, skip=2)

    def _classifies(self, remote_code: bool) -> bool:
        from transformers import AutoConfig

        with explain_load_errors("reward_model", self.model):
            kinds = AutoConfig.from_pretrained(self.model, trust_remote_code=remote_code).architectures
        return any(kind.endswith("ForSequenceClassification") for kind in kinds or ())
