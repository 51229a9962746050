"""vLLM in the trainer's own process."""

import copy
import gc
import os
import random
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from annotated_types import Le

from covey.engines.base import Completion, Engine, Progress, Request
from covey.engines.request_queue import PendingRequest, RequestQueue
from covey.engines.settings import EngineContext, EngineLimits, EngineSettings
from covey.engines.vllm import lora, weight_sync
from covey.engines.vllm.classes import SharedClasses
from covey.engines.vllm.sampling import (
    RequestError,
    Translator,
    check_temperature,
    choose_logprobs_mode,
    default_max_gap,
    fail_alone,
    why_no_logprobs,
)
from covey.engines.vllm.versions import (
    CPU_OPTIONS,
    ENVIRONMENT,
    engine_options,
    filter_options,
    import_vllm,
    with_float32_head,
)
from covey.errors import Aborted, InputError, SamplerError, first_line
from covey.model.runner import ModelRunner
from covey.model.weights import Weights
from covey.parallel.ranks import Ranks
from covey.parts import Count, CountOrZero, Positive

_MEMORY_SHARE = 0.3
_OURS = ("model", "tokenizer", "skip_tokenizer_init", "logprobs_mode", "generation_config", "enable_sleep_mode")
_STEPS_BETWEEN_VOTES = 16
# On by default from vLLM 0.34. It limits torch, in the whole process, to the memory that is free when vLLM starts.
_EXTENSIBLE_CACHE = "enable_extensible_kv_cache"


@dataclass(frozen=True)
class Vllm(EngineSettings):
    """Any other key is an option of vLLM's engine."""

    sleep: Annotated[CountOrZero, Le(2)] = 0  # between batches: 1 frees its cache and parks its weights, 2 drops both
    sync: Literal["auto", "adapter", "whole"] = "auto"
    bucket_mb: Count = 1024
    max_gap: Positive | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    other_keys: ClassVar = "options"

    def __post_init__(self) -> None:
        for key in (key for key in _OURS if key in self.options):
            raise InputError(f"covey sets vLLM's `{key}` from the run's own settings. Leave it out.")
        for key in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            if not isinstance(size := self.options.get(key, 1), int | None) or size == 0:
                raise InputError(f"{key} must be a whole number of 1 or more.")
        draft = self.options.get("speculative_config")
        if self.sleep == 2 and isinstance(draft, Mapping) and draft.get("method") not in ("ngram", "suffix"):
            raise InputError("`sleep: 2` would drop the draft model's weights for good. Use `sleep: 1`.")

    @property
    def devices(self) -> int:
        """How many one copy of the model is split over."""
        return int((self.options.get("tensor_parallel_size") or 1) * (self.options.get("pipeline_parallel_size") or 1))

    @property
    def replicas(self) -> int:
        return int(self.options.get("data_parallel_size") or 1)

    def has_workers(self, ranks: Ranks) -> bool:
        """Whether vLLM holds the model in other processes than the trainer's."""
        return ranks.size == 1 and self.devices > 1

    def check(self, site: EngineContext) -> EngineLimits:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        options, cautions = filter_options(self.options)
        check_temperature(site.sampling)
        if options.get(_EXTENSIBLE_CACHE):
            raise InputError(f"engine.{_EXTENSIBLE_CACHE} would also limit the trainer's memory. Leave it out.")
        processes = site.ranks.size
        if processes > 1 and processes % self.devices:
            raise InputError(
                f"engine: a model split over {self.devices} devices does not divide {processes} processes."
            )
        if self.replicas > 1 and self.replicas * self.devices != processes:
            raise InputError(
                f"engine.data_parallel_size: each of the trainer's processes holds its own part of vLLM, so this needs "
                f"{self.replicas * self.devices} of them, not {processes}. Start them with torchrun, or use a server."
            )
        if isinstance(limit := options.get("max_model_len"), int) and 0 < limit < site.max_len:
            raise InputError(
                f"engine.max_model_len is {limit}, but a prompt and its completion may take {site.max_len}."
            )
        if self.sync == "adapter" and not (site.has_adapter and isinstance(site.spec.source, str)):
            raise InputError(
                "engine.sync: `adapter` needs `lora`, on a model that is named and not passed as an object."
            )
        if self.bucket_mb != Vllm.bucket_mb and not self.has_workers(site.ranks):
            cautions.append("engine.bucket_mb has no effect: vLLM is handed the weights in memory, layer by layer.")
        if site.device.type != "cuda":
            idle = {"sleep": self.sleep, "gpu_memory_utilization": options.get("gpu_memory_utilization")}
            cautions += [f"engine.{key} frees or limits no memory on a CPU." for key, value in idle.items() if value]
        return EngineLimits(why_no_logprobs(choose_logprobs_mode(site.sampling), site.sampling), tuple(cautions))

    def estimate_memory(self, device: torch.device, weights: int) -> tuple[int, int]:
        if device.type != "cuda":
            cache = os.environ.get("VLLM_CPU_KVCACHE_SPACE") or ENVIRONMENT["VLLM_CPU_KVCACHE_SPACE"]
            return (held := weights // self.devices + int(cache) * 2**30), held
        share = self.options.get("gpu_memory_utilization") or _MEMORY_SHARE
        held = int(share * torch.cuda.get_device_properties(device).total_memory)
        return held, 0 if self.sleep else held

    def start(self, site: EngineContext, weights: Weights, runner: ModelRunner) -> "ColocatedEngine":
        return ColocatedEngine(self, site, weights)


def lora_options(rank: int, dtype: torch.dtype) -> dict[str, Any]:
    largest = next((allowed for allowed in lora.RANKS if allowed >= rank), rank)
    narrowed = {"lora_dtype": "bfloat16"} if dtype == torch.float32 else {}  # its kernels take no float32
    return {"enable_lora": True, "max_lora_rank": largest} | narrowed


class ColocatedEngine(Engine):
    def __init__(self, settings: Vllm, site: EngineContext, weights: Weights) -> None:
        self._settings, self._site, self._weights = settings, site, weights
        self._vllm = import_vllm("engine: vllm")
        self._translator = Translator(site.vocabulary, choose_logprobs_mode(site.sampling))
        self._by_adapter = self._chooses_adapter()
        self._version: int | None = None
        self._adapter: Any = None
        self._is_coupled = site.ranks.size > 1 and settings.devices * settings.replicas > 1
        self._is_asleep, self._serials = False, count(1)
        self._scratch = tempfile.TemporaryDirectory(prefix="covey-")
        self._set_threads, self._had_group = torch.set_num_threads, torch.distributed.is_initialized()
        self._release_memory()
        self._classes = SharedClasses(weights.model)
        try:
            with self._calling("could not start"), _unseeded(site.device):
                self.llm = self._vllm.LLM(**self._arguments())
        except BaseException:
            self._classes.restore()
            raise
        self._classes.isolate()
        config = self.llm.llm_engine.model_config
        self.context = config.max_model_len
        dtypes = {site.dtype, config.dtype, *([torch.bfloat16] * self._by_adapter)}
        self.max_gap = settings.max_gap or default_max_gap(dtypes, bool(config.quantization))

    def describe(self) -> str:
        sent = "the adapter" if self._by_adapter else "all weights"
        return f"vLLM {self._vllm.__version__} in this process, given {sent} after each step"

    def update_weights(self, version: int) -> None:
        self._release_memory()
        with self._calling("could not take the weights"):
            is_emptied = self._is_asleep and self._settings.sleep == 2
            if self._is_asleep:
                self.llm.wake_up(["weights"])
            if is_emptied and self._by_adapter:
                self.llm.collective_rpc("reload_weights")  # the base, from its files
            if is_emptied or version != self._version:
                self._send_adapter() if self._by_adapter else self._send_whole()
                self._version = version
            if self._is_asleep:
                self._release_memory()
                self.llm.wake_up(["kv_cache"])
            self._is_asleep = False
            self.llm.llm_engine.reset_encoder_cache()
            if not self.llm.reset_prefix_cache():
                raise SamplerError("vLLM would not empty its cache of prefixes, which the old weights computed.")

    def sleep(self) -> None:
        if self._settings.sleep and not self._is_asleep:
            with self._calling("could not sleep"):
                self.llm.sleep(self._settings.sleep)
            self._is_asleep = True

    def serve(self, orders: RequestQueue, progress: Progress) -> None:
        engine, running, finished = self.llm.llm_engine, dict[str, PendingRequest | None](), 0

        def ask(taken: list[PendingRequest], asked: list[Any], first: int) -> None:
            for index, (prompt, fields) in enumerate(asked, -first):
                name, order = str(next(self._serials)), taken[index] if 0 <= index < len(taken) else None
                try:
                    with self._calling("refused a request", RequestError):
                        engine.add_request(name, prompt, self._parameters(fields), lora_request=self._adapter)
                except RequestError as error:
                    if order:  # otherwise it is a peer's, and the peer meets the same refusal
                        fail_alone(order, error)
                else:
                    running[name] = order

        def advance() -> tuple[bool, bool]:
            nonlocal finished
            for output in self._outputs():
                if order := running.pop(output.request_id):
                    try:
                        order.done(self._completion(order.request, output))
                    except RequestError as error:
                        fail_alone(order, error)
                    finished += 1
            for name in [name for name, order in running.items() if order and order.is_withdrawn]:
                if not self._is_coupled:  # the others know nothing of it
                    engine.abort_request([name])
                    del running[name]
            progress(1 - len(running) / max(len(running) + finished, 1))
            return bool(running), not orders.are_over

        try:
            is_busy = is_open = True
            while is_busy or is_open:
                if not is_busy:
                    orders.wait()
                taken = orders.take()
                asked = [(self._prompt(order.request), self._translator.fields(order.request)) for order in taken]
                self._vote(partial(ask, taken, *self._with_peers(asked)))
                is_busy, is_open = map(any, zip(*self._vote(advance), strict=True))
        finally:
            engine.abort_request(list(running))

    def close(self) -> None:
        from vllm.distributed import parallel_state

        if self._is_asleep:  # its allocator cannot free what is not mapped
            self.llm.wake_up()
        if self._had_group:  # a whole shutdown would end the trainer's own process group
            parallel_state.destroy_model_parallel()
        else:
            self.llm.llm_engine.engine_core.shutdown()
            parallel_state.cleanup_dist_env_and_memory()
        del self.llm
        self._classes.restore()
        torch.set_num_threads = self._set_threads
        self._scratch.cleanup()
        gc.collect()

    def _chooses_adapter(self) -> bool:
        if self._settings.sync == "auto":
            return lora.is_known_to_work(self._site.spec, self._weights)
        if self._settings.sync == "adapter" and (obstacle := lora.why_not_applicable(self._weights)):
            raise InputError(f"engine.sync cannot be `adapter`, because {obstacle}. Leave it out.")
        return self._settings.sync == "adapter"

    def _arguments(self) -> dict[str, Any]:
        site, spec, files = self._site, self._site.spec, f"{self._scratch.name}/tokenizer"
        for part in (site.preprocessor, spec.config):
            part.save_pretrained(files)
        options = filter_options(self._settings.options)[0]
        arguments: dict[str, Any] = {
            **self._model(options),
            "tokenizer": files,
            "dtype": str(site.dtype).removeprefix("torch."),
            "trust_remote_code": spec.remote_code,
            "max_model_len": min(max(2 * site.max_len, site.max_episode_len, 4096), spec.max_model_len or 2**31),
            "logprobs_mode": self._translator.mode,
            "generation_config": "vllm",
            "use_tqdm_on_load": False,
        }
        if site.device.type == "cuda":
            arguments |= {"gpu_memory_utilization": _MEMORY_SHARE, "enable_sleep_mode": self._settings.sleep > 0}
        else:
            arguments |= CPU_OPTIONS
        if _EXTENSIBLE_CACHE in engine_options():
            arguments[_EXTENSIBLE_CACHE] = False
        if site.ranks.size > 1:
            os.environ.setdefault("LOCAL_RANK", "0")
            arguments["distributed_executor_backend"] = "external_launcher"
        if self._by_adapter:
            arguments |= lora_options(lora.adapter_rank(self._weights), site.dtype)
        return with_float32_head(arguments | options, spec, site.device)

    def _model(self, options: dict[str, Any]) -> dict[str, Any]:
        """Every weight will come from the trainer, so vLLM reads none, unless it or a draft model needs real files."""
        site, spec, folder = self._site, self._site.spec, Path(self._scratch.name, "model")
        reads = self._settings.has_workers(site.ranks) or bool(options.keys() & {"load_format", "speculative_config"})
        has_files = isinstance(spec.source, str) and not spec.base_vocab_size  # resized rows are in none
        if has_files and (reads or self._by_adapter or spec.remote_code):
            return {"model": spec.source}
        if reads:
            weight_sync.write_whole(self._weights, site.dtype, folder, self._settings.bucket_mb << 20, Ranks())
        config = copy.deepcopy(self._weights.model.config)
        config.architectures = config.architectures or [type(self._weights.model).__name__.removeprefix("FSDP")]
        vars(config).pop("quantization_config", None)  # what is sent is not rounded
        config.save_pretrained(folder)
        site.preprocessor.save_pretrained(folder)
        return {"model": str(folder)} | ({} if reads else {"load_format": "dummy"})

    def _send_whole(self) -> None:
        site = self._site
        if not self._settings.has_workers(site.ranks):
            # One call must carry the whole model: fused layers are put together from several tensors.
            self.llm.collective_rpc(
                "reload_weights", kwargs={"weights_iterator": weight_sync.whole(self._weights, site.dtype)}
            )
            return
        folder = Path(self._scratch.name, "weights")
        weight_sync.write_whole(self._weights, site.dtype, folder, self._settings.bucket_mb << 20, site.ranks)
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        shutil.rmtree(folder)

    def _send_adapter(self) -> None:
        from vllm.lora.request import LoRARequest

        serial, former = next(self._serials), self._adapter
        folder = Path(self._scratch.name, f"adapter-{serial}")
        weight_sync.write_adapter(self._weights, folder, Ranks())  # each process has a folder of its own
        if former:
            self.llm.llm_engine.remove_lora(former.lora_int_id)
            shutil.rmtree(former.lora_path)
        self._adapter = LoRARequest(folder.name, serial, str(folder))
        self.llm.llm_engine.add_lora(self._adapter)

    def _with_peers(self, orders: list[Any]) -> tuple[list[Any], int]:
        """Processes that split one model must all ask for the same. Also gives where this one's own orders begin."""
        ranks, size = self._site.ranks, self._settings.devices
        if ranks.size == 1 or size == 1:
            return orders, 0
        peers = ranks.all_gather(orders)[ranks.rank // size * size :][:size]
        return [order for peer in peers for order in peer], sum(map(len, peers[: ranks.rank % size]))

    def _outputs(self) -> list[Any]:
        """Those that finish in the next few steps."""
        engine, outputs, is_busy = self.llm.llm_engine, [], True
        try:
            with self._calling("failed while sampling"):
                for _ in range(_STEPS_BETWEEN_VOTES if self._is_coupled else 1):
                    if is_busy := is_busy and engine.has_unfinished_requests():
                        outputs += [output for output in engine.step() if output.finished]
        except SamplerError as error:
            if self._is_coupled:  # the others are in mid-step, and can only be ended by the watchdog
                raise RuntimeError(str(error)) from error.__cause__
            raise
        return outputs

    def _vote(self, work: Callable[[], Any]) -> list[Any]:
        """Where processes step together, they also stop together."""
        if not self._is_coupled:
            return [work()]
        try:
            vote = work()
        except (Aborted, InputError) as error:
            vote = error
        votes = self._site.ranks.all_gather(vote)
        for failure in (each for each in votes if isinstance(each, Exception)):
            raise failure
        return votes

    def _prompt(self, request: Request) -> dict[str, Any]:
        if request.media is None:
            return {"prompt_token_ids": list(request.prompt)}
        source = request.media.source()
        tokens = [*source.tokens, *request.prompt[request.media.length :]]  # an episode's later turns
        return {"prompt_token_ids": tokens, "multi_modal_data": {"image": source.images}}

    def _parameters(self, fields: dict[str, Any]) -> Any:
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        if guide := fields.get("structured_outputs"):
            fields = fields | {"structured_outputs": StructuredOutputsParams(**guide)}
        needs_text = bool(fields["stop"])
        return self._vllm.SamplingParams(**fields, detokenize=needs_text, output_kind=RequestOutputKind.FINAL_ONLY)

    def _completion(self, request: Request, output: Any) -> Completion:
        (answer,) = output.outputs
        others = [{token: each.logprob for token, each in entry.items()} for entry in answer.logprobs or ()]
        logprobs = [entry[token] for token, entry in zip(answer.token_ids, others, strict=False)]
        assert self._version is not None
        return self._translator.completion(
            request, output.prompt_token_ids, answer.token_ids, logprobs, others, answer.finish_reason, self._version
        )

    def _release_memory(self) -> None:
        if self._site.device.type == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def _calling(self, failure: str, kind: type[SamplerError] = SamplerError) -> Iterator[None]:
        """On a CPU, vLLM draws from torch's global generator, which is the user's."""
        try:
            with torch.random.fork_rng([], enabled=self._site.device.type == "cpu"):
                yield
        except InputError:
            raise
        except Exception as error:  # it has many error types, and checks its options late
            raise kind(f"vLLM {failure}: {type(error).__name__}: {_reason(error)}") from error


@contextmanager
def _unseeded(device: torch.device) -> Iterator[None]:
    """vLLM seeds every generator as it starts."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _reason(error: Exception) -> str:
    """An assertion may say nothing, and pydantic's first line only counts the errors."""
    if not str(error):
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"`{place.line}` in {Path(place.filename).name}"
    problems = error.errors() if callable(getattr(error, "errors", None)) else []  # type: ignore[attr-defined]
    return "; ".join(f"{'.'.join(map(str, p['loc']))} {p['msg']}".strip() for p in problems) or first_line(error)
