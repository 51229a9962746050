"""Translates ms-swift's options for rewards and schedulers into keys of a run file."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey import parts
from covey.compat.reader import OptionReader, present
from covey.compat.shared import rewards as shared
from covey.compat.swift.options import OPTIONS, SCHEDULER_OPTIONS
from covey.compat.swift.runtime.orms import Format, ReActFormat
from covey.errors import InputError

_RUNTIME = "covey.compat.swift.runtime"
_ACCURACY = {"use": f"{_RUNTIME}.orms.math_accuracy"}
_CORNERS = ("wrong_short", "wrong_long", "correct_short", "correct_long")
_MAX_TOKENS = "${sampling.max_tokens}"
_OBSERVATION_TOKENS = 4096  # allowed for in an episode, besides its replies
# A server passes its scheduler's options to the trainer in a second name for its model, which starts with this.
_NOTICE = "ms-swift:"


def rewards_and_episode(reader: OptionReader, engine: dict[str, Any]) -> dict[str, Any]:
    """Returns the run-file keys for the rewards, and for the episode and its limits if there is a scheduler."""
    episode = _translate_episode(reader, engine)
    if shared.are_replaced(reader):
        return episode
    rewards = [*(_translate_reward(reader, str(key)) for key in reader["reward_funcs"]), *_translate_models(reader)]
    if not episode.get("episode", {}).get("use_gym_env"):
        if episode and not (rewards or reader.peek("teacher_model") or reader.peek("teacher_model_server")):
            reader.refuse("reward_funcs", "a scheduler gives no reward of its own. Name one, or set use_gym_env.")
        return shared.to_run_keys(shared.apply_weights(reader, rewards)) | episode
    gym = episode["episode"] | {"name": "gym_reward"}
    *rewards, episode["episode"] = shared.apply_weights(reader, [*rewards, gym])
    return shared.to_run_keys(rewards) | episode


def scheduler_notice(reader: OptionReader) -> str | None:
    """Returns the model name through which `swift rollout` passes its scheduler to the trainer, where that runs."""
    if not reader["multi_turn_scheduler"]:
        return None
    reader.remarks.append("The scheduler runs in the trainer, which needs the same --external_plugins.")
    return _NOTICE + json.dumps(present(**{role: reader[role] for role in SCHEDULER_OPTIONS}), separators=(",", ":"))


def _translate_reward(reader: OptionReader, key: str) -> dict[str, Any]:
    """Returns covey's equivalent of a built-in, unless a plugin registers another reward under its name."""
    match "" if _is_overridden(reader, "orms", key) else key:
        case "accuracy":
            return _ACCURACY | {"name": "MathAccuracy"}
        case "format" | "react_format":
            cls = Format if key == "format" else ReActFormat
            return {"use": "regex", "name": cls.__name__, "pattern": cls.PATTERN, "match": "full"}
        case "cosine":
            corners = {corner: reader[f"cosine_{corner}"] for corner in _CORNERS}
            max_len = reader["cosine_max_len"] or _MAX_TOKENS
            return {"use": "cosine", "name": "CosineReward", "max_len": max_len, **corners, "accuracy": _ACCURACY}
        case "repetition":
            n, penalty = reader["repetition_n_grams"], reader["repetition_max_penalty"]
            return {"use": "repetition", "name": "RepetitionPenalty", "n": n, "max_penalty": penalty}
        case "soft_overlong":
            if not reader["soft_cache_length"]:
                reader.refuse("soft_cache_length", "the soft_overlong reward needs it.")
            max_len = reader["soft_max_length"] or _MAX_TOKENS
            return present(use=key, name="SoftOverlong", max_len=max_len, cache_len=reader["soft_cache_length"])
    return {"use": f"{_RUNTIME}.Reward", "key": key, "plugins": _plugin_files(reader), "args": _plugin_args(reader)}


def _translate_models(reader: OptionReader) -> list[dict[str, Any]]:
    models = list(map(str, reader["reward_model"] or ()))
    keys = (models and reader["reward_model_plugin"]) or ["default"] * len(models)
    if len(keys) != len(models):
        reader.refuse("reward_model_plugin", f"it has {len(keys)} values, for {len(models)} reward models.")
    return [
        {"use": "reward_model", "model": model, "name": os.path.basename(model.rstrip("/"))}
        if key == "default" and not _is_overridden(reader, "rm_plugins", key)
        else {"use": f"{_RUNTIME}.RewardModel", "model": model, "key": key}
        | {"plugins": _plugin_files(reader), "args": _plugin_args(reader)}
        for model, key in zip(models, keys, strict=False)
    ]


def _translate_episode(reader: OptionReader, engine: dict[str, Any]) -> dict[str, Any]:
    is_local = reader["multi_turn_scheduler"] is not None
    if not is_local and engine.get("url") and reader.is_live:
        for role, value in _fetch_server_scheduler(engine).items():
            if role in SCHEDULER_OPTIONS and role not in reader:
                reader.give(role, value)
    if (key := reader["multi_turn_scheduler"]) is None:
        if "url" in engine and not reader.is_live:
            reader.remarks.append("If `swift rollout` was given a scheduler, pass that here too.")
        return {}
    scale = (reader["loss_scale"] or ("default" if is_local else "last_round")).removesuffix("+ignore_empty_think")
    if scale not in ("default", "last_round"):
        reader.refuse("loss_scale", "covey trains all the assistant's turns (default), or the last (last_round).")
    turns, per_turn, uses_gym = reader["max_turns"], reader.peek("max_completion_length"), reader["use_gym_env"]
    episode = {
        "use": f"{_RUNTIME}.Scheduler",
        "key": key,
        "plugins": _plugin_files(reader),
        "tokenizer": "${model}",
        "max_turns": turns,
        "gym_env": reader["gym_env"],
        "use_gym_env": bool(reader["gym_env"]) if uses_gym is None else uses_gym,
        "last_round": scale == "last_round",
        "pass_dataset": is_local or reader["vllm_server_pass_dataset"],
    } | present(trust_remote_code=reader.peek("trust_remote_code"))
    is_bounded = turns and reader.peek("loss_type") != "dr_grpo"
    per_round = turns * per_turn + _OBSERVATION_TOKENS if is_bounded else None
    tokens = reader.choice("completion_length_limit_scope", {"total": per_turn, "per_round": per_round})
    return {"episode": episode, "limits": {"turns": turns, "seconds": None} | present(tokens=tokens)}


def _fetch_server_scheduler(engine: dict[str, Any]) -> dict[str, Any]:
    from covey.engines.vllm.connection import Connection

    server = Connection(engine["url"][0], timeout=60, retries=0)
    server.wait_until_up(engine.get("start_timeout", 240))
    with suppress(InputError, LookupError, TypeError, ValueError):  # the plan tells what is wrong with a server
        for name in (card["id"] for card in server.call("GET", "/v1/models")["data"]):
            if name.startswith(_NOTICE):
                return dict(json.loads(name.removeprefix(_NOTICE)))
    return {}


def _plugin_files(reader: OptionReader) -> list[str]:
    return [os.path.abspath(file) for file in (*reader["external_plugins"], *reader["custom_register_path"])]


def _is_overridden(reader: OptionReader, registry: str, key: str) -> bool:
    """Returns whether a plugin replaces this built-in. `covey convert` runs no plugin, so it searches their text."""
    if not (reader.peek("external_plugins") or reader.peek("custom_register_path")):
        return False
    if reader.is_live:
        from covey.compat.swift.runtime.loading import Plugins

        return Plugins.read(_plugin_files(reader)).overrides(registry, key)
    named = re.compile(rf"""\b{registry}\b[^\n]*["']{re.escape(key)}["']\s*(\]\s*=|:)""")
    return any(
        file.is_file() and named.search(file.read_text(errors="replace")) for file in map(Path, _plugin_files(reader))
    )


def _plugin_args(reader: OptionReader) -> dict[str, Any]:
    """Returns the options that a plugin may read. Environment variables are left out, as they may be secrets."""
    values = {name: value for name, value in reader.values_by_name.items() if name.isidentifier() and name.islower()}
    values = {name: value for name, value in values.items() if OPTIONS[name].role != "model"}
    return dict(parts.dump(values)) | {"model": "${model}", "max_completion_length": _MAX_TOKENS}
