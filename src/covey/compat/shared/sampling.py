"""Translates the sampling parameters and the engine."""

import math
from contextlib import suppress

from covey import parts
from covey.compat.options import VLLM_OPTIONS
from covey.compat.reader import Keys, OptionReader, present
from covey.errors import InputError

_OFF = {"top_k": (-1, 0), "top_p": (1,), "min_p": (0,), "repetition_penalty": (1,)}
_GENERATION_KEYS = {
    **{name: name for name in (*_OFF, "temperature", "max_tokens", "stop", "ignore_eos")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "thinking_token_budget": "thinking_budget",
}
_GRAMMAR_KEYS = {"regex": "regex", "json": "json_schema"}
_HARMLESS = {"do_sample": True, "use_cache": True, "num_beams": 1, "presence_penalty": 0, "frequency_penalty": 0}
_MODES = {"server": True, "colocate": False}
_REPLAY_MODES = {"disabled": False, "r2": True, "r3": True}
_COLOCATED_SHARE = 0.3  # of a GPU's memory


def sampling_keys(opts: OptionReader, max_tokens: int | None = None) -> Keys:
    """Returns the `sampling` section. `max_tokens` replaces the option for it."""
    keys = {"max_tokens": max_tokens or opts["max_completion_length"], "temperature": opts["temperature"]}
    keys |= {name: opts[name] for name in _OFF} | {"stop": opts["stop_words"], "regex": opts["regex"]}
    more = dict(opts["generation_kwargs"] or {})
    keys |= {_GENERATION_KEYS[name]: more.pop(name) for name in list(more) if name in _GENERATION_KEYS}
    if (min_tokens := more.pop("min_new_tokens", None)) == keys["max_tokens"] and min_tokens:
        keys["ignore_eos"] = True
    elif min_tokens:
        more["min_new_tokens"] = min_tokens
    grammar = more.get("structured_outputs")
    if isinstance(grammar, dict) and (grammar := present(**grammar)).keys() <= _GRAMMAR_KEYS.keys():
        del more["structured_outputs"]
        if not keys["regex"]:  # the option wins, as in TRL
            keys |= {_GRAMMAR_KEYS[name]: value for name, value in grammar.items()}
    for name, value in more.items():
        if name != "pad_token_id" and value not in (None, _HARMLESS.get(name)):
            known = f"{', '.join(_GENERATION_KEYS)}, and a regex or json in structured_outputs"
            opts.refuse_key("generation_kwargs", name, f"covey has no {name} of this kind. It takes {known}.")
    return present(**{name: value for name, value in keys.items() if value not in _OFF.get(name, ())})


def engine_keys(opts: OptionReader, default_mode: str = "colocate", is_sharded: bool = False) -> Keys:
    """Translates `engine`, `lag`, `offload` and `router_replay`."""
    lag = present(lag=(opts["prefetch_depth"] or 1) if opts["async_generate"] else None)
    if opts.choice("router_replay_mode", _REPLAY_MODES):
        opts.mark_no_effect("covey replays only the routes of its built-in engine", "use_vllm", "vllm_mode")
        opts.remarks.append("Routes are replayed, so the built-in engine samples, and not vLLM.")
        return lag | {"router_replay": True}
    chosen = parts.as_mapping(opts.overrides.get("engine"), "use")
    if "url" in chosen or chosen.get("use", "vllm") != "vllm":
        opts.mark_no_effect("--engine names another engine", "use_vllm", "vllm_mode")
        return lag
    if not opts["use_vllm"]:
        return lag
    is_named = "vllm_server_host" in opts or "vllm_server_base_url" in opts
    is_server = opts.choice("vllm_mode", _MODES) if "vllm_mode" in opts else is_named or _MODES[default_mode]
    if is_server and "use" not in chosen:
        opts.mark_no_effect("the server's own flags decide", *(f"vllm_{name}" for name in VLLM_OPTIONS))
        return lag | {"engine": _remote_engine(opts)}
    opts.mark_no_effect("in the trainer's process, vLLM is given a layer at a time", "move_model_batches")
    sleep = opts["sleep_level"] or (2 if opts["vllm_enable_sleep_mode"] else None)
    sync = {True: "adapter", False: "whole", None: None}[_sends_adapter(opts)]
    keys = lag | {"engine": present(use="vllm", sleep=sleep, sync=sync) | _vllm_options(opts)}
    if _had_its_own_devices(opts) and not sleep and keys["engine"]["gpu_memory_utilization"] > _COLOCATED_SHARE:
        keys["engine"]["gpu_memory_utilization"] = _COLOCATED_SHARE
        opts.remarks.append(
            f"The config gave vLLM GPUs of its own. Here it shares the trainer's, and takes {_COLOCATED_SHARE} "
            "of their memory. --engine.gpu-memory-utilization changes that."
        )
    if is_sharded:
        opts.mark_no_effect("FSDP keeps its shards on the devices", "offload_model", "offload_optimizer")
        return keys
    return keys | present(offload=any([opts["offload_model"], opts["offload_optimizer"]]) or None)


def _had_its_own_devices(opts: OptionReader) -> bool:
    """Whether the config gave vLLM GPUs of its own: with `vllm_device`, or under Ray without colocated groups."""
    is_apart = "rollout.gpus" in opts.no_effect and "colocate_groups" not in opts.no_effect
    return "vllm_mode" not in opts and (is_apart or "vllm_device" in opts.no_effect)


def _vllm_options(opts: OptionReader) -> Keys:
    """Returns vLLM's own options. Only the memory share takes its default, as vLLM's would leave the trainer none."""
    given = {name: opts.given(f"vllm_{name}") for name in VLLM_OPTIONS}
    given["gpu_memory_utilization"] = opts["vllm_gpu_memory_utilization"]
    given["dtype"] = None if given["dtype"] == "auto" else given["dtype"]
    return present(**given) | (opts["vllm_engine_kwargs"] or {})


def serve_keys(opts: OptionReader) -> Keys:
    """Translates the engine, host and port of `covey serve`."""
    return present(engine={"use": "vllm", **_vllm_options(opts)}, host=opts.given("host"), port=opts["port"])


def _remote_engine(opts: OptionReader) -> Keys:
    if not (urls := opts["vllm_server_base_url"]):
        hosts, ports = opts["vllm_server_host"] or (), opts["vllm_server_port"]
        if not hosts:
            opts.refuse("vllm_server_host", "server mode needs it, or vllm_server_base_url.")
        elif len(hosts) != len(ports):
            opts.refuse("vllm_server_port", f"it needs one port for each of the {len(hosts)} hosts.")
        hosts = ["127.0.0.1" if host == "0.0.0.0" else host for host in hosts]
        hosts = [f"[{host}]" if host.count(":") > 1 else host for host in hosts]  # IPv6
        urls = [f"http://{host}:{port}" for host, port in zip(hosts, ports, strict=False)]
    return present(
        use="server",
        url=urls,
        start_timeout=opts["vllm_server_timeout"] or None,
        sync="adapter" if opts.peek("vllm_enable_lora") and _sends_adapter(opts) else None,
        sync_ports=opts.given("vllm_server_group_port"),
        bucket_mb=_bucket_mb(opts),
    )


def _bucket_mb(opts: OptionReader) -> int | None:
    """Returns the size of weight sync's buckets. `move_model_batches` bounds it by a part of the model, in 16 bits."""
    if opts["enable_flattened_weight_sync"] is False:
        return 1
    size: int | None = opts["bucket_mb"]
    opts.mark_no_effect(f"the model's size is not known, so buckets hold {size} MiB", "move_model_batches")
    if size and opts.is_live and "move_model_batches" in opts:
        from covey.model.loading import ModelSpec

        with suppress(InputError):  # the plan tells what is wrong with a model
            spec = ModelSpec.resolve(opts.model, remote_code=bool(opts.peek("trust_remote_code")))
            if parameters := spec.count_parameters():
                return min(size, math.ceil(2 * parameters / 2**20 / opts["move_model_batches"]))
    return size


def _sends_adapter(opts: OptionReader) -> bool | None:
    """Whether weight sync sends the adapter alone. None leaves the choice to covey."""
    return opts.given("vllm_enable_lora") if opts.peek("tuner_type") not in (None, "full") else None
