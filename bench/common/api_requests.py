"""For each API: how to build a request, how to extract the response text, and which fields an error must have."""

from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
MODEL, RESPONSE_TOKENS = "served", 6


class ApiAdapter(NamedTuple):
    build_request: Callable[[str, str, bool], tuple[str, Json]]
    """Takes the system prompt, the question and the stream flag, and returns the path and the body."""
    get_response_text: Callable[[Json], str]
    get_event_text: Callable[[Json], str]
    error_fields: frozenset[str]


def _make_messages(system: str, question: str) -> list[Json]:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def _join_text_parts(parts: list[Json]) -> str:
    return "".join(part.get("text", "") for part in parts)


def _get_gemini_text(response: Json) -> str:
    return _join_text_parts(response["candidates"][0]["content"].get("parts", []))


def _get_delta_text(event: Json) -> str:
    return event.get("delta", {}).get("text", "")


_GREEDY_FIELDS = {"model": MODEL, "temperature": 0, "max_tokens": RESPONSE_TOKENS}
_OPENAI_ERROR_FIELDS = frozenset({"message", "type", "param", "code"})
API_ADAPTERS = {
    "chat": ApiAdapter(
        lambda system, question, stream: (
            "/v1/chat/completions",
            _GREEDY_FIELDS | {"messages": _make_messages(system, question), "stream": stream},
        ),
        lambda response: response["choices"][0]["message"]["content"] or "",
        lambda event: "".join(choice["delta"].get("content") or "" for choice in event["choices"]),
        _OPENAI_ERROR_FIELDS,
    ),
    "completions": ApiAdapter(
        lambda system, question, stream: (
            "/v1/completions",
            _GREEDY_FIELDS | {"prompt": f"{system}\n{question}", "stream": stream},
        ),
        lambda response: _join_text_parts(response["choices"]),
        lambda event: _join_text_parts(event["choices"]),
        _OPENAI_ERROR_FIELDS,
    ),
    "responses": ApiAdapter(
        lambda system, question, stream: (
            "/v1/responses",
            {
                "model": MODEL,
                "temperature": 0,
                "max_output_tokens": RESPONSE_TOKENS,
                "input": _make_messages(system, question),
                "stream": stream,
            },
        ),
        lambda response: "".join(_join_text_parts(item["content"]) for item in response["output"]),
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
        _OPENAI_ERROR_FIELDS,
    ),
    "messages": ApiAdapter(
        lambda system, question, stream: (
            "/v1/messages",
            _GREEDY_FIELDS | {"system": system, "messages": _make_messages(system, question)[1:], "stream": stream},
        ),
        lambda response: _join_text_parts(response["content"]),
        _get_delta_text,
        frozenset({"message", "type"}),
    ),
    "gemini": ApiAdapter(
        lambda system, question, stream: (
            f"/v1beta/models/{MODEL}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}",
            {
                "systemInstruction": {"parts": [{"text": system}]},
                "contents": [{"role": "user", "parts": [{"text": question}]}],
                "generationConfig": {"temperature": 0, "maxOutputTokens": RESPONSE_TOKENS},
            },
        ),
        _get_gemini_text,
        _get_gemini_text,
        frozenset({"message", "code", "status"}),
    ),
    "interactions": ApiAdapter(
        lambda system, question, stream: (
            "/v1beta/interactions",
            {
                "model": MODEL,
                "system_instruction": system,
                "input": question,
                "generation_config": {"temperature": 0, "max_output_tokens": RESPONSE_TOKENS},
                "stream": stream,
            },
        ),
        lambda response: "".join(_join_text_parts(step["content"]) for step in response["steps"]),
        _get_delta_text,
        frozenset({"message", "code"}),
    ),
}
