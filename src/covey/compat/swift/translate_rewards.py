"""ms-swift's rewards and schedulers, as keys of a run file."""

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
from covey.errors import InputError

_RUNTIME = "covey.compat.swift.runtime"
_PATTERNS = {
    "format": ("Format", r"(?s)<think>.*?</think>\s*<answer>.*?</answer>"),
    "react_format": ("ReActFormat", r"(?s)<think>.*?</think>\s*Action:.*?Action Input:.*"),
}
_ACCURACY = {"use": "math", "column": "solution"}
_CORNERS = ("wrong_short", "wrong_long", "correct_short", "correct_long")
_LONGEST = "${sampling.max_tokens}"
_ROOM_FOR_OBSERVATIONS = 4096  # tokens
# A server tells its trainer of a scheduler through a second name for its model.
_NOTICE = "ms-swift:"


def rewards_and_episode(sheet: OptionReader, engine: dict[str, Any]) -> dict[str, Any]:
    episode = _episode(sheet, engine)
    if shared.are_replaced(sheet):
        return episode
    rewards = [*(_function(sheet, str(key)) for key in sheet["reward_funcs"]), *_models(sheet)]
    if not episode.get("episode", {}).get("use_gym_env"):
        if episode and not (rewards or sheet.peek("teacher_model") or sheet.peek("teacher_model_server")):
            sheet.refuse("reward_funcs", "a scheduler gives no reward of its own. Name one, or set use_gym_env.")
        return shared.to_run_keys(shared.apply_weights(sheet, rewards)) | episode
    *rewards, episode["episode"] = shared.apply_weights(sheet, [*rewards, episode["episode"] | {"name": "gym_reward"}])
    return shared.to_run_keys(rewards) | episode


def scheduler_notice(sheet: OptionReader) -> str | None:
    """What `swift rollout` passes on to the trainer, where the scheduler runs."""
    if not sheet["multi_turn_scheduler"]:
        return None
    sheet.remarks.append("The scheduler runs in the trainer, which needs the same --external_plugins.")
    return _NOTICE + json.dumps(present(**{role: sheet[role] for role in SCHEDULER_OPTIONS}), separators=(",", ":"))


def _function(sheet: OptionReader, key: str) -> dict[str, Any]:
    """A built-in becomes covey's own, unless a plugin registers another under its name."""
    match "" if _is_registered(sheet, "orms", key) else key:
        case "accuracy":
            return _ACCURACY | {"name": "MathAccuracy"}
        case "format" | "react_format":
            return {"use": "regex", "name": _PATTERNS[key][0], "pattern": _PATTERNS[key][1], "match": "full"}
        case "cosine":
            corners = {corner: sheet[f"cosine_{corner}"] for corner in _CORNERS}
            longest = sheet["cosine_max_len"] or _LONGEST
            return {"use": "cosine", "name": "CosineReward", "max_len": longest, **corners, "accuracy": _ACCURACY}
        case "repetition":
            n, penalty = sheet["repetition_n_grams"], sheet["repetition_max_penalty"]
            return {"use": "repetition", "name": "RepetitionPenalty", "n": n, "max_penalty": penalty}
        case "soft_overlong":
            if not sheet["soft_cache_length"]:
                sheet.refuse("soft_cache_length", "the soft_overlong reward needs it.")
            longest = sheet["soft_max_length"] or _LONGEST
            return present(use=key, name="SoftOverlong", max_len=longest, cache_len=sheet["soft_cache_length"])
    return {"use": f"{_RUNTIME}.Reward", "key": key, "plugins": _plugins(sheet), "args": _arguments(sheet)}


def _models(sheet: OptionReader) -> list[dict[str, Any]]:
    models = list(map(str, sheet["reward_model"] or ()))
    keys = (models and sheet["reward_model_plugin"]) or ["default"] * len(models)
    if len(keys) != len(models):
        sheet.refuse("reward_model_plugin", f"it has {len(keys)} values, for {len(models)} reward models.")
    return [
        {"use": "reward_model", "model": model, "name": os.path.basename(model.rstrip("/"))}
        if key == "default" and not _is_registered(sheet, "rm_plugins", key)
        else {"use": f"{_RUNTIME}.RewardModel", "model": model, "key": key}
        | {"plugins": _plugins(sheet), "args": _arguments(sheet)}
        for model, key in zip(models, keys, strict=False)
    ]


def _episode(sheet: OptionReader, engine: dict[str, Any]) -> dict[str, Any]:
    is_own = sheet["multi_turn_scheduler"] is not None
    if not is_own and engine.get("url") and sheet.is_live:
        for role, value in _announced(engine).items():
            if role in SCHEDULER_OPTIONS and role not in sheet:
                sheet.give(role, value)
    if (key := sheet["multi_turn_scheduler"]) is None:
        if "url" in engine and not sheet.is_live:
            sheet.remarks.append("If `swift rollout` was given a scheduler, pass that here too.")
        return {}
    scale = (sheet["loss_scale"] or ("default" if is_own else "last_round")).removesuffix("+ignore_empty_think")
    if scale not in ("default", "last_round"):
        sheet.refuse("loss_scale", "covey trains all the assistant's turns (default), or the last (last_round).")
    turns, each, uses_gym = sheet["max_turns"], sheet.peek("max_completion_length"), sheet["use_gym_env"]
    episode = {
        "use": f"{_RUNTIME}.Scheduler",
        "key": key,
        "plugins": _plugins(sheet),
        "tokenizer": "${model}",
        "max_turns": turns,
        "gym_env": sheet["gym_env"],
        "use_gym_env": bool(sheet["gym_env"]) if uses_gym is None else uses_gym,
        "last_round": scale == "last_round",
        "pass_dataset": is_own or sheet["vllm_server_pass_dataset"],
    } | present(trust_remote_code=sheet.peek("trust_remote_code"))
    per_round = (turns or 0) * each + _ROOM_FOR_OBSERVATIONS if turns and sheet.peek("loss_type") != "dr_grpo" else None
    tokens = sheet.choice("completion_length_limit_scope", {"total": each, "per_round": per_round})
    return {"episode": episode, "limits": {"turns": turns, "seconds": None} | present(tokens=tokens)}


def _announced(engine: dict[str, Any]) -> dict[str, Any]:
    from covey.engines.vllm.connection import Connection

    server = Connection(engine["url"][0], timeout=60, retries=0)
    server.wait_until_up(engine.get("start_timeout", 240))
    with suppress(InputError, LookupError, TypeError, ValueError):  # the plan tells what is wrong with a server
        for name in (card["id"] for card in server.call("GET", "/v1/models")["data"]):
            if name.startswith(_NOTICE):
                return dict(json.loads(name.removeprefix(_NOTICE)))
    return {}


def _plugins(sheet: OptionReader) -> list[str]:
    return [os.path.abspath(file) for file in (*sheet["external_plugins"], *sheet["custom_register_path"])]


def _is_registered(sheet: OptionReader, registry: str, key: str) -> bool:
    """Whether a plugin replaces this built-in. Converting runs no plugin, so it goes by their text."""
    if not (sheet.peek("external_plugins") or sheet.peek("custom_register_path")):
        return False
    if sheet.is_live:
        from covey.compat.swift.runtime.loading import Plugins

        return Plugins.at(_plugins(sheet)).replace(registry, key)
    named = re.compile(rf"""\b{registry}\b[^\n]*["']{re.escape(key)}["']\s*(\]\s*=|:)""")
    return any(file.is_file() and named.search(file.read_text(errors="replace")) for file in map(Path, _plugins(sheet)))


def _arguments(sheet: OptionReader) -> dict[str, Any]:
    """What a plugin may read of the run's options. The environment's variables may be secrets."""
    values = {name: value for name, value in sheet.values_by_name.items() if name.isidentifier() and name.islower()}
    values = {name: value for name, value in values.items() if OPTIONS[name].role != "model"}
    return dict(parts.dump(values)) | {"model": "${model}", "max_completion_length": _LONGEST}
