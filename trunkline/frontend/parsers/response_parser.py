"""Splits a streaming chat response into reasoning, text and tool calls.

transformers' response parser finds the regions. Tool calls have separate parsers, because that parser does not stream
arguments and treats markup inside a string as a delimiter.
"""

import re
import secrets
import string
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing.response_parser import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from trunkline.frontend.parsers.formats import GEMMA, HARMONY, LLAMA, QWEN_XML, ReasoningFormat, ToolCallFormat
from trunkline.frontend.parsers.json_tool_calls import JsonToolCallParser, ResponsePart
from trunkline.frontend.parsers.markup_tool_calls import GemmaToolCallParser, MarkupToolCallParser, XmlToolCallParser

_HARMONY_TURN_PREFIX = r"(?:<\|start\|>assistant)?"
# Text that cannot contain the start of a marker. Markers may also start with whitespace.
_PROSE_PATTERN = re.compile(r"[^<\[{]+(?<!\s)")


@dataclass(frozen=True)
class ResponseSyntax:
    tool_call_format: ToolCallFormat
    reasoning_format: ReasoningFormat | None
    tools: list[dict[str, Any]]
    """The tools that the response may call."""
    starts_in_reasoning: bool = False
    is_prefilled: bool = False
    """The response continues the text of an assistant message."""
    uses_generic_tool_calls: bool = False

    @property
    def is_plain(self) -> bool:
        return not self.tools and self.reasoning_format is None

    @property
    def markers(self) -> list[str]:
        """The markers that must reach the parser even if they are special tokens."""
        tool_call_markers = self.tool_call_format.markers if self.tools or self.tool_call_format is HARMONY else ()
        return [
            *tool_call_markers,
            *(
                (
                    self.reasoning_format.detection_marker,
                    self.reasoning_format.start_marker,
                    self.reasoning_format.end_marker,
                )
                if self.reasoning_format
                else ()
            ),
        ]

    @cached_property
    def template(self) -> Any:
        is_harmony = self.tool_call_format is HARMONY
        fields: dict[str, dict[str, Any]] = {"text": {}}
        if is_harmony:
            open_pattern = (
                rf"{_HARMONY_TURN_PREFIX}<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>"
            )
            fields["text"] = {"open_pattern": open_pattern, "close": "<|end|>"}
        if reasoning_format := self.reasoning_format:
            open_pattern = (
                (_HARMONY_TURN_PREFIX if is_harmony else r"\A\s*") + re.escape(reasoning_format.start_marker) + r"\s*"
            )
            fields["reasoning"] = {
                "open_pattern": open_pattern,
                "close_pattern": rf"\s*{re.escape(reasoning_format.end_marker)}\s*",
            }
        if self.tools:
            start_pattern = self.tool_call_format.start_pattern
            if self.tool_call_format is QWEN_XML:
                # These models sometimes omit `<tool_call>`. The name of a tool then distinguishes a call from text.
                names = "|".join(re.escape(tool["function"]["name"]) for tool in self.tools)
                start_pattern = rf"{start_pattern}|\s*<function=(?=(?:{names})>)"
            fields["calls"] = {"open_pattern": start_pattern}
        return load_response_template({"start_anchor": "unused", "fields": fields})


def _generate_tool_call_id(tool_call_format: ToolCallFormat) -> str:
    random_id = "".join(
        secrets.choice(string.ascii_letters + string.digits)
        for _ in range(9 if tool_call_format.requires_short_ids else 20)
    )
    return random_id if tool_call_format.requires_short_ids else f"call_{random_id}"


def _create_tool_call_parser(syntax: ResponseSyntax) -> JsonToolCallParser | MarkupToolCallParser:
    if syntax.tool_call_format in (QWEN_XML, GEMMA):
        return (XmlToolCallParser if syntax.tool_call_format is QWEN_XML else GemmaToolCallParser)(
            syntax.tool_call_format, syntax.tools
        )
    # A Llama tool call has no marker, so only its name distinguishes it from a JSON response.
    return JsonToolCallParser(
        syntax.tool_call_format,
        {tool["function"]["name"] for tool in syntax.tools} if syntax.tool_call_format is LLAMA else None,
    )


class StreamingResponseParser:
    def __init__(self, syntax: ResponseSyntax) -> None:
        self.has_tool_calls = self.is_reasoning = self.has_unfinished_tool_call = False
        self._syntax = syntax
        # A Harmony tool call can start with a plain word.
        self._may_skip_prose = syntax.tool_call_format is not HARMONY
        self._open_prose_kind: Any = None
        """The open text or reasoning region if the region parser holds nothing back. Prose then bypasses it."""
        self._region_parser = ResponseParser(syntax.template, prefix="")
        self._tool_call_parser = _create_tool_call_parser(syntax)
        self._pending_prefix = (
            syntax.reasoning_format.start_marker if syntax.reasoning_format and syntax.starts_in_reasoning else ""
        )
        if syntax.is_prefilled and syntax.tool_call_format is HARMONY:
            self._pending_prefix = "<|channel|>final<|message|>"

    def feed(self, text: str, *, is_final: bool = False, is_truncated: bool = False) -> list[ResponsePart]:
        is_prose = not is_final and _PROSE_PATTERN.fullmatch(text) is not None
        if is_prose and self._open_prose_kind:
            return [ResponsePart(self._open_prose_kind, text)]
        self._open_prose_kind = None
        text, self._pending_prefix = self._pending_prefix + text, ""
        events = self._region_parser.feed(text) + (self._region_parser.finalize()[1] if is_final else [])
        parts = [part for event in events for part in self._convert_event(event)]
        if len(parts) == 1 and parts[0].kind != "call" and not is_final:
            if is_prose and self._may_skip_prose and events[-1]["field"] != "calls" and parts[0].text.endswith(text):
                self._open_prose_kind = parts[0].kind
            return parts
        if is_final:
            self.has_unfinished_tool_call = self._tool_call_parser.is_in_tool_call
            parts += self._tool_call_parser.finish(is_truncated=is_truncated)
        self.has_tool_calls = self.has_tool_calls or any(part.kind == "call" for part in parts)
        return [
            part._replace(call_id=part.call_id or _generate_tool_call_id(self._syntax.tool_call_format))
            if part.kind == "call"
            else part
            for part in parts
        ]

    def _convert_event(self, event: dict[str, Any]) -> list[ResponsePart]:
        kind, field = event["type"], event["field"]
        self.is_reasoning = field == "reasoning" and kind != "region_close"
        if field != "calls":
            return [ResponsePart(field, event["text"])] if kind == "region_chunk" else []
        # Llama's start pattern consumes the opening brace of the tool call, so that brace is fed again.
        return self._tool_call_parser.feed(
            "{" if kind == "region_open" and self._syntax.tool_call_format is LLAMA else event.get("text", "")
        )
