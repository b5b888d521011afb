"""Rewrites a JSON schema, as pydantic, zod, OpenAPI or Gemini write it, into the subset that llguidance enforces."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammars.string_terminals import FORMAT_REGEXES, MERGED_PATTERNS_KEY
from trunkline.frontend.schema_types import get_declared_types, get_list, resolve_reference

# Compiling a pattern takes superlinear time and cannot be interrupted.
MAX_PATTERN_CHARACTERS = 8192
_MAX_EXPANDED_CHARACTERS = 1 << 16
# The branches of a `oneOf` are compared in pairs.
_MAX_COMPARED_BRANCHES = 128
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS_BY_TYPE = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {*_BOUNDS, "multipleOf"},
    "array": {"items", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {"minProperties", "maxProperties", "propertyNames", "dependentRequired", "unevaluatedProperties"},
}
_COUNT_KEYWORDS = {f"{bound}{unit}" for bound in ("min", "max") for unit in ("Length", "Items", "Properties")}
_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_LIST_KEYWORDS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_CHILD_KEYWORDS = {"items", "additionalItems", "additionalProperties"}
_DEPENDENCY_KEYWORDS = {"dependencies", "dependentRequired", "dependentSchemas"}
_OPEN_KEYWORDS = {"propertyNames", "unevaluatedItems", "unevaluatedProperties", "then", "else"}
_UNSUPPORTED_KEYWORDS = {"uniqueItems", "contains", "minContains", "maxContains", "not", "if", "$dynamicRef"}
_UNSUPPORTED_KEYWORDS |= _DEPENDENCY_KEYWORDS | _OPEN_KEYWORDS | {"$recursiveRef"}
_COMPOSITION_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}
_TYPE_NAMES = {"string", "number", "integer", "boolean", "null", "array", "object"}
# llguidance cannot represent the limits of int64 or float64, which generators emit for machine types.
_MAX_BOUND = 9_200_000_000_000_000_000
# Escapes and character classes are matched first, so that the group captures only real lookarounds and backreferences.
_REGEX_ELEMENT = re.compile(r"(\(\?<?[=!]|\\[1-9bBk])|\\.|\[(?:\\.|[^\]\\])*+\]?", re.DOTALL)
# Whether these keywords compile depends on their values. Each group is probed apart from the rest of its schema.
_PROBED_KEYWORDS = (
    ("pattern",),
    ("patternProperties",),
    ("multipleOf",),
    _BOUNDS,
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
)


def _constrains_nothing(keyword: str, schema: dict[str, Any], types: set[str]) -> bool:
    value = schema[keyword]
    if value is None or keyword == MERGED_PATTERNS_KEY:
        return keyword != "const"
    if types and any(keyword in keywords and name not in types for name, keywords in _KEYWORDS_BY_TYPE.items()):
        return True
    if keyword in _DEPENDENCY_KEYWORDS:
        return isinstance(value, dict) and all(entry in ([], {}, True) for entry in value.values())
    if keyword in ("then", "else") and "if" not in schema:
        return True
    if keyword in _OPEN_KEYWORDS:
        return value in (True, {}) or (keyword == "propertyNames" and value == {"type": "string"})
    match keyword:
        case "format":
            return not isinstance(value, str) or value not in FORMAT_REGEXES
        case "uniqueItems":
            return not value or schema.get("maxItems") in (0, 1)
        case "if":
            return schema.get("then", True) in (True, {}) and schema.get("else", True) in (True, {})
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "minProperties":
            return value == 0
        case "not":
            return value is False
        case "required":
            return isinstance(value, bool)
    return False


@contextmanager
def name_tool_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(error.field, f"in the tool {name}, {error.detail}") from None


def _are_disjoint(left: Any, right: Any, root: Any, *, compares_properties: bool = True) -> bool:
    """Return whether types, enumerated values or a required property prove that no value matches both schemas."""
    schemas = [
        resolve_reference(root, schema.get("$ref")) or schema if isinstance(schema, dict) else schema
        for schema in (left, right)
    ]
    if not all(isinstance(schema, dict) and not schema.get("nullable") for schema in schemas):
        return False
    types = [{"number" if name == "integer" else name for name in get_declared_types(schema)} for schema in schemas]
    values = [[schema["const"]] if "const" in schema else get_list(schema, "enum") for schema in schemas]
    if (all(types) and not types[0] & types[1]) or (all(values) and not any(value in values[1] for value in values[0])):
        return True
    properties: list[Any] = [schema.get("properties") for schema in schemas]
    if not compares_properties or types != [{"object"}] * 2 or not all(isinstance(entry, dict) for entry in properties):
        return False
    return any(
        _are_disjoint(properties[0].get(name), properties[1].get(name), root, compares_properties=False)
        for name in get_list(schemas[0], "required")
        if isinstance(name, str)
    )


class SchemaNormalizer:
    """In a `strict` schema, a keyword that cannot be enforced is an error. Otherwise only that keyword is dropped."""

    def __init__(self, root: Any, field_path: str, rejected_probes: Collection[str] = (), *, strict: bool) -> None:
        self.probes: list[str] = []
        """Minimal schemas, in JSON, that isolate the keywords that the compiler may still reject."""
        self._root, self._field_path, self._rejected_probes, self._strict = root, field_path, rejected_probes, strict
        self._relocated_names: dict[str, str] = {}
        self._pending_references: list[str] = []

    def normalize_root(self) -> Any:
        result = self._normalize(self._root, "#")
        for reference in self._pending_references:
            target = self._normalize(resolve_reference(self._root, reference), reference)
            result.setdefault("$defs", {})[self._relocated_names[reference]] = target
        return result

    def _relocate_reference(self, reference: str) -> str:
        """Point `reference` at a copy in `$defs`, because normalization can move or skip any other target."""
        if not reference.startswith("#/") or re.fullmatch(r"#/(\$defs|definitions)/[^/]+", reference):
            return reference
        if reference not in self._relocated_names:
            self._relocated_names[reference] = f"trunkline-reference-{len(self._relocated_names)}"
            self._pending_references.append(reference)
        return f"#/$defs/{self._relocated_names[reference]}"

    def _normalize(self, schema: Any, pointer: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._reject(f"the schema at {pointer} is not an object.")
            return {}
        if schema.get("not") in ({}, True):
            return False
        types = {"number" if name == "integer" else name for name in get_declared_types(schema)} & _TYPE_NAMES
        result = {keyword: schema[keyword] for keyword in schema if not _constrains_nothing(keyword, schema, types)}
        self._translate_dialects(result)
        self._translate_object_keywords(result)
        for keyword in list(result):
            if not self._is_enforceable(keyword, result):
                self._drop_keyword(result, keyword, pointer)
        self._drop_rejected_keywords(result, pointer)
        for keyword, value in result.items():
            if keyword in _MAP_KEYWORDS:
                result[keyword] = {name: self._normalize(value[name], f"{pointer}/{keyword}/{name}") for name in value}
            elif keyword in _LIST_KEYWORDS or (keyword == "items" and isinstance(value, list)):
                result[keyword] = [
                    self._normalize(child, f"{pointer}/{keyword}/{index}") for index, child in enumerate(value)
                ]
            elif keyword == "$ref":
                result[keyword] = self._relocate_reference(value)
            elif keyword in _CHILD_KEYWORDS:
                result[keyword] = self._normalize(value, f"{pointer}/{keyword}")
        return result

    def _reject(self, message: str) -> None:
        if self._strict:
            raise InvalidRequestError(self._field_path, message)

    def _drop_keyword(self, schema: dict[str, Any], keyword: str, pointer: str) -> None:
        self._reject(f"the keyword {keyword} at {pointer} cannot be enforced.")
        del schema[keyword]
        if keyword == "patternProperties":
            # Otherwise the properties that the patterns allowed would become forbidden.
            schema["additionalProperties"] = True

    def _translate_dialects(self, schema: dict[str, Any]) -> None:
        types = get_declared_types(schema)
        if schema.get("nullable") is True:
            types |= {"null"} if types else set()
            for keyword, null_entry in (("enum", None), ("anyOf", {"type": "null"})):
                if get_list(schema, keyword):
                    schema[keyword] = [*schema[keyword], null_entry]
        if types:
            schema["type"] = sorted(types) if len(types) > 1 else min(types)
        for keyword in _COUNT_KEYWORDS & schema.keys():
            # Protocol Buffers serialize int64 as a string.
            if (isinstance(schema[keyword], str) and re.fullmatch(r"[0-9]{1,18}", schema[keyword])) or (
                isinstance(schema[keyword], float) and schema[keyword].is_integer()
            ):
                schema[keyword] = int(schema[keyword])
        for keyword in _BOUNDS:
            sign, bound = -1 if keyword.endswith("inimum") else 1, schema.get(keyword)
            if isinstance(bound, int | float) and sign * bound > _MAX_BOUND:
                schema[keyword] = sign * _MAX_BOUND
                if "integer" not in types:
                    del schema[keyword]
        if "oneOf" in schema and "anyOf" not in schema and (not self._strict or self._has_disjoint_branches(schema)):
            schema["anyOf"] = schema.pop("oneOf")
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = _REGEX_ELEMENT.sub(lambda match: r"[\s\S]" if match[0] == "[^]" else match[0], pattern)

    def _has_disjoint_branches(self, schema: dict[str, Any]) -> bool:
        branches = get_list(schema, "oneOf")
        return "discriminator" in schema or (
            len(branches) <= _MAX_COMPARED_BRANCHES
            and all(_are_disjoint(left, right, self._root) for left, right in combinations(branches, 2))
        )

    def _translate_object_keywords(self, schema: dict[str, Any]) -> None:
        if isinstance(properties := schema.get("properties"), dict):
            order = [name for name in get_list(schema, "propertyOrdering") if isinstance(name, str)]
            schema["properties"] = {name: properties[name] for name in order if name in properties} | properties
        if _COMPOSITION_KEYWORDS & schema.keys():
            return
        if "unevaluatedProperties" in schema:
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
        key_schema, value_schema = schema.get("propertyNames"), schema.get("additionalProperties", {})
        if not isinstance(key_schema, dict) or properties or "patternProperties" in schema:
            return
        key_schema = resolve_reference(self._root, key_schema.get("$ref")) or key_schema
        key_entries = key_schema.items() if isinstance(key_schema, dict) else ()
        match [entry for entry in key_entries if entry[0] not in ("type", "title", "description")]:
            case [("enum", list(names))]:
                schema["properties"] = dict.fromkeys(map(str, names), value_schema)
            case [("pattern", str(pattern))]:
                schema["patternProperties"] = {pattern: value_schema}
            case _:
                return
        # The value schema is repeated for each name, so nested maps would grow exponentially.
        value_text, name_count = json.dumps(value_schema), len(schema.get("properties") or ())
        if name_count > 1 and (
            '"propertyNames"' in value_text or name_count * len(value_text) > _MAX_EXPANDED_CHARACTERS
        ):
            del schema["properties"]
            return
        schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _is_enforceable(self, keyword: str, schema: dict[str, Any]) -> bool:
        value = schema[keyword]
        if keyword in _MAP_KEYWORDS:
            return isinstance(value, dict) and (keyword != "patternProperties" or all(map(_is_regular, value)))
        if keyword in _LIST_KEYWORDS or keyword in ("enum", "required"):
            return isinstance(value, list)
        if keyword in _COUNT_KEYWORDS and (type(value) is not int or value < 0):
            return False
        if keyword in ("minProperties", "maxProperties") and isinstance(schema.get("properties"), dict):
            return all(name in get_list(schema, "required") for name in schema["properties"])
        match keyword:
            case "pattern":
                return _is_regular(value)
            case "type":
                return bool(types := get_declared_types(schema)) and types <= _TYPE_NAMES
            case "$ref":
                # A reference to an `$id` or `$anchor` is left to the compiler.
                is_pointer = not isinstance(value, str) or value.startswith("#/")
                return not is_pointer or isinstance(resolve_reference(self._root, value), dict | bool)
        return keyword not in _UNSUPPORTED_KEYWORDS

    def _drop_rejected_keywords(self, schema: dict[str, Any], pointer: str) -> None:
        for group in _PROBED_KEYWORDS:
            if keywords := {keyword: schema[keyword] for keyword in group if keyword in schema}:
                if "patternProperties" in keywords:
                    keywords["patternProperties"] = dict.fromkeys(keywords["patternProperties"], True)
                probe = json.dumps(keywords | ({"type": schema["type"]} if "type" in schema else {}))
                self.probes.append(probe)
                for keyword in keywords if probe in self._rejected_probes else ():
                    self._drop_keyword(schema, keyword, pointer)


def _is_regular(pattern: Any) -> bool:
    """Return whether `pattern` is short enough, and has no lookaround, word boundary or backreference."""
    return (
        isinstance(pattern, str) and len(pattern) <= MAX_PATTERN_CHARACTERS and not any(_REGEX_ELEMENT.findall(pattern))
    )
