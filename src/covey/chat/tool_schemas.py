"""Makes a Python function a tool: builds its JSON schema, and validates the arguments that a model gives it."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from covey.errors import InputError, first_line
from covey.plugins import callable_name, unwrap_partial

_SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises):$", re.MULTILINE)


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out the title that pydantic gives each parameter."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Builds a function's tool schema from its annotations and its docstring, which is in Google's style."""
    parameters = _arguments_model(function).model_json_schema(schema_generator=_WithoutTitles)
    schema = {"name": callable_name(function), "description": _SECTION.split(_docstring(function))[0].strip()}
    shown = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
    return {"type": "function", "function": schema | {"parameters": shown}}


def validate_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Converts the arguments to their declared types, or raises a `ValueError` whose message is for the model."""
    model = _arguments_model(function)
    try:
        values = model.model_validate(arguments)
    except ValidationError as error:
        raise ValueError("; ".join(f"{p['loc'][0]}: {p['msg']}" for p in error.errors())) from None
    named = {str(model.model_fields[key].alias): getattr(values, key) for key in model.model_fields}
    return {name: value for name, value in named.items() if name in arguments} | (values.model_extra or {})


def _docstring(function: Any) -> str:
    return inspect.getdoc(unwrap_partial(function)) or ""


@functools.lru_cache(1024)
def _arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        fields: dict[str, Any] = {}
        for index, p in enumerate(parameters):  # aliases, since a parameter may be called `schema` or `_id`
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in getattr(function, "keywords", ()):
                entry = re.search(rf"(?m)^( +){p.name}(?: \(.*?\))?: *(.*(?:\n\1 +.*)*)", _docstring(function))
                default = ... if p.default is p.empty else p.default
                field = Field(default, alias=p.name, description=entry and " ".join(entry[2].split()))
                fields[f"p{index}"] = Any if p.annotation is p.empty else p.annotation, field
            elif p.kind is p.POSITIONAL_ONLY:
                raise TypeError(f"`{p.name}` cannot be passed by name")
        extra: Any = "allow" if any(p.kind is p.VAR_KEYWORD for p in parameters) else "forbid"
        model = create_model("Arguments", __config__=ConfigDict(extra=extra, coerce_numbers_to_str=True), **fields)
        model.model_json_schema()
    except (ValueError, TypeError, NameError, RuntimeError) as error:
        name = callable_name(function)
        raise InputError(f"The tool {name} cannot be described in JSON: {first_line(error)}") from None
    return model
