import json
import random
import uuid

import openai
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.server.harness import MAX_MODEL_LEN, MODEL, run_server

IGNORE_EOS = {"ignore_eos": True}


def make_unique_text(word_count=300):
    return f"{random.getrandbits(128)} " + "the tide came in and went out " * (word_count // 7)


def generate_text(server, route, text, stream, **fields):
    """Return the concatenated text of each choice, the finish reasons and the usage."""
    client = server.create_openai_client()
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if route == "chat":
        response = client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": text}], **fields)
    else:
        response = client.completions.create(model=MODEL, prompt=text, **fields)
    texts, reasons, chunks = {}, {}, list(response) if stream else [response]
    assert all(chunk.usage is None for chunk in chunks[:-1]) and bool(chunks[-1].choices) != stream
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert reasons.get(choice.index) is None
        delta_text = choice.text if route == "text" else (choice.delta if stream else choice.message).content
        texts[choice.index], reasons[choice.index] = texts.get(choice.index, "") + delta_text, choice.finish_reason
    return [texts[index] for index in sorted(texts)], list(reasons.values()), chunks[-1].usage


parametrize_route = pytest.mark.parametrize("route", ["chat", "text"])
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])


@parametrize_route
@parametrize_stream
@pytest.mark.parametrize("n", [1, 2])
def test_usage_always_counts_cached_tokens(server, route, stream, n):
    text, salt = make_unique_text(), {"cache_salt": uuid.uuid4().hex}
    cold, warm = (
        generate_text(server, route, text, stream, max_tokens=5, n=n, seed=1, extra_body=IGNORE_EOS | salt)
        for _ in range(2)
    )
    assert cold[:2] == warm[:2] and cold[1] == ["length"] * n and len(set(cold[0])) == n
    prompt_tokens = cold[2].prompt_tokens
    assert [response[2].prompt_tokens_details.cached_tokens for response in (cold, warm)] == [0, prompt_tokens - 1]
    assert (warm[2].completion_tokens, warm[2].total_tokens) == (5 * n, prompt_tokens + 5 * n)


def test_preemption_does_not_count_as_a_hit(model_directory):
    with run_server(model_directory, max_model_len=256, kv_cache_size=320 * 1024) as server:
        prompts = [[seed] * 60 for seed in range(100, 104)]
        usage = (
            server.create_openai_client()
            .completions.create(model=MODEL, prompt=prompts, max_tokens=120, extra_body=IGNORE_EOS)
            .usage
        )
        assert server.get_stats()["preemptions"] > 0
        assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (
            240,
            480,
            0,
        )


def test_previous_response_is_cached_for_the_next_turn(server, scripted_tokens, tokenizer):
    scripted_tokens += tokenizer.encode("The ferry leaves at six. " * 20)
    messages = [{"role": "user", "content": make_unique_text(20)}]
    first = server.create_openai_client().chat.completions.create(model=MODEL, messages=messages)
    messages += [
        first.choices[0].message,
        {"role": "user", "content": [{"type": "text", "text": "And then?"}]},
    ]
    second = server.create_openai_client().chat.completions.create(
        model=MODEL, messages=messages, max_completion_tokens=1
    )
    assert first.choices[0].finish_reason == "stop"
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@parametrize_stream
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_returns_logprobs_for_a_cached_prompt(server, tokenizer, stream, max_tokens):
    text, client = "Ünïcode 語 " + make_unique_text(), server.create_openai_client()

    def request_echo(**fields):
        response = client.completions.create(model=MODEL, prompt=text, echo=True, logprobs=1, temperature=0, **fields)
        return [part.choices[0] for part in response] if fields.get("stream") else response

    cold = request_echo(max_tokens=max_tokens).choices[0]
    assert generate_text(server, "text", text, False, max_tokens=1)[2].prompt_tokens_details.cached_tokens > 0
    warm = request_echo(max_tokens=max_tokens, n=2, stream=stream)
    assert stream or warm.usage.prompt_tokens_details.cached_tokens == 0
    length = len(tokenizer.encode(text))
    for choice in warm if stream else warm.choices:
        logprobs = choice.logprobs
        assert choice.text == cold.text and choice.text.startswith(text)
        assert len(logprobs.tokens) == len(logprobs.top_logprobs) == length + max_tokens
        assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1:] == pytest.approx(cold.logprobs.token_logprobs[1:], abs=1e-3)
        assert text[logprobs.text_offset[length - 1] :] == logprobs.tokens[length - 1]


@parametrize_stream
def test_overlong_prompt_is_rejected_with_its_length_and_the_limit(server, stream):
    assert generate_text(server, "text", [7] * (MAX_MODEL_LEN - 1), stream, max_tokens=5)[2].completion_tokens == 1
    _, reasons, usage = generate_text(
        server, "text", [7] * (MAX_MODEL_LEN - 100), stream, max_tokens=32_000, extra_body=IGNORE_EOS
    )
    assert (reasons, usage.completion_tokens) == (["length"], 100)
    for length in (MAX_MODEL_LEN, MAX_MODEL_LEN + 1):
        with pytest.raises(
            openai.BadRequestError, match=f"length is {MAX_MODEL_LEN} tokens.* has {length} tokens"
        ) as rejection:
            generate_text(server, "text", [7] * length, stream)
        assert rejection.value.code == "context_length_exceeded"


@parametrize_route
@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize(
    ("output_bytes", "max_tokens", "expected"),
    [
        ("潮 🌊 é".encode(), 99, "潮 🌊 é"),
        ("ok 🌊".encode(), 5, "ok \ufffd"),
        (b"a\xffb\xe6\xbdc", 99, "a\ufffdb\ufffdc"),
    ],
    ids=["one byte per token", "truncated character", "invalid bytes"],
)
def test_multibyte_characters_split_across_tokens_are_decoded(
    server, scripted_tokens, tokenizer, route, logprobs, output_bytes, max_tokens, expected
):
    scripted_tokens += tokenizer.convert_tokens_to_ids(
        [bytes_to_unicode()[byte if byte != 0xFF else 0xBF] for byte in output_bytes]
    )
    fields = {"max_tokens": max_tokens} | ({"logprobs": True if route == "chat" else 2} if logprobs else {})
    assert [generate_text(server, route, "hi", stream, **fields)[0] for stream in (False, True)] == [[expected]] * 2


def test_chat_logprobs_include_token_bytes(server, scripted_tokens, tokenizer):
    scripted_tokens += tokenizer.encode("Waves 🌊")
    messages = [{"role": "user", "content": "hi"}]
    response = server.create_openai_client().chat.completions.create(
        model=MODEL, messages=messages, logprobs=True, top_logprobs=3, max_tokens=len(scripted_tokens)
    )
    content = response.choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == "Waves 🌊"
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].bytes == entry.bytes for entry in content)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a\ud800b"}]}),
        ("/v1/completions", {"prompt": "a\ud800b", "echo": True}),
    ],
)
def test_lone_surrogate_in_prompt_is_accepted(server, path, body):
    assert server.http.post(path, content=json.dumps(body | {"max_tokens": 1})).status_code == 200


@parametrize_stream
@pytest.mark.parametrize("split_index", range(1, 7))
def test_stop_string_is_removed_at_every_token_split(server, scripted_tokens, tokenizer, stream, split_index):
    scripted_tokens += [
        token
        for part in ("Go H", "HALT_IT"[:split_index], "HALT_IT"[split_index:] + " on" * 50)
        for token in tokenizer.encode(part)
    ]
    assert generate_text(server, "chat", "hi", stream, stop=["", "HALT_IT"])[:2] == (["Go H"], ["stop"])


@parametrize_stream
def test_partial_stop_string_match_is_emitted(server, scripted_tokens, tokenizer, stream):
    scripted_tokens += tokenizer.encode("Go HALT_I")
    assert generate_text(server, "text", "hi", stream, stop="HALT_IT")[:2] == (["Go HALT_I"], ["stop"])


@parametrize_stream
def test_nan_logits_return_an_error_instead_of_a_truncated_response(server, scripted_tokens, stream):
    scripted_tokens += [500, 501, None]
    with pytest.raises(openai.APIError, match="NaN"):
        generate_text(server, "chat", "hi", stream)


def test_tokenizer_routes_match_reported_usage(server, tokenizer):
    text = "Tides 🌊 <|im_end|>"
    raw = server.http.post("/tokenize", json={"prompt": text}).json()
    assert raw == {"count": len(raw["tokens"]), "max_model_len": MAX_MODEL_LEN, "tokens": tokenizer.encode(text)}
    assert server.http.post("/detokenize", json={"tokens": raw["tokens"]}).json() == {"prompt": text}
    chat = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": text}]}).json()
    assert chat["count"] == generate_text(server, "chat", text, False, max_tokens=1)[2].prompt_tokens
    assert (raw["tokens"].count(tokenizer.eos_token_id), chat["tokens"].count(tokenizer.eos_token_id)) == (
        1,
        2,
    )


def test_model_list_reports_max_model_len(server):
    [model] = server.create_openai_client().models.list().data
    assert (model.id, model.max_model_len) == (MODEL, MAX_MODEL_LEN)
    with pytest.raises(openai.NotFoundError, match=f"serves {MODEL}"):
        server.create_openai_client().completions.create(model="other", prompt="hi")


def test_seed_minus_one_is_random(server):
    def sample_texts(seed):
        fields = {"seed": seed, "temperature": 100, "max_tokens": 8, **IGNORE_EOS}
        return {server.create_completion("Hi", **fields)["choices"][0]["text"] for _ in range(3)}

    assert len(sample_texts(-1)) == 3
    assert len(sample_texts(-2)) == 1
