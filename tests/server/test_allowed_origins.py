"""`--allowed-origins`, in front of the real authentication."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from trunkline.server.cors import AllowedOriginsMiddleware, parse_allowed_origins
from trunkline.server.http.authentication import AuthenticationMiddleware
from trunkline.server.tenants import Tenants

ORIGINS = parse_allowed_origins(["https://App.example/,http://localhost:*", '["https://*.team.example", "app://*"]'])
PREFLIGHT_HEADERS = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


def create_client(keys):
    app = AuthenticationMiddleware(PlainTextResponse("ok"), Tenants.load(keys), {})
    return TestClient(AllowedOriginsMiddleware(app, ORIGINS), "http://localhost:8000")


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        *(
            (origin, True)
            for origin in ("https://app.example", "http://localhost:3000", "https://a.team.example", "app://x")
        ),
        *(
            (origin, False)
            for origin in ("http://app.example", "https://app.example.org", "https://appxexample", "null")
        ),
        *((origin, False) for origin in ("https://ateam.example", "http://localhost.example")),
    ],
)
def test_only_listed_origins_may_use_a_server_without_keys(origin, is_allowed):
    client = create_client([])
    preflight = client.options("/", headers={"Origin": origin} | PREFLIGHT_HEADERS)
    for response in (preflight, client.post("/", headers={"Origin": origin})):
        assert response.is_success == is_allowed
        assert response.headers.get("access-control-allow-origin") == (origin if is_allowed else None)


def test_an_allowed_origin_still_needs_a_key_and_a_loopback_host():
    client, headers = create_client(["key"]), {"Origin": "https://app.example"}
    assert client.options("/", headers=headers | PREFLIGHT_HEADERS).status_code == 200
    response = client.post("/", headers=headers)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (401, headers["Origin"])
    assert create_client([]).post("/", headers=headers | {"Host": "app.example"}).status_code == 403
