"""Runs the real HTTP server and engine loop in threads of the test process, so that tests can patch the model."""

import json
import multiprocessing
import random
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import anthropic
import httpx
import openai
import uvicorn
from google import genai

from trunkline.client.local_client import LocalEngineClient
from trunkline.config.engine_options import EngineOptions
from trunkline.engine.core import EngineCore
from trunkline.engine.factory import start_engine
from trunkline.engine.process import run_loop, start_receiver_thread
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.server.app import create_app
from trunkline.server.http.listener import Address
from trunkline.server.http.protocol import create_protocol_factory
from trunkline.server.state import ServerState, ServerStateOptions
from trunkline.server.tenants import Tenants

MODEL = "tiny"
HELLO_MESSAGES = [{"role": "user", "content": "Hello."}]
MAX_MODEL_LEN = 2048
_SENTENCE = "the tide came in and went out while a ferry left for some island with mail flour pumps at night"
_WORDS = _SENTENCE.split()
KEYS = ("first-key", "second-key")


@dataclass
class ServerHandle:
    url: str
    core: EngineCore
    state: ServerState
    app: object
    http: httpx.Client
    engine_enabled: threading.Event = field(default_factory=threading.Event)
    """Clearing this event pauses the engine between steps."""

    def create_openai_client(self, key=KEYS[0]):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def create_anthropic_client(self, key=KEYS[0]):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True)

    def create_gemini_client(self, key=KEYS[0]):
        return genai.Client(api_key=key, http_options={"base_url": self.url})

    def send_request(self, method, path, key=KEYS[0], headers=None, **body):
        headers = {"Authorization": f"Bearer {key}"} | (headers or {})
        return self.http.request(method, path, json=body if method in ("POST", "PATCH") else None, headers=headers)

    def create_completion(self, prompt, key=KEYS[0], headers=None, **fields):
        """Return the response JSON for `prompt`, which is a raw prompt or a list of messages."""
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        path, field_name = ("/v1/chat/completions", "messages") if is_chat else ("/v1/completions", "prompt")
        response = self.send_request(
            "POST", path, key, headers, **{field_name: prompt, "max_tokens": 1, "temperature": 0} | fields
        )
        assert response.status_code == 200, response.text
        return response.json()

    def get_stats(self):
        return self.http.get("/v1/cache").json()

    def is_idle(self):
        stats = self.get_stats()
        has_no_requests = (
            stats["requests"] == {"running": 0, "waiting": 0} and self.state.queue_capacity.total_count == 0
        )
        return has_no_requests and stats["blocks"]["free"] + stats["blocks"]["cached"] == stats["blocks"]["total"]


def make_random_text(word_count, seed=None):
    """Return `word_count` random words. The text differs on every call unless `seed` is given."""
    rng = random if seed is None else random.Random(seed)
    return " ".join(rng.choices(_WORDS, k=word_count))


def open_request(server, path="/v1/completions", **body):
    """Send a request with the first key, and return its socket without reading the response."""
    payload = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1])))
    request_head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEYS[0]}\r\n"
    connection.sendall(f"{request_head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
    return connection


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.01)


@contextmanager
def run_server(
    model_directory, keys=KEYS, max_queued=64, tenants=None, state_options=None, max_connections=None, **options
):
    """Yield a running server. `keys[0]` is an admin key, and `state_options` holds `ServerStateOptions` fields."""
    tenants = tenants or Tenants.load(keys, keys[:1])
    settings = {"device": "cpu", "threads": 1, "kv_cache_size": "16MiB", "max_model_len": MAX_MODEL_LEN} | options
    core = start_engine(engine_options := EngineOptions(model_directory, tenants=tenants.quotas, **settings))
    connection, engine_connection = multiprocessing.Pipe()
    input_queue = start_receiver_thread(engine_connection, lambda: None)
    engine_thread = threading.Thread(
        target=run_loop, args=(core, engine_connection, input_queue, SimpleNamespace(value=0)), daemon=True
    )
    engine_thread.start()
    tokenizer = TokenizerWrapper(Checkpoint.from_pretrained(str(model_directory)).load_tokenizer())
    cache_options = {"cache_dir": engine_options.cache_dir, "max_age": engine_options.max_age}
    state = ServerState(
        LocalEngineClient(connection, None),
        tokenizer,
        ServerStateOptions([MODEL], tenants, max_queued, **cache_options, **state_options or {}),
    )
    core.load_tokenizer(tokenizer.serialize_for_grammars())
    app = create_app(state)
    http_server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", http=create_protocol_factory(max_connections), ws="none")
    )
    with (address := Address("127.0.0.1", 0)).bind() as listener:
        url = address.listen(listener, 128)
        http_thread = threading.Thread(target=http_server.run, args=([listener],), daemon=True)
        http_thread.start()
        headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        with httpx.Client(base_url=url, headers=headers, timeout=60) as http:
            server = ServerHandle(url, core, state, app, http)
            server.engine_enabled.set()
            step = core.step
            core.step = lambda: step() if server.engine_enabled.wait(0.01) else []
            try:
                yield server
            finally:
                http_server.should_exit = True
                http_thread.join()
                input_queue.put(None)
                engine_thread.join()
                core.offload_manager.drain_queues()
