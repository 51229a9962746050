"""A stand-in for `vllm serve`, on stock transformers. `make test-vllm` runs the real one through the same checks."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import stock


class FakeVllm(ThreadingHTTPServer):
    """`before` is called with each request's path, and may return an HTTP status to answer with instead."""

    daemon_threads, aliases = True, ()

    def __init__(self, folder, mode="raw_logprobs", version="0.32.0", context=512, before=lambda path: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.mode, self.version, self.context, self.before = folder, mode, version, context, before
        self.url, self.asked, self.lock = f"http://127.0.0.1:{self.server_port}", [], threading.Lock()
        self.restart()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def restart(self):
        self.models, self.label = {"base": stock.load(self.folder)}, "default"

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that hung up

    def answer(self, path, body):
        match path.partition("?")[0]:
            case "/version":
                return {"version": self.version}
            case "/v1/models":
                return {"data": [{"id": name, "max_model_len": self.context} for name in ("base", *self.aliases)]}
            case "/server_info":
                model = {"model": str(self.folder), "dtype": "torch.float32"}
                model |= {"max_model_len": self.context, "logprobs_mode": self.mode}
                config = {"model_config": model, "lora_config": {"max_lora_rank": 16}}
                return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}
            case "/collective_rpc":
                files = sorted(Path(body["kwargs"]["weights_path"]).iterdir())
                self.sent = [file.stat().st_size for file in files]
                self.models["base"].load_state_dict({k: v for file in files for k, v in load_file(file).items()})
            case "/v1/load_lora_adapter":
                self.models[body["lora_name"]] = PeftModel.from_pretrained(stock.load(self.folder), body["lora_path"])
            case "/v1/unload_lora_adapter":
                del self.models[body["lora_name"]]
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/weight_info":
                return {"weight_version": self.label}
            case "/detokenize":
                return {"prompt": AutoTokenizer.from_pretrained(self.folder).decode(body["tokens"])}
            case "/v1/completions" if "prompt_logprobs" in body:
                self.asked.append(body)
                return {"choices": [{"finish_reason": "length", "prompt_logprobs": self._read(body)}]}
            case "/v1/completions":
                self.asked.append(body)
                return {"choices": self._choices(body)}
        return {"success": True}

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
            end = next((at + 1 for at, token in enumerate(tokens) if token in body["stop_token_ids"]), None)
            choice = {"index": index, "prompt_token_ids": body["prompt"], "token_ids": tokens[:end]}
            choices.append(
                choice | {"logprobs": {"token_logprobs": values[:end]}, "finish_reason": "stop" if end else "length"}
            )
        return choices


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length") or 0)) or "null")
        status = self.server.before(self.path)
        with self.server.lock:
            answer = {"error": {"message": "it broke"}} if status else self.server.answer(self.path, body)
        self.send_response(status or 200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
