"""`--allowed-origins`: the web pages that may call the server from a browser."""

import json
import re
from collections.abc import Sequence

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.errors import StartupError

_ORIGIN_PATTERN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(\*|(\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\])(:(\d+|\*))?")
# A browser omits the scheme's default port from `Origin`.
_DEFAULT_PORT_PATTERN = re.compile(r"(http://.*):80|(https://.*):443")


def _split_value(value: str) -> list[str]:
    if not value.lstrip().startswith("["):
        return value.split(",")
    try:
        return [*map(str, json.loads(value))]
    except ValueError:
        raise StartupError("""--allowed-origins is not a JSON list such as '["https://app.example.com"]'.""") from None


def parse_allowed_origins(values: Sequence[str]) -> list[str]:
    """Return the origins in `values`, each of which is one origin, a comma-separated list or a JSON list."""
    origins = [origin.strip().lower().removesuffix("/") for value in values for origin in _split_value(value)]
    for origin in origins:
        if not _ORIGIN_PATTERN.fullmatch(origin):
            raise StartupError(
                f"--allowed-origins {origin!r} is not an origin. Give a scheme and a host without a path, "
                "as in https://app.example.com, https://*.example.com or http://localhost:*."
            )
    return [
        match[1] or match[2] if (match := _DEFAULT_PORT_PATTERN.fullmatch(origin)) else origin for origin in origins
    ]


def _convert_to_regex(origin: str) -> str:
    pattern = re.escape(origin).replace(r":\*", r"(:\d+)?").replace(r"\*", "[a-z0-9_.@-]+")
    return ".*" if origin == "*" else pattern


class AllowedOriginsMiddleware:
    """It must wrap authentication, because a preflight request carries no API key."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._cors = CORSMiddleware(
            self._remove_allowed_origin,
            allow_origin_regex="|".join(map(_convert_to_regex, origins)),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._cors(scope, receive, send)

    async def _remove_allowed_origin(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hide an allowed origin from a server without keys, which rejects every origin but its own."""
        if scope["type"] == "http":
            headers = MutableHeaders(scope=scope)
            if self._cors.is_allowed_origin(headers.get("origin", "")):
                del headers["origin"]
        await self._app(scope, receive, send)
