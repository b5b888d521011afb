"""Tests of the streaming parser on scripted responses in every format, split at every chunk boundary."""

import json
import random

import pytest

from trunkline.frontend.detokenizer import Completion
from trunkline.frontend.parsers.formats import ANALYSIS, REASONING_FORMATS, THINK, TOOL_CALL_FORMATS
from trunkline.frontend.parsers.response_parser import ResponseSyntax, StreamingResponseParser

FORMATS = {format_name.name: format_name for format_name in TOOL_CALL_FORMATS}
SCHEMA = {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("write", "ping")]
SPECIAL_ARGUMENTS = {"text": '  say "}]" \\ {{ é </tool_call> [TOOL_CALLS]', "n": 3}
SPECIAL_ARGUMENTS_JSON = json.dumps(SPECIAL_ARGUMENTS, ensure_ascii=False)
BOTH_TOOL_CALLS = [("write", SPECIAL_ARGUMENTS), ("ping", {})]
MULTILINE_ARGUMENTS = {"text": "  two {\nlines", "n": 3}

RESPONSES = {
    "hermes": (
        "hermes",
        "<think>\nHm.\n</think>\n\nOn it.\n"
        f'<tool_call>\n{{"name": "write", "arguments": {SPECIAL_ARGUMENTS_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
        ("Hm.", "On it.", BOTH_TOOL_CALLS),
    ),
    "hermes, alternative serializations": (
        "hermes",
        f'<tool_call>{{"arguments":{SPECIAL_ARGUMENTS_JSON},"name":"write"}}</tool_call>'
        '<tool_call>{"name":"ping"}</tool_call>',
        ("", "", BOTH_TOOL_CALLS),
    ),
    "arguments in a string": (
        "hermes",
        f'<tool_call>{{"name": "write", "arguments": {json.dumps(SPECIAL_ARGUMENTS_JSON)}}}</tool_call>',
        ("", "", BOTH_TOOL_CALLS[:1]),
    ),
    "no tool call": ("hermes", "a < b <tool> {} <think> \n", ("", "a < b <tool> {} <think> \n", [])),
    "llama": (
        "llama",
        f'<|python_tag|>{{"name": "write", "parameters": {SPECIAL_ARGUMENTS_JSON}}}; {{"name": "ping"}}',
        ("", "", BOTH_TOOL_CALLS),
    ),
    "llama, a JSON response": ("llama", '{"name": "Ann", "age": 3}', ("", '{"name": "Ann", "age": 3}', [])),
    "mistral list": (
        "mistral list",
        f'[TOOL_CALLS][{{"name": "write", "arguments": {SPECIAL_ARGUMENTS_JSON}, "id": "abcdefghi"}}, '
        f'{{"name": "ping", "arguments": {{}}}}]',
        ("", "", BOTH_TOOL_CALLS),
    ),
    "mistral": (
        "mistral",
        f"Ok.[TOOL_CALLS]write[CALL_ID]abcdefghi[ARGS]{SPECIAL_ARGUMENTS_JSON}[TOOL_CALLS]ping[ARGS]{{}}",
        ("", "Ok.", BOTH_TOOL_CALLS),
    ),
    "qwen xml": (
        "qwen xml",
        "Ok.\n\n<tool_call>\n<function=write>\n<parameter=text>\n  two {\nlines\n</parameter>\n"
        "<parameter=n>\n3\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=ping>\n</function>\n</tool_call>",
        ("", "Ok.", [("write", MULTILINE_ARGUMENTS), ("ping", {})]),
    ),
    "gemma": (
        "gemma",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:write{text:<|"|>  two {\nlines<|"|>,n:3}<tool_call|>',
        ("Hm.", "", [("write", MULTILINE_ARGUMENTS)]),
    ),
    "harmony, a tool call": (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.write "
        f"<|constrain|>json<|message|>{SPECIAL_ARGUMENTS_JSON}",
        ("Hm.", "", BOTH_TOOL_CALLS[:1]),
    ),
    "harmony, a text response": (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Six.",
        ("Hm.", "Six.", []),
    ),
}


def parse_response(name, chunks, is_truncated=False, starts_in_reasoning=False, tools=TOOLS):
    reasoning = {"harmony": ANALYSIS, "gemma": REASONING_FORMATS[1]}.get(name, THINK)
    parser = StreamingResponseParser(ResponseSyntax(FORMATS[name], reasoning, tools, starts_in_reasoning))
    parts_per_chunk = [parser.feed(chunk) for chunk in chunks] + [
        parser.feed("", is_final=True, is_truncated=is_truncated)
    ]
    response = Completion.merge_deltas(
        [
            Completion("".join(part.text for part in parts if part.kind == "text"), parts=parts)
            for parts in parts_per_chunk
        ]
    )
    return response, parser


@pytest.mark.parametrize("case", RESPONSES)
def test_parsing_is_independent_of_chunk_boundaries(case):
    name, text, expected = RESPONSES[case]
    for chunks in (list(text), *([text[:split_index], text[split_index:]] for split_index in range(len(text) + 1))):
        response, parser = parse_response(name, chunks)
        tool_calls = [(tool_call.text, json.loads(arguments)) for tool_call, arguments in response.tool_calls]
        assert (response.reasoning, response.text, tool_calls) == expected, chunks
        assert not parser.has_unfinished_tool_call and len(
            {tool_call.call_id for tool_call, _ in response.tool_calls}
        ) == len(tool_calls)


@pytest.mark.parametrize("case", ["hermes", "mistral list", "mistral", "qwen xml", "gemma", "harmony, a tool call"])
def test_truncated_tool_call_is_never_reported_as_complete(case):
    name, text, (_, _, expected_calls) = RESPONSES[case]
    for split_index in range(len(text)):
        response, parser = parse_response(name, [text[:split_index]], is_truncated=True)
        finished = response.tool_calls[:-1] if parser.has_unfinished_tool_call else response.tool_calls
        assert [(tool_call.text, json.loads(arguments)) for tool_call, arguments in finished] == expected_calls[
            : len(finished)
        ]
        assert '"name"' not in response.text and "parameter" not in response.text


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("hermes", '<tool_call>{"name": "write", "arguments": {"text": "'),
        ("qwen xml", "<tool_call>\n<function=write>\n<parameter=text>\n"),
        ("gemma", '<|tool_call>call:write{text:<|"|>'),
    ],
)
def test_arguments_are_streamed_incrementally(name, prefix):
    parser = StreamingResponseParser(ResponseSyntax(FORMATS[name], None, TOOLS))
    assert [part[:2] for part in parser.feed(prefix)] == [("call", "write"), ("arguments", '{"text": "')]
    assert all([part.text for part in parser.feed("word ")] == ["word "] for _ in range(4000))


def make_random_value(rng, depth=0):
    text = "".join(
        rng.choices(["a", " ", "\n", '"', "\\", "{", "]", ",", ":", "é", "<tool_call|>", "</tool_call>"], k=6)
    )
    if depth < 2 and rng.random() < 0.4:
        items = [make_random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, {f"k{index}": item for index, item in enumerate(items)}])
    return rng.choice([text, "", "7", "null", rng.randint(-9, 9), 0.25, True, None])


def serialize_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{serialize_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(serialize_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def serialize_xml(arguments):
    serialized = {
        key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in arguments.items()
    }
    return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in serialized.items())


@pytest.mark.parametrize("seed", range(60))
def test_markup_arguments_round_trip_to_json(seed):
    rng = random.Random(seed)
    arguments = {f"p{index}": make_random_value(rng) for index in range(rng.randrange(5))}
    types = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): ["string", "null"]}
    properties = {
        key: {"type": types[type(value)]} if type(value) in types else {"$ref": "#/$defs/Nested"}
        for key, value in arguments.items()
    }
    tools = [{"function": {"name": "files/write", "parameters": {"properties": properties}}}]
    for name, tool_call in (
        ("gemma", f"<|tool_call>call:files/write{serialize_gemma(arguments)}<tool_call|>"),
        ("gemma", f"<|tool_call>call:files/write{json.dumps(arguments, ensure_ascii=False)}<tool_call|>"),
        ("qwen xml", f"<tool_call>\n<function=files/write>\n{serialize_xml(arguments)}</function>\n</tool_call>"),
    ):
        text, chunk_size = 2 * tool_call + "Done.", rng.randint(1, 9)
        response, _ = parse_response(
            name, [text[offset : offset + chunk_size] for offset in range(0, len(text), chunk_size)], tools=tools
        )
        expected = ("files/write", json.dumps(arguments, ensure_ascii=False))
        assert (
            [(part.text, parsed_arguments) for part, parsed_arguments in response.tool_calls],
            response.text.strip(),
        ) == ([expected] * 2, "Done.")


def test_malformed_markup_is_reported_as_an_unfinished_tool_call():
    assert parse_response("gemma", ['<|tool_call>call:write{text:<|"|>a<|"|> n:3}<tool_call|>'])[
        1
    ].has_unfinished_tool_call


def test_response_starts_in_reasoning_if_the_prompt_opened_it():
    response, _ = parse_response("hermes", ["Hm.\n</th", "ink>\n\nSix."], starts_in_reasoning=True)
    assert (response.reasoning, response.text) == ("Hm.", "Six.")


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_follow_a_tool_call_in_random_markup(name):
    rng = random.Random(0)
    samples = [text for format_name, text, _ in RESPONSES.values() if format_name == name]
    for _ in range(400):
        text = rng.choice(samples)
        chunks = [text[start : start + rng.randint(1, 60)] for start in sorted(rng.choices(range(len(text)), k=8))]
        response, _ = parse_response(name, [text[: rng.randrange(len(text))], *chunks])
        kinds = [part.kind for part in response.parts]
        assert all(index and kinds[index - 1] == "call" for index, kind in enumerate(kinds) if kind == "arguments")
