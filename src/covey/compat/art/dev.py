"""ART's typed dicts of options. Calling one gives a plain dict, whose keys are checked where it is used."""

from typing import Any

InternalModelConfig = dict[str, Any]
InitArgs = dict[str, Any]
PeftArgs = dict[str, Any]
LoRAConfig = dict[str, Any]
EngineArgs = dict[str, Any]
TrainerArgs = dict[str, Any]
OpenAIServerConfig = dict[str, Any]
ServerArgs = dict[str, Any]
TrainConfig = dict[str, Any]
