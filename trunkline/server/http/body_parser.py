"""Parses and validates a JSON request body. No step holds the GIL for long, so it cannot stall the event loop."""

import json
from collections.abc import Callable
from json.decoder import JSONArray, JSONObject  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from trunkline.errors import InvalidRequestError
from trunkline.server.http.errors import convert_validation_error

MAX_JSON_VALUES = 1 << 21
MAX_JSON_CONTAINERS = 200_000
MAX_OBJECT_MEMBERS = 1 << 16
# The C parser holds the GIL until it has finished, which takes about 20 ms for this many values.
_MAX_C_PARSER_VALUES = MAX_JSON_CONTAINERS
_COUNT_SLICE_BYTES = 1 << 18

type _Scanner = Callable[[str, int], tuple[Any, int]]


class _LimitedDecoder(json.JSONDecoder):
    """The standard library's pure Python parser, which stops at the first limit that the document exceeds."""

    def __init__(self) -> None:
        super().__init__()
        self._value_count = self._container_count = 0
        self.parse_array, self.parse_object = self._parse_array, self._parse_object
        self.scan_once = py_make_scanner(self)

    def _parse_array(self, position: tuple[str, int], scan_value: _Scanner, *args: Any) -> Any:
        return JSONArray(position, self._limit_scanner(scan_value, MAX_JSON_VALUES), *args)

    def _parse_object(self, position: tuple[str, int], strict: bool, scan_value: _Scanner, *args: Any) -> Any:
        return JSONObject(position, strict, self._limit_scanner(scan_value, MAX_OBJECT_MEMBERS), *args)

    def _limit_scanner(self, scan_value: _Scanner, max_member_count: int) -> _Scanner:
        """Count one container, and return a scanner that counts its members."""
        self._container_count += 1
        if self._container_count > MAX_JSON_CONTAINERS:
            raise InvalidRequestError("body", f"may have at most {MAX_JSON_CONTAINERS:,} JSON objects and arrays.")
        member_count = 0

        def scan_member(text: str, index: int) -> tuple[Any, int]:
            nonlocal member_count
            member_count += 1
            self._value_count += 1
            if self._value_count > MAX_JSON_VALUES:
                raise InvalidRequestError("body", f"may have at most {MAX_JSON_VALUES:,} JSON values.")
            if member_count > max_member_count:
                raise InvalidRequestError("body", f"a JSON object may have at most {max_member_count:,} members.")
            return scan_value(text, index)

        return scan_member


def count_characters(data: bytes | bytearray, characters: bytes) -> int:
    """Count the occurrences of any of `characters`. This is about 20 times as fast as `bytes.count`."""
    values = np.frombuffer(data, np.uint8)
    return sum(
        int(np.count_nonzero(values[start : start + _COUNT_SLICE_BYTES] == character))
        for start in range(0, len(values), _COUNT_SLICE_BYTES)
        for character in characters
    )


def parse_json_body(data: bytes) -> Any:
    # Punctuation inside strings is counted too, which only selects the slower parser unnecessarily.
    is_simple = len(data) <= MAX_OBJECT_MEMBERS or (
        count_characters(data, b",[{") <= _MAX_C_PARSER_VALUES and count_characters(data, b":") <= MAX_OBJECT_MEMBERS
    )
    try:
        return json.loads(data, cls=None if is_simple else _LimitedDecoder)
    except json.JSONDecodeError as error:
        raise InvalidRequestError("body", f"not valid JSON: {error.msg} at character {error.pos}.") from None
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError):
        message = "not valid JSON: it has invalid UTF-8, an integer with too many digits or too deep nesting."
        raise InvalidRequestError("body", message) from None


def validate_body[ModelT: BaseModel](model: type[ModelT], data: bytes) -> ModelT:
    value = parse_json_body(data)
    if not isinstance(value, dict):
        raise InvalidRequestError("body", "must be a JSON object.")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise convert_validation_error(error.errors(include_url=False, include_context=False)[0]) from None
