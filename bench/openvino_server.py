"""Serves OpenVINO GenAI's continuous batching with the parts of the two OpenAI completion APIs that `bench.race` uses.

    python bench/openvino_server.py MODEL.gguf PORT [PROPERTY=VALUE ...]

It needs only `openvino-genai` and `aiohttp`. To cost the peer no time, it sends token IDs without detokenizing them.
"""

import asyncio
import itertools
import json
import sys
from typing import Any

import numpy as np
import openvino
import openvino_genai
from aiohttp import web


class CompletionServer:
    def __init__(self, model_path: str, properties: dict[str, str]) -> None:
        scheduler_config = openvino_genai.SchedulerConfig()
        scheduler_config.enable_prefix_caching, scheduler_config.cache_size = True, 2
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(model_path, scheduler_config, "CPU", properties)
        self._request_ids = itertools.count()
        self._streams: list[tuple[Any, asyncio.Queue[int]]] = []
        self._step_task: asyncio.Task[None] | None = None

    async def _run_steps(self) -> None:
        while self._pipeline.has_non_finished_requests():
            await asyncio.to_thread(self._pipeline.step)
            for handle, tokens in self._streams:
                while handle.can_read():
                    for output in handle.read().values():
                        for token in output.generated_ids:
                            tokens.put_nowait(token)

    async def list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "openvino"}]})

    def _tokenize_prompt(self, body: dict[str, Any]) -> Any:
        if "prompt" in body:
            return openvino.Tensor(np.array([body["prompt"]], np.int64))
        tokenizer = self._pipeline.get_tokenizer()
        text = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
        return tokenizer.encode(text, add_special_tokens=False).input_ids

    async def create_completion(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        config = openvino_genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
        if body["temperature"]:
            config.do_sample, config.temperature, config.top_p = True, body["temperature"], body["top_p"]
        prompt = self._tokenize_prompt(body)
        tokens: asyncio.Queue[int] = asyncio.Queue()
        stream = self._pipeline.add_request(next(self._request_ids), prompt, config), tokens
        self._streams.append(stream)
        if self._step_task is None or self._step_task.done():
            self._step_task = asyncio.create_task(self._run_steps())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(body["max_tokens"]):
            await response.write(b'data: {"choices": [{"text": "%d"}]}\n\n' % await tokens.get())
        self._streams.remove(stream)
        usage = {"prompt_tokens": prompt.shape[1], "completion_tokens": body["max_tokens"]}
        await response.write(f"data: {json.dumps({'usage': usage})}\n\n".encode())
        return response


def main() -> None:
    model_path, port, *settings = sys.argv[1:]
    server = CompletionServer(model_path, dict(setting.split("=", 1) for setting in settings))
    app = web.Application()
    app.router.add_get("/v1/models", server.list_models)
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, server.create_completion)
    web.run_app(app, host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main()
