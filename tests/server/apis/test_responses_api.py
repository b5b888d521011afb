"""Tests of behavior specific to the Responses API."""

from itertools import pairwise

import openai
import pytest

from tests.server.harness import HELLO_MESSAGES, KEYS, MODEL, make_random_text
from trunkline.server.apis.openai import item_references
from trunkline.server.storage import resource_store


def test_codex_session_completes_with_cache_hits(server, set_model_output):
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {
            "type": "namespace",
            "name": "mcp__files__",
            "description": "",
            "tools": [{"type": "function", "name": "list", "parameters": {"type": "object"}}],
        },
        {"type": "web_search"},
    ]
    fields = {
        "model": MODEL,
        "instructions": make_random_text(200),
        "tools": tools,
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }
    fields |= {
        "reasoning": {"effort": "medium", "summary": "auto"},
        "prompt_cache_key": "session",
        "text": {"verbosity": "low"},
    }
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules."}]},
        *HELLO_MESSAGES,
    ]
    responses = []
    for tool_call_json, output_type in (
        ('"apply_patch", "arguments": {"input": "a\\nb"}', "custom_tool_call_output"),
        ('"mcp__files__list", "arguments": {}', "function_call_output"),
    ):
        set_model_output(f'<tool_call>\n{{"name": {tool_call_json}}}\n</tool_call>')
        with server.create_openai_client().responses.stream(input=items, **fields) as events:
            responses.append(events.get_final_response())
        [item] = responses[-1].output
        items += [{"type": "reasoning", "summary": [], "encrypted_content": None}, item.model_dump(exclude_none=True)]
        items.append({"type": output_type, "call_id": item.call_id, "output": "done"})
    set_model_output("Done.")
    responses.append(server.create_openai_client().responses.create(input=items, **fields))
    patch_call, list_call = responses[0].output[0], responses[1].output[0]
    assert (patch_call.type, patch_call.input, list_call.name, list_call.namespace) == (
        "custom_tool_call",
        "a\nb",
        "list",
        "mcp__files__",
    )
    assert responses[2].output_text == "Done." and responses[2].ignored_tools == ["tools[2]"]
    assert all(
        current.usage.input_tokens_details.cached_tokens >= previous.usage.input_tokens
        for previous, current in pairwise(responses)
    )


def test_responses_api_supports_prewarm(server):
    fields = {"model": MODEL, "instructions": make_random_text(200)}
    prewarm_response = server.create_openai_client().responses.create(**fields, prompt_cache_options={"prewarm": True})
    assert (prewarm_response.status, prewarm_response.output) == ("completed", [])
    response = server.create_openai_client().responses.create(**fields, input="Hi", max_output_tokens=1)
    assert response.usage.input_tokens_details.cached_tokens == prewarm_response.usage.input_tokens


def test_stored_responses_are_size_limited_and_isolated_by_tenant(server, monkeypatch):
    monkeypatch.setattr(resource_store, "MAX_BYTES_PER_TENANT", 20_000)
    first_tenant, second_tenant = (server.create_openai_client(key).responses for key in KEYS)
    second_tenant_response = second_tenant.create(model=MODEL, input="Hi", max_output_tokens=1)
    responses = [first_tenant.create(model=MODEL, input="Hi", max_output_tokens=1, store=n < 6) for n in range(7)]
    assert (
        first_tenant.retrieve(responses[5].id) == responses[5]
        and second_tenant.retrieve(second_tenant_response.id) == second_tenant_response
    )
    first_tenant.delete(responses[4].id)
    for missing in (responses[0], responses[4], responses[6], second_tenant_response):
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            first_tenant.create(model=MODEL, input="And?", previous_response_id=missing.id)


def test_item_references_resolve_to_stored_output_items(server, set_model_output, monkeypatch):
    responses = server.create_openai_client().responses
    fields = {"model": MODEL, "tools": [{"type": "function", "name": "read"}]}
    set_model_output('Reading.\n<tool_call>\n{"name": "read", "arguments": {}}\n</tool_call>')
    message, tool_call = responses.create(input=HELLO_MESSAGES, **fields).output
    result = {"type": "function_call_output", "call_id": tool_call.call_id, "output": "done"}
    references = [*HELLO_MESSAGES, {"type": "item_reference", "id": message.id}, {"id": tool_call.id}, result]
    set_model_output("Done.")
    expected = responses.create(input=[*HELLO_MESSAGES, message, tool_call, result], **fields).usage
    usage = responses.create(input=references, **fields).usage
    assert usage.input_tokens == expected.input_tokens <= usage.input_tokens_details.cached_tokens + 1
    with pytest.raises(openai.NotFoundError, match=r"input\[1\].id"):
        server.create_openai_client(KEYS[1]).responses.create(input=references, **fields)
    monkeypatch.setattr(item_references, "MAX_REFERENCED_BYTES", 10)
    with pytest.raises(openai.BadRequestError, match="referenced items exceed"):
        responses.create(input=references, **fields)


def test_tool_found_by_client_tool_search_stays_callable(server, set_model_output):
    responses = server.create_openai_client().responses
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    fields = {"model": MODEL, "tools": [{"type": "tool_search", "execution": "client", "parameters": parameters}]}
    set_model_output('<tool_call>\n{"name": "tool_search", "arguments": {"query": "files"}}\n</tool_call>')
    with responses.stream(input="Hi", **fields) as events:
        response = events.get_final_response()
    [search] = response.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "files"})
    namespace = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}
    result = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id, "tools": [namespace]}
    set_model_output('<tool_call>\n{"name": "files__read", "arguments": {}}\n</tool_call>')
    for _ in range(2):
        response = responses.create(input=[result], previous_response_id=response.id, **fields)
        [tool_call] = response.output
        assert (tool_call.namespace, tool_call.name) == ("files", "read")
        result = {"type": "function_call_output", "call_id": tool_call.call_id, "output": "done"}
