"""Converts a conversation to a sequence of roles that a chat template renders completely and in order.

Each step is linear in the number of messages, and runs only for a template that needs it.
"""

from collections.abc import Callable

from trunkline.frontend.chat.placeholders import Placeholders
from trunkline.frontend.chat.template_capabilities import Message, TemplateCapabilities
from trunkline.frontend.chat.tool_messages import (
    add_generic_instructions,
    convert_to_generic_tool_calls,
    extract_tool_call_text,
    format_tool_result,
    pair_tool_results,
    shorten_tool_call_ids,
)


def _merge_group(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    merged = dict(group[0])
    for name in ("content", "reasoning_content"):
        if texts := [message[name] for message in group if message.get(name)]:
            merged[name] = "\n\n".join(texts)
    if tool_calls := [tool_call for message in group for tool_call in message.get("tool_calls") or ()]:
        merged["tool_calls"] = tool_calls
    return merged


def _merge_messages(messages: list[Message], should_merge: Callable[[list[Message], Message], bool]) -> list[Message]:
    """Merge each message into the group of messages before it if `should_merge(group, message)` is true."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and should_merge(groups[-1], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_merge_group, groups))


def _count_leading_system_messages(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _adapt_system_messages(
    messages: list[Message], capabilities: TemplateCapabilities, requires_leading_user: bool
) -> list[Message]:
    """Convert each system message that the template would reject, drop or reorder to user text.

    The text is merged into an adjacent user or tool message where there is one.
    """

    def should_merge(group: list[Message], message: Message) -> bool:
        if message["role"] == "system":
            return group[0]["role"] != "assistant"
        return message["role"] == "user" and group[-1]["role"] == "system" and group[0]["role"] != "tool"

    leading_count = _count_leading_system_messages(messages) if capabilities.supports_system_role else 0
    head, tail = messages[:leading_count], messages[leading_count:]
    if head and (requires_leading_user or not capabilities.preserves_system_position):
        head = [_merge_group(head)]
    if not capabilities.preserves_system_position:
        tail = [
            message | {"role": "user"} if message["role"] == "system" else message
            for message in _merge_messages(tail, should_merge)
        ]
    elif not capabilities.has_generation_prompt:
        # A system message does not prompt a response, so it must not be the last message before one.
        next_roles = [*(message["role"] for message in tail[1:]), "assistant"]
        tail = [
            message | {"role": "user"} if (message["role"], next_role) == ("system", "assistant") else message
            for message, next_role in zip(tail, next_roles, strict=False)
        ]
    return head + tail


def _continues_tool_calls(group: list[Message], message: Message) -> bool:
    """Return whether `message` only adds parallel tool calls to `group`. Some clients send a message for each."""
    has_text = message["content"] or message.get("reasoning_content")
    return bool(group[-1].get("tool_calls") and message.get("tool_calls") and not has_text)


def _convert_to_generic_messages(messages: list[Message]) -> list[Message]:
    converted = [
        message | {"content": format_tool_result(message)}
        if message["role"] == "tool"
        else convert_to_generic_tool_calls(message)
        for message in messages
    ]
    return [
        {"role": "user", "content": message["content"]} if message["role"] == "tool" else message
        for message in _merge_messages(converted, lambda group, message: group[0]["role"] == message["role"] == "tool")
    ]


def _insert_user_messages(
    messages: list[Message], capabilities: TemplateCapabilities, requires_leading_user: bool, is_generating: bool
) -> list[Message]:
    """Insert an empty user message at the start or the end of the conversation, if the template requires one."""
    empty_user = {"role": "user", "content": ""}
    leading_count = _count_leading_system_messages(messages)
    first_role = messages[leading_count]["role"] if leading_count < len(messages) else None
    is_user_missing = capabilities.requires_user and all(message["role"] != "user" for message in messages)
    if first_role == "tool" or is_user_missing or (requires_leading_user and first_role != "user"):
        messages = [*messages[:leading_count], empty_user, *messages[leading_count:]]
    if is_generating and not capabilities.has_generation_prompt and messages[-1]["role"] in ("system", "assistant"):
        messages = [*messages, empty_user]
    return messages


def _merge_repeated_roles(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    def should_merge(group: list[Message], message: Message) -> bool:
        if group[-1]["role"] != message["role"] or group[-1].get("tool_calls"):
            return False
        if message["role"] == "user":
            return not capabilities.supports_consecutive_users
        return message["role"] == "assistant" and not capabilities.supports_consecutive_assistants

    return _merge_messages(messages, should_merge)


def _close_tool_turns(
    messages: list[Message], capabilities: TemplateCapabilities, placeholders: Placeholders
) -> list[Message]:
    """Insert an assistant message where a user or system message interrupts a tool loop, if the template needs it."""
    if capabilities.supports_user_after_tool_result and not capabilities.nests_tool_results:
        return messages
    # A visible empty response would be an example that the model imitates after later tool results.
    content = "" if capabilities.nests_tool_results else placeholders.omitted_turn
    result: list[Message] = []
    for message in messages:
        is_in_tool_loop = result and (result[-1]["role"] == "tool" or result[-1].get("tool_calls"))
        if is_in_tool_loop and message["role"] in ("user", "system"):
            result.append({"role": "assistant", "content": content})
        result.append(message)
    return result


def _adapt_assistant_content(
    message: Message, capabilities: TemplateCapabilities, placeholders: Placeholders
) -> Message:
    if message["role"] != "assistant":
        return message
    if reasoning := message.get("reasoning_content"):
        if capabilities.uses_thinking_blocks:
            blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
            return message | {"content": blocks}
        if capabilities.reasoning_format:
            message = message | {capabilities.reasoning_format.message_field: reasoning}
    if capabilities.supports_empty_assistant or message["content"] or message.get("tool_calls"):
        return message
    return message | {"content": placeholders.empty_text}


def adapt_messages(
    messages: list[Message],
    tools: list[Message],
    capabilities: TemplateCapabilities,
    placeholders: Placeholders,
    *,
    is_generating: bool,
) -> list[Message]:
    """Return the messages to render. `is_generating` is true if the prompt must end at the start of a response."""
    requires_leading_user = (
        capabilities.requires_leading_user_with_tools if tools else capabilities.requires_leading_user
    )
    messages = [message | {"content": message.get("content") or ""} for message in messages]
    if capabilities.uses_generic_tool_calls and tools:
        messages = add_generic_instructions(messages, tools)
    messages = _adapt_system_messages(messages, capabilities, requires_leading_user)
    messages = pair_tool_results(_merge_messages(messages, _continues_tool_calls), capabilities)
    if capabilities.uses_generic_tool_calls:
        messages = _convert_to_generic_messages(messages)
    messages = _insert_user_messages(messages, capabilities, requires_leading_user, is_generating)
    messages = _close_tool_turns(_merge_repeated_roles(messages, capabilities), capabilities, placeholders)
    messages = [
        _adapt_assistant_content(part, capabilities, placeholders)
        for message in messages
        for part in extract_tool_call_text(message, capabilities, placeholders)
    ]
    if capabilities.tool_call_format.requires_short_ids:
        messages = list(map(shorten_tool_call_ids, messages))
    # Mistral's templates find the last user message by equality, and repeat the tools before each equal message.
    return [message | {"message_index": index} for index, message in enumerate(messages)]
