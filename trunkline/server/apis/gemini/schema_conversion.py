"""Converts Gemini's two schema formats to JSON Schema."""

from collections.abc import Callable
from typing import Any

from pydantic.alias_generators import to_camel

from trunkline.frontend.chat.conversation import check_json, parse_json
from trunkline.server.apis.schemas import JsonObject

# Protobuf's JSON mapping serializes 64-bit integers as strings.
_INT64_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_RENAMED_KEYWORDS = {"ref": "$ref", "defs": "$defs"}
# These formats describe a representation and add nothing to `type` and `enum`.
_REPRESENTATION_FORMATS = ("enum", "int32", "int64", "float", "double", "byte")
_SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def convert_schema(json_schema: JsonObject | None, openapi_schema: JsonObject | None, field_path: str) -> Any:
    """Return `json_schema` or else `openapi_schema`, which is in Google's subset of OpenAPI, as JSON Schema."""
    check_json(json_schema or openapi_schema, field_path)
    return _convert_json_node(json_schema) if json_schema else _convert_openapi_node(openapi_schema)


def _convert_children(node: JsonObject, convert: Callable[[Any], Any]) -> JsonObject:
    """Return `node` with `convert` applied to its subschemas, and its properties sorted by `propertyOrdering`."""
    result = dict(node)
    for keyword, value in node.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: convert(child) for name, child in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS:
            result[keyword] = list(map(convert, value)) if isinstance(value, list) else convert(value)
    ordering, properties = result.pop("propertyOrdering", None), result.get("properties")
    if isinstance(ordering, list) and isinstance(properties, dict):
        ordered = {name: properties[name] for name in ordering if isinstance(name, str) and name in properties}
        result["properties"] = ordered | properties
    return result


def _convert_json_node(node: Any) -> Any:
    return _convert_children(node, _convert_json_node) if isinstance(node, dict) else node


def _rename_keyword(name: str) -> str:
    return to_camel(name) if "_" in name else _RENAMED_KEYWORDS.get(name, name)


def _convert_openapi_node(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    renamed = {_rename_keyword(name): value for name, value in node.items()}
    result = _convert_children(renamed, _convert_openapi_node)
    for name in _INT64_KEYWORDS:
        if str(result.get(name)).isdecimal() and len(str(result[name])) < 19:
            result[name] = int(result[name])
    if isinstance(result.get("type"), str):
        result["type"] = result["type"].lower()
    if result.get("type") == "type_unspecified":
        del result["type"]
    if result.get("format") in _REPRESENTATION_FORMATS:
        del result["format"]
    if isinstance(result.get("$ref"), str):
        result["$ref"] = result["$ref"].replace("#/defs/", "#/$defs/", 1)
    # The members of `enum` are strings, whatever the type is.
    if result.get("type") in ("integer", "number", "boolean") and isinstance(result.get("enum"), list):
        result["enum"] = [parse_json(value, value) if isinstance(value, str) else value for value in result["enum"]]
    return _allow_null(result) if result.pop("nullable", False) else result


def _allow_null(node: JsonObject) -> JsonObject:
    if "$ref" in node:
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    if isinstance(node.get("type"), str) and node["type"] != "null":
        node["type"] = [node["type"], "null"]
    for keyword, null_member in (("enum", None), ("anyOf", {"type": "null"})):
        if isinstance(node.get(keyword), list) and null_member not in node[keyword]:
            node[keyword] = [*node[keyword], null_member]
    return node
