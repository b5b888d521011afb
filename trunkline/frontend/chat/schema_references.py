"""Replaces the local references of a JSON schema with their targets."""

from typing import Any
from urllib.parse import unquote

from trunkline.frontend.chat.conversation import serialize_json

_DEFINITION_KEYWORDS = ("$defs", "definitions", "defs")
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas"}
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"}
_SUBSCHEMA_KEYWORDS |= {"additionalProperties", "unevaluatedProperties", "anyOf", "oneOf", "allOf", "not"}
_SUBSCHEMA_KEYWORDS |= {"if", "then", "else"}
# Nested references can expand exponentially, so the inlined text is limited to a multiple of the schema's size.
_MAX_EXPANSION_FACTOR = 8
_MAX_INLINE_DEPTH = 32


def merge_schemas(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any] | None:
    """Return one schema with the keywords of both, or `None` if they set a constraint to different values."""
    conflicts = {keyword for keyword in base.keys() & overrides.keys() if base[keyword] != overrides[keyword]}
    if conflicts - {"title", "description"}:
        return None
    return base | overrides | {keyword: f"{overrides[keyword]} {base[keyword]}" for keyword in conflicts}


class _ReferenceInliner:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._remaining_length = _MAX_EXPANSION_FACTOR * len(serialize_json(root))
        self.has_remaining_references = False

    def _resolve_reference(self, reference: str) -> Any:
        target: Any = self._root if reference.startswith("#/") else None
        for segment in unquote(reference).split("/")[1:]:
            key = segment.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return target

    def inline(self, schema: Any, active_references: tuple[str, ...] = (), depth: int = 0) -> Any:
        def inline_child(child: Any) -> Any:
            return self.inline(child, active_references, depth + 1)

        if isinstance(schema, list):
            return list(map(inline_child, schema))
        if not isinstance(schema, dict):
            return schema
        result = dict(schema)
        for keyword, value in schema.items():
            if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                result[keyword] = {name: inline_child(child) for name, child in value.items()}
            elif keyword in _SUBSCHEMA_KEYWORDS:
                result[keyword] = inline_child(value)
        if not isinstance(reference := result.get("$ref"), str):
            return result
        can_inline = reference not in active_references and depth < _MAX_INLINE_DEPTH and self._remaining_length > 0
        if not can_inline or not isinstance(target := self._resolve_reference(reference), dict):
            self.has_remaining_references = True
            return result
        self._remaining_length -= len(serialize_json(target))
        del result["$ref"]
        target = self.inline(target, (*active_references, reference), depth + 1)
        merged = merge_schemas(target, result)
        return {"allOf": [target, result]} if merged is None else merged


def inline_references(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline each `$ref`. The definitions are kept if one remains because it is recursive, unknown or too large."""
    inliner = _ReferenceInliner(schema)
    definitions = {keyword: schema[keyword] for keyword in _DEFINITION_KEYWORDS if keyword in schema}
    inlined = inliner.inline({keyword: value for keyword, value in schema.items() if keyword not in definitions})
    return inlined | definitions if inliner.has_remaining_references else inlined
