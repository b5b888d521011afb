"""Tests of tool calls and reasoning through every SDK, with and without streaming."""

import json

import pytest

from tests.chat_templates import TEMPLATES
from tests.server.harness import make_random_text, run_server
from tests.server.sdk_clients import SDK_CLIENTS, ChatCompletionsClient
from trunkline.frontend.chat.renderer import ChatOptions, ChatRenderer

ARGUMENTS = {"city": 'Zürich "}" </tool_call>', "days": 2}
TOOL_CALLS = [("weather", ARGUMENTS), ("ping", {})]
ARGUMENTS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
HERMES_OUTPUT = (
    f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
)

parametrize_api = pytest.mark.parametrize("api", SDK_CLIENTS)
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])


@pytest.fixture(scope="module")
def long_context_server(model_directory):
    with run_server(model_directory, max_model_len=8192) as server:
        yield server


@pytest.fixture
def start_conversation(long_context_server):
    def create_client(api, stream, template="thinking", system=None):
        long_context_server.state.input_processor.renderer = ChatRenderer(
            long_context_server.state.tokenizer, ChatOptions(TEMPLATES.get(template))
        )
        client = SDK_CLIENTS[api](long_context_server, system or make_random_text(100), stream)
        client.add_user_message("What is the weather?")
        return client

    return create_client


@parametrize_api
@parametrize_stream
def test_20_turn_tool_loop_reuses_previous_prompt_and_response(
    start_conversation, long_context_server, set_model_output, tokenizer, api, stream
):
    client, previous_length = start_conversation(api, stream), 0
    for turn in range(20):
        set_model_output(text := f"<think>\nTurn {turn}.\n</think>\n\nLet me look.\n{HERMES_OUTPUT}")
        computed_before = long_context_server.get_stats()["computed_tokens"]
        response = client.send_request()
        assert response[:4] == ("Let me look.", f"Turn {turn}.", TOOL_CALLS, False)
        # Reuse is derived from the engine's computed token count, independently of the reported usage.
        generated_tokens = len(tokenizer.encode(text))
        reused_tokens = (
            response.prompt_tokens
            + generated_tokens
            - (long_context_server.get_stats()["computed_tokens"] - computed_before)
        )
        assert (
            reused_tokens == response.cached_tokens >= previous_length - 1
            and response.output_tokens == generated_tokens + 1
        )
        previous_length = response.prompt_tokens + generated_tokens
        client.add_tool_results(f"Rain, {turn} mm.")


@pytest.mark.parametrize("template", ["thinking", "checkpoint template"])
def test_same_conversation_hits_the_cache_across_apis(start_conversation, set_model_output, template):
    system, responses = make_random_text(100), []
    for api in SDK_CLIENTS:
        client = start_conversation(api, False, template, system)
        set_model_output('<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>')
        assert client.send_request().tool_calls == [("ping", {})]
        client.add_tool_results("Pong.")
        set_model_output("It is up.")
        responses.append(client.send_request())
    assert {(response.text, response.prompt_tokens) for response in responses} == {
        ("It is up.", responses[0].prompt_tokens)
    }
    assert all(response.cached_tokens == response.prompt_tokens - 1 for response in responses[1:])


@pytest.mark.parametrize(
    ("template", "text", "tool_calls"),
    [
        ("llama", f'{{"name": "weather", "parameters": {ARGUMENTS_JSON}}}', TOOL_CALLS[:1]),
        (
            "mistral list",
            f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS_JSON}}}, '
            '{"name": "ping", "arguments": {}}]',
            TOOL_CALLS,
        ),
        ("mistral", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS_JSON}[TOOL_CALLS]ping[ARGS]{{}}", TOOL_CALLS),
        (
            "qwen xml",
            "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            [("weather", {"days": 2})],
        ),
    ],
    ids=lambda value: value if value in list(TEMPLATES) else "",
)
@parametrize_stream
def test_tool_calls_of_each_model_family_round_trip(
    start_conversation, set_model_output, template, text, tool_calls, stream
):
    client = start_conversation("chat", stream, template)
    set_model_output(text)
    first = client.send_request()
    client.add_tool_results("Rain.")
    assert (first.text, first.tool_calls) == ("", tool_calls)
    assert client.send_request().cached_tokens >= first.prompt_tokens + first.output_tokens - 1


@parametrize_api
@parametrize_stream
def test_truncated_tool_call_is_reported_and_can_be_resent(
    start_conversation, set_model_output, tokenizer, api, stream
):
    set_model_output(HERMES_OUTPUT)
    for max_tokens in range(1, len(tokenizer.encode(HERMES_OUTPUT)), 1 if api == "chat" else 6):
        client = start_conversation(api, stream, system="Be brief.")
        response = client.send_request(max_tokens)
        assert response.is_truncated and "name" not in response.text
        assert [name for name, _ in response.tool_calls] == ["weather", "ping"][: len(response.tool_calls)]
        client.add_tool_results("That was cut off.")
        client.add_user_message("Again.")
        assert client.send_request(1).cached_tokens > 0


@pytest.mark.parametrize("template", [*TEMPLATES, "checkpoint template"])
def test_required_or_named_tool_choice_forces_a_tool_call(start_conversation, set_model_output, template):
    # Without scripted output, a random model may start a reasoning block and never close it.
    set_model_output(
        "<think>\nHm.\n</think>\n\n" * (template == "thinking") + "No. I will not, and that is the end of it."
    )
    for api in SDK_CLIENTS if template == "hermes" else ["chat"]:
        named = start_conversation(api, False, template).send_request(choice="ping")
        assert (named.text, named.tool_calls, named.is_truncated) == ("", [("ping", {})], False)
    required = start_conversation("chat", True, template).send_request(300, choice="required")
    assert not required.text and required.tool_calls


def test_generic_tool_call_format_is_constrained_to_the_schema(start_conversation, set_model_output):
    set_model_output('Sure.\n<tool_call>\n{"name": "wether", "arguments": {"town": 5}}\n</tool_call>')
    response = start_conversation("chat", False, "checkpoint template").send_request(60)
    assert response.text == "Sure." and response.tool_calls[0][0] == "weather"
    assert response.is_truncated or isinstance(response.tool_calls[0][1]["city"], str)


def test_tool_choice_none_keeps_the_prompt_and_disables_tool_calls(start_conversation, set_model_output):
    set_model_output(HERMES_OUTPUT)
    system = make_random_text(100)
    auto, none = (
        start_conversation("chat", False, system=system).send_request(choice=choice) for choice in ("auto", "none")
    )
    assert auto.tool_calls and not none.tool_calls and none.cached_tokens == auto.prompt_tokens - 1


def test_conversation_awaiting_tool_result_survives_cache_pressure(model_directory, set_model_output):
    with run_server(
        model_directory, kv_cache_size="2MiB", state_options={"chat": ChatOptions(TEMPLATES["hermes"])}
    ) as server:
        clients = [ChatCompletionsClient(server, make_random_text(300), False) for _ in range(2)]
        for client, text in zip(clients, (HERMES_OUTPUT, "No tool is needed."), strict=True):
            set_model_output(text)
            client.add_user_message("Go.")
            client.send_request()
            client.add_tool_results("Rain.")
        for _ in range(8):
            text = make_random_text(600)
            assert [server.create_completion(text)["prompt_cache"]["reason"] for _ in range(2)][1] == "hit"
        assert [client.send_request(1).cached_tokens > 400 for client in clients] == [True, False]
