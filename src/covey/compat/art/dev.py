"""In ART these are typed dicts, so calling one gives a plain dict. Their keys are checked where they are used."""

from typing import Any

InternalModelConfig = dict[str, Any]
InitArgs = dict[str, Any]
PeftArgs = dict[str, Any]
EngineArgs = dict[str, Any]
TrainerArgs = dict[str, Any]
OpenAIServerConfig = dict[str, Any]
ServerArgs = dict[str, Any]
TrainConfig = dict[str, Any]
