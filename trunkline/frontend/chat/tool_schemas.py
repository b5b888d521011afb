"""Adapts tool schemas to a chat template that renders only some JSON Schema keywords.

Keywords that the template would drop or fail on are serialized into the nearest description that it renders.
Grammars and parsers use the original schema.
"""

from functools import cached_property
from typing import Any

from trunkline.frontend.chat.conversation import serialize_json
from trunkline.frontend.chat.schema_references import inline_references, merge_schemas
from trunkline.frontend.chat.template_capabilities import Message, RenderFunction, make_probe_tools, render_probe

Schema = dict[str, Any]
SchemaPath = tuple[str, ...]
"""The keywords, `properties` or `items`, that lead from the root to a subschema."""

_TYPE_NAMES = ("string", "integer", "number", "boolean", "object", "array", "null")
_MAX_PROBE_DEPTH = 5
_STRING = {"type": "string"}
# The probe values are long because gpt-oss's template replaces a long item type with `any`.
_FIRST, _SECOND = "first" * 12, "second" * 12
_PROBE_VALUES: dict[str, tuple[Any, Any]] = {
    "description": (_FIRST, _SECOND),
    "default": (_FIRST, _SECOND),
    "enum": ([_FIRST], [_SECOND]),
    "nullable": (True, False),
    "required": ([_FIRST], []),
    "properties": ({_FIRST: _STRING}, {_SECOND: _STRING}),
    "items": (_STRING, {"type": "boolean"}),
}
_KEYWORD_NAMES = ("type", "name", "title", *_PROBE_VALUES)


def _nest_schema(schema: Schema, path: SchemaPath) -> Schema:
    for keyword in reversed(path):
        is_array = keyword == "items"
        schema = {"type": "array", "items": schema} if is_array else {"type": "object", "properties": {"a": schema}}
    return schema


def _unwrap_union(schema: Schema) -> Schema:
    """Replace a union of one schema, or of one schema and null, with that schema."""
    for keyword in ("anyOf", "oneOf", "allOf"):
        if not isinstance(variants := schema.get(keyword), list):
            continue
        non_null = [variant for variant in variants if variant != {"type": "null"}]
        if len(non_null) == 1 and isinstance(non_null[0], dict):
            siblings = {name: value for name, value in schema.items() if name != keyword}
            nullable = {"nullable": True} if len(variants) > 1 else {}
            if (merged := merge_schemas(non_null[0], siblings | nullable)) is not None:
                return _unwrap_union(merged)
    return schema


def _normalize_schema(schema: Schema, property_name: str) -> Schema:
    """Rewrite `schema` with the keywords that templates read, and remove those that add no information."""
    schema = {name: value for name, value in _unwrap_union(schema).items() if name != "$schema"}
    if schema.get("additionalProperties") is False and "properties" in schema:
        del schema["additionalProperties"]
    if str(schema.get("title")).lower().replace(" ", "_") == property_name.lower():
        schema.pop("title", None)
    if isinstance(schema.get("const"), str) and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(types := schema.get("type"), list) and len(types) == 2 and types.count("null") == 1:
        schema |= {"type": types[1 - types.index("null")], "nullable": True}
    if schema.get("nullable") is True and isinstance(values := schema.get("enum"), list) and None in values:
        schema["enum"] = [value for value in values if value is not None]
    if "type" not in schema:
        if "properties" in schema or "items" in schema:
            schema["type"] = "object" if "properties" in schema else "array"
        elif _is_string_list(schema.get("enum")):
            schema["type"] = "string"
    return schema


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _has_plain_value(schema: Schema, keyword: str) -> bool:
    """Return whether the value of `keyword` has the same form as its probe values."""
    value, schema_type = schema[keyword], schema.get("type")
    match keyword:
        case "description":
            return isinstance(value, str)
        case "enum":
            return schema_type == "string" and _is_string_list(value)
        case "properties":
            return schema_type == "object" and isinstance(value, dict)
        case "items":
            return schema_type == "array" and isinstance(value, dict)
        case "required":
            properties = schema.get("properties")
            return isinstance(properties, dict) and _is_string_list(value) and properties.keys() >= set(value)
    return keyword in _PROBE_VALUES


def _append_keywords(description: str, keywords: Schema, label: str) -> str:
    return f"{description} {label}: {serialize_json(keywords)}".lstrip()


class ToolSchemaAdapter:
    def __init__(self, render: RenderFunction) -> None:
        self._render = render
        self._probe_results: dict[tuple[SchemaPath, str | None, str, bool], bool] = {}

    def adapt_tools(self, tools: list[Message], empty_placeholder: str) -> list[Message]:
        """Return the tools to render. `empty_placeholder` is text that is removed from the prompt afterward."""
        if not tools or self._renders_all_keywords:
            return tools
        return [tool | {"function": self._adapt_function(tool["function"], empty_placeholder)} for tool in tools]

    def _adapt_function(self, function: Message, empty_placeholder: str) -> Message:
        parameters, description = function.get("parameters") or {}, function.get("description") or ""
        root = inline_references(parameters) if isinstance(parameters, dict) else {"allOf": [parameters]}
        rendered, remainder = self._split_schema({"type": "object"} | root, (), "", empty_placeholder)
        if remainder:
            description = _append_keywords(description, remainder, "Parameters schema")
        return function | {"description": description, "parameters": {"properties": {}} | rendered}

    def _render_schema(self, schema: Schema) -> str:
        return render_probe(self._render, [{"role": "user", "content": "question"}], make_probe_tools(schema))

    @cached_property
    def _renders_all_keywords(self) -> bool:
        properties = {
            "a": {"anyOf": [{"type": "string", "pattern": "word0"}, {"$ref": "#/$defs/b"}]},
            "type": {"type": ["string", "null"], "format": "word1"},
            "c": _nest_schema({"type": "string", "description": "word2"}, ("items", "properties")),
            "d": True,
        }
        text = self._render_schema({"type": "object", "properties": properties, "$defs": {"b": {"const": "word3"}}})
        return all(f"word{index}" in text for index in range(4))

    @cached_property
    def _dropped_property_names(self) -> set[str]:
        """The names of properties that the template skips because it mistakes them for keywords."""
        properties = {name: {"type": "string", "description": f"word{name}"} for name in _KEYWORD_NAMES}
        text = self._render_schema({"type": "object", "properties": properties})
        return {name for name in _KEYWORD_NAMES if f"word{name}" not in text}

    def _renders_keyword(self, path: SchemaPath, schema_type: Any, keyword: str, has_enum: bool = False) -> bool:
        """Return whether the value of `keyword` affects the prompt, in a subschema of `schema_type` at `path`."""
        # Some templates omit a root without properties, so the root's description goes to the tool's.
        if len(path) > _MAX_PROBE_DEPTH or (not path and keyword == "description"):
            return False
        type_name = schema_type if schema_type in _TYPE_NAMES else None
        if (key := (path, type_name, keyword, has_enum)) not in self._probe_results:
            base: Schema = {"type": type_name} if type_name else {}
            base |= {"properties": {_FIRST: _STRING}} if type_name == "object" else {}
            base |= {"enum": [_FIRST, _SECOND]} if has_enum else {}
            first, second = (
                self._render_schema(_nest_schema(base | {keyword: value}, path)) for value in _PROBE_VALUES[keyword]
            )
            self._probe_results[key] = bool(first and second) and first != second
        return self._probe_results[key]

    def _split_schema(self, schema: Any, path: SchemaPath, name: str, empty_placeholder: str) -> tuple[Schema, Schema]:
        """Return the part of `schema` that the template renders, and the remainder for an ancestor's description."""
        if not isinstance(schema, dict):
            schema = {} if schema is True else {"allOf": [schema]}
        schema = _normalize_schema(schema, name)
        schema_type = schema.get("type")

        def is_rendered(keyword: str, has_enum: bool = False) -> bool:
            return _has_plain_value(schema, keyword) and self._renders_keyword(path, schema_type, keyword, has_enum)

        def escape_name(property_name: str) -> str:
            return property_name + empty_placeholder * (property_name in self._dropped_property_names)

        has_enum = "enum" in schema and is_rendered("enum")
        rendered: Schema = {}
        remainder: Schema = {}
        for keyword, value in schema.items():
            if keyword == "required" and value == []:
                continue
            if keyword == "type":
                (rendered if isinstance(value, str) or _is_string_list(value) else remainder)[keyword] = value
            elif not is_rendered(keyword, has_enum) or (keyword == "default" and has_enum and type(value) is not str):
                remainder[keyword] = value
            elif keyword in ("properties", "items"):
                children = {
                    child_name: self._split_schema(child, (*path, keyword), child_name, empty_placeholder)
                    for child_name, child in (value if keyword == "properties" else {"": value}).items()
                }
                parts = {escape_name(child_name): child[0] for child_name, child in children.items()}
                rendered[keyword] = parts if keyword == "properties" else parts[""]
                if parts := {child_name: child[1] for child_name, child in children.items() if child[1]}:
                    remainder[keyword] = parts if keyword == "properties" else parts[""]
            else:
                rendered[keyword] = list(map(escape_name, value)) if keyword == "required" else value
        if remainder and self._renders_keyword(path, schema_type, "description"):
            return rendered | {
                "description": _append_keywords(rendered.get("description", ""), remainder, "Schema")
            }, {}
        return rendered, remainder
