"""Logs rejected requests by status, tenant and route. No part of a line is text that the client chose."""

import ipaddress
import logging
import time
from collections import Counter
from collections.abc import Callable

from starlette.types import Scope

logger = logging.getLogger(__name__)

_MIN_INTERVAL_SECONDS = 1


class RejectionLog:
    """Logs at most one line per second for each status and tenant, so that a flood cannot fill the disk."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_line_times: dict[tuple[int, str | None], float] = {}
        self._omitted_counts = Counter[tuple[int, str | None]]()

    def record_rejection(self, scope: Scope, status: int, tenant: str | None) -> None:
        """`tenant` is `None` if the request was not authenticated."""
        key, now = (status, tenant), self._clock()
        if now < self._next_line_times.get(key, now):
            self._omitted_counts[key] += 1
            return
        self._next_line_times[key] = now + _MIN_INTERVAL_SECONDS
        omitted_count = self._omitted_counts.pop(key, 0)
        logger.warning(
            "Rejected a request: status=%d tenant=%s route=%s client=%s%s",
            status,
            tenant or "-",
            getattr(scope.get("route"), "path", "-"),
            _get_client_address(scope),
            f" omitted={omitted_count}" if omitted_count else "",
        )


def _get_client_address(scope: Scope) -> str:
    """Uvicorn copies the address from a local proxy's `X-Forwarded-For` without validating it."""
    try:
        return str(ipaddress.ip_address(scope["client"][0].partition("%")[0])) if scope.get("client") else "-"
    except ValueError:
        return "-"
