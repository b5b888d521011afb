"""Incrementally parses tool calls with JSON arguments, and emits the arguments unchanged."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from trunkline.frontend.chat.conversation import parse_json
from trunkline.frontend.parsers.formats import ToolCallFormat

_ARGUMENT_KEYS = ("arguments", "parameters")
_SEPARATOR_CHARACTERS = " \t\r\n,;[]"


class ResponsePart(NamedTuple):
    """A fragment of a response. A `call` part starts a tool call, and the following `arguments` parts belong to it."""

    kind: Literal["text", "reasoning", "call", "arguments"]
    text: str = ""
    """For a `call` part, this is the tool's name."""
    call_id: str = ""


def _decode_json_string(literal: str) -> str | None:
    return value if isinstance(value := parse_json(literal, None), str) else None


def strip_tool_call_markup(text: str, tool_call_format: ToolCallFormat) -> str:
    """Remove the tool call markers from `text`. Return an empty string if only separators remain."""
    for marker in tool_call_format.markers:
        text = text.replace(marker, "")
    return text.rstrip() if text.strip(_SEPARATOR_CHARACTERS) else ""


class JsonToolCallParser:
    """Ignores braces and markup inside JSON strings. An object that is not a tool call is emitted as text."""

    def __init__(self, tool_call_format: ToolCallFormat, allowed_names: Collection[str] | None) -> None:
        """If `allowed_names` is given, an object with any other name is not a tool call."""
        self._format = tool_call_format
        self._allowed_names = allowed_names
        self._parts: list[ResponsePart] = []
        self._surrounding_text: list[str] = []
        self._depth = 0
        self._reset_object_state()

    @property
    def is_in_tool_call(self) -> bool:
        return self._depth > 0 and self._has_emitted_name

    def feed(self, text: str) -> list[ResponsePart]:
        for character in text:
            if self._depth:
                self._scan_character(character)
            elif character == "{" and self._try_start_tool_call():
                self._depth = 1
                self._object_characters.append(character)
            else:
                self._surrounding_text.append(character)
        self._emit_arguments()
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, is_truncated: bool) -> list[ResponsePart]:
        """Return the remaining parts. The incomplete start of a truncated tool call is markup, so it is dropped."""
        if not is_truncated or self._allowed_names is not None:
            self._emit_text(
                self._pop_surrounding_text()
                + ("".join(self._object_characters) if self._depth and not self._has_emitted_name else "")
            )
        return self._parts

    def _reset_object_state(self) -> None:
        self._object_characters: list[str] = []
        self._in_string = self._is_escaped = self._has_emitted_name = False
        self._key: str | None = None
        self._member_start = 1
        self._arguments_span: tuple[int, int | None] | None = None
        """The start and end indices of the arguments in `_object_characters`."""
        self._emitted_length = 0
        self._string_arguments = ""

    def _pop_surrounding_text(self) -> str:
        text, self._surrounding_text = "".join(self._surrounding_text), []
        return strip_tool_call_markup(text, self._format)

    def _try_start_tool_call(self) -> bool:
        preceding_text, tool_call_format = "".join(self._surrounding_text[-1024:]), self._format
        if tool_call_format.header_pattern is None:
            if preceding_text.strip(_SEPARATOR_CHARACTERS) and not preceding_text.rstrip(
                _SEPARATOR_CHARACTERS[:4]
            ).endswith(tool_call_format.markers):
                return False
            self._emit_text(self._pop_surrounding_text())
            return True
        if header := re.search(tool_call_format.header_pattern, preceding_text):
            self._surrounding_text, self._arguments_span = [], (0, None)
            self._emit_tool_call(header["name"], header.groupdict().get("id") or "")
        return header is not None

    def _scan_character(self, character: str) -> None:
        self._object_characters.append(character)
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            self._depth += 1
            if self._depth == 2 and self._key in _ARGUMENT_KEYS and self._arguments_span is None:
                self._arguments_span = (len(self._object_characters) - 1, None)
        elif character in "}]":
            self._depth -= 1
            if (
                self._arguments_span
                and self._arguments_span[1] is None
                and self._depth == (self._format.header_pattern is None)
            ):
                self._arguments_span = (self._arguments_span[0], len(self._object_characters))
            if not self._depth:
                self._end_object()
        elif self._depth == 1 and self._format.header_pattern is None and character in ":,":
            self._end_key_or_value(is_key=character == ":")

    def _end_key_or_value(self, *, is_key: bool) -> None:
        """Handle the end of a key or a value of the outermost object."""
        needs_decoding = is_key or self._key == "name" or self._arguments_span is None
        value = (
            _decode_json_string("".join(self._object_characters[self._member_start : -1])) if needs_decoding else None
        )
        if value is not None and not is_key:
            if (
                self._key == "name"
                and not self._has_emitted_name
                and (self._allowed_names is None or value in self._allowed_names)
            ):
                self._emit_tool_call(value, "")
            elif self._key in _ARGUMENT_KEYS:
                # Some models generate the arguments as a string that contains JSON.
                self._arguments_span = (len(self._object_characters), len(self._object_characters))
                self._string_arguments = value
        self._key, self._member_start = value if is_key else None, len(self._object_characters)

    def _end_object(self) -> None:
        if self._format.header_pattern is None:
            self._end_key_or_value(is_key=False)
        self._emit_arguments()
        if not self._has_emitted_name:
            self._emit_text("".join(self._object_characters))
        elif not self._emitted_length:
            self._parts.append(ResponsePart("arguments", self._string_arguments or "{}"))
        self._reset_object_state()

    def _emit_tool_call(self, name: str, call_id: str) -> None:
        self._has_emitted_name = True
        self._parts.append(ResponsePart("call", name, call_id))

    def _emit_arguments(self) -> None:
        if self._has_emitted_name and self._arguments_span:
            start, end = self._arguments_span
            if delta := "".join(self._object_characters[start + self._emitted_length : end]):
                self._emitted_length += len(delta)
                self._parts.append(ResponsePart("arguments", delta))

    def _emit_text(self, text: str) -> None:
        if text:
            self._parts.append(ResponsePart("text", text))
