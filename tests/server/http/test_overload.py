import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import KEYS, make_random_text, open_request, run_server, wait_until

LONG_REQUEST = {"prompt": "hi", "max_tokens": 10_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def small_queue_server(model_directory):
    with run_server(model_directory, max_queued=4, max_num_seqs=4, max_model_len=12_000) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])
@pytest.mark.parametrize("n", [1, 4])
def test_disconnect_cancels_running_and_waiting_sequences(small_queue_server, stream, n):
    connections = [
        open_request(small_queue_server, **LONG_REQUEST, stream=stream, n=n) for _ in range(5 if n == 1 else 2)
    ]
    wait_until(lambda: small_queue_server.get_stats()["requests"] == {"running": 4, "waiting": n})
    small_queue_server.engine_enabled.clear()
    for connection in connections:
        connection.close()
    # While the engine is paused, only cancellation can free the blocks.
    wait_until(small_queue_server.is_idle)
    small_queue_server.engine_enabled.set()
    assert small_queue_server.get_stats()["blocks"]["active"] == 0


def test_full_queue_returns_429_before_streaming_starts(small_queue_server):
    small_queue_server.engine_enabled.clear()
    with ThreadPoolExecutor(80) as pool:
        body = {"prompt": "hi", "max_tokens": 2, "stream": True}
        pending = [pool.submit(small_queue_server.http.post, "/v1/completions", json=body) for _ in range(80)]
        wait_until(lambda: sum(future.done() for future in pending) == 72)
        small_queue_server.engine_enabled.set()
        responses = [future.result() for future in pending]
    rejected = [response for response in responses if response.status_code == 429]
    assert len(rejected) == 72 and all(response.headers["Retry-After"] == "1" for response in rejected)
    assert sum(response.text.endswith("data: [DONE]\n\n") for response in responses) == 8
    wait_until(small_queue_server.is_idle)


def test_slow_tokenization_and_stalled_engine_do_not_block_other_requests(server, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    encode = server.state.tokenizer.encode

    def slow_encode(*args, **kwargs):
        entered.set()
        release.wait()
        return encode(*args, **kwargs)

    monkeypatch.setattr(server.state.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        slow_request = pool.submit(server.http.post, "/v1/completions", json={"prompt": make_random_text(1200)})
        try:
            assert entered.wait(20)
            assert server.http.post("/v1/completions", json={"prompt": [5, 6]}).status_code == 200
            server.engine_enabled.clear()
            assert server.http.get("/health").status_code == 200
        finally:
            server.engine_enabled.set()
            release.set()
        assert slow_request.result().status_code == 200


def test_messages_larger_than_the_socket_buffer_are_transferred_in_both_directions(server):
    response = server.create_completion([[300] * 2000] * 100, max_tokens=0)
    assert response["usage"]["prompt_tokens"] == 200_000
    logprobs_response = server.create_completion([5] * 2000, echo=True, logprobs=20)
    assert len(logprobs_response["choices"][0]["logprobs"]["top_logprobs"]) == 2001


@pytest.mark.parametrize("guard", ["backlog", "socket"])
def test_client_that_never_reads_is_disconnected(model_directory, monkeypatch, guard):
    monkeypatch.setattr("trunkline.client.engine_client.MAX_BUFFERED_OUTPUTS", 500 if guard == "backlog" else 10**9)
    monkeypatch.setattr("trunkline.server.http.listener.SEND_TIMEOUT_SECONDS", 1 if guard == "socket" else 999)
    with (
        run_server(model_directory, max_model_len=16_000, kv_cache_size="512MiB") as server,
        open_request(server, **LONG_REQUEST, stream=True, n=16, logprobs=20),
    ):
        wait_until(lambda: server.get_stats()["requests"]["running"])
        wait_until(lambda: not server.get_stats()["requests"]["running"], 60)
        assert server.get_stats()["computed_tokens"] < 100_000 and server.create_completion("hi")["usage"]


def test_stalled_body_and_body_with_too_many_brackets_are_rejected(server, monkeypatch):
    monkeypatch.setattr("trunkline.server.http.connection_guard.BODY_TIMEOUT_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1]))) as connection:
        connection.sendall(
            f"POST /tokenize HTTP/1.1\r\nHost: x\r\nx-api-key: {KEYS[0]}\r\nContent-Length: 9\r\n\r\n{{".encode()
        )
        assert b" 408 " in connection.recv(999)
    monkeypatch.undo()
    assert server.http.post("/tokenize", content=b'{"x": [' + b"[]," * 2_000_000 + b"0]}").status_code == 413
