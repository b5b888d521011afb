"""Grammar rules for tool arguments that are not JSON: Qwen's XML parameters and Gemma's unquoted objects."""

import json
import re
from typing import Any

from trunkline.frontend.grammars.rule_builder import OPTIONAL_SPACE_JSON_STYLE, RuleBuilder, quote_string
from trunkline.frontend.grammars.schema_branches import (
    BranchReader,
    ObjectMembers,
    get_allowed_types,
    list_allowed_values,
)
from trunkline.frontend.grammars.string_terminals import format_pattern, list_string_constraints
from trunkline.frontend.parsers.formats import GEMMA_QUOTE
from trunkline.frontend.schema_types import get_list, get_property_types, get_schema_types, resolve_reference

_PYTHON_LITERALS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
_XML_VALUE_END = "\n</parameter>\n"
_NUMBER_TEXT = r"/\s*-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*(\n(?s:.*))?/"
# The texts that the XML parser may read as a value of each type, and not as a string. Their continuations are
# included, because the lexer is greedy: while a string can still match, no lexeme of another type ends.
_XML_VALUE_TEXTS = {
    "integer": _NUMBER_TEXT,
    "number": _NUMBER_TEXT,
    "boolean": r"/\s*([Tt]rue|[Ff]alse)\s*(\n(?s:.*))?/",
    "null": r"/\s*(null|None)\s*(\n(?s:.*))?/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


def _add_string_terminal(builder: RuleBuilder, constraints: list[str]) -> str:
    # A negated constraint alone would match invalid UTF-8.
    return (
        builder.add_terminal(" & ".join(["TEXT", *(f"({entry})" for entry in constraints)])) if constraints else "TEXT"
    )


def _list_value_constraints(branch: dict[str, Any], strings: list[str]) -> list[str]:
    return [f"({' | '.join(map(quote_string, strings))})", *list_string_constraints(branch)]


def _list_extra_members(builder: RuleBuilder, members: ObjectMembers, key_regex: str) -> list[tuple[str, Any]]:
    """Return the key terminal and the value schema of each kind of member that `members` does not name."""
    if members.max_extra_count == 0:
        return []
    constraints = [key_regex, *(f"~{quote_string(name)}" for name in members.properties)]
    patterns = {format_pattern(pattern): schema for pattern, schema in members.pattern_schemas.items()}
    entries = [([pattern], schema) for pattern, schema in patterns.items()]
    entries.append(([f"~{pattern}" for pattern in patterns], members.additional_schema))
    return [
        (_add_string_terminal(builder, constraints + key), schema) for key, schema in entries if schema is not False
    ]


def _format_repetition(expression: str, minimum: int, maximum: int | None) -> str:
    return "" if maximum == 0 else f"({expression}){{{minimum},{'' if maximum is None else maximum}}}"


def _format_list(item: str, minimum: int, maximum: int | None) -> str:
    """Return an expression for `minimum` to `maximum` comma-separated items. `maximum` is not zero."""
    items = f"{item} " + _format_repetition(f'"," {item}', max(0, minimum - 1), maximum and maximum - 1)
    return items if minimum else f"({items})?"


def _embed_references(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` with its own copy of each definition that it needs from `root`."""
    indices: dict[str, int] = {}
    targets = [schema]

    def rewrite_reference(match: re.Match[str]) -> str:
        if match[1] not in indices:
            indices[match[1]] = len(targets)
            targets.append(resolve_reference(root, json.loads(match[1])))
        return f'"$ref": "#/$defs/{indices[match[1]]}"'

    copies = [json.loads(_REFERENCE.sub(rewrite_reference, json.dumps(target))) for target in targets]
    return copies[0] | {"$defs": {str(index): copies[index] for index in indices.values()}}


class XmlArgumentsBuilder:
    def __init__(self, builder: RuleBuilder, reader: BranchReader) -> None:
        self._builder, self._reader, self._root = builder, reader, reader.root

    def build_rule(self) -> str:
        return self._builder.add_rule(
            " | ".join(map(self._format_parameters, self._reader.list_branches(self._root, "#")))
        )

    def _format_parameters(self, branch: dict[str, Any]) -> str:
        if list_allowed_values(branch):
            self._reader.reject_keyword("const" if "const" in branch else "enum", "#")
        members, parameters = self._reader.get_members(branch, "#"), []
        for name, schema in members.properties.items():
            if schema is not False:
                value = self._add_value_rule(schema, get_property_types(self._root, name), f"#/properties/{name}")
                suffix = "" if name in members.required_names else "?"
                opening = quote_string(f"<parameter={name}>\n")
                parameters.append(f"({opening} {value}){suffix}")
        extras = [
            self._builder.add_terminal(rf'"<parameter=" {key} ">\n"')
            + f" {self._add_value_rule(schema, get_property_types(self._root, None), '#/additionalProperties')}"
            for key, schema in _list_extra_members(self._builder, members, r"/[^>\n]+/")
        ]
        if extras:
            parameters.append(_format_repetition(" | ".join(extras), members.min_extra_count, members.max_extra_count))
        return " ".join(parameters) or '""'

    def _add_value_rule(self, schema: Any, parsed_types: set[str], pointer: str) -> str:
        """`parsed_types` are the types that the parser tries for this parameter."""
        builder, alternatives = self._builder, []
        for branch in self._reader.list_branches(schema, pointer):
            values = list_allowed_values(branch)
            types = (get_schema_types(branch, self._root) or {"string"}) & get_allowed_types(branch)
            strings = [value for value in values or () if isinstance(value, str)]
            if "string" in types and (values is None or strings):
                constraints = _list_value_constraints(branch, strings) if strings else list_string_constraints(branch)
                if self._reader.strict and not strings and branch.keys() - {"title", "description", "default"}:
                    # Otherwise a value that violates its own type's keywords would be accepted as a string.
                    other_types = sorted((parsed_types or {"array", "object"}) & _XML_VALUE_TEXTS.keys())
                    constraints += [f"~{_XML_VALUE_TEXTS[name]}" for name in other_types]
                if not constraints:
                    return builder.match_text_until(_XML_VALUE_END[1:])
                # The parser ends a value at the first closing tag, whether or not the constraints are met there.
                terminal = _add_string_terminal(builder, [*constraints, r"~/(?s:.*)<\/parameter>(?s:.*)/"])
                alternatives.append(builder.match_text_until(_XML_VALUE_END, terminal))
            if (other_types := sorted(types - {"string"})) and (values is None or len(values) > len(strings)):
                value_schema = _embed_references(branch | {"type": other_types}, self._root)
                # Templates render a scalar with Python's `str` or as JSON.
                literals = [
                    quote_string(str(literal))
                    for name in other_types
                    for literal in _PYTHON_LITERALS.get(name, ())
                    if values is None or any(value is literal for value in values)
                ]
                value_rule = " | ".join([builder.add_json_rule(value_schema, OPTIONAL_SPACE_JSON_STYLE), *literals])
                alternatives.append(f"({value_rule}) {quote_string(_XML_VALUE_END)}")
        return builder.add_rule(" | ".join(alternatives))


class GemmaArgumentsBuilder:
    """Rules are built from a queue, because a chain of references can be longer than Python's stack."""

    def __init__(self, builder: RuleBuilder, reader: BranchReader) -> None:
        self._builder, self._reader = builder, reader
        self._name_prefix = f"g{len(builder.rules)}_"
        self._rule_names: dict[str, str] = {}
        self._pending: list[tuple[str, Any, str]] = []

    def build_rule(self) -> str:
        start_rule = self._get_value_rule(self._reader.root, "#")
        for name, schema, pointer in self._pending:
            branches = self._reader.list_branches(schema, pointer)
            alternatives = [expression for branch in branches for expression in self._list_expressions(branch, pointer)]
            self._builder.define_rule(name, " | ".join(alternatives))
        return start_rule

    def _get_value_rule(self, schema: Any, pointer: str) -> str:
        if (key := json.dumps(schema)) not in self._rule_names:
            self._rule_names[key] = f"{self._name_prefix}{len(self._rule_names)}"
            self._pending.append((self._rule_names[key], schema, pointer))
        return self._rule_names[key]

    def _list_expressions(self, branch: dict[str, Any], pointer: str) -> list[str]:
        builder, types, expressions = self._builder, get_allowed_types(branch), []
        scalar_schema = {key: value for key, value in branch.items() if key.endswith(("imum", "multipleOf"))}
        constraints = list_string_constraints(branch)
        if (values := list_allowed_values(branch)) and any(isinstance(value, dict | list) for value in values):
            self._reader.reject_keyword("const" if "const" in branch else "enum", pointer)
        elif values:
            strings = [value for value in values if isinstance(value, str)]
            constraints = _list_value_constraints(branch, strings)
            scalar_schema["enum"] = [value for value in values if not isinstance(value, str)]
            types = (types - {"string", "array", "object"} if scalar_schema["enum"] else set()) | (
                {"string"} if strings else set()
            )
        if scalar_types := sorted(types - {"string", "array", "object"}):
            expressions.append(builder.add_json_rule(scalar_schema | {"type": scalar_types}))
        if "string" in types:
            text = builder.match_text_until(GEMMA_QUOTE, _add_string_terminal(builder, constraints))
            expressions.append(f"{builder.format_literal(GEMMA_QUOTE)} {text}")
        if "array" in types:
            expressions.append(f'"[" {self._format_items(branch, pointer)} "]"')
        if "object" in types:
            expressions.append(f'"{{" {self._format_members(branch, pointer)} "}}"')
        return expressions

    def _format_items(self, branch: dict[str, Any], pointer: str) -> str:
        is_draft_7_tuple = isinstance(branch.get("items"), list)
        prefix_keyword, rest_keyword = ("items", "additionalItems") if is_draft_7_tuple else ("prefixItems", "items")
        minimum, maximum = branch.get("minItems", 0), branch.get("maxItems")
        prefix_schemas = get_list(branch, prefix_keyword)[:maximum]
        rest_schema = branch.get(rest_keyword, not prefix_schemas or minimum > len(prefix_schemas))
        if rest_schema is False:
            maximum = len(prefix_schemas)
        if maximum is not None and minimum > maximum:
            self._reader.reject_keyword("minItems", pointer)
            minimum = maximum
        if maximum == 0:
            return ""
        item = self._get_value_rule(rest_schema or True, f"{pointer}/{rest_keyword}")
        if not (count := len(prefix_schemas)):
            return _format_list(item, minimum, maximum)
        prefix = ' "," '.join(
            self._get_value_rule(schema, f"{pointer}/{prefix_keyword}/{index}")
            for index, schema in enumerate(prefix_schemas)
        )
        return f"{prefix} " + _format_repetition(f'"," {item}', max(0, minimum - count), maximum and maximum - count)

    def _format_members(self, branch: dict[str, Any], pointer: str) -> str:
        builder, members = self._builder, self._reader.get_members(branch, pointer)
        # A comma precedes every present member except the first.
        first_rule, remainder_rule = '""', '""'
        if extras := [
            builder.add_terminal(f'{key} ":"') + f" {self._get_value_rule(schema, f'{pointer}/additionalProperties')}"
            for key, schema in _list_extra_members(builder, members, r'/[^\s:,"<{}\[\]]+/')
        ]:
            extra, bounds = builder.add_rule(" | ".join(extras)), (members.min_extra_count, members.max_extra_count)
            first_rule, remainder_rule = _format_list(extra, *bounds), _format_repetition(f'"," {extra}', *bounds)
        # The template renders members in sorted order.
        for name in sorted(members.properties, key=str.lower, reverse=True):
            if (schema := members.properties[name]) is False:
                continue
            value_rule = self._get_value_rule(schema, f"{pointer}/properties/{name}")
            member = f"{quote_string(name + ':')} {value_rule} {remainder_rule}"
            is_optional = name not in members.required_names
            first_rule, remainder_rule = (
                builder.add_rule(f"{comma} {member}" + f" | {skip_rule}" * is_optional)
                for comma, skip_rule in (("", first_rule), ('","', remainder_rule))
            )
        return first_rule
