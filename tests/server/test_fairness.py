"""One tenant's requests must not delay another's. No test here depends on how long anything takes."""

import json
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from fastapi.routing import iter_route_contexts

from bench.common.api_requests import API_ADAPTERS
from tests.server.harness import HELLO_MESSAGES, KEYS, MODEL, open_request, run_server, wait_until
from trunkline.server.direct_routes import find_direct_route

HOSTILE_KEY, QUIET_KEY = KEYS
MAX_NUM_SEQS, MAX_QUEUED = 64, 1024
SLOW_REGEX_REQUEST = {"prompt": "a", "guided_regex": "(?i)" + r"[\w\W]" * 1300}
TOOL = {"type": "function", "function": {"name": "ping", "parameters": {"properties": {}}}}
GEMINI_PATH = f"/v1beta/models/{MODEL}:generateContent"
MAX_CALLS_PER_CALLBACK, MAX_JSON_CHARACTERS = 25_000, 1 << 16


@pytest.fixture(scope="module")
def shared_server(model_directory):
    with run_server(model_directory, max_queued=MAX_QUEUED, max_num_seqs=MAX_NUM_SEQS) as server:
        yield server


def list_compiler_processes(server):
    fork_server = server.state.grammar_service.sandbox._fork_server
    return psutil.Process(fork_server[0].pid).children() if fork_server else []


def test_slow_grammars_do_not_delay_another_tenant_and_end_with_their_requests(server, monkeypatch):
    monkeypatch.setattr("trunkline.server.grammar_service.COMPILE_TIMEOUT_SECONDS", 1000)
    with ExitStack() as connections:
        for _ in range(10):
            connections.enter_context(open_request(server, **SLOW_REGEX_REQUEST))
        wait_until(lambda: len(list_compiler_processes(server)) == 2, 60)
        slow_processes = list_compiler_processes(server)
        response = server.create_completion(
            HELLO_MESSAGES, QUIET_KEY, tools=[TOOL], tool_choice="required", max_tokens=40
        )
        assert response["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "ping"
        assert server.state.queue_capacity.total_count >= 10
        assert all(process.is_running() for process in slow_processes)
    wait_until(lambda: not list_compiler_processes(server))


def test_grammar_timeout_ends_the_compilation(server, monkeypatch):
    monkeypatch.setattr("trunkline.server.grammar_service.COMPILE_TIMEOUT_SECONDS", 0.1)
    response = server.send_request("POST", "/v1/completions", **SLOW_REGEX_REQUEST)
    assert response.status_code == 400 and "timed out" in response.text
    wait_until(lambda: not list_compiler_processes(server))


def test_crashed_compiler_fails_only_its_request_and_the_fork_server_restarts(server):
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(server.send_request, "POST", "/v1/completions", **SLOW_REGEX_REQUEST)
        wait_until(lambda: list_compiler_processes(server), 60)
        list_compiler_processes(server)[0].kill()
        assert pending.result().status_code == 400 and "out of memory" in pending.result().text
    fork_server = server.state.grammar_service.sandbox._fork_server[0]
    fork_server.kill()
    fork_server.wait()
    assert server.create_completion("a", guided_choice=["yes"], max_tokens=5)["choices"][0]["text"] == "yes"


class LoopProfile:
    """Records the most function calls in one callback of the event loop, and the longest JSON text that it handles."""

    def __init__(self):
        self.max_call_count = self.max_json_length = self._call_count = self._depth = 0

    def record_event(self, frame, event, value):
        if event in ("call", "c_call"):
            self._call_count = self._call_count + 1 if self._depth else 0
            self.max_call_count = max(self.max_call_count, self._call_count)
            self._depth += event == "call"
        elif event == "return":
            self._depth = max(0, self._depth - 1)
            if frame.f_code is json.JSONEncoder.encode.__code__:
                self.max_json_length = max(self.max_json_length, len(value))
            elif frame.f_code is json.loads.__code__:
                self.max_json_length = max(self.max_json_length, len(frame.f_locals["s"]))


@contextmanager
def profile_event_loop(server):
    profile = LoopProfile()
    server.get_stats()
    loop = server.state.engine._pipe._loop
    loop.call_soon_threadsafe(sys.setprofile, profile.record_event)
    try:
        yield profile
    finally:
        loop.call_soon_threadsafe(sys.setprofile, None)


ONE_TOKEN = {"max_tokens": 1}
MANY_MESSAGES = [{"role": "user", "content": "a" * 40}] * 1200
LOGPROBS = {"messages": HELLO_MESSAGES, "n": 8, "max_tokens": 20, "logprobs": True, "top_logprobs": 20}
ECHO = {"prompt": [5] * 400, "echo": True, "logprobs": 20, "n": 2, **ONE_TOKEN}
LARGE_REQUESTS = {
    "logit_bias for many prompts": (
        "/v1/completions",
        {"prompt": ["a"] * 1000, "logit_bias": dict.fromkeys(range(49_000), 1)},
        400,
    ),
    "logit_bias for one prompt": (
        "/v1/completions",
        {"prompt": "a", "logit_bias": dict.fromkeys(range(49_000), 1), **ONE_TOKEN},
        200,
    ),
    "many prompts": ("/v1/completions", {"prompt": [[5]] * 400, **ONE_TOKEN}, 200),
    "stop_token_ids": ("/v1/completions", {"prompt": ["a"] * 100, "stop_token_ids": [5] * 200_000}, 400),
    "top_logprobs": ("/v1/chat/completions", LOGPROBS | {"ignore_eos": True}, 200),
    "echo": ("/v1/completions", ECHO, 200),
    "streamed echo": ("/v1/completions", ECHO | {"stream": True}, 200),
    "Gemini parts": (GEMINI_PATH, {"contents": [{"parts": [{"text": "a"}] * 8000}]}, 400),
    "chat messages": ("/v1/chat/completions", {"messages": MANY_MESSAGES}, 400),
    "Anthropic messages": ("/v1/messages/count_tokens", {"messages": MANY_MESSAGES}, 200),
    "response input": ("/v1/responses", {"input": MANY_MESSAGES}, 400),
    "response metadata": (
        "/v1/responses",
        {"input": "a", "max_output_tokens": 1, "stream": True, "metadata": {"a": "a" * 99_999}},
        200,
    ),
    "interaction input": ("/v1beta/interactions", {"input": MANY_MESSAGES}, 400),
    "tokenize": ("/tokenize", {"prompt": "a " * 50_000}, 200),
    "detokenize": ("/detokenize", {"tokens": [500] * 50_000}, 200),
}


@pytest.mark.parametrize("name", LARGE_REQUESTS)
def test_large_request_does_bounded_work_on_the_event_loop(server, name):
    path, body, expected_status = LARGE_REQUESTS[name]
    with profile_event_loop(server) as profile:
        response = server.send_request("POST", path, **body)
    assert response.status_code == expected_status, response.text[:300]
    assert 0 < profile.max_call_count < MAX_CALLS_PER_CALLBACK
    assert profile.max_json_length < MAX_JSON_CHARACTERS


def test_loop_profile_detects_parsing_on_the_event_loop(server, monkeypatch):
    monkeypatch.setattr("trunkline.server.request_context.MAX_INLINE_BODY_BYTES", 1 << 30)
    with profile_event_loop(server) as profile:
        server.send_request("POST", "/v1/chat/completions", messages=MANY_MESSAGES)
    assert profile.max_call_count > MAX_CALLS_PER_CALLBACK and profile.max_json_length > MAX_JSON_CHARACTERS


def test_no_route_leaves_its_body_to_the_event_loop(server):
    routes = [route for route in iter_route_contexts(server.app.routes) if getattr(route, "body_field", None)]
    assert routes and not [route.path for route in routes if find_direct_route(route) is None]


def test_quiet_tenant_gets_its_first_token_in_the_next_step_while_all_slots_are_taken(server, monkeypatch):
    with open_request(server, prompt="hi", n=128, max_tokens=2000, ignore_eos=True), ThreadPoolExecutor(1) as pool:
        wait_until(lambda: server.get_stats()["requests"] == {"running": MAX_NUM_SEQS, "waiting": 128 - MAX_NUM_SEQS})
        server.engine_enabled.clear()
        pending = pool.submit(server.create_completion, "Hello there", QUIET_KEY)
        wait_until(lambda: server.get_stats()["requests"]["waiting"] == 129 - MAX_NUM_SEQS)
        step_permits = iter([True])
        monkeypatch.setattr(
            server.engine_enabled, "wait", lambda timeout: next(step_permits, None) or threading.Event().wait(timeout)
        )
        assert pending.result()["usage"]["completion_tokens"] == 1


def test_quiet_tenant_is_tokenized_while_another_occupies_its_workers(server, monkeypatch):
    blocked_threads, release, encode = set(), threading.Event(), server.state.tokenizer.encode

    def encode_or_block(text, *args, **kwargs):
        if text.startswith("hostile"):
            blocked_threads.add(threading.current_thread())
            release.wait()
        return encode(text, *args, **kwargs)

    monkeypatch.setattr(server.state.tokenizer, "encode", encode_or_block)
    with ExitStack() as connections:
        connections.callback(release.set)
        for _ in range(60):
            connections.enter_context(open_request(server, "/tokenize", prompt="hostile " * 1000))
        wait_until(lambda: server.state.queue_capacity.total_count == 60 and len(blocked_threads) == 2)
        assert server.send_request("POST", "/tokenize", QUIET_KEY, prompt="quiet " * 1000).status_code == 200
        assert len(blocked_threads) == 2


def test_queue_limit_counts_every_sequence_of_simultaneous_requests(server):
    server.engine_enabled.clear()
    with ExitStack() as stack:
        connections = [stack.enter_context(open_request(server, prompt=["a"] * 8, n=128)) for _ in range(40)]
        wait_until(lambda: len(select.select(connections, [], [], 0)[0]) == 39)
        assert all(b" 429 " in connection.recv(99) for connection in select.select(connections, [], [], 0)[0])
        wait_until(lambda: server.get_stats()["requests"] == {"running": 0, "waiting": 1024})
        stack.enter_context(open_request(server, prompt="a", n=MAX_NUM_SEQS))
        wait_until(lambda: server.get_stats()["requests"]["waiting"] == MAX_NUM_SEQS + MAX_QUEUED)
        assert server.send_request("POST", "/v1/completions", HOSTILE_KEY, prompt="a").status_code == 429
        assert server.send_request("POST", "/tokenize", QUIET_KEY, prompt="a").status_code == 200


def test_priority_reaches_the_scheduler(server):
    server.engine_enabled.clear()
    with open_request(server, prompt="a", priority=-7):
        wait_until(lambda: server.core.scheduler.waiting)
        assert [sequence.priority for sequence in server.core.scheduler.waiting.values()] == [-7]


@pytest.mark.parametrize("api", API_ADAPTERS)
def test_stream_under_load_merges_tokens_and_keeps_its_text(server, set_model_output, monkeypatch, api):
    text = 'a "é" \\ 😀'
    set_model_output(text)
    path, body = API_ADAPTERS[api].build_request("Be brief.", "Hello.", True)
    data = json.dumps(body).replace(": 6", ": 99").replace("served", MODEL)

    def read_text_events():
        lines = server.http.post(path.replace("served", MODEL), content=data).text.split("\n")
        events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
        return list(filter(None, map(API_ADAPTERS[api].get_event_text, events)))

    assert "".join(read_text_events()) == text
    monkeypatch.setattr(type(server.state.engine), "is_under_load", True)
    monkeypatch.setattr(server.state.engine, "_wakeup_timer", "never fires")
    merged_events = read_text_events()
    assert "".join(merged_events) == text and len(merged_events) <= 2
