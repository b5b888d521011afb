"""Accumulates the rules of a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trunkline.errors import InvalidRequestError
from trunkline.frontend.tokenizer.splitter import compile_token_pattern

MAX_GRAMMAR_CHARACTERS = 1 << 20
# With unbounded whitespace, a model can generate it indefinitely. The templates' own style also lets a tool call be
# re-rendered as it was generated.
TEMPLATE_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
OPTIONAL_SPACE_JSON_STYLE = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}
PREFILLED_JSON_STYLE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}


def quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def format_regex(pattern: str) -> str:
    # An unescaped slash or newline would terminate the regex literal.
    escapes = {"/": r"\/", "\n": r"\n", "\\": r"\\"}
    return "/" + re.sub(r"\\.|[/\n]|\\\Z", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


class RuleBuilder:
    def __init__(self, marker_ids: Mapping[str, int], field_path: str) -> None:
        """`marker_ids` maps the markers that are single tokens to their ids."""
        self.rules = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self.marker_ids, self._field_path, self._length = marker_ids, field_path, 0
        self._marker_pattern = re.compile(f"({compile_token_pattern(marker_ids).pattern})")
        self._names: dict[tuple[str, str, str], str] = {}

    def add_rule(self, body: str, options: str = "", name_prefix: str = "r") -> str:
        if (key := (body, options, name_prefix)) not in self._names:
            self._names[key] = f"{name_prefix}{len(self._names)}"
            self.define_rule(self._names[key] + options, body)
        return self._names[key]

    def define_rule(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(self._field_path, f"the grammar exceeds {MAX_GRAMMAR_CHARACTERS} characters.")
        self.rules.append(f"{name}: {body}")

    def add_terminal(self, body: str) -> str:
        """Add a terminal. Its alternatives run in the lexer, so they do not count toward the parser's limits."""
        return self.add_rule(body, name_prefix="T")

    def add_json_rule(self, schema: Any, style: Mapping[str, Any] = TEMPLATE_JSON_STYLE) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.add_rule("%json " + json.dumps(schema | {"x-guidance": style}))

    def format_literal(self, text: str) -> str:
        segments = filter(None, self._marker_pattern.split(text))
        return " ".join(
            f"<[{self.marker_ids[segment]}]>" if segment in self.marker_ids else quote_string(segment)
            for segment in segments
        )

    def format_markup(self, expression: str) -> str:
        """Convert each literal in backticks in the Lark `expression` to its tokens."""
        return re.sub(r"`([^`]*)`", lambda match: f"({self.format_literal(match[1])})", expression)

    def match_text_until(self, marker: str, terminal: str = "TEXT") -> str:
        """Return a grammar expression that matches `terminal` followed by `marker`."""
        if marker in self.marker_ids:
            return f"{terminal} {self.format_literal(marker)}"
        return self.add_rule(f"{terminal} {quote_string(marker)}", "[lazy]")
