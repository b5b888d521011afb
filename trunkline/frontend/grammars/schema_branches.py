"""Flattens a normalized schema's references, intersections and unions into branches that have none."""

from typing import Any, NamedTuple

from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammars.string_terminals import MERGED_PATTERNS_KEY
from trunkline.frontend.schema_types import (
    JSON_TYPES,
    get_declared_types,
    get_list,
    iter_applied_schemas,
    resolve_reference,
)

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
# Two different values of one of these keywords have no intersection that the same keyword can express.
_UNMERGEABLE_KEYWORDS = {"format", "multipleOf", "const", "anyOf", "oneOf", "patternProperties"}
_UNMERGEABLE_KEYWORDS |= {"items", "prefixItems", "additionalItems", "additionalProperties"}


class ObjectMembers(NamedTuple):
    properties: dict[str, Any]
    required_names: set[str]
    pattern_schemas: dict[str, Any]
    additional_schema: Any
    min_extra_count: int
    """The bounds on the number of members that are not in `properties`."""
    max_extra_count: int | None


def get_allowed_types(branch: dict[str, Any]) -> set[str]:
    types = get_declared_types(branch) if "type" in branch else set(ALL_TYPES)
    return types | {"integer"} if "number" in types else types


def list_allowed_values(branch: dict[str, Any]) -> list[Any] | None:
    """Return the values that `const`, `enum` and `type` all allow, or `None` if `branch` does not enumerate them."""
    if not branch.keys() & {"const", "enum"}:
        return None
    values, types = [branch["const"]] if "const" in branch else branch["enum"], get_allowed_types(branch)
    return [
        value
        for value in values
        if JSON_TYPES[type(value)] & types and ("const" not in branch or value in branch.get("enum", values))
    ]


class BranchReader:
    """A constraint that branches cannot express is an error in a `strict` schema. Otherwise it is dropped."""

    def __init__(self, root: dict[str, Any], *, strict: bool) -> None:
        self.root, self.strict = root, strict

    def reject_keyword(self, keyword: str, pointer: str) -> None:
        if self.strict:
            detail = f"the keyword {keyword} at {pointer} cannot be enforced in this model's tool call format."
            raise InvalidRequestError("tools", detail)

    def list_branches(self, schema: Any, pointer: str) -> list[dict[str, Any]]:
        """Return the alternatives of `schema`, each merged with its references and `allOf` entries."""
        branches: list[dict[str, Any]] = []
        pending: list[tuple[Any, dict[str, Any]]] = [(schema, {})]
        visited_ids, empty_keyword = set(), "not"
        for node, inherited in pending:
            if node is False or id(node) in visited_ids:
                continue
            visited_ids.add(id(node))
            merged = inherited
            for part in iter_applied_schemas(node, self.root, ("allOf",)):
                merged = self._merge_schemas(merged, part, pointer)
            merged = dict(merged)
            if "oneOf" in merged:
                # The normalizer has rewritten each `oneOf` whose branches it can prove to be disjoint.
                self.reject_keyword("oneOf", pointer)
            alternatives = [*merged.pop("anyOf", ()), *merged.pop("oneOf", ())]
            pending += [(alternative, merged) for alternative in alternatives]
            if not get_allowed_types(merged):
                empty_keyword = "type"
            elif list_allowed_values(merged) == []:
                empty_keyword = "const" if "const" in merged else "enum"
            elif not alternatives:
                branches.append(merged)
        if not branches:
            self.reject_keyword(empty_keyword, pointer)
        return branches or [{}]

    def _merge_schemas(self, left: dict[str, Any], right: dict[str, Any], pointer: str) -> dict[str, Any]:
        if "$ref" in right and resolve_reference(self.root, right["$ref"]) in (None, False):
            self.reject_keyword("$ref", pointer)
        if False in get_list(right, "allOf"):
            self.reject_keyword("allOf", pointer)
        for first, second in ((left, right), (right, left)):
            # These keywords apply to what their own schema does not list, so merging would narrow their scope.
            if first.get("additionalProperties", True) not in (True, {}) and any(
                second.get(keyword, {}).keys() - first.get(keyword, {}).keys()
                for keyword in ("properties", "patternProperties")
            ):
                self.reject_keyword("additionalProperties", pointer)
            if "items" in first and "prefixItems" in second and "prefixItems" not in first:
                self.reject_keyword("items", pointer)
        merged = left | {keyword: value for keyword, value in right.items() if keyword not in ("$ref", "allOf")}
        for keyword in sorted(left.keys() & right.keys()):
            first_value, second_value = left[keyword], right[keyword]
            if first_value == second_value:
                continue
            if keyword == "properties":
                merged[keyword] = first_value | {
                    name: child if first_value.get(name, child) == child else {"allOf": [first_value[name], child]}
                    for name, child in second_value.items()
                }
            elif keyword == "required":
                merged[keyword] = first_value + second_value
            elif keyword == "pattern":
                merged[MERGED_PATTERNS_KEY] = [*left.get(MERGED_PATTERNS_KEY, ()), first_value]
            elif keyword == "type":
                merged[keyword] = sorted(get_allowed_types(left) & get_allowed_types(right))
            elif keyword == "enum":
                merged[keyword] = [value for value in first_value if value in second_value]
            elif keyword.startswith(("min", "max", "exclusiveM")):
                if all(isinstance(value, int | float) for value in (first_value, second_value)):
                    merged[keyword] = (min if "max" in keyword.lower() else max)(first_value, second_value)
            elif keyword in _UNMERGEABLE_KEYWORDS:
                self.reject_keyword(keyword, pointer)
        return merged

    def get_members(self, branch: dict[str, Any], pointer: str) -> ObjectMembers:
        declared, pattern_schemas = branch.get("properties", {}), branch.get("patternProperties", {})
        required_names = [name for name in get_list(branch, "required") if isinstance(name, str)]
        additional_schema = branch.get("additionalProperties", True)
        properties = declared | {name: additional_schema for name in required_names if name not in declared}
        if properties and pattern_schemas:
            # A pattern also constrains each named property that it matches.
            self.reject_keyword("patternProperties", pointer)
        if any(properties[name] is False for name in required_names):
            self.reject_keyword("required", pointer)
        properties = {name: child for name, child in properties.items() if child is not False or name in declared}
        minimum = max(0, branch.get("minProperties", 0) - len(set(required_names)))
        maximum = branch["maxProperties"] - len(properties) if "maxProperties" in branch else None
        # If undeclared properties are allowed by default, a small model generates new keys indefinitely.
        if declared and not minimum and "additionalProperties" not in branch:
            additional_schema = False
        if minimum and additional_schema is False and not any(child is not False for child in pattern_schemas.values()):
            self.reject_keyword("minProperties", pointer)
        if maximum is not None and maximum < minimum:
            self.reject_keyword("maxProperties", pointer)
            maximum = None
        return ObjectMembers(properties, set(required_names), pattern_schemas, additional_schema, minimum, maximum)
