"""A tool that a client's tool search loads is shown to the model and is callable, and the prefix still hits."""

import pytest

from tests.server.harness import MODEL, make_random_text
from trunkline.server.apis.anthropic.schemas import MessagesRequest

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
SEARCH_TOOL = {"name": "search", "input_schema": {"type": "object"}}
READ_TOOL = {"name": "read", "description": "Reads one note.", "input_schema": SCHEMA}
DEFERRED_TOOL = READ_TOOL | {"defer_loading": True}
READ_CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
# The generation prompt of one request need not be a prefix of the next request.
GENERATION_PROMPT_TOKENS = 8


def make_search_result(content):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": content}]}


def make_addition(**tool):
    return [make_search_result("found"), {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]


REFERENCE = [make_search_result([{"type": "tool_reference", "tool_name": "read"}])]


@pytest.fixture
def prompts(server, monkeypatch):
    """Return a list that receives the text of each chat prompt."""
    texts, processor = [], server.state.input_processor
    process_chat = processor.process_chat

    def record_prompt(*args):
        request = process_chat(*args)
        texts.append(server.state.tokenizer.decode(list(request.prompt.tokens)))
        return request

    monkeypatch.setattr(processor, "process_chat", record_prompt)
    return texts


@pytest.mark.parametrize(
    ("tools_before", "tools_after", "loading_messages"),
    [
        ([], [DEFERRED_TOOL], REFERENCE),
        ([DEFERRED_TOOL], [DEFERRED_TOOL], REFERENCE),
        ([], [DEFERRED_TOOL], make_addition(type="tool_reference", name="read")),
        ([], [], make_addition(type="tool_definition", definition=READ_TOOL)),
    ],
    ids=["declared on load", "declared from the start", "added by reference", "added by definition"],
)
def test_messages_tool_search_keeps_the_prefix(
    server, set_model_output, prompts, tools_before, tools_after, loading_messages
):
    def create_message(tools):
        tools = [*tools, SEARCH_TOOL]
        return server.create_anthropic_client().messages.create(
            model=MODEL, max_tokens=64, tools=tools, messages=messages
        )

    messages = [{"role": "user", "content": make_random_text(100)}]
    set_model_output("Searching.")
    usage = create_message(tools_before).usage
    search_call = {"type": "tool_use", "id": "call_1", "name": "search", "input": {}}
    messages += [{"role": "assistant", "content": [search_call]}, *loading_messages]
    set_model_output(READ_CALL)
    response = create_message(tools_after)
    assert [(block.name, block.input) for block in response.content] == [("read", {"path": "a"})]
    assert [prompt.count(READ_TOOL["description"]) for prompt in prompts] == [0, 1]
    prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
    assert response.usage.cache_read_input_tokens >= prompt_tokens - GENERATION_PROMPT_TOKENS


@pytest.mark.parametrize("other_tools", [[], [SEARCH_TOOL, {"type": "tool_search_tool_bm25", "name": "bm25"}]])
def test_deferred_tool_is_listed_if_no_client_search_can_load_it(other_tools):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [DEFERRED_TOOL, *other_tools]}
    assert MessagesRequest.model_validate(body).build_conversation().listed_tools[0].name == "read"


def test_responses_tool_search_keeps_the_prefix(server, set_model_output, prompts):
    responses = server.create_openai_client().responses
    fields = {"model": MODEL, "tools": [{"type": "tool_search", "execution": "client"}]}
    set_model_output('<tool_call>\n{"name": "tool_search", "arguments": {}}\n</tool_call>')
    previous = responses.create(input=make_random_text(100), **fields)
    tool = {"type": "function", "name": "read", "description": READ_TOOL["description"], "parameters": SCHEMA}
    item = {"type": "tool_search_output", "execution": "client", "tools": [tool]}
    set_model_output(READ_CALL)
    for _ in range(2):
        items = [item | {"call_id": previous.output[0].call_id}]
        response = responses.create(input=items, previous_response_id=previous.id, **fields)
        assert [tool_call.name for tool_call in response.output] == ["read"]
        cached_tokens = response.usage.input_tokens_details.cached_tokens
        assert cached_tokens >= previous.usage.input_tokens - GENERATION_PROMPT_TOKENS
        previous, item = response, {"type": "function_call_output", "output": "done"}
    assert [prompt.count(READ_TOOL["description"]) for prompt in prompts] == [0, 1, 1]
