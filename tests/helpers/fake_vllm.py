"""A stand-in for `vllm serve`, on stock transformers. `make test-vllm` runs the real one through the same checks."""

import json
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import torch
from peft import PeftModel
from pydantic import ValidationError
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.helpers import stock
from tests.helpers.fake_vllm_routes import ROUTES


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class FakeVllm(ThreadingHTTPServer):
    """`before` is called with each request's path, and may return an HTTP status to answer with instead.

    `after` is called in the same way once the request has had its effect. A `key` guards only `/v1`, as in stock vLLM.
    """

    daemon_threads, request_queue_size, aliases, key = True, 256, (), None

    def __init__(self, folder, mode="raw_logprobs", version="0.32.0", context=512, before=lambda path: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.mode, self.version, self.context, self.before = folder, mode, version, context, before
        self.url, self.asked, self.lock = f"http://127.0.0.1:{self.server_port}", [], threading.Lock()
        self.after = lambda path: None
        self.restart()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def restart(self):
        self.models, self.label, self.is_paused = {"base": stock.load(self.folder)}, "default", False

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that hung up

    def check(self, method, url, headers, body):
        """Raises for a request that the real server refuses."""
        if self.key and url.path.startswith("/v1") and headers.get("authorization") != f"Bearer {self.key}":
            raise Refusal(401, "Unauthorized")
        if url.path not in ROUTES:
            raise Refusal(404, "Not Found")
        allowed, schema = ROUTES[url.path]
        if method != allowed:
            raise Refusal(405, "Method Not Allowed")
        if parse_qs(url.query).get("mode", ["abort"])[0] not in ("abort", "wait", "keep"):
            raise Refusal(400, "no such mode")
        if schema is None:
            return
        try:
            schema.model_validate(body)
        except ValidationError as error:
            raise Refusal(400, str(error)) from None
        if body.get("model", "base") not in (*self.models, *self.aliases):
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if url.path == "/v1/completions":
            if len(body["prompt"]) >= self.context or max(body["prompt"]) >= self.models["base"].config.vocab_size:
                raise Refusal(400, "The prompt is too long, or has a token that is out of vocabulary.")
            if self.is_paused:
                raise Refusal(503, "Generation is paused.")

    def answer(self, url, body):
        match url.path:
            case "/pause" | "/resume":
                self.is_paused = url.path == "/pause"
            case "/reset_prefix_cache":
                return {"success": True}
            case "/version":
                return {"version": self.version}
            case "/v1/models":
                card = {"root": str(self.folder), "max_model_len": self.context}
                return {"data": [card | {"id": name} for name in (*self.models, *self.aliases)]}
            case "/server_info" if url.query != "config_format=json":
                return {"vllm_config": "as text"}
            case "/server_info":
                model = {"model": str(self.folder), "dtype": "torch.float32"}
                model |= {"max_model_len": self.context, "logprobs_mode": self.mode}
                config = {"model_config": model, "lora_config": {"max_lora_rank": 16}}
                return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}
            case "/collective_rpc":
                files = sorted(Path(body["kwargs"]["weights_path"]).glob("*.safetensors"))
                if not files:
                    raise Refusal(500, "Cannot find any model weights")
                self.sent = [file.stat().st_size for file in files]
                self.models["base"].load_state_dict({k: v for file in files for k, v in load_file(file).items()})
            case "/v1/load_lora_adapter":
                if body["lora_name"] in self.models:
                    raise Refusal(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
                self.models[body["lora_name"]] = PeftModel.from_pretrained(stock.load(self.folder), body["lora_path"])
            case "/v1/unload_lora_adapter":
                if self.models.pop(body["lora_name"], None) is None:
                    raise Refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/weight_info":
                return {"weight_version": self.label}
            case "/detokenize":
                return {"prompt": self.tokenizer.decode(body["tokens"])}
            case "/v1/completions" if "prompt_logprobs" in body:
                self.asked.append(body)
                return {"choices": [{"finish_reason": "length", "prompt_logprobs": self._read(body)}]}
            case "/v1/completions":
                self.asked.append(body)
                return {"choices": self._choices(body)}
        return {}

    def _read(self, body):
        ids, places = body["prompt"], [None]
        for token, row in zip(ids[1:], stock.distributions(self.models["base"], ids), strict=True):
            listed = [token, *row.topk(body["prompt_logprobs"]).indices.tolist()]
            places.append({each: {"logprob": row[each].item()} for each in listed})
        return places

    @torch.no_grad()
    def _choices(self, body):
        """All members go on to the end together, and are cut afterwards."""
        count, temperature = body["n"], body["temperature"]
        generators = [torch.Generator().manual_seed(body["seed"] + index) for index in range(count)]
        ids, logprobs = torch.tensor([body["prompt"]] * count), []
        for _ in range(body["max_tokens"]):
            logits = self.models[body["model"]](input_ids=ids).logits[:, -1]
            scaled = logits / (temperature or 1e-6)
            if body["top_k"]:
                scaled[scaled < scaled.topk(body["top_k"]).values[:, -1:]] = -torch.inf
            drawn = torch.stack(
                [torch.multinomial(s.softmax(0), 1, generator=g) for s, g in zip(scaled, generators, strict=True)]
            )
            logprobs.append((logits if self.mode == "raw_logprobs" else scaled).log_softmax(1).gather(1, drawn))
            ids = torch.cat([ids, drawn], 1)
        choices = []
        for index, (tokens, values) in enumerate(
            zip(ids[:, len(body["prompt"]) :].tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
        ):
            end = next((count for count in range(1, len(tokens) + 1) if self._stops(tokens[:count], body)), None)
            choice = {"index": index, "prompt_token_ids": body["prompt"], "token_ids": tokens[:end]}
            choices.append(
                choice | {"logprobs": {"token_logprobs": values[:end]}, "finish_reason": "stop" if end else "length"}
            )
        return choices

    def _stops(self, tokens, body):
        return tokens[-1] in body["stop_token_ids"] or any(s in self.tokenizer.decode(tokens) for s in body["stop"])

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.folder)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length") or 0)) or "null")
        server, url = self.server, urlsplit(self.path)
        try:
            if status := server.before(self.path):
                raise Refusal(status, "it broke")
            with server.lock:
                server.check(self.command, url, self.headers, body)
                answer = server.answer(url, body)
            if status := server.after(self.path):
                raise Refusal(status, "it broke")
        except Refusal as refusal:
            status, answer = refusal.status, {"error": {"message": refusal.message}}
        except Exception as error:
            status, answer = 500, {"error": {"message": repr(error)}}
        self.send_response(status or 200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
