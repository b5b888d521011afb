"""Finds stop strings in streaming text."""

from collections.abc import Sequence


def split_at_stop(text: str, stop_strings: Sequence[str]) -> tuple[str, str | None, str]:
    """Partition `text` at the first stop string. Without a match, the last element is a possible partial match."""
    # The match that ends first is selected, so the result is independent of chunk boundaries.
    if matches := [(start + len(stop), start, stop) for stop in stop_strings if (start := text.find(stop)) >= 0]:
        end, start, stop = min(matches)
        return text[:start], stop, text[end:]
    safe_length = min(_find_partial_match(text, stop) for stop in stop_strings)
    return text[:safe_length], None, text[safe_length:]


class StopStringFilter:
    """Emits text as soon as it cannot be the start of a stop string."""

    def __init__(self, stop_strings: list[str]) -> None:
        self.matched_stop: str | None = None
        self._stop_strings = stop_strings
        self._buffer = ""

    def feed(self, chunk: str) -> str:
        if self._stop_strings:
            chunk, self.matched_stop, remainder = split_at_stop(self._buffer + chunk, self._stop_strings)
            self._buffer = "" if self.matched_stop else remainder
        return chunk

    def flush(self) -> str:
        buffered, self._buffer = self._buffer, ""
        return buffered


def _find_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
