"""Converts tool calls and tool results to a form that a chat template renders completely."""

import hashlib
import re
from collections import defaultdict, deque

from trunkline.frontend.chat.conversation import serialize_json
from trunkline.frontend.chat.placeholders import Placeholders
from trunkline.frontend.chat.template_capabilities import Message, TemplateCapabilities

_GENERIC_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

To call one, write this, and then wait for its <tool_response>:
<tool_call>
{{"name": "the tool's name", "arguments": {{"its parameter": "a value"}}}}
</tool_call>"""


def add_generic_instructions(messages: list[Message], tools: list[Message]) -> list[Message]:
    """Describe `tools` and the generic tool call format at the end of the first system message."""
    text = _GENERIC_INSTRUCTIONS.format(tools="\n".join(serialize_json(tool["function"]) for tool in tools))
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def format_tool_result(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def convert_to_generic_tool_calls(message: Message) -> Message:
    if not (tool_calls := message.get("tool_calls")):
        return message
    texts = [f"<tool_call>\n{serialize_json(tool_call['function'])}\n</tool_call>" for tool_call in tool_calls]
    other_fields = {name: value for name, value in message.items() if name != "tool_calls"}
    return other_fields | {"content": "\n".join(filter(None, [message["content"], *texts]))}


def _match_results(tool_calls: list[Message], results: list[Message], known_ids: set[str]) -> dict[int, int]:
    """Map indices of `tool_calls` to indices of `results`: by id, or by position if no tool call has the id."""
    call_indices: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for call_index, tool_call in enumerate(tool_calls):
        call_indices[tool_call.get("id")].append(call_index)
    matches, unknown_indices = {}, []
    for result_index, result in enumerate(results):
        if candidates := call_indices[result.get("tool_call_id")]:
            matches[candidates.popleft()] = result_index
        elif result.get("tool_call_id") not in known_ids:
            unknown_indices.append(result_index)
    unmatched_indices = [index for index in range(len(tool_calls)) if index not in matches]
    return matches | dict(zip(unmatched_indices, unknown_indices, strict=False))


def _adapt_unpaired_result(result: Message, capabilities: TemplateCapabilities) -> Message:
    if capabilities.supports_unpaired_tool_results:
        return result
    label = f"Result of {result['name']}:\n" if result.get("name") else ""
    return {"role": "user", "content": label + format_tool_result(result)}


def _arrange_tool_turn(
    message: Message, results: list[Message], known_ids: set[str], capabilities: TemplateCapabilities
) -> list[Message]:
    tool_calls = message["tool_calls"]
    matches = _match_results(tool_calls, results, known_ids)
    matched_indices = set(matches.values())
    unpaired = [
        _adapt_unpaired_result(result, capabilities)
        for index, result in enumerate(results)
        if index not in matched_indices
    ]
    arranged = []
    if not capabilities.supports_parallel_tool_calls:
        for index, tool_call in enumerate(tool_calls):
            arranged.append(({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [tool_call]})
            arranged += [results[matches[index]]] if index in matches else []
    elif capabilities.renders_tool_result_ids:
        arranged = [message, *(results[index] for index in sorted(matched_indices))]
    elif unpaired and capabilities.supports_unpaired_tool_results:
        # Results of earlier messages' tool calls leave no better order than the client's.
        return [message, *results]
    else:
        # The model can associate results with tool calls only by position, so an empty result fills each gap.
        result_count = len(tool_calls) if capabilities.nests_tool_results else max(matches, default=-1) + 1
        arranged.append(message)
        for index, tool_call in enumerate(tool_calls[:result_count]):
            fields = {"tool_call_id": tool_call.get("id", ""), "name": tool_call["function"]["name"]}
            arranged.append((results[matches[index]] if index in matches else {"role": "tool", "content": ""}) | fields)
    return arranged + unpaired


def pair_tool_results(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Arrange the tool results so that the prompt associates each one with its own tool call."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns and turns[-1][0].get("tool_calls"):
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    arranged: list[Message] = []
    known_ids: set[str] = set()
    for message, results in turns:
        if tool_calls := message.get("tool_calls"):
            known_ids.update(tool_call.get("id", "") for tool_call in tool_calls)
            arranged += _arrange_tool_turn(message, results, known_ids, capabilities)
        else:
            arranged.append(_adapt_unpaired_result(message, capabilities) if message["role"] == "tool" else message)
    return arranged


def extract_tool_call_text(
    message: Message, capabilities: TemplateCapabilities, placeholders: Placeholders
) -> list[Message]:
    """Move the text out of a message with tool calls, if the template would drop, reject or reorder it."""
    if capabilities.tool_call_text_mode == "native" or not (message.get("tool_calls") and message["content"]):
        return [message]
    if capabilities.tool_call_text_mode == "separate_message":
        text_message = {name: value for name, value in message.items() if name != "tool_calls"}
        return [text_message, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]
    first_call, *other_calls = message["tool_calls"]
    name = placeholders.add_tool_call_text(message["content"]) + first_call["function"]["name"]
    first_call = first_call | {"function": first_call["function"] | {"name": name}}
    return [message | {"content": "", "tool_calls": [first_call, *other_calls]}]


def shorten_tool_call_ids(message: Message) -> Message:
    def shorten_id(call_id: str) -> str:
        is_valid = re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
        return call_id if is_valid else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if tool_calls := message.get("tool_calls"):
        return message | {"tool_calls": [tool_call | {"id": shorten_id(tool_call["id"])} for tool_call in tool_calls]}
    return message | {"tool_call_id": shorten_id(message["tool_call_id"])} if message["role"] == "tool" else message
