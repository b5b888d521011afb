"""`trunkline.Engine` and the server must render the same prompt for the same messages."""

import pytest
from transformers import AutoTokenizer

from testing.random_models import save_tiny_model
from tests.chat_templates import TEMPLATES
from tests.engine_helpers import SMOL, make_tiny_engine
from tests.server.harness import run_server
from trunkline import InvalidRequestError, SamplingParams

QUESTION = {"role": "user", "content": "Weather?"}
TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
CONVERSATIONS = {
    "tool history": (
        [
            QUESTION,
            {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
        ],
        '"arguments": {"city": "Zürich"}',
    ),
    "text parts": (
        [{"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]}],
        "One.\nTwo.",
    ),
    "developer role": ([{"role": "developer", "content": "Be brief."}, QUESTION], "system\nBe brief."),
}


@pytest.fixture(scope="module")
def engine_and_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared_frontend")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = TEMPLATES["thinking"]
    save_tiny_model(directory, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(directory)
    with run_server(directory, max_model_len=256) as server:
        yield make_tiny_engine(directory), server


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_engine_chat_renders_the_server_prompt(engine_and_server, tokenizer, name):
    (engine, server), (messages, expected_text) = engine_and_server, CONVERSATIONS[name]
    [result] = engine.chat(messages, SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == server.send_request("POST", "/tokenize", messages=messages).json()["tokens"]
    assert expected_text in tokenizer.decode(result.prompt_token_ids)


@pytest.mark.parametrize(
    ("message", "field_path"),
    [
        ({"role": "robot", "content": "Hi"}, "messages[1].role"),
        ({"role": "user"}, "messages[1].content"),
        ({"role": "user", "content": 5}, "messages[1].content"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "messages[1].content[0]"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "messages[1].tool_calls[0].function"),
        ("Hi", "messages[1]"),
    ],
)
def test_engine_chat_names_the_invalid_field(engine_and_server, message, field_path):
    with pytest.raises(InvalidRequestError) as error:
        engine_and_server[0].chat([QUESTION, message])
    assert error.value.field == field_path
