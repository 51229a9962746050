"""How tokens are drawn, and by which engine."""

from typing import Any

from covey import parts
from covey.compat.reader import OptionReader, present
from covey.compat.roles import OF_THE_ENGINE

_OFF = {"top_k": (-1, 0), "top_p": (1,), "min_p": (0,), "repetition_penalty": (1,)}
_GENERATION_KEYS = {
    **{name: name for name in (*_OFF, "temperature", "max_tokens", "stop", "ignore_eos")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
_HARMLESS = {"do_sample": True, "use_cache": True, "num_beams": 1, "presence_penalty": 0, "frequency_penalty": 0}
_MODES = {"server": True, "colocate": False}
_SHARE_BESIDE_A_TRAINER = 0.3


def sampling(sheet: OptionReader, max_tokens: int | None = None) -> dict[str, Any]:
    keys = {"max_tokens": max_tokens or sheet["max_completion_length"], "temperature": sheet["temperature"]}
    keys |= {name: sheet[name] for name in _OFF} | {"stop": sheet["stop_words"], "regex": sheet["regex"]}
    more = dict(sheet["generation_kwargs"] or {})
    keys |= {_GENERATION_KEYS[name]: more.pop(name) for name in list(more) if name in _GENERATION_KEYS}
    if (least := more.pop("min_new_tokens", None)) == keys["max_tokens"] and least:
        keys["ignore_eos"] = True
    elif least:
        more["min_new_tokens"] = least
    for name in (name for name, value in more.items() if name != "pad_token_id" and _HARMLESS.get(name) != value):
        sheet.refuse("generation_kwargs", f"covey has no {name}. It takes {', '.join(_GENERATION_KEYS)}.")
    return present(**{name: value for name, value in keys.items() if value not in _OFF.get(name, ())})


def engine(sheet: OptionReader, usual_mode: str = "colocate", is_sharded: bool = False) -> dict[str, Any]:
    """With `lag` and `offload`."""
    lag = present(lag=(sheet["prefetch_depth"] or 1) if sheet["async_generate"] else None)
    chosen = parts.as_mapping(sheet.overrides.get("engine"), "use")
    if "url" in chosen or chosen.get("use", "vllm") != "vllm":
        sheet.mark_no_effect("--engine names another engine", "use_vllm", "vllm_mode")
        return lag
    if not sheet["use_vllm"]:
        return lag
    is_named = "vllm_server_host" in sheet or "vllm_server_base_url" in sheet
    is_server = sheet.choice("vllm_mode", _MODES) if "vllm_mode" in sheet else is_named or _MODES[usual_mode]
    if is_server and "use" not in chosen:
        sheet.mark_no_effect("the server's own flags decide", *(f"vllm_{name}" for name in OF_THE_ENGINE))
        return lag | {"engine": _server(sheet)}
    sleep = sheet["sleep_level"] or (2 if sheet["vllm_enable_sleep_mode"] else None)
    sync = {True: "adapter", False: "whole", None: None}[_sends_adapter(sheet)]
    keys = lag | {"engine": present(use="vllm", sleep=sleep, sync=sync) | vllm_options(sheet)}
    if _had_its_own_devices(sheet) and not sleep and keys["engine"]["gpu_memory_utilization"] > _SHARE_BESIDE_A_TRAINER:
        keys["engine"]["gpu_memory_utilization"] = _SHARE_BESIDE_A_TRAINER
        sheet.remarks.append(
            f"The config gave vLLM GPUs of its own. Here it shares the trainer's, and takes {_SHARE_BESIDE_A_TRAINER} "
            "of their memory. --engine.gpu-memory-utilization changes that."
        )
    if is_sharded:
        sheet.mark_no_effect("FSDP keeps its shards on the devices", "offload_model", "offload_optimizer")
        return keys
    return keys | present(offload=any([sheet["offload_model"], sheet["offload_optimizer"]]) or None)


def _had_its_own_devices(sheet: OptionReader) -> bool:
    """As before `vllm_mode` was invented, and under Ray with groups that are not colocated."""
    is_apart = "rollout.gpus" in sheet.idle and "colocate_groups" not in sheet.idle
    return "vllm_mode" not in sheet and (is_apart or "vllm_device" in sheet.idle)


def vllm_options(sheet: OptionReader) -> dict[str, Any]:
    """Only the share of memory has a default to pass on: vLLM's own would leave the trainer none."""
    given = {name: sheet.given(f"vllm_{name}") for name in OF_THE_ENGINE}
    given["gpu_memory_utilization"] = sheet["vllm_gpu_memory_utilization"]
    given["dtype"] = None if given["dtype"] == "auto" else given["dtype"]
    return present(**given) | (sheet["vllm_engine_kwargs"] or {})


def server(sheet: OptionReader) -> dict[str, Any]:
    """The keys of `covey serve`, but for the model's."""
    return present(engine={"use": "vllm", **vllm_options(sheet)}, host=sheet.given("host"), port=sheet["port"])


def _server(sheet: OptionReader) -> dict[str, Any]:
    if not (urls := sheet["vllm_server_base_url"]):
        hosts, ports = sheet["vllm_server_host"] or (), sheet["vllm_server_port"]
        if not hosts:
            sheet.refuse("vllm_server_host", "server mode needs it, or vllm_server_base_url.")
        elif len(hosts) != len(ports):
            sheet.refuse("vllm_server_port", f"it needs one port for each of the {len(hosts)} hosts.")
        reachable = [
            "127.0.0.1" if host == "0.0.0.0" else f"[{host}]" if host.count(":") > 1 else host for host in hosts
        ]
        urls = [f"http://{host}:{port}" for host, port in zip(reachable, ports, strict=False)]
    return present(
        use="server",
        url=urls,
        start_timeout=sheet["vllm_server_timeout"] or None,
        sync="adapter" if sheet.peek("vllm_enable_lora") and _sends_adapter(sheet) else None,
        sync_ports=sheet.given("vllm_server_group_port"),
        bucket_mb=1 if sheet["enable_flattened_weight_sync"] is False else sheet["bucket_mb"],
    )


def _sends_adapter(sheet: OptionReader) -> bool | None:
    """None leaves the choice to covey."""
    return sheet.given("vllm_enable_lora") if sheet.peek("tuner_type") not in (None, "full") else None
