"""Parses tools and `tool_choice` from plain mappings, and tool calls from a response."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trunkline.errors import InvalidRequestError
from trunkline.frontend.chat.conversation import Conversation, parse_json
from trunkline.frontend.detokenizer import Completion
from trunkline.frontend.grammar_builder import ToolChoiceParams

# Tool names are inserted into grammars and markup without escaping.
_TOOL_NAME_PATTERN = re.compile(r"[\w.:/-]{1,256}")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


def parse_tool_calls(response: Completion) -> list[ToolCall]:
    """Return the tool calls of `response`, without one that the token limit cut off, which a client must not run."""
    missing_arguments = "" if response.finish_reason == "length" else "{}"
    return [
        ToolCall(part.call_id, part.text, arguments)
        for part, text in response.tool_calls
        if isinstance(arguments := parse_json(text or missing_arguments, None), dict)
    ]


def add_tools(conversation: Conversation, tools: Sequence[Any]) -> None:
    """Add `tools`, which have the format of Chat Completions."""
    for index, tool in enumerate(tools):
        path, function = f"tools[{index}]", tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping):
            raise InvalidRequestError(path, 'must be {"type": "function", "function": {"name": ...}}.')
        name, parameters = function.get("name"), function.get("parameters")
        if not (isinstance(name, str) and _TOOL_NAME_PATTERN.fullmatch(name)):
            raise InvalidRequestError(f"{path}.function.name", "must consist of letters, digits and _.:/-")
        if not isinstance(parameters, dict | None):
            raise InvalidRequestError(f"{path}.function.parameters", "must be a JSON schema.")
        conversation.add_tool(path, name, function.get("description"), parameters, bool(function.get("strict")))


def qualify_tool_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _get_tool_name(entry: Any) -> str:
    tool = entry["function"] if isinstance(entry.get("function"), dict) else entry
    name, namespace = tool.get("name"), tool.get("namespace")
    return qualify_tool_name(namespace if isinstance(namespace, str) else "", name) if isinstance(name, str) else ""


def parse_tool_choice(choice: str | Mapping[str, Any], parallel: bool) -> ToolChoiceParams:
    """Parse `tool_choice` in the format of either Chat Completions or Responses."""
    match choice:
        case "auto" | "none" | "required":
            return ToolChoiceParams(choice, None, parallel)
        case {"type": "function" | "custom"}:
            return ToolChoiceParams("required", [_get_tool_name(choice)], parallel=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}} | {
            "mode": "auto" | "required" as mode,
            "tools": [*tools],
        }:
            return ToolChoiceParams(mode, [_get_tool_name(tool) for tool in tools if isinstance(tool, dict)], parallel)
    raise InvalidRequestError("tool_choice", "must be auto, none, required, a named function or allowed_tools.")
