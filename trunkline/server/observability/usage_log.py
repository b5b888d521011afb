"""The usage log: one JSON line per request, with token counts and timings but no prompt or response text."""

import logging
from logging.handlers import WatchedFileHandler
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.server.http.serialization import Json, to_json

logger = logging.getLogger(__name__)


class _RaisingFileHandler(WatchedFileHandler):
    """Raises write errors, which `logging` would otherwise print with a traceback and then treat as success."""

    def handleError(self, record: logging.LogRecord) -> None:
        raise


class UsageLog:
    def __init__(self, path: Path) -> None:
        try:
            path.touch(0o600)
            # The handler reopens the file after log rotation.
            self._handler = _RaisingFileHandler(path, encoding="ascii")
        except OSError as error:
            raise StartupError(f"--usage-log {path} cannot be written: {error.strerror}.") from error
        self._is_failing = False

    def write(self, fields: Json) -> None:
        """Append `fields` as one line. A write error never fails the request; only the first of a series is logged."""
        try:
            self._handler.reopenIfNeeded()
            self._handler.handle(logging.makeLogRecord({"msg": to_json(fields)}))
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.warning("The usage log cannot be written: %s", error)
            self._is_failing = True
