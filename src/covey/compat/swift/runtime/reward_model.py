"""Makes a class in `rm_plugins`, with its model, one of a run's rewards."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import AutoConfig

from covey.compat.swift.runtime.inference import Template, load_chat_model
from covey.compat.swift.runtime.loading import Plugins, construct
from covey.compat.swift.runtime.reward import build_swift_scorer, call_plugin
from covey.compat.swift.runtime.rm_plugins import DefaultRMPlugin, GenRMPlugin
from covey.errors import InputError
from covey.kernels.patching import MODEL_LOCK
from covey.model.loading import ModelSpec, explain_load_errors
from covey.parts import PathField
from covey.rewards.builtin.base import Builtin
from covey.rewards.builtin.reward_model import Classifier
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer


@dataclass(frozen=True)
class RewardModel(Builtin):
    """The reward-model plugin that is registered under `key`, run on `model`: a classifier or a chat model."""

    model: Annotated[str, PathField()]
    key: str = "default"
    plugins: tuple[str, ...] = ()
    args: dict[str, Any] = field(default_factory=dict)

    def scorer(self, context: RewardContext) -> Scorer:
        cls = Plugins.read(self.plugins).find("rm_plugins", self.key)
        if not (isinstance(cls, type) and "__call__" in dir(cls)):
            raise InputError(f"rm_plugins['{self.key}'] must be a class with a method `__call__(self, inputs)`.")
        remote_code = bool(self.args.get("trust_remote_code"))
        load: Callable[[], Any]
        if cls is DefaultRMPlugin or self._is_classifier(remote_code):
            if issubclass(cls, GenRMPlugin):
                raise InputError(f"reward_model_plugin {self.key} needs a chat model; {self.model} is a classifier.")
            classifier = Classifier(self.model, context.device, context.dtype, remote_code)
            template, load = Template(classifier.tokenizer, classifier), lambda: classifier.model
        else:
            spec = ModelSpec.resolve(self.model, None, remote_code)
            template, load = Template(spec.tokenizer), lambda: load_chat_model(spec, context.device, context.dtype)
        plugin = cache(lambda: construct(cls, {"model": load(), "template": template}, {}))

        def score(completions: list[str], **keywords: Any) -> Any:
            columns = {name: values for name, values in keywords.items() if isinstance(values, list)}
            rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
            instance = plugin()
            with MODEL_LOCK, torch.no_grad():
                return call_plugin(instance, rows, keywords)

        score.__module__ = cls.__module__  # so that a resumed run notices an edit to the plugin
        return replace(build_swift_scorer(score, Path(self.model).name, cls.__call__, skip=2), in_process=True)

    def _is_classifier(self, remote_code: bool) -> bool:
        with explain_load_errors("reward_model", self.model):
            names = AutoConfig.from_pretrained(self.model, trust_remote_code=remote_code).architectures
        return any(name.endswith("ForSequenceClassification") for name in names or ())
