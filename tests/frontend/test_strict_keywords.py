"""Tests that a strict tool enforces each constraining keyword or names it in an error, in every tool call format."""

import json
from dataclasses import replace

import pytest

from tests.frontend.template_harness import EXPORTED_SCHEMAS
from tests.frontend.test_grammars import INTEGER, STRING, checker, make_json_spec, make_object, serialize_call
from tests.frontend.test_response_parser import FORMATS, parse_response
from trunkline.errors import InvalidRequestError

__all__ = ["checker"]

ARRAY, OBJECT = {"type": "array"}, {"type": "object"}
INTEGER_MAP, CLOSED = OBJECT | {"additionalProperties": INTEGER}, {"additionalProperties": False}
FORMAT_VALUES = {
    "date-time": ("2024-02-29T23:59:01.5+01:00", "2024-02-29 23:59"),
    "time": ("08:30:00Z", "24:30:00Z"),
    "date": ("2023-12-31", "2023-04-31"),
    "duration": ("P1DT2H30M", "P1H"),
    "email": ("a.b+c@example.com", "a@b@example.com"),
    "hostname": ("a-b.example.com", "-a.example.com"),
    "ipv4": ("192.0.2.255", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "2001::db8::1"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567-e89b-12d3-a456"),
    "uri": ("https://example.com/a?b=%20#c", "example com"),
}
# Each case is a keyword, a schema, a valid value and an invalid value. Every format enforces these.
ENFORCED_CASES = [
    *(("format", STRING | {"format": name}, *values) for name, values in FORMAT_VALUES.items()),
    ("format", STRING | {"format": "date", "pattern": "^2"}, "2023-01-01", "2023"),
    ("type", INTEGER, 1, 1.5),
    ("type", {"type": ["integer", "string"], "allOf": [INTEGER]}, 1, "a"),
    ("const", {"const": "a"}, "a", "b"),
    ("enum", {"enum": ["a", 1, None]}, None, 2),
    ("enum", {"enum": ["a", "b"], "allOf": [{"enum": ["b", "c"]}]}, "b", "c"),
    ("minLength", STRING | {"minLength": 2}, "ab", "a"),
    ("minLength", {"enum": ["a", "ab"], "minLength": 2}, "ab", "a"),
    ("maxLength", STRING | {"maxLength": 1}, "é", "ab"),
    ("pattern", STRING | {"pattern": r"^$|^[\d-]+$|b"}, "abc", "1٣"),
    ("minimum", INTEGER | {"minimum": 5, "allOf": [{"minimum": 1}]}, 5, 4),
    ("minimum", {"enum": [1, 5], "minimum": 5}, 5, 1),
    ("minimum", {"anyOf": [STRING, INTEGER | {"minimum": 5}]}, "a", 4),
    ("minimum", {"anyOf": [STRING, INTEGER | {"minimum": 5}]}, 5, 4),
    ("required", {"anyOf": [STRING, make_object(a=INTEGER)]}, {"a": 1}, {}),
    ("maximum", INTEGER | {"maximum": 5}, 5, 6),
    ("exclusiveMinimum", INTEGER | {"exclusiveMinimum": 5}, 6, 5),
    ("exclusiveMaximum", INTEGER | {"exclusiveMaximum": 5}, 4, 5),
    ("multipleOf", INTEGER | {"multipleOf": 5}, 10, 11),
    ("items", ARRAY | {"items": INTEGER}, [1], ["a"]),
    ("items", ARRAY | {"items": False}, [], [1]),
    ("prefixItems", ARRAY | {"prefixItems": [STRING], "items": INTEGER}, ["a", 1], [1, 1]),
    ("additionalItems", ARRAY | {"items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"]),
    ("minItems", ARRAY | {"prefixItems": [INTEGER], "minItems": 2}, [1, 2], [1]),
    ("maxItems", ARRAY | {"prefixItems": [INTEGER, INTEGER], "maxItems": 1}, [1], [1, 2]),
    ("properties", make_object(a=INTEGER), {"a": 1}, {"a": "b"}),
    ("properties", OBJECT | {"properties": {"a": False, "b": INTEGER}}, {"b": 1}, {"a": 1}),
    ("required", INTEGER_MAP | {"required": ["a"]}, {"a": 1}, {"b": 1}),
    ("additionalProperties", INTEGER_MAP, {"a": 1}, {"a": "b"}),
    ("additionalProperties", make_object(a=STRING) | INTEGER_MAP, {"a": "b", "c": 1}, {"a": "b", "c": "d"}),
    ("additionalProperties", make_object(a=INTEGER) | CLOSED, {"a": 1}, {"a": 1, "b": 1}),
    ("patternProperties", OBJECT | {"patternProperties": {"^a": INTEGER}}, {"ab": 1}, {"ab": "c"}),
    ("propertyNames", INTEGER_MAP | {"propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
    ("minProperties", INTEGER_MAP | {"minProperties": 1}, {"a": 1}, {}),
    ("maxProperties", INTEGER_MAP | {"maxProperties": 1}, {"a": 1}, {"a": 1, "b": 1}),
    ("unevaluatedProperties", make_object(a=INTEGER) | {"unevaluatedProperties": False}, {"a": 1}, {"a": 1, "b": 1}),
    ("anyOf", {"anyOf": [make_object(a=INTEGER), make_object(b=INTEGER)]}, {"b": 1}, {}),
    ("oneOf", {"oneOf": [make_object(a={"const": 1}), make_object(a={"const": 2})]}, {"a": 2}, {"a": 3}),
    ("allOf", {"allOf": [make_object(a=INTEGER), make_object(a={"minimum": 2})]}, {"a": 2}, {"a": 1}),
]
# Some or all formats reject these.
OTHER_CASES = [
    ("const", {"const": {"a": 1}}, {"a": 1}, {"a": 2}),
    ("enum", {"enum": [[1], [2]]}, [1], [3]),
    ("pattern", STRING | {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "ab", "b"),
    ("pattern", STRING | {"pattern": "^(?!b)"}, "a", "b"),
    ("multipleOf", INTEGER | {"allOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, 6, 3),
    ("oneOf", {"oneOf": [INTEGER, INTEGER | {"minimum": 2}]}, 1, 2),
    ("not", INTEGER | {"not": {"const": 2}}, 1, 2),
    ("if", INTEGER | {"if": {"minimum": 2}, "then": {"const": 3}, "else": {"const": 1}}, 1, 2),
    ("uniqueItems", ARRAY | {"uniqueItems": True}, [1], [1, 1]),
    ("contains", ARRAY | {"contains": INTEGER}, [1], ["a"]),
    ("minContains", ARRAY | {"minContains": 2, "contains": INTEGER}, [1, 1], [1]),
    ("maxContains", ARRAY | {"maxContains": 1, "contains": INTEGER}, [1], [1, 1]),
    ("unevaluatedItems", ARRAY | {"unevaluatedItems": False}, [], [1]),
    ("dependencies", INTEGER_MAP | {"dependencies": {"a": ["b"]}}, {}, {"a": 1}),
    ("dependentRequired", INTEGER_MAP | {"dependentRequired": {"a": ["b"]}}, {}, {"a": 1}),
    ("dependentSchemas", INTEGER_MAP | {"dependentSchemas": {"a": {"required": ["b"]}}}, {}, {"a": 1}),
    ("propertyNames", INTEGER_MAP | {"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    ("patternProperties", make_object(a=INTEGER) | {"patternProperties": {"a": {"minimum": 2}}}, {"a": 2}, {"a": 1}),
    ("maxProperties", OBJECT | {"properties": {"a": INTEGER}, "maxProperties": 0}, {}, {"a": 1}),
    (
        "additionalProperties",
        {"allOf": [make_object(a=INTEGER) | CLOSED, {"properties": {"b": INTEGER}}]},
        {"a": 1},
        {"a": 1, "b": 1},
    ),
    ("$ref", {"$ref": "#count", "$defs": {"count": INTEGER | {"$anchor": "count"}}}, 1, "a"),
    ("$dynamicRef", {"$dynamicRef": "#count", "$defs": {"count": INTEGER | {"$dynamicAnchor": "count"}}}, 1, "a"),
]


def list_placements(schema, valid, invalid):
    """Return the case as a parameter and, for an object, as the whole arguments, which XML writes differently."""
    nested = (make_object(x=schema), {"x": valid}, {"x": invalid})
    return (
        [nested, (schema, valid, invalid)]
        if isinstance(valid, dict) and STRING not in schema.get("anyOf", ())
        else [nested]
    )


def assert_enforced(checker, format_name, schema, valid, invalid):
    spec = checker.make_tool_spec(format_name, {"f": schema}, strict={"f"})
    text = serialize_call(format_name, "f", valid)
    assert checker.accepts_text(spec, text), schema
    assert not checker.accepts_text(spec, serialize_call(format_name, "f", invalid)), schema
    assert json.loads(parse_response(format_name, [text], tools=spec.syntax.tools)[0].tool_calls[0][1]) == valid


@pytest.mark.parametrize("case", ENFORCED_CASES, ids=lambda case: case[0])
def test_keyword_is_enforced(checker, case):
    for format_name in FORMATS:
        for placement in list_placements(*case[1:]):
            assert_enforced(checker, format_name, *placement)


@pytest.mark.parametrize("case", OTHER_CASES, ids=lambda case: case[0])
def test_keyword_is_enforced_or_named_and_never_fails_a_non_strict_tool(checker, case):
    for format_name in FORMATS:
        for schema, valid, invalid in list_placements(*case[1:]):
            spec = checker.make_tool_spec(format_name, {"f": schema})
            assert checker.accepts_text(spec, serialize_call(format_name, "f", valid)), (format_name, schema)
            detail = None
            try:
                assert_enforced(checker, format_name, schema, valid, invalid)
            except InvalidRequestError as error:
                detail = error.detail
            assert detail is None or case[0] in detail, format_name


@pytest.mark.parametrize("name", EXPORTED_SCHEMAS)
def test_schema_from_a_generator_is_enforced(checker, name):
    schema, arguments = EXPORTED_SCHEMAS[name]["schema"], EXPORTED_SCHEMAS[name]["arguments"]
    for format_name in FORMATS:
        assert_enforced(checker, format_name, schema, arguments, dict(list(arguments.items())[1:]))


def test_xml_string_cannot_end_before_its_constraints_are_met(checker):
    spec = checker.make_tool_spec("qwen xml", {"f": make_object(x=STRING | {"pattern": "b"})}, strict={"f"})
    assert checker.accepts_text(spec, serialize_call("qwen xml", "f", {"x": "a\nb"}))
    assert not checker.accepts_text(spec, serialize_call("qwen xml", "f", {"x": "a\n</parameter>\nb"}))


@pytest.mark.parametrize("pattern", ["^(?!-)", "(["])
def test_non_strict_response_format_drops_only_the_unenforceable_keyword(checker, pattern):
    spec = make_json_spec(make_object(x=STRING | {"format": "email", "pattern": pattern}))
    spec = replace(spec, output_format=replace(spec.output_format, strict=False))
    assert checker.accepts_text(spec, '{"x": "a@example.com"}') and not checker.accepts_text(spec, '{"x": "a"}')
