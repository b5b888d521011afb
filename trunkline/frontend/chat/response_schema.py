"""Shows a request's response schema to the model, in the prompt formats that have a section for it."""

import re
from collections.abc import Mapping
from typing import Any

from trunkline.frontend.chat.conversation import serialize_json

_FORMAT_NAME = "response"
_DEVELOPER_HEADER = "<|start|>developer<|message|>"
# Control tokens in user input are wrapped in markers, so they never match two adjacent tokens.
_MESSAGE_END = re.compile(r"<\|end\|>(?=<\|start\|>|\Z)")


def make_response_schema_variables(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables from which templates read a response schema."""
    return {
        "response_schema": schema,
        "response_format": {"type": "json_schema", "json_schema": {"name": _FORMAT_NAME, "schema": schema}},
    }


def insert_harmony_response_schema(prompt: str, schema: Mapping[str, Any]) -> str:
    """Append the Response Formats section to the developer message, which follows the system message."""
    if not (system_end := _MESSAGE_END.search(prompt)):
        return prompt
    section = f"# Response Formats\n\n## {_FORMAT_NAME}\n\n{serialize_json(schema)}"
    index = system_end.end()
    if prompt.startswith(_DEVELOPER_HEADER, index) and (developer_end := _MESSAGE_END.search(prompt, index)):
        return f"{prompt[: developer_end.start()].rstrip()}\n\n{section}{prompt[developer_end.start() :]}"
    return f"{prompt[:index]}{_DEVELOPER_HEADER}{section}<|end|>{prompt[index:]}"
