"""The `json_schema` reward."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jsonschema
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from covey.errors import InputError, short_repr
from covey.parts import PathOrName
from covey.records import Reply
from covey.rewards.builtin.base import Builtin
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer
from covey.text_files import read_text


@dataclass(frozen=True)
class JsonSchema(Builtin):
    """Gives 1 if the whole final text is JSON that fits the schema."""

    schema: PathOrName  # a mapping, or a JSON file

    def scorer(self, context: RewardContext) -> Scorer:
        validator = _build_validator(_read_schema(self.schema) if isinstance(self.schema, str) else self.schema)

        def score(_reply: Reply) -> bool:
            try:
                return bool(validator.is_valid(json.loads(_reply.text, parse_constant=_reject_constant)))
            except (ValueError, OverflowError, RecursionError):
                return False

        return self._wrap(score)


def _read_schema(file: str) -> Any:
    if not Path(file).is_file():
        raise InputError(f"json_schema: {file} is not a file. Give a JSON file, or the schema itself as a mapping.")
    try:
        return json.loads(read_text(Path(file)))
    except json.JSONDecodeError as error:
        raise InputError(f"json_schema: {file} is not JSON: {error}.") from None


def _build_validator(schema: Any) -> Any:
    if not isinstance(schema, dict):
        raise InputError(f"json_schema: a schema is a mapping such as {{type: object}}, not {short_repr(schema)}.")
    cls = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        cls.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"json_schema: the schema is invalid at {error.json_path}: {error.message}.") from None
    registry: Registry[Any] = Registry()  # without one, jsonschema downloads what a $ref names
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    return cls(schema, registry=registry)


def _check_references(resource: Resource[Any], resolver: Any) -> None:
    for key in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and (target := resource.contents.get(key)):
            try:
                resolver.lookup(target)
            except Unresolvable:
                raise InputError(
                    f"json_schema: {key} '{target}' is not in the schema, and nothing is fetched. Put it under $defs."
                ) from None
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
