"""Incrementally converts tool calls in markup formats to JSON.

Each parser is a generator that is written like a non-streaming parser and yields whenever it needs more input.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any

from trunkline.frontend.chat.conversation import parse_json, serialize_json
from trunkline.frontend.parsers.formats import GEMMA_QUOTE, ToolCallFormat
from trunkline.frontend.parsers.json_tool_calls import ResponsePart, strip_tool_call_markup
from trunkline.frontend.parsers.stop_strings import split_at_stop
from trunkline.frontend.schema_types import JSON_TYPES, get_property_types

_INVALID_JSON = object()
_PYTHON_TO_JSON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def _parse_value(text: str) -> Any:
    return parse_json(_PYTHON_TO_JSON_LITERALS.get(text.strip(), text), _INVALID_JSON)


class MarkupToolCallParser(ABC):
    """The base class of the markup parsers. Its input starts at the first tool call's name."""

    _name_prefix: str
    _name_suffix: str

    def __init__(self, tool_call_format: ToolCallFormat, tools: list[dict[str, Any]]) -> None:
        self.is_in_tool_call = False
        self._format = tool_call_format
        self._schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        self._buffer = ""
        self._parts: list[ResponsePart] = []
        self._arguments: list[str] = []
        self._surrounding_text: list[str] = []
        self._reader = self._read_tool_calls()

    def feed(self, text: str) -> list[ResponsePart]:
        self._buffer += text
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, is_truncated: bool) -> list[ResponsePart]:
        if not is_truncated and not self.is_in_tool_call:
            self._surrounding_text.append(self._buffer)
            self._emit_surrounding_text()
        return self._parts

    @abstractmethod
    def _read_arguments(self, schema: dict[str, Any]) -> Generator[None, None, None]: ...

    def _read_tool_calls(self) -> Generator[None, None, None]:
        while True:
            name, _ = yield from self._read_until(self._name_suffix)
            self.is_in_tool_call, self._arguments = True, []
            self._parts.append(ResponsePart("call", name.strip()))
            yield from self._read_arguments(self._schemas.get(name.strip(), {}))
            if _parse_value("".join(self._arguments)) is _INVALID_JSON:
                # `is_in_tool_call` stays set, so the response finishes as truncated.
                return
            self.is_in_tool_call = False
            yield from self._stream_until(self._surrounding_text.append, self._name_prefix)
            self._emit_surrounding_text()

    def _stream_until(self, consume: Callable[[str], object], *markers: str) -> Generator[None, None, str]:
        """Pass the text before the first of `markers` to `consume`, and return the marker that matched."""
        while True:
            prefix, marker, self._buffer = split_at_stop(self._buffer, markers)
            if prefix:
                consume(prefix)
            if marker:
                return marker
            yield

    def _read_until(self, *markers: str) -> Generator[None, None, tuple[str, str]]:
        chunks: list[str] = []
        marker = yield from self._stream_until(chunks.append, *markers)
        return "".join(chunks), marker

    def _stream_string(self, *markers: str) -> Generator[None, None, None]:
        self._emit_arguments('"')
        yield from self._stream_until(lambda text: self._emit_arguments(serialize_json(text)[1:-1]), *markers)
        self._emit_arguments('"')

    def _emit_arguments(self, text: str) -> None:
        self._arguments.append(text)
        pending_text = self._parts.pop().text if self._parts and self._parts[-1].kind == "arguments" else ""
        self._parts.append(ResponsePart("arguments", pending_text + text))

    def _emit_surrounding_text(self) -> None:
        text, self._surrounding_text = strip_tool_call_markup("".join(self._surrounding_text), self._format), []
        self._parts += [ResponsePart("text", text)] if text else []


class XmlToolCallParser(MarkupToolCallParser):
    """Values are unquoted, so the tool's schema identifies strings. Other values are emitted once they are complete."""

    _name_prefix, _name_suffix = "<function=", ">"
    # Only the newlines that the format adds are removed, so that the indentation of a value is preserved.
    _VALUE_TERMINATORS = ("\n</parameter>", "</parameter>")

    def _read_arguments(self, schema: dict[str, Any]) -> Generator[None, None, None]:
        separator = ""
        self._emit_arguments("{")
        while (yield from self._read_until("<parameter=", "</function>"))[1] == "<parameter=":
            key, _ = yield from self._read_until(">")
            self._emit_arguments(f"{separator}{serialize_json(key)}: ")
            types, separator = get_property_types(schema, key), ", "
            while not self._buffer:
                yield
            self._buffer = self._buffer.removeprefix("\n")
            if types == {"string"}:
                yield from self._stream_string(*self._VALUE_TERMINATORS)
            else:
                text, _ = yield from self._read_until(*self._VALUE_TERMINATORS)
                value = _parse_value(text)
                matches_schema = JSON_TYPES.get(type(value), set()) & ((types or {"object", "array"}) - {"string"})
                self._emit_arguments(serialize_json(value if matches_schema else text))
        self._emit_arguments("}")


class GemmaToolCallParser(MarkupToolCallParser):
    """Parses JSON with unquoted keys and a special token as the string delimiter. Strings have no escape sequences."""

    _name_prefix, _name_suffix = "<|tool_call>call:", "{"
    # The delimiter is matched in two halves, because otherwise the plain quote inside it would match first.
    _QUOTE_START, _QUOTE_END = GEMMA_QUOTE[:2], GEMMA_QUOTE[2:]

    def _read_arguments(self, schema: dict[str, Any]) -> Generator[None, None, None]:
        depth = 1
        self._emit_arguments("{")
        while depth:
            unquoted, marker = yield from self._read_until(self._QUOTE_START, *'"{}[],:')
            if unquoted := unquoted.strip():
                value = _INVALID_JSON if marker == ":" else _parse_value(unquoted)
                self._emit_arguments(serialize_json(unquoted if value is _INVALID_JSON else value))
            if marker == self._QUOTE_START:
                yield from self._read_until(self._QUOTE_END)
                yield from self._stream_string(GEMMA_QUOTE)
            elif marker == '"':
                yield from self._stream_json_string()
            else:
                self._emit_arguments(marker + " " * (marker in ",:"))
                depth += (marker in "{[") - (marker in "}]")

    def _stream_json_string(self) -> Generator[None, None, None]:
        self._emit_arguments('"')
        while (marker := (yield from self._stream_until(self._emit_arguments, '"', '\\"', "\\\\"))) != '"':
            self._emit_arguments(marker)
        self._emit_arguments('"')
