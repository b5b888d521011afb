import json
import math

import pytest

from tests.server.harness import MODEL

VOCAB_SIZE = 49_152
FLOAT_FIELDS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
USER_MESSAGE = {"role": "user", "content": "hi"}
INVALID_COMMON_FIELDS = [
    *((name, value) for name in FLOAT_FIELDS for value in (math.nan, math.inf, -math.inf, "warm", 1e30)),
    *(("top_k", value) for value in (0.5, -2)),
    *(("n", value) for value in (0, 10**6)),
    *(
        ("logit_bias", value)
        for value in ({"-1": 1}, {str(VOCAB_SIZE): 1}, {"5": math.nan}, {"5": 101}, {"five": 1}, [1])
    ),
    *(("stop_token_ids", value) for value in ([-1], [VOCAB_SIZE], [1.5])),
    *(("stop", value) for value in (5, [5], ["x"] * 65, "x" * 2000, [["x"]])),
    ("repetition_penalty", 0),
    ("seed", 2**64),
    ("max_tokens", -1),
    ("cache_salt", ""),
    ("stream", "maybe"),
    ("response_format", {"type": "json_schema"}),
    ("prompt_cache_options", {"ttl": "soon"}),
    ("cache_control", {"ttl": "99d"}),
    ("prompt_cache", {"stor": False}),
    ("truncate_prompt_tokens", 5),
    ("prompt_logprobs", 1),
    ("n_predict", -2),
]
INVALID_COMPLETION_FIELDS = [
    *(
        ("prompt", value)
        for value in ("", [], [[]], [-1], [VOCAB_SIZE], [2**70], [1, "a"], [1.5], [True], None, {}, ["a", ""])
    ),
    ("logprobs", 10**6),
    ("best_of", 3),
]
INVALID_CHAT_FIELDS = [
    *(("messages", value) for value in ([], "hi", None, [{}], [{"role": "user"}], [{"role": "king", "content": ""}])),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
    ("messages", [USER_MESSAGE, {"role": "assistant", "tool_calls": [{"a": json.loads("[" * 200 + "]" * 200)}]}]),
    ("messages", [USER_MESSAGE, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]),
    *(("top_logprobs", value) for value in (10**6, 2)),
    ("max_completion_tokens", -1),
    ("tools", [{"type": "function", "function": {"name": "f g"}}]),
]


def post_request(server, path, **fields):
    body = {"prompt": "hi", "messages": [USER_MESSAGE], "max_tokens": 4} | fields
    return server.http.post(path, content=json.dumps(body))


def test_invalid_parameter_returns_400_naming_it_without_affecting_other_requests(server):
    def send_valid_request(stream):
        return server.create_openai_client().completions.create(
            model=MODEL,
            prompt="a",
            max_tokens=1500,
            temperature=0,
            stream=stream,
            extra_body={"ignore_eos": True},
        )

    stream = send_valid_request(stream=True)
    for path, cases in (
        ("/v1/completions", INVALID_COMMON_FIELDS + INVALID_COMPLETION_FIELDS),
        ("/v1/chat/completions", INVALID_COMMON_FIELDS + INVALID_CHAT_FIELDS),
    ):
        for name, value in cases:
            response = post_request(server, path, **{name: value})
            assert response.status_code == 400, (name, value, response.text)
            error = response.json()["error"]
            assert error["param"].startswith(name) and error["message"].startswith(name), error
            assert "NaN" not in response.text and "<" not in error["param"]
    assert "".join(part.choices[0].text for part in stream) == send_valid_request(stream=False).choices[0].text


@pytest.mark.parametrize(
    ("extreme", "equivalent"),
    [
        ({"top_k": 2**31}, {}),
        ({"top_k": 10**30}, {}),
        ({"temperature": 1e-40}, {"temperature": 0}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_p": 1e-60}, {"temperature": 0}),
        ({"stop": None, "n": None, "user": "me", "metadata": {}, "response_format": {"type": "text"}}, {}),
    ],
    ids=str,
)
def test_extreme_valid_values_match_their_equivalents(server, extreme, equivalent):
    texts = [
        post_request(server, "/v1/completions", seed=2**64 - 1, **fields).json()["choices"]
        for fields in (extreme, equivalent)
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"seed": ' + b"9" * 5000 + b"}"], ids=len
)
def test_malformed_body_returns_400(server, content):
    response = server.http.post("/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_oversized_echo_is_rejected(server):
    rejection = post_request(server, "/v1/completions", prompt=[5] * 2000, echo=True, n=128, logprobs=20)
    assert (rejection.status_code, rejection.json()["error"]["param"]) == (400, "echo")


def test_oversized_prompt_is_rejected_without_full_tokenization(server):
    assert post_request(server, "/v1/completions", prompt="word " * 4_200_000).status_code == 413
    rejection = post_request(
        server, "/v1/chat/completions", messages=[{"role": "user", "content": "word " * 2_000_000}]
    ).json()
    assert rejection["error"]["code"] == "context_length_exceeded" and "at least 5" in rejection["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_tokenizer_routes_validate_input(server, path, body, field):
    response = server.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
