"""Tests that no part of a tool's schema is lost in a template, and that none makes a template raise."""

import enum
import json
import random
import re
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tests.frontend.template_harness import EXPORTED_SCHEMAS, TEMPLATE_SOURCES, get_harness
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.chat.schema_references import inline_references

parametrize_template = pytest.mark.parametrize("name", TEMPLATE_SOURCES)


class Priority(enum.IntEnum):
    """mark01"""

    LOW = 70001
    HIGH = 70002


class Leaf(BaseModel):
    kind: Literal["mark02"]
    mark03: Annotated[str, Field(pattern="^mark04$", description="mark05")]


class Branch(BaseModel):
    kind: Literal["mark06"]
    mark07: list["Branch"] = []


class Arguments(BaseModel):
    """mark08"""

    description: Annotated[str, Field(description="mark09")]
    priority: Annotated[Priority, Field(description="mark10")] = Priority.LOW
    node: Annotated[Leaf | Branch, Field(discriminator="kind")]
    leaves: list[Leaf] | None = None
    mode: Literal["mark11", "mark12"] | None = None
    counts: dict[str, Annotated[int, Field(le=70003)]]
    pair: tuple[Literal["mark13"], int]


def make_object(**properties):
    return {"type": "object", "properties": properties}


GENERATED_SCHEMAS = {
    "pydantic": Arguments.model_json_schema(),
    "pydantic recursive root": Branch.model_json_schema(),
    "zod": make_object(
        first=make_object(mark01={"type": "number", "exclusiveMinimum": 70001}) | {"additionalProperties": False},
        second={"$ref": "#/properties/first", "description": "mark02"},
        optional={"anyOf": [{"not": {}}, {"type": "string", "format": "mark03"}]},
        nullable={"type": ["string", "null"], "enum": ["mark04", None], "default": None},
        pair={"type": "array", "items": [{"const": "mark05"}, {"type": "number"}]},
        both={"allOf": [make_object(mark06={}), make_object(mark07={})]},
    )
    | {"$schema": "http://json-schema.org/draft-07/schema#", "required": ["first"]},
    "mcp": make_object(
        type={"type": "string", "enum": ["mark01"]},
        items={"type": "array"},
        anything=True,
        level={"type": "integer", "enum": [70001, 70002], "default": 70001},
        choice={"oneOf": [{"type": "integer"}, {"type": "string", "description": "mark02"}], "default": 70003},
        headers={"type": "object", "additionalProperties": {"type": "string", "description": "mark03"}},
    ),
    "mcp root union": {"oneOf": [make_object(mark01={"type": "string"}), make_object(mark02={"type": "string"})]},
    "mcp without properties": {"type": "object", "description": "mark01"},
    "gemini": make_object(
        unit={"type": "string", "format": "enum", "enum": ["mark01"], "nullable": True, "example": "mark02"},
        rows={"type": "array", "minItems": 70001, "items": make_object(mark03={"type": "string", "title": "mark04"})},
    )
    | {"propertyOrdering": ["unit", "rows"]},
}


def make_conversation(schema):
    conversation = Conversation()
    conversation.add_tool("", "lookup", "Looks up a key.", schema)
    conversation.add_text("", "user", "Go.")
    return conversation


def find_markers(text):
    return set(re.findall(r"mark\d\d+|7\d{4}", text))


def make_random_schema(generator, depth=0):
    def make_marker():
        return f"mark{generator.randrange(10**6, 10**7)}"

    def make_child():
        return make_random_schema(generator, depth + 1)

    names = ["type", "description", "properties", "items", "required", make_marker(), make_marker()]
    factories = [
        lambda: {"type": "string", "enum": [make_marker(), make_marker()]},
        lambda: {"type": generator.choice(["integer", ["integer", "null"]]), "enum": [generator.randint(70000, 79999)]},
        lambda: {"const": make_marker()},
        lambda: {"type": generator.choice(["string", "object", "array", ["string", "number"]])},
        lambda: {"type": generator.choice(["array", ["array", "null"]]), "items": make_child()},
        lambda: {generator.choice(["anyOf", "oneOf"]): [make_child(), generator.choice([{"type": "null"}, {}])]},
        lambda: make_object(**{name: make_child() for name in generator.sample(names, 3)}),
    ]
    schema = (factories[-1] if depth == 0 else generator.choice(factories[: 4 if depth > 3 else None]))()
    annotations = {
        "description": make_marker(),
        "pattern": make_marker(),
        "default": generator.choice([None, make_marker(), generator.randint(70000, 79999), [make_marker()]]),
    }
    return schema | dict(generator.sample(list(annotations.items()), generator.randint(0, 3)))


@parametrize_template
def test_every_part_of_a_schema_is_rendered(name):
    random_schemas = [make_random_schema(random.Random(seed)) for seed in range(40)]
    for schema in [*GENERATED_SCHEMAS.values(), *random_schemas]:
        text = get_harness(name).render(make_conversation(schema))
        assert find_markers(json.dumps(schema)) <= find_markers(text), schema


@parametrize_template
def test_enum_values_of_an_exported_schema_are_rendered(name):
    for case in EXPORTED_SCHEMAS.values():
        schema_text = re.sub(
            r'"(low|high|file|row|on|off|p|q)"', lambda match: f'"mark{ord(match[1][0])}"', json.dumps(case["schema"])
        )
        assert find_markers(schema_text) <= find_markers(
            get_harness(name).render(make_conversation(json.loads(schema_text)))
        )


@parametrize_template
def test_control_tokens_in_a_schema_stay_text(name):
    def list_control_tokens(text):
        target = make_object(**{text: {"type": "string", "enum": [text], "pattern": text, "description": text}})
        return harness.list_control_tokens(
            make_conversation(make_object(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": target}})
        )

    harness = get_harness(name)
    assert list_control_tokens("".join(harness.control_tokens)) == list_control_tokens("plain")


def test_schema_is_unchanged_in_a_template_that_renders_every_keyword():
    schema = GENERATED_SCHEMAS["pydantic"]
    assert json.dumps(schema) in get_harness("hermes").render(make_conversation(schema))


def test_integer_enum_with_a_default_is_rendered_in_the_description():
    schema = make_object(level={"type": "integer", "enum": [1, 2], "default": 1, "description": "The level."})
    text = get_harness("gpt-oss").render(make_conversation(schema))
    assert '// The level. Schema: {"enum": [1, 2]} level?: integer = 1<|end|>' in text


def test_property_named_like_a_keyword_is_rendered_natively():
    schema = make_object(description={"type": "string", "description": "Why."}) | {"required": ["description"]}
    assert "description:(Why.,STRING)['description']" in get_harness("gemma 4").render(make_conversation(schema))


def test_references_are_inlined_with_their_sibling_keywords():
    schema = make_object(a={"$ref": "#/$defs/x~1y", "description": "Outer."}, b={"default": {"$ref": "#/$defs/x~1y"}})
    assert inline_references(schema | {"$defs": {"x/y": {"type": "integer", "description": "Inner."}}}) == make_object(
        a={"type": "integer", "description": "Outer. Inner."}, b=schema["properties"]["b"]
    )


def test_references_resolve_through_lists_and_unknown_ones_remain():
    references = ["#/anyOf/0", "#/anyOf/9", "#/anyOf/x", "#/missing/0", "other.json#/anyOf/0"]
    variants = [{"type": "string"}, *({"$ref": reference} for reference in references)]
    assert inline_references({"anyOf": variants}) == {"anyOf": [variants[0], variants[0], *variants[2:]]}


def test_exponential_references_are_not_fully_expanded():
    definitions = {
        f"d{index}": make_object(**{key: {"$ref": f"#/$defs/d{index + 1}"} for key in "abcd"}) for index in range(40)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": definitions}
    inlined = inline_references(schema)
    assert inlined["$defs"] == definitions and len(json.dumps(inlined)) < 10 * len(json.dumps(schema))
