import httpx
import pytest

from tests.server.harness import KEYS, MODEL, run_server

PROMPT = "Our prices for the coming year are as follows. " * 20


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", f"Basic {KEYS[0]}", KEYS[0], "Bearer é".encode()])
def test_every_route_except_health_requires_an_api_key(server, header):
    paths = [*server.app.openapi()["paths"], "/openapi.json", "/no/such/route", "/health/../v1/cache"]
    assert len(paths) > 10
    headers = {"Authorization": header.strip()} if header else {}
    with httpx.Client(base_url=server.url, headers=headers) as anonymous_client:
        statuses = {
            (path, anonymous_client.request(method, path).status_code) for path in paths for method in ("GET", "POST")
        }
    assert {entry for entry in statuses if entry[1] != 401} == {("/health", 200)}


@pytest.mark.parametrize("route", ["chat", "text"])
def test_api_keys_and_salts_isolate_the_cache(server, route):
    def get_cached_tokens(key, salt):
        client, fields = (
            server.create_openai_client(key),
            {"model": MODEL, "max_tokens": 1, "extra_body": {"cache_salt": salt}},
        )
        if route == "chat":
            response = client.chat.completions.create(messages=[{"role": "user", "content": PROMPT}], **fields)
        else:
            response = client.completions.create(prompt=PROMPT, **fields)
        return response.usage.prompt_tokens_details.cached_tokens

    namespaces = [(key, salt) for key in KEYS for salt in (f"{route} a", f"{route} b")]
    assert [get_cached_tokens(*namespace) for namespace in namespaces] == [0] * 4
    assert all(get_cached_tokens(*namespace) > 150 for namespace in namespaces)
    get_cached_tokens(KEYS[0], None)
    assert get_cached_tokens(KEYS[1], None) == 0 < get_cached_tokens(KEYS[0], None)


def test_server_without_keys_requires_loopback_host_and_same_origin(model_directory):
    with run_server(model_directory, keys=()) as server:

        def get_status(**headers):
            return server.http.get("/v1/models", headers=headers).status_code

        assert (
            get_status()
            == get_status(host="localhost:1")
            == get_status(host="[::1]:80", origin="http://[::1]:80")
            == 200
        )
        assert get_status(origin="http://127.0.0.1:3000") == 403
        assert (
            get_status(origin="https://example.com")
            == get_status(origin="null")
            == get_status(host="localhost.example")
            == 403
        )
