"""TRL's `GRPOConfig`, as a dataclass that is built from the table of TRL's options."""

import json
import logging
import os
import re
from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from covey import parts
from covey.compat.options import ROLES, VLLM_OPTIONS, Option
from covey.compat.trainers import ConfigBase
from covey.compat.trl.translate import TRL

_TRAINER_DEFAULTS = {"logging_strategy": "steps", "logging_first_step": False, "eval_on_start": False}
_FIELD_TYPES: dict[str, Any] = {"logging_first_step": bool, "eval_on_start": bool, "bf16": bool}
# TRL and open-r1 keep these in other classes, which a script parses beside this one.
_ELSEWHERE = re.compile(
    r"model_(name|rev)|tokenizer_|(torch_)?dtype|attn_|use_(peft|rslora|dora|bnb)|lora_|load_in|bnb_|dataset(?!_num)|"
    r"reward_(funcs|model)|cosine_|repetition_(n|max)|max_completion_len$|soft_|code_|ignore_bias|parallel_code|"
    r"env$|bias$|streaming|test_split|[A-Z]|.*\*"
)
# A script that has one of these declares it in a class of its own.
_TRL_S_OWN = ("gpu_memory_utilization", "tensor_parallel_size", "max_model_len", "enable_prefix_caching", "dtype")
_OF_FORKS = {f"vllm_{name}" for name in VLLM_OPTIONS if name not in (*_TRL_S_OWN, "model_impl")}


def _default(option: Option) -> Any:
    default = option.default[0] if isinstance(option.default, tuple) else option.default
    return _TRAINER_DEFAULTS.get(option.name, default)


def _field_type(option: Option) -> Any:
    """Returns the type for a parser of flags. Values of other types stay text until they are translated."""
    kind = _FIELD_TYPES.get(option.name) or (ROLES[option.role].kind if option.role else str)
    if get_origin(kind) is tuple:
        return list[str] if option.default is None else str
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return bare if bare in (bool, int, float) else str


_FIELDS = {name: each for name, each in TRL.options.items() if not (_ELSEWHERE.match(name) or name in _OF_FORKS)}
if TYPE_CHECKING:
    _Fields = ConfigBase
else:  # a real dataclass, for HfArgumentParser, `dataclasses.replace` and subclasses that add fields
    _fields = [(name, _field_type(option), field(default=_default(option))) for name, option in _FIELDS.items()]
    _Fields = make_dataclass("_Fields", _fields, bases=(ConfigBase,), init=False, repr=False, eq=False)
    _Fields.__module__ = __name__


class GRPOConfig(_Fields):
    """TRL's options, by keyword. They are checked when a trainer is made, and read again when it trains."""

    _dialect = TRL

    def __init__(self, output_dir: Any = None, **options: Any) -> None:
        super().__init__(**options | ({} if output_dir is None else {"output_dir": output_dir}))

    @property
    def world_size(self) -> int:
        return int(os.environ.get("WORLD_SIZE", 1))

    def get_process_log_level(self) -> int:
        """Returns `log_level` as a level of `logging`."""
        return logging.getLevelNamesMapping().get(str(self.log_level).upper(), logging.WARNING)


def model_init_kwargs(args: GRPOConfig) -> dict[str, Any]:
    """Returns the option of this name as a mapping, which may have been given as JSON."""
    given = args.model_init_kwargs or {}
    return dict(json.loads(given) if isinstance(given, str) else given)


def options_to_translate(args: GRPOConfig) -> dict[str, Any]:
    """Returns the options, less those that the trainer acts on itself and the defaults that a parser filled in."""
    parts.build(parts.NonNegative, args.logging_steps, "logging_steps")
    given = args.to_dict()
    is_filled = given.keys() >= _FIELDS.keys()
    options = {
        name: value
        for name, value in given.items()
        if name not in (*_TRAINER_DEFAULTS, "logging_steps", "resume_from_checkpoint")
        and not (is_filled and name in _FIELDS and value == _default(_FIELDS[name]))
    }
    dtypes = {name: value for name, value in model_init_kwargs(args).items() if name in ("dtype", "torch_dtype")}
    if eval_strategy(args) == "steps" and not args.eval_steps:
        options["eval_steps"] = args.logging_steps
    return options | {"model_init_kwargs": dtypes or None}


def eval_strategy(args: GRPOConfig) -> Any:
    """Returns `eval_strategy`, or its older name `evaluation_strategy`. None if there is to be no evaluation."""
    return next((each for each in (args.eval_strategy, args.evaluation_strategy) if each and each != "no"), None)
