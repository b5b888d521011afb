"""Tests of the Messages API, and of each provider's model list, errors and streams through its SDK."""

import uuid
from itertools import pairwise

import anthropic
import openai
import pytest
from google.genai import errors

from tests.server.harness import HELLO_MESSAGES, KEYS, MAX_MODEL_LEN, MODEL, make_random_text, run_server
from trunkline.server.http import serialization


def make_text_block(text, ttl=None):
    return {"type": "text", "text": text} | ({"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {})


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_usage_splits_prompt_into_cache_read_cache_creation_and_input(server, stream):
    client, (first, second, third) = server.create_anthropic_client(), (make_random_text(200) for _ in range(3))

    def get_usage_split(question):
        fields = {
            "model": MODEL,
            "system": [make_text_block(first, "1h"), make_text_block(second, "5m")],
            "messages": [{"role": "user", "content": question}],
        }
        if stream:
            with client.messages.stream(**fields, max_tokens=2) as events:
                usage = events.get_final_message().usage
        else:
            usage = client.messages.create(**fields, max_tokens=2).usage
        parts = (
            usage.cache_read_input_tokens,
            usage.cache_creation.ephemeral_1h_input_tokens,
            usage.cache_creation.ephemeral_5m_input_tokens,
            usage.input_tokens,
        )
        assert sum(parts) == client.messages.count_tokens(**fields).input_tokens
        assert usage.cache_creation_input_tokens == parts[1] + parts[2]
        return [round(part / 205) for part in parts]

    assert [get_usage_split(third), get_usage_split(make_random_text(200))] == [[0, 1, 1, 1], [2, 0, 0, 1]]


def test_max_tokens_0_prewarms(server):
    fields = {"model": MODEL, "system": [make_text_block(make_random_text(200), "5m")], "messages": HELLO_MESSAGES}
    prewarm_response = server.create_anthropic_client().messages.create(**fields, max_tokens=0)
    assert (prewarm_response.content, prewarm_response.stop_reason, prewarm_response.usage.output_tokens) == (
        [],
        "max_tokens",
        0,
    )
    assert server.create_anthropic_client().messages.create(**fields, max_tokens=1).usage.cache_read_input_tokens > 200


def test_claude_code_requests_hit_the_cache_on_every_turn(server):
    system, messages, token_counts = make_random_text(300), [*HELLO_MESSAGES], []
    tools = [
        {"name": "Read", "input_schema": {"type": "object"}, "defer_loading": False},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    for turn in range(5):
        response = server.send_request(
            "POST",
            "/v1/messages?beta=true",
            headers={"anthropic-beta": "anything"},
            model=MODEL,
            max_tokens=1,
            system=[
                make_text_block(f"x-anthropic-billing-header: cch={uuid.uuid4().hex};"),
                make_text_block(system, "5m" if turn % 2 else None),
            ],
            messages=messages,
            tools=tools,
            thinking={"type": "adaptive"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            metadata={"user_id": "u"},
        ).json()
        assert response["ignored_tools"] == ["tools[1]"]
        usage = response["usage"]
        token_counts.append(
            (
                usage["cache_read_input_tokens"],
                usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"],
            )
        )
        messages += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": f"t{turn}", "name": "Read", "input": {}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": f"t{turn}", "content": [make_text_block("text")]}],
            },
            {"role": "system", "content": f"Reminder {turn}."},
        ]
    assert all(current[0] >= previous[1] for previous, current in pairwise(token_counts))
    count_tokens = server.create_anthropic_client().messages.count_tokens
    user_token_counts = [
        count_tokens(model=MODEL, messages=[{"role": "user", "content": text}]).input_tokens
        for text in ("", "x-anthropic-billing-header: a")
    ]
    assert user_token_counts[1] > user_token_counts[0] + 5


def test_assistant_prefill_is_continued_and_stop_sequence_is_reported(server, set_model_output):
    set_model_output(" is six. END and so on")
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "The answer"}]
    response = server.create_anthropic_client().messages.create(
        model=MODEL, messages=messages, max_tokens=30, stop_sequences=["END"]
    )
    assert (response.content[0].text, response.stop_reason, response.stop_sequence) == (
        " is six. ",
        "stop_sequence",
        "END",
    )


def test_anthropic_and_openai_diagnostics_identify_the_changed_section(server):
    system, tool = make_random_text(200), {"name": "f", "description": make_random_text(30)}
    changes = [
        ({}, "more"),
        ({"system": "Now. " + system}, None),
        ({"tool": tool | {"name": "g"}}, None),
        ({"question": "Other."}, None),
    ]

    def send_anthropic_request(previous_id, has_follow_up, system=system, tool=tool, question="Why?"):
        messages = [
            {"role": "user", "content": question},
            *([{"role": "assistant", "content": "So."}, *HELLO_MESSAGES] if has_follow_up else []),
        ]
        tools = [tool | {"input_schema": {"type": "object"}}]
        return server.create_anthropic_client().messages.create(
            model=MODEL,
            max_tokens=1,
            system=system,
            tools=tools,
            messages=messages,
            diagnostics={"previous_message_id": previous_id},
        )

    def send_openai_request(previous_id, has_follow_up, system=system, tool=tool, question="Why?", key=KEYS[0]):
        messages = [
            {"role": "user", "content": question},
            *([{"role": "assistant", "content": "So."}, *HELLO_MESSAGES] if has_follow_up else []),
        ]
        options = {"comparison_response_id": previous_id}
        return server.create_openai_client(key).responses.create(
            model=MODEL,
            max_output_tokens=1,
            instructions=system,
            tools=[tool | {"type": "function"}],
            input=messages,
            prompt_cache_options=options,
        )

    first = send_anthropic_request(None, None)
    diagnostics = [
        send_anthropic_request(first.id, has_follow_up, **change).diagnostics for change, has_follow_up in changes
    ] + [send_anthropic_request("msg_0", None).diagnostics]
    assert [first.diagnostics, *(entry and entry.cache_miss_reason.type for entry in diagnostics)] == [
        *(None, None, "system_changed", "tools_changed", "messages_changed", "previous_message_not_found")
    ]
    first = send_openai_request(None, None)
    diagnostics = [
        send_openai_request(first.id, has_follow_up, **change).prompt_cache_diagnostics
        for change, has_follow_up in changes
    ]
    assert [getattr(entry, "reason", entry.type) for entry in diagnostics] == [
        "cache_hit",
        "input_changed",
        "tools_changed",
        "input_changed",
    ]
    assert (
        send_openai_request(first.id, None, key=KEYS[1]).prompt_cache_diagnostics.type
        == "comparison_response_not_found"
    )


def test_each_sdk_lists_the_model(server):
    gemini = server.create_gemini_client()
    assert [model.id for model in server.create_anthropic_client().models.list()] == [MODEL]
    assert [model.name for model in gemini.models.list()] == [f"models/{MODEL}"]
    assert (
        gemini.models.count_tokens(model=MODEL, contents="Hello.").total_tokens
        == server.create_completion(HELLO_MESSAGES)["usage"]["prompt_tokens"]
    )


IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def test_errors_use_the_format_of_each_api(server):
    long_prompt = make_random_text(MAX_MODEL_LEN)
    for key, content, error_type, pattern in (
        ("wrong", "Hi", anthropic.AuthenticationError, "authentication_error"),
        (KEYS[0], long_prompt, anthropic.BadRequestError, r"prompt is too long: \d+ tokens > \d+ maximum"),
        (KEYS[0], [IMAGE_BLOCK], anthropic.BadRequestError, r"messages\[0\].content\[0\]: only text"),
        (KEYS[0], [make_text_block("a", "5m")] * 5, anthropic.BadRequestError, "at most 4"),
    ):
        with pytest.raises(error_type, match=pattern) as rejection:
            server.create_anthropic_client(key).messages.create(
                model=MODEL, max_tokens=1, messages=[{"role": "user", "content": content}]
            )
        assert rejection.value.body["type"] == "error"
    for key, model, contents, pattern in (
        ("wrong", MODEL, "Hi", "401 UNAUTHENTICATED"),
        (KEYS[0], "other", "Hi", "404 NOT_FOUND"),
        (KEYS[0], MODEL, long_prompt, "400 INVALID_ARGUMENT.*maximum context length"),
        (
            KEYS[0],
            MODEL,
            [{"inline_data": {"mime_type": "image/png", "data": b"x"}}],
            "400 INVALID_ARGUMENT.*only text",
        ),
    ):
        with pytest.raises(errors.ClientError, match=pattern), server.create_gemini_client(key) as client:
            client.models.generate_content(model=model, contents=contents)
    with pytest.raises(openai.BadRequestError, match="only text"):
        server.create_openai_client().responses.create(
            model=MODEL, input=[{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]
        )


def read_streamed_text(server, api):
    with server.create_gemini_client() as gemini:
        if api == "chat":
            return "".join(
                chunk.choices[0].delta.content
                for chunk in server.create_openai_client().chat.completions.create(
                    model=MODEL, messages=HELLO_MESSAGES, stream=True
                )
            )
        if api == "responses":
            with server.create_openai_client().responses.stream(model=MODEL, input=HELLO_MESSAGES) as events:
                return events.get_final_response().output_text
        if api == "messages":
            with server.create_anthropic_client().messages.stream(
                model=MODEL, messages=HELLO_MESSAGES, max_tokens=99
            ) as events:
                return events.get_final_text()
        if api == "interactions":
            events = list(gemini.interactions.create(model=MODEL, input="Hi", stream=True))
            if events[-1].event_type == "error":
                raise RuntimeError(events[-1].error.message)
            return "".join(event.delta.text for event in events if event.event_type == "step.delta")
        return "".join(chunk.text or "" for chunk in gemini.models.generate_content_stream(model=MODEL, contents="Hi"))


parametrize_api = pytest.mark.parametrize("api", ["chat", "responses", "messages", "gemini", "interactions"])


@parametrize_api
def test_idle_stream_sends_keep_alives_that_the_sdk_accepts(model_directory, set_model_output, monkeypatch, api):
    sent_chunks, send_response = [], serialization._EventStreamResponse.__call__

    async def record_chunks(response, scope, receive, send):
        async def record_message(message):
            if message.get("body"):
                sent_chunks.append(message["body"])
            if len(sent_chunks) == 5:
                server.engine_enabled.set()
            await send(message)

        await send_response(response, scope, receive, record_message)

    monkeypatch.setattr(serialization, "KEEP_ALIVE_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(serialization._EventStreamResponse, "__call__", record_chunks)
    set_model_output("Here at last.")
    with run_server(model_directory) as server:
        # `record_chunks` resumes the engine only after the stream has sent five chunks.
        server.engine_enabled.clear()
        assert read_streamed_text(server, api) == "Here at last."


@parametrize_api
def test_mid_stream_error_propagates_to_the_sdk(server, scripted_tokens, api):
    scripted_tokens += [500, 501, None]
    with pytest.raises(Exception, match=r"NaN|response\.completed"):
        read_streamed_text(server, api)
