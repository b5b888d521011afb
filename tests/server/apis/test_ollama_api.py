"""Ollama's API, through the official client."""

import json

import ollama
import pytest

from tests.chat_templates import TEMPLATES
from tests.server.harness import KEYS, MAX_MODEL_LEN, MODEL, make_random_text, run_server
from trunkline.frontend.chat.renderer import ChatOptions
from trunkline.server.apis.ollama.schemas import OllamaChatRequest

GREEDY = {"temperature": 0, "num_predict": 6}
TOOL_CALL_OUTPUT = "".join(
    f'\n<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for name, city in (("get_weather", "Oslo"), ("get_time", "Rome"))
)
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])


def get_weather(city: str) -> str:
    """Return the weather."""


def get_time(city: str) -> str:
    """Return the time."""


@pytest.fixture(scope="module")
def shared_server(model_directory):
    state_options = {
        "chat": ChatOptions(TEMPLATES["thinking"]),
        "model_config": {"model_type": "llama"},
        "sampling_overrides": {"top_k": 7},
    }
    with run_server(model_directory, state_options=state_options) as server:
        yield server


def create_client(server, key=KEYS[0]):
    return ollama.Client(server.url, headers={"Authorization": f"Bearer {key}"})


@pytest.fixture
def client(server):
    with create_client(server) as client:
        yield client


def send_chat(client, messages, stream, **fields):
    """Return the whole message, and the last chunk."""
    response = client.chat(MODEL, messages, stream=stream, **fields)
    chunks = list(response) if stream else [response]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    message = ollama.Message(
        role="assistant",
        content="".join(chunk.message.content for chunk in chunks),
        thinking="".join(chunk.message.thinking or "" for chunk in chunks),
        tool_calls=[tool_call for chunk in chunks for tool_call in chunk.message.tool_calls or ()],
    )
    return message, chunks[-1]


@parametrize_stream
def test_chat_matches_chat_completions_and_shares_its_cache(server, client, stream):
    messages = [{"role": "system", "content": make_random_text(60)}, {"role": "user", "content": "Hello."}]
    sampling = {"seed": 3, "temperature": 0.9, "top_p": 0.8, "repeat_penalty": 1.3}
    expected = server.create_completion(messages, max_tokens=6, **sampling)
    options = sampling | {"num_predict": 6, "num_ctx": 4096, "mirostat": 0}
    message, last_chunk = send_chat(client, messages, stream, options=options)
    prompt_tokens = expected["usage"]["prompt_tokens"]
    assert message.content == expected["choices"][0]["message"]["content"]
    assert (last_chunk.done_reason, last_chunk.eval_count, last_chunk.prompt_eval_count) == ("length", 6, prompt_tokens)
    assert last_chunk.total_duration == last_chunk.prompt_eval_duration + last_chunk.eval_duration
    for key, cached_tokens in ((KEYS[0], prompt_tokens - 1), (KEYS[1], 0)):
        response = server.send_request("POST", "/api/chat", key, messages=messages, options=GREEDY)
        last_line = json.loads(response.text.splitlines()[-1])
        assert response.headers["content-type"] == "application/x-ndjson"
        assert (last_line["prompt_cache"]["reason"] == "hit") == bool(cached_tokens)
        assert cached_tokens <= last_line["prompt_eval_cached_count"] < cached_tokens + 16


@parametrize_stream
def test_a_tool_loop_reuses_the_previous_turn(server, client, set_model_output, tokenizer, stream):
    messages, tools = [{"role": "user", "content": make_random_text(40)}], [get_weather, get_time]
    set_model_output(f"<think>\nTwo calls.\n</think>\n\nLet me look.{TOOL_CALL_OUTPUT}")
    message, first = send_chat(client, messages, stream, tools=tools, think=True)
    assert (message.thinking, message.content, first.done_reason) == ("Two calls.", "Let me look.", "stop")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("get_weather", {"city": "Oslo"}), ("get_time", {"city": "Rome"})]
    results = [("get_time", "noon"), ("get_weather", "rain")]
    messages += [message, *({"role": "tool", "tool_name": name, "content": text} for name, text in results)]
    computed_before = server.get_stats()["computed_tokens"]
    set_model_output("")
    _, second = send_chat(client, messages, stream, tools=tools, think=True)
    reused_tokens = second.prompt_eval_count - (server.get_stats()["computed_tokens"] - computed_before)
    assert reused_tokens >= first.prompt_eval_count + first.eval_count - 2


def test_results_are_ordered_by_their_tool_names():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    messages = [{"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "TOOL", "tool_name": name, "content": name.upper()} for name in "ba"]
    results = OllamaChatRequest(messages=messages).build_conversation().to_messages()[1:]
    assert [(result["name"], result["content"]) for result in results] == [("a", "A"), ("b", "B")]


def test_a_truncated_tool_call_is_not_returned(client, set_model_output, tokenizer):
    set_model_output(TOOL_CALL_OUTPUT)
    options = {"num_predict": len(tokenizer.encode(TOOL_CALL_OUTPUT)) - 9}
    message, last_chunk = send_chat(
        client, [{"role": "user", "content": "?"}], True, tools=[get_weather, get_time], options=options
    )
    assert ([call.function.name for call in message.tool_calls], last_chunk.done_reason) == (["get_weather"], "length")


def test_think_and_a_final_assistant_message_reach_the_template(server, client):
    messages = [{"role": "user", "content": "Hello."}]
    for fields, tokenize_fields in (
        ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"messages": [*messages, {"role": "assistant", "content": "Well,"}]}, {"continue_final_message": True}),
    ):
        fields = {"messages": messages} | fields
        expected = server.send_request("POST", "/tokenize", messages=fields["messages"], **tokenize_fields).json()
        assert client.chat(MODEL, options=GREEDY, **fields).prompt_eval_count == expected["count"]


def test_format_constrains_chat_and_generate(client):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    fields = {"format": schema, "think": False, "options": {"temperature": 0, "num_predict": 60}}
    assert json.loads(client.chat(MODEL, [{"role": "user", "content": "?"}], **fields).message.content) == {"a": 7}
    assert json.loads(client.generate(MODEL, "?", raw=True, **fields).response) == {"a": 7}
    assert client.generate(MODEL, "?", **fields | {"format": "json"}).response.lstrip().startswith("{")


def test_generate_applies_the_template_unless_raw_and_continues_a_context(server, client, tokenizer):
    system = make_random_text(50)
    first = client.generate(f"{MODEL.upper()}:latest", "Hello.", system=system, options=GREEDY)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello."}]
    assert first.response == server.create_completion(messages, max_tokens=6)["choices"][0]["message"]["content"]
    second = server.send_request(
        "POST", "/api/generate", prompt="More.", context=first.context, stream=False, options=GREEDY
    ).json()
    assert second["context"][: len(first.context)] == first.context
    assert second["prompt_eval_cached_count"] == len(first.context) - 1
    chunks = list(client.generate(MODEL, system, raw=True, options=GREEDY, stream=True, logprobs=True, top_logprobs=2))
    expected = server.create_completion(system, max_tokens=6, logprobs=0)["choices"][0]
    logprobs = [entry for chunk in chunks for entry in chunk.logprobs or ()]
    assert "".join(chunk.response for chunk in chunks) == expected["text"] and chunks[-1].context is None
    assert [entry.logprob for entry in logprobs] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
    assert {len(entry.top_logprobs) for entry in logprobs} == {2}


def test_model_routes(server, client):
    assert [model.model for model in client.list().models] == [MODEL]
    (loaded,) = client.ps().models
    assert (loaded.size, loaded.size_vram) == (server.get_stats()["weight_bytes"], 0)
    details = client.show(MODEL)
    assert details.modelinfo["llama.context_length"] == loaded.context_length == MAX_MODEL_LEN
    assert details.capabilities == ["completion", "tools", "thinking"] and "top_k 7" in details.parameters
    assert [progress.status for progress in client.pull(MODEL, stream=True)] == ["success"]
    assert (client.chat(MODEL).done_reason, client.generate(MODEL, keep_alive=0).done_reason) == ("load", "unload")
    assert server.http.get("/api/version").json()["version"] and server.http.head("/").status_code == 200


@pytest.mark.parametrize(
    ("send_request", "status", "message"),
    [
        (lambda client: client.generate("other", "?"), 404, f"this server serves {MODEL}"),
        (lambda client: client.pull("other"), 404, f"this server serves {MODEL}"),
        (lambda client: client.create("other", from_=MODEL), 400, "fixed when the server starts"),
        (lambda client: client.generate(MODEL, "a " * MAX_MODEL_LEN), 400, "maximum context length"),
        (lambda client: client.generate(MODEL, "?", options={"mirostat": 2}), 400, "options.mirostat"),
        (lambda client: client.generate(MODEL, "?", options={"repeat_penalty": -1}), 400, "options.repeat_penalty"),
        (lambda client: client.generate(MODEL, "?", context=[-1]), 400, "context: token ids"),
        (lambda client: client.generate(MODEL, "?", suffix="!"), 400, "no fill-in-the-middle tokens"),
        (lambda client: client.chat(MODEL, [{"role": "user", "images": [b"png"]}]), 400, "messages[0].images"),
    ],
)
def test_errors_have_ollamas_format(client, send_request, status, message):
    with pytest.raises(ollama.ResponseError) as error:
        send_request(client)
    assert error.value.status_code == status and message in error.value.error


def test_a_key_is_required_and_a_failure_ends_the_stream(server, client, scripted_tokens):
    with pytest.raises(ollama.ResponseError, match="API key is required"):
        create_client(server, "wrong").list()
    scripted_tokens[:] = [100, None]
    with pytest.raises(ollama.ResponseError, match="NaN"):
        list(client.generate(MODEL, "?", stream=True))
