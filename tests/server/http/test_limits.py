import json
import random
import resource
import select
import socket
from contextlib import ExitStack, suppress

import pytest

from tests.server.harness import KEYS, run_server, wait_until
from trunkline.errors import InvalidRequestError
from trunkline.server.http import body_parser, protocol, serialization

MAX_CONNECTIONS = 20
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: x\r\n"


@pytest.fixture(scope="module")
def shared_server(model_directory):
    with run_server(model_directory, max_connections=MAX_CONNECTIONS) as server:
        yield server


def open_connection(server, data):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1])), timeout=60)
    connection.sendall(data)
    return connection


def read_status(connection):
    return int(connection.recv(9999).split()[1])


@pytest.mark.parametrize(
    ("head", "expected_status"),
    [
        (HEALTH_REQUEST + b"x: " + b"a" * 60_000 + b"\r\n\r\n", 200),
        (HEALTH_REQUEST + b"x: " + b"a" * 200_000, 431),
        (HEALTH_REQUEST + b"x: " + b"a" * 70_000 + b"\r\n\r\n", 431),
        (HEALTH_REQUEST + b"x: a\r\n" * protocol.MAX_HEADER_COUNT + b"\r\n", 431),
        (b"GET /" + b"a" * 70_000, 431),
    ],
    ids=["within the limit", "unfinished value", "long value", "many fields", "long URL"],
)
def test_request_head_is_limited_before_authentication(server, head, expected_status):
    with open_connection(server, head) as connection:
        assert read_status(connection) == expected_status


@pytest.mark.parametrize(
    "data",
    [
        f"POST /tokenize HTTP/1.1\r\nHost: x\r\nx-api-key: {KEYS[0]}\r\n".encode()
        + b"Transfer-Encoding: chunked\r\n\r\n0\r\nx: "
        + b"a" * 140_000,
        (HEALTH_REQUEST + b"\r\n") * 100,
    ],
    ids=["trailers", "pipelining"],
)
def test_endless_trailers_and_pipelining_close_the_connection(server, data):
    with suppress(ConnectionError), open_connection(server, data) as connection:
        assert connection.recv(999) == b""


def test_unfinished_head_times_out_also_after_a_response(server, monkeypatch, caplog):
    with open_connection(server, HEALTH_REQUEST + b"\r\n") as connection:
        assert read_status(connection) == 200
        monkeypatch.setattr(protocol, "HEAD_TIMEOUT_SECONDS", 0.05)
        connection.sendall(HEALTH_REQUEST)
        assert b"HTTP/1.1 408 " in connection.makefile("rb").read()
    with open_connection(server, b"") as silent_connection:
        assert silent_connection.recv(99) == b""
    assert "status 408" in caplog.text


def test_unfinished_heads_cannot_use_up_the_descriptors(server, caplog):
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(server, HEALTH_REQUEST)) for _ in range(3 * MAX_CONNECTIONS)]
        with open_connection(server, HEALTH_REQUEST + b"\r\n") as connection:
            assert read_status(connection) == 200
        wait_until(lambda: len(select.select(connections, [], [], 0)[0]) > 2 * MAX_CONNECTIONS)
    assert "limit on open connections" in caplog.text


def test_soft_descriptor_limit_is_raised():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
        protocol.raise_descriptor_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(limits[1], 10_240)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def make_random_json(rng, depth=0):
    kind = rng.randrange(4) if depth < 4 else 0
    if kind == 1:
        return [make_random_json(rng, depth + 1) for _ in range(rng.randrange(6))]
    if kind == 2:
        return {f'k"{index}é': make_random_json(rng, depth + 1) for index in range(rng.randrange(4))}
    return rng.choice([None, True, -3, 1e-7, "", 'a"\n😀\ud800', "[{,:"])


def test_interruptible_parser_and_encoder_agree_with_the_c_implementations(monkeypatch):
    monkeypatch.setattr(serialization, "_SCALARS_PER_SLICE", 2)
    monkeypatch.setattr(serialization, "_CHARACTERS_PER_SLICE", 2)
    rng = random.Random(0)
    for value in (make_random_json(rng) for _ in range(500)):
        text = serialization.to_json(value)
        assert serialization.encode_large_json(value).decode() == text
        assert serialization.encode_large_json({"a": iter([value] * 2)}).decode() == f'{{"a":[{text},{text}]}}'
        assert json.loads(json.dumps(value, indent=1), cls=body_parser._LimitedDecoder) == value


@pytest.mark.parametrize(
    ("limit_name", "value", "message"),
    [
        ("MAX_JSON_VALUES", [[1] * 6] * 2, "JSON values"),
        ("MAX_JSON_CONTAINERS", [[]] * 10, "objects and arrays"),
        ("MAX_OBJECT_MEMBERS", dict.fromkeys(range(11), 0), "members"),
    ],
)
def test_parser_stops_at_a_limit_before_reading_the_rest(monkeypatch, limit_name, value, message):
    monkeypatch.setattr(body_parser, limit_name, 10)
    with pytest.raises(InvalidRequestError, match=message):
        body_parser.parse_json_body(json.dumps(value).encode() + b"," * (1 << 19))
