import json
import re

import pydantic
import pytest

from tests.chat_templates import TEMPLATES
from tests.server.harness import MODEL, run_server
from trunkline.frontend.chat.renderer import ChatOptions

USER_MESSAGES = [{"role": "user", "content": "Describe a ferry."}]


class Ferry(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    name: str = pydantic.Field(max_length=12)
    decks: int = pydantic.Field(ge=1, le=20_000_000_000)
    open: bool


def get_response_text(response):
    choice = response["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def make_schema_fields(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def test_every_sdk_parses_structured_output_from_random_weights(server):
    openai, anthropic, gemini = (
        server.create_openai_client(),
        server.create_anthropic_client(),
        server.create_gemini_client(),
    )
    config = {"response_mime_type": "application/json", "response_json_schema": Ferry.model_json_schema()}
    flag_schema = {
        "type": "object",
        "properties": {"open": {"type": "boolean"}},
        "required": ["open"],
        "additionalProperties": False,
    }
    interaction = gemini.interactions.create(
        model=MODEL,
        input="Hi",
        response_format={"type": "text", "mime_type": "application/json", "schema": flag_schema},
    )
    response = anthropic.messages.create(
        model=MODEL,
        messages=USER_MESSAGES,
        max_tokens=200,
        output_config={"format": {"type": "json_schema", "schema": Ferry.model_json_schema()}},
    )
    ferries = [
        openai.chat.completions.parse(model=MODEL, messages=USER_MESSAGES, response_format=Ferry)
        .choices[0]
        .message.parsed,
        openai.responses.parse(model=MODEL, input=USER_MESSAGES, text_format=Ferry).output_parsed,
        Ferry.model_validate_json(response.content[0].text),
        Ferry.model_validate(gemini.models.generate_content(model=MODEL, contents="Hi", config=config).parsed),
    ]
    assert all(isinstance(ferry, Ferry) for ferry in ferries) and json.loads(interaction.output_text).keys() == {"open"}
    config = {"response_mime_type": "text/x.enum", "response_schema": {"type": "STRING", "enum": ["port", "starboard"]}}
    assert gemini.models.generate_content(model=MODEL, contents="Hi", config=config).text in ("port", "starboard")


@pytest.mark.parametrize("prompt", [USER_MESSAGES, "A ferry: "], ids=["chat", "text"])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[0-9]{2}/[0-9]{2}\n[a-c]{3}é"}}, r"[0-9]{2}/[0-9]{2}\n[a-c]{3}é"),
        ({"guided_regex": "a/b|c\nd"}, "a/b|c\nd"),
        ({"structured_outputs": {"choice": ["yes", 'n"o', "<|im_end|>"]}, "ignore_eos": True}, r'yes|n"o|<\|im_end\|>'),
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r"(?s)\{.*"),
    ],
    ids=["regex", "regex with a slash", "choice", "any object"],
)
def test_output_matches_regex_choice_and_json_object_constraints(server, prompt, fields, pattern):
    response = server.create_completion(prompt, **{"max_tokens": 60, "temperature": 1, "n": 4} | fields)
    assert all(re.fullmatch(pattern, get_response_text({"choices": [choice]})) for choice in response["choices"])


def test_overlap_scheduling_preserves_constrained_output(model_directory, server):
    fields = make_schema_fields(Ferry.model_json_schema()) | {"max_tokens": 200, "temperature": 1, "seed": 4, "n": 5}
    with run_server(model_directory, overlap=True, graphs=True) as overlapped:
        assert (
            overlapped.create_completion(USER_MESSAGES, **fields)["choices"]
            == server.create_completion(USER_MESSAGES, **fields)["choices"]
        )


def test_grammar_constrains_content_but_not_reasoning(model_directory, set_model_output):
    set_model_output("<think>\nNot JSON at all.\n</think>\n\nPerhaps.")
    with run_server(model_directory, state_options={"chat": ChatOptions(TEMPLATES["thinking"])}) as server:
        message = server.create_completion(USER_MESSAGES, max_tokens=60, guided_choice=["yes", "no"])["choices"][0][
            "message"
        ]
    assert message["reasoning_content"] == "Not JSON at all." and message["content"] in ("yes", "no")


def test_stop_strings_apply_to_content_but_not_reasoning(model_directory, set_model_output):
    set_model_output("<think>\nLet me think.\n</think>\n\nSix ferries.")
    with run_server(model_directory, state_options={"chat": ChatOptions(TEMPLATES["thinking"])}) as server:
        [choice] = server.create_completion(USER_MESSAGES, max_tokens=60, stop=[" "])["choices"]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"], choice["finish_reason"]) == (
        "Let me think.",
        "Six",
        "stop",
    )


def test_prefill_and_its_continuation_are_valid_json(server):
    prefill, fields = '{"name":"Ann","decks":', make_schema_fields(Ferry.model_json_schema())
    messages = [*USER_MESSAGES, {"role": "assistant", "content": prefill}]
    response = server.create_completion(
        messages, max_tokens=300, continue_final_message=True, add_generation_prompt=False, **fields
    )
    assert Ferry.model_validate_json(prefill + get_response_text(response)).name == "Ann"


def test_response_schema_reaches_a_template_that_renders_it(model_directory):
    template = "{{ response_schema | tojson if response_schema }}" + TEMPLATES["hermes"]
    with run_server(model_directory, state_options={"chat": ChatOptions(template)}) as server:
        lengths = [
            server.create_completion(USER_MESSAGES, **make_schema_fields({"description": "ferry " * count}))["usage"][
                "prompt_tokens"
            ]
            for count in (1, 51)
        ]
    assert lengths[1] - lengths[0] >= 50


def test_invalid_schema_is_rejected_even_if_no_token_is_generated(server):
    fields = make_schema_fields({"type": "none"}) | {"messages": USER_MESSAGES, "max_tokens": 0}
    assert server.send_request("POST", "/v1/chat/completions", **fields).status_code == 400


def make_nested_schema(depth):
    return json.loads('{"type": "array", "items": ' * depth + "{}" + "}" * depth)


REFERENCE_CHAIN = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(9000)} | {
    "d9000": {}
}
ALIAS_CHAIN = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}], "type": "object"} for n in range(9000)} | {
    "d9000": {}
}
INVALID_CASES = {
    "a bare string": make_schema_fields({"type": "object", "properties": {"a": "string"}}),
    "an invalid pattern keyword": make_schema_fields({"type": "string", "pattern": "(["}),
    "a dangling reference": make_schema_fields({"$ref": "#/$defs/none"}),
    "a remote reference": make_schema_fields({"$ref": "other.json"}),
    "a keyword that cannot be enforced": make_schema_fields({"type": "array", "uniqueItems": True}),
    "an unsatisfiable range": make_schema_fields({"type": "integer", "minimum": 2, "maximum": 1}),
    "deep nesting": make_schema_fields(make_nested_schema(300)),
    "too large": make_schema_fields({"description": "x" * (1 << 20)}),
    "an invalid regex": {"guided_regex": "(a"},
    "a long pattern": make_schema_fields({"patternProperties": {"a?" * 100_000: {}}}),
    "two formats": {"guided_regex": "a", "guided_choice": ["a"]},
    "a strict tool": {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"$ref": "#/none"}}}]},
}
EXTREME_CASES = {
    "empty": make_schema_fields({}),
    "a long chain of references": make_schema_fields({"$defs": REFERENCE_CHAIN, "$ref": "#/$defs/d0"}),
    "a long chain of aliases": make_schema_fields({"$defs": ALIAS_CHAIN, "$ref": "#/$defs/d0"}),
    "a large repetition count": {"guided_regex": "(((a{1000}){1000}){1000}b?){1000}"},
    "the longest pattern": {"guided_regex": "a?" * 4096},
    "a pattern that ends in a backslash": {"guided_regex": "a\\"},
    "a tool with a malformed schema": {
        "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": "x"}}}}]
    },
}


@pytest.mark.parametrize("name", INVALID_CASES | EXTREME_CASES)
def test_invalid_schema_is_rejected_and_extreme_schema_does_not_affect_other_requests(server, name):
    valid_fields = make_schema_fields({"enum": ["ok"]}) | {"max_tokens": 9}
    assert get_response_text(server.create_completion(USER_MESSAGES, **valid_fields)) == '"ok"'
    response = server.send_request(
        "POST", "/v1/chat/completions", messages=USER_MESSAGES, max_tokens=20, **(INVALID_CASES | EXTREME_CASES)[name]
    )
    assert response.status_code in ((400,) if name in INVALID_CASES else (200,) if "tool" in name else (200, 400)), (
        response.text
    )
    assert get_response_text(server.create_completion(USER_MESSAGES, **valid_fields)) == '"ok"'
