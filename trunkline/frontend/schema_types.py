"""Reads the types and properties that a JSON schema declares, through references and unions."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

JSON_TYPES: dict[type, set[str]] = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    type(None): {"null"},
}


def resolve_reference(root: Any, reference: Any) -> Any:
    """Return the target of a local JSON pointer, or `None` if it has none."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for segment in unquote(reference).split("/")[1:]:
        children = {str(index): item for index, item in enumerate(root)} if isinstance(root, list) else root
        root = children.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return root


def get_list(schema: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def get_declared_types(schema: dict[str, Any]) -> set[str]:
    return {name.lower() for name in get_list(schema, "type") or [schema.get("type")] if isinstance(name, str)}


def iter_applied_schemas(
    schema: Any, root: Any, keywords: tuple[str, ...] = ("allOf", "anyOf", "oneOf")
) -> Iterator[dict[str, Any]]:
    """Yield `schema`, and every schema that applies to the same value through `$ref` or one of `keywords`."""
    pending, visited_ids = [schema], set()
    for node in pending:
        if isinstance(node, dict) and id(node) not in visited_ids:
            visited_ids.add(id(node))
            pending += [branch for keyword in keywords for branch in get_list(node, keyword)]
            pending.append(resolve_reference(root, node.get("$ref")))
            yield node


def get_schema_types(schema: Any, root: Any) -> set[str]:
    """Return the JSON types that `schema` mentions. The set is empty if it declares none."""
    types: set[str] = set()
    for node in iter_applied_schemas(schema, root):
        values = [node["const"]] if "const" in node else get_list(node, "enum")
        types |= get_declared_types(node) or {name for value in values for name in JSON_TYPES[type(value)]}
        types |= {"null"} if node.get("nullable") is True else set()
        if "type" not in node:
            types |= {name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in node}
    return types


def get_property_types(schema: Any, name: str | None) -> set[str]:
    """Return the types that the root `schema` mentions for the property `name`, or for an undeclared one if `None`."""
    declared, undeclared = [], []
    for node in iter_applied_schemas(schema, schema):
        properties, patterns = node.get("properties"), node.get("patternProperties")
        declared += [properties[name]] if isinstance(properties, dict) and name in properties else []
        undeclared += [node.get("additionalProperties"), *(patterns.values() if isinstance(patterns, dict) else ())]
    return get_schema_types({"anyOf": declared or undeclared}, schema)
