"""Tests of response grammars, compiled by llguidance and matched against scripted responses."""

import asyncio
import json
import random
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.engine_helpers import SMOL
from tests.frontend.test_response_parser import FORMATS, parse_response, serialize_gemma, serialize_xml
from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammar_builder import GrammarSpec, OutputFormat, ToolChoiceParams, compile_grammar_spec
from trunkline.frontend.parsers.formats import ANALYSIS
from trunkline.frontend.parsers.response_parser import ResponseSyntax, StreamingResponseParser
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.cache_control import Namespace
from trunkline.worker.sampling.grammar import GrammarCompiler

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
MARKERS = sorted({marker for tool_call_format in FORMATS.values() for marker in tool_call_format.markers})


class GrammarChecker:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(SMOL)
        self.tokenizer.add_tokens(MARKERS)
        wrapper = TokenizerWrapper(self.tokenizer)
        self.marker_ids = wrapper.get_marker_ids(MARKERS)
        self.compiler = GrammarCompiler(wrapper.serialize_for_grammars(), frozenset({self.tokenizer.eos_token_id}))

    def create_matcher(self, spec):
        async def compile_text(text):
            return self.compiler.compile_async(text, Namespace()).result()

        return self.compiler.create_matcher(asyncio.run(compile_grammar_spec(spec, compile_text)), Namespace())

    def accepts_text(self, spec, text):
        matcher, mask = self.create_matcher(spec), np.zeros(-(-len(self.tokenizer) // 32), np.int32)
        matcher.accept_tokens(self.tokenizer.encode(text))
        matcher.fill_bitmask(mask)
        return bool(mask[0] >> self.tokenizer.eos_token_id & 1)

    def make_tool_spec(self, format_name, schemas, mode="required", strict=(), is_prefilled=False):
        tools = [{"function": {"name": name, "parameters": schema}} for name, schema in schemas.items()]
        reasoning = ANALYSIS if format_name == "harmony" and not is_prefilled else None
        syntax = ResponseSyntax(FORMATS[format_name], reasoning, tools, is_prefilled=is_prefilled)
        return GrammarSpec(syntax, self.marker_ids, None, ToolChoiceParams(mode), strict)


@pytest.fixture(scope="module")
def checker():
    return GrammarChecker()


def make_object(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def make_json_spec(schema, prefill=""):
    return GrammarSpec(None, {}, OutputFormat("json", schema, "response_format"), prefill=prefill)


def serialize_call(format_name, name, arguments):
    if format_name == "gemma":
        return f"<|tool_call>call:{name}{serialize_gemma(arguments)}<tool_call|>"
    if format_name == "qwen xml":
        return f"<tool_call>\n<function={name}>\n{serialize_xml(arguments)}</function>\n</tool_call>"
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    arguments_json = json.dumps(arguments, ensure_ascii=False)
    return {
        "hermes": f"<tool_call>\n{call}\n</tool_call>",
        "llama": f'{{"name": "{name}", "parameters": {arguments_json}}}',
        "harmony": f"<|channel|>commentary to=functions.{name}<|message|>{arguments_json}",
        "mistral list": f"[TOOL_CALLS][{call}]",
        "mistral": f"[TOOL_CALLS]{name}[ARGS]{arguments_json}",
    }[format_name]


ANALYSIS_TEXT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
DOCUMENTED_CALLS = [
    ("harmony", ANALYSIS_TEXT + '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":7}'),
    ("harmony", '<|channel|>commentary to=functions.f<|constrain|>json<|message|>{"n":7}'),
    ("harmony", '<|channel|>analysis to=functions.f<|message|>{"n":7}'),
    ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"n": 7}'),
    (
        "harmony",
        ANALYSIS_TEXT + "<|channel|>commentary<|message|>Plan.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f<|constrain|>json<|message|>{"n": 7}',
    ),
    ("hermes", '<tool_call>\n{"name": "f", "arguments": {"n": 7}}\n</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 7}}</tool_call>'),
    ("hermes", '<tool_call>\n{"arguments": {"n": 7}, "name": "f"}\n</tool_call>'),
    ("llama", '{"name": "f", "parameters": {"n": 7}}'),
    ("llama", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": 7}}'),
    ("mistral list", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 7}, "id": "abcdefghi"}]'),
    ("mistral list", '[TOOL_CALLS][{"name": "f", "arguments": {"n": 7}}]'),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"n": 7}'),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"n":7}'),
    *((name, serialize_call(name, "f", {"n": 7})) for name in ("gemma", "qwen xml")),
]


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize(("format_name", "text"), DOCUMENTED_CALLS)
def test_documented_call_is_accepted_constrained_and_parsed(checker, format_name, text, mode):
    spec = checker.make_tool_spec(format_name, {"f": make_object(n=INTEGER)}, mode, strict={"f"})
    assert checker.accepts_text(spec, text)
    assert not checker.accepts_text(spec, text.replace("7", "true"))
    response, _ = parse_response(format_name, list(text), tools=spec.syntax.tools)
    assert [(call.text, json.loads(arguments)) for call, arguments in response.tool_calls] == [("f", {"n": 7})]


def test_generic_format_accepts_native_forms_only_from_a_model_with_the_marker_token(checker):
    spec = checker.make_tool_spec("hermes", {"f": make_object()})
    spec = replace(spec, syntax=replace(spec.syntax, uses_generic_tool_calls=True))
    assert checker.accepts_text(spec, '<tool_call>{"name": "f", "arguments": {}}</tool_call>')
    assert '{\\"arguments' not in replace(spec, marker_ids={}).text and '{\\"arguments' in spec.text


def test_xml_call_without_its_opening_marker_is_constrained_and_parsed(checker):
    spec = checker.make_tool_spec("qwen xml", {"f": make_object(n=INTEGER)}, "auto")
    text = "Use <b>.\n" + serialize_call("qwen xml", "f", {"n": 7}).removeprefix("<tool_call>\n")
    assert checker.accepts_text(spec, text) and not checker.accepts_text(spec, text.replace("7", "x"))
    for chunks in ([text], list(text)):
        response, _ = parse_response("qwen xml", chunks, tools=spec.syntax.tools)
        assert (response.text, response.tool_calls[0][1]) == ("Use <b>.", '{"n": 7}')
    assert parse_response("qwen xml", list("<function=g> x"), tools=spec.syntax.tools)[0].text == "<function=g> x"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"]


PET = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()
DEFINITIONS = {
    "$defs": PET.pop("$defs") | {"Count": INTEGER},
    "components": {"Id": STRING | {"format": "byte", "maxLength": 1}},
}
# Each case is a field's schema, a valid value and an invalid value.
GENERATED_SCHEMAS = {
    "discriminated union": (PET, {"friends": [], "kind": "dog"}, {"kind": "cow"}),
    "reference": ({"$ref": "#/$defs/Count"}, 2, "x"),
    "wrapped reference": ({"allOf": [{"$ref": "#/$defs/Count"}], "description": "A count."}, 2, "x"),
    "OpenAPI reference": ({"$ref": "#/components/Id"}, "a", "ab"),
    "untyped enum": ({"enum": [1, 2]}, 2, 3),
    "annotation format": (STRING | {"format": "password", "maxLength": 3}, "abc", "abcd"),
    "anchored pattern": (STRING | {"pattern": "^[a-c/]+$"}, "a/c", "abd"),
    "int64": (INTEGER | {"format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**60, 0.5),
    "float64": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 0.5, -1),
    "zod optional": ({"anyOf": [{"not": {}}, INTEGER]}, 1, True),
    "zod record": ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": "x"}),
    "enum keys": ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
    "array": ({"type": "ARRAY", "items": INTEGER, "uniqueItems": False, "minItems": "1", "maxItems": 2}, [1, 1], []),
    "nullable enum": ({"type": "STRING", "format": "enum", "enum": ["a"], "nullable": True}, None, "b"),
}


@pytest.mark.parametrize("format_name", ["hermes", "qwen xml", "gemma"])
@pytest.mark.parametrize("case", GENERATED_SCHEMAS)
def test_generated_schema_is_enforced_in_a_strict_tool(checker, format_name, case):
    schema, valid, invalid = GENERATED_SCHEMAS[case]
    if case == "discriminated union" and format_name != "gemma":
        valid = dict(reversed(valid.items()))
    spec = checker.make_tool_spec(format_name, {"f": make_object(x=schema) | DEFINITIONS}, strict={"f"})
    text = serialize_call(format_name, "f", {"x": valid})
    assert checker.accepts_text(spec, text)
    assert not checker.accepts_text(spec, serialize_call(format_name, "f", {"x": invalid}))
    assert json.loads(parse_response(format_name, [text], tools=spec.syntax.tools)[0].tool_calls[0][1]) == {"x": valid}


UNENFORCEABLE_SCHEMAS = [
    ("pattern", STRING | {"pattern": "^(?!-)[a-z-]+$"}, "a"),
    ("pattern", STRING | {"pattern": "(["}, "a"),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1]),
    ("not", INTEGER | {"not": {"const": 3}}, 1),
    ("patternProperties", {"patternProperties": {"^a": {}, "^ab": {}}, "additionalProperties": False}, {"a": 1}),
    ("$ref", {"$ref": "#/$defs/missing"}, 1),
]


@pytest.mark.parametrize(("keyword", "schema", "value"), UNENFORCEABLE_SCHEMAS)
def test_unenforceable_keyword_loosens_only_its_field_or_is_named(checker, keyword, schema, value):
    schemas = {"f": make_object(n=INTEGER, x=schema), "g": make_object(n=INTEGER)}
    spec = checker.make_tool_spec("hermes", schemas)
    assert checker.accepts_text(spec, serialize_call("hermes", "f", {"n": 1, "x": value}))
    assert not checker.accepts_text(spec, serialize_call("hermes", "f", {"n": "1", "x": value}))
    assert not checker.accepts_text(spec, serialize_call("hermes", "g", {"other": 1}))
    for strict_spec in (checker.make_tool_spec("hermes", schemas, strict={"f"}), make_json_spec(schemas["f"])):
        with pytest.raises(InvalidRequestError) as error:
            checker.create_matcher(strict_spec)
        assert f"keyword {keyword} at #/properties/x" in error.value.detail


def test_tool_that_cannot_compile_does_not_loosen_other_tools(checker):
    spec = checker.make_tool_spec("hermes", {"f": make_object(x={"enum": []}), "g": make_object(n=INTEGER)})
    assert checker.accepts_text(spec, serialize_call("hermes", "f", {"any": 1}))
    assert not checker.accepts_text(spec, serialize_call("hermes", "g", {"any": 1}))


@pytest.mark.parametrize("prefill", ['{"name": "A', '{"name":"A', '{\n  "name": "A'])
def test_grammar_continues_after_a_prefill(checker, prefill):
    spec = make_json_spec(make_object(name=STRING), prefill)
    assert checker.accepts_text(spec, 'nn"}') and not checker.accepts_text(spec, '{"name": "Ann"}')


def test_prefill_that_violates_the_schema_is_rejected(checker):
    with pytest.raises(InvalidRequestError, match="prefilled"):
        checker.create_matcher(make_json_spec(make_object(name=STRING), "Sure!"))


def test_prefilled_harmony_response_is_text(checker):
    spec = checker.make_tool_spec("harmony", {"f": make_object()}, "auto", is_prefilled=True)
    assert checker.accepts_text(spec, " is six.")
    assert (
        "".join(part.text for part in StreamingResponseParser(spec.syntax).feed(" is six.", is_final=True))
        == " is six."
    )


def test_thousands_of_choices_and_hundreds_of_optional_properties(checker):
    spec = GrammarSpec(None, {}, OutputFormat("choice", ["", *(f"c{index}" for index in range(3000))], "guided_choice"))
    assert [checker.accepts_text(spec, text) for text in ("c2999", "", "c3000")] == [True, True, False]
    spec = make_json_spec({"type": "object", "properties": {f"p{index}": INTEGER for index in range(600)}})
    assert checker.accepts_text(spec, '{"p3": 1, "p599": 2}')


@pytest.mark.parametrize("word_count", [100, 2000])
def test_bitmask_fits_a_model_with_fewer_or_more_logits_than_tokens(checker, word_count):
    mask = np.full(word_count, -1, np.int32)
    checker.create_matcher(make_json_spec({"const": 1})).fill_bitmask(mask)
    allowed_tokens = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
    assert allowed_tokens.tolist() == checker.tokenizer.encode("1")


def make_malformed_schema(rng, depth=0):
    keywords = "type properties items anyOf allOf oneOf enum const required $ref pattern minItems maxItems minimum "
    keywords += "maxLength additionalProperties patternProperties propertyNames nullable not format prefixItems $defs"
    if depth > 3 or (depth and rng.random() < 0.4):
        return rng.choice([None, True, False, 0, 2, 1.5, "string", "array", "object", "#", "#/items", "#/enum", []])
    children = [make_malformed_schema(rng, depth + 1) for _ in range(3)]
    return (
        children if depth and rng.random() < 0.3 else dict(zip(rng.sample(keywords.split(), 3), children, strict=True))
    )


@pytest.mark.parametrize("format_name", ["hermes", "qwen xml", "gemma"])
def test_malformed_schema_of_a_non_strict_tool_never_fails_the_request(checker, format_name):
    rng = random.Random(0)
    for _ in range(150):
        schema = make_malformed_schema(rng)
        schemas = {"f": rng.choice([schema, make_object(x=schema)]), "g": make_object(n=INTEGER)}
        spec = checker.make_tool_spec(format_name, schemas)
        assert checker.accepts_text(spec, serialize_call(format_name, "g", {"n": 1})), schemas
