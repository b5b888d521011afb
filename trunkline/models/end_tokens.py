"""Finds the tokens that end a model's turn. Published configs often omit some that the tokenizer or template has."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trunkline.models.generation_config import read_generation_config
from trunkline.models.loader.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

Message = dict[str, Any]

_REASONING, _RESPONSE, _FOLLOW_UP = "ProbeReasoning", "ProbeResponse", "ProbeFollowUp"
_ARGUMENTS = ("ProbeFirstArgument", "ProbeSecondArgument")
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}]
_TOOL_CALLS = [
    # Mistral's templates require ids of nine characters.
    {"id": f"probe000{index}", "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
    for index, value in enumerate(_ARGUMENTS)
]


def _render_response(
    tokenizer: Any, template: str | None, variables: Mapping[str, Any], *following: Message, **fields: Any
) -> str:
    """Render a user message, a response with `fields`, and `following`. Return "" if the template rejects them."""
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": ""} | fields, *following]
    tools = _TOOLS if "tool_calls" in fields else None
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **variables)
    except Exception:  # Template code can raise any exception.
        return ""


def _list_markup_tokens(tokenizer: Any, text: str, start: str, end: str | None = None) -> list[int]:
    """Return the added tokens of `text` from `start` to `end`, or none if either is absent."""
    _, has_start, span = text.rpartition(start)
    if not has_start or (end is not None and end not in span):
        return []
    added_tokens = tokenizer.added_tokens_decoder
    return [
        token
        for token in tokenizer.encode(span.partition(end)[0] if end else span, add_special_tokens=False)
        if token in added_tokens and token != tokenizer.unk_token_id and not added_tokens[token].content.isspace()
    ]


def _find_inner_tokens(tokenizer: Any, render: Callable[..., str]) -> set[int]:
    """Return the tokens that separate the reasoning, text and tool calls of one turn, such as gpt-oss's `<|end|>`."""
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _REASONING)
    spans = (
        (render(content=_RESPONSE, **reasoning), _REASONING, _RESPONSE),
        (render(content=_RESPONSE, tool_calls=_TOOL_CALLS[:1]), _RESPONSE, _ARGUMENTS[0]),
        (render(tool_calls=_TOOL_CALLS), *_ARGUMENTS),
    )
    return {token for span in spans for token in _list_markup_tokens(tokenizer, *span)}


def find_template_end_tokens(tokenizer: Any, template: str | None, variables: Mapping[str, Any]) -> set[int]:
    """Return the tokens with which `template`, or else the tokenizer's own, ends a text response and a tool call."""
    render = partial(_render_response, tokenizer, template, variables)
    inner_tokens, added_tokens = _find_inner_tokens(tokenizer, render), tokenizer.added_tokens_decoder

    def list_candidates(text: str, start: str, end: str | None = None) -> list[int]:
        return [token for token in _list_markup_tokens(tokenizer, text, start, end) if token not in inner_tokens]

    def filter_special(tokens: list[int]) -> list[int]:
        return [token for token in tokens if added_tokens[token].special]

    # Some templates close a turn only when the next one starts.
    after_text = list_candidates(render(content=_RESPONSE), _RESPONSE) or list_candidates(
        render({"role": "user", "content": _FOLLOW_UP}, content=_RESPONSE), _RESPONSE, _FOLLOW_UP
    )
    end_tokens = set((filter_special(after_text) or after_text)[:1])
    after_tool_call = list_candidates(render(tool_calls=_TOOL_CALLS[:1]), _ARGUMENTS[0])
    if set(after_text).isdisjoint(after_tool_call):
        # Closing tags, and all tokens but the last, belong to the tool call's markup, which the parser must receive.
        last_tokens = filter_special(after_tool_call[-1:])
        end_tokens.update(token for token in last_tokens if not added_tokens[token].content.startswith(("</", "[/")))
    return end_tokens


def resolve_end_tokens(
    checkpoint: Checkpoint, template: str | None = None, variables: Mapping[str, Any] | None = None
) -> frozenset[int]:
    """Log and return the end tokens of the checkpoint's configs, tokenizer and chat template, and of `template`."""
    end_tokens, tokenizer = set(read_generation_config(checkpoint).eos_token_ids), checkpoint.load_tokenizer()
    added_tokens = {}
    if tokenizer is not None:
        added_tokens = tokenizer.added_tokens_decoder
        end_tokens |= {tokenizer.eos_token_id} - {None}
        for source in {None, template}:
            end_tokens |= find_template_end_tokens(tokenizer, source, variables or {})
    labels = (
        f"{added_tokens[token]} ({token})" if token in added_tokens else str(token) for token in sorted(end_tokens)
    )
    logger.info("End tokens: %s.", ", ".join(labels) or "none")
    return frozenset(end_tokens)
