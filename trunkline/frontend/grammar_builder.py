"""Builds the llguidance grammar that constrains a response: reasoning, then tool calls or structured output."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from trunkline.errors import InvalidRequestError
from trunkline.frontend.chat.conversation import check_json
from trunkline.frontend.grammars.rule_builder import (
    PREFILLED_JSON_STYLE,
    TEMPLATE_JSON_STYLE,
    RuleBuilder,
    format_regex,
    quote_string,
)
from trunkline.frontend.grammars.schema_normalizer import MAX_PATTERN_CHARACTERS, SchemaNormalizer, name_tool_in_errors
from trunkline.frontend.grammars.tool_calls import build_tool_call_rules, format_harmony_final_header
from trunkline.frontend.parsers.formats import HARMONY
from trunkline.frontend.parsers.response_parser import ResponseSyntax
from trunkline.protocol.grammar import attach_prefill

_MAX_PROBES = 256
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex", "choice"]
    value: Any
    field_path: str
    strict: bool = True
    """If it is false, a keyword of a JSON schema that cannot be enforced is dropped and is not an error."""

    def __post_init__(self) -> None:
        check_json(self.value, self.field_path)


@dataclass(frozen=True)
class ToolChoiceParams:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Collection[str] | None = None
    """If it is not `None`, only these tools may be called."""
    parallel: bool = True


@dataclass(frozen=True)
class GrammarSpec:
    """The constraints on one response. `compile_grammar_spec` loosens them where a non-strict schema requires it."""

    syntax: ResponseSyntax | None
    marker_ids: Mapping[str, int]
    """The ids of the markers that are single tokens."""
    output_format: OutputFormat | None
    tool_choice: ToolChoiceParams = ToolChoiceParams("none")
    strict_tools: Collection[str] = ()
    prefill: str = ""
    """The start of the response, which is already in the prompt."""
    rejected_probes: Collection[str] = ()
    unconstrained_tools: Collection[str] = ()
    probes: list[str] = field(default_factory=list, init=False)
    """The probes of all schemas, which reading `text` collects."""

    @property
    def field_path(self) -> str:
        return self.output_format.field_path if self.output_format else "tools"

    @cached_property
    def text(self) -> str:
        """The grammar in Lark syntax."""
        builder, syntax = RuleBuilder(self.marker_ids, self.field_path), self.syntax
        start = builder.add_rule(self._build_body(builder))
        if syntax and (reasoning_format := syntax.reasoning_format):
            is_harmony = syntax.tool_call_format is HARMONY
            suffix = builder.format_literal("<|start|>assistant") if is_harmony else "SPACE?"
            reasoning = f"{builder.match_text_until(reasoning_format.end_marker)} {suffix}"
            opening = builder.format_literal(reasoning_format.start_marker)
            start = f"{reasoning} {start}" if syntax.starts_in_reasoning else f"({opening} {reasoning})? {start}"
        grammar = "\n".join([f"start: {start}", *builder.rules])
        return attach_prefill(grammar, self._constrained_prefill)

    @property
    def _constrained_prefill(self) -> str:
        """The prefill, if it is the start of the structured output."""
        if self.output_format is None or self.tool_choice.mode == "required":
            return ""
        return self.prefill.lstrip() if self.output_format.kind == "json" else self.prefill

    def _normalize_schema(self, schema: Any, field_path: str, *, strict: bool) -> Any:
        normalizer = SchemaNormalizer(schema, field_path, self.rejected_probes, strict=strict)
        normalized = normalizer.normalize_root()
        self.probes.extend(normalizer.probes)
        return normalized

    def _get_tool_schema(self, function: dict[str, Any]) -> dict[str, Any]:
        name, schema = function["name"], function["parameters"]
        if name in self.unconstrained_tools:
            return _ANY_OBJECT
        strict = name in self.strict_tools
        with name_tool_in_errors(name):
            schema = self._normalize_schema(schema, "tools", strict=strict)
            if schema is False and strict:
                raise InvalidRequestError("tools", "the keyword not at # allows no arguments.")
        schema = schema if isinstance(schema, dict) else {}
        # If additional properties are allowed, a small model generates new keys indefinitely.
        is_closed = not strict and "properties" in schema and not {"$ref", "allOf", "anyOf", "oneOf"} & schema.keys()
        return ({"additionalProperties": False} if is_closed else {}) | schema | _ANY_OBJECT

    def _build_output_rule(self, builder: RuleBuilder, output_format: OutputFormat) -> str:
        value = output_format.value
        if output_format.kind == "json":
            # The client chooses the whitespace of a prefill.
            style = PREFILLED_JSON_STYLE if self._constrained_prefill else TEMPLATE_JSON_STYLE
            schema = self._normalize_schema(value, self.field_path, strict=output_format.strict)
            return builder.add_json_rule(schema, style)
        if output_format.kind == "choice":
            return builder.add_terminal(" | ".join(map(quote_string, value)))
        if len(value) > MAX_PATTERN_CHARACTERS:
            raise InvalidRequestError(
                self.field_path, f"has {len(value)} characters, but at most {MAX_PATTERN_CHARACTERS} are allowed."
            )
        return builder.add_rule(format_regex(value)) if value else '""'

    def _build_body(self, builder: RuleBuilder) -> str:
        syntax, tool_choice = self.syntax, self.tool_choice
        output_rule = self._build_output_rule(builder, self.output_format) if self.output_format else "TEXT"
        if syntax and syntax.tool_call_format is HARMONY and not syntax.is_prefilled:
            output_rule = f"{format_harmony_final_header(builder)} {output_rule}"
        if not syntax or not syntax.tools or self._constrained_prefill:
            return output_rule
        schemas = {tool["function"]["name"]: self._get_tool_schema(tool["function"]) for tool in syntax.tools}
        rules = build_tool_call_rules(builder, syntax, schemas, self.strict_tools, parallel=tool_choice.parallel)
        if tool_choice.mode == "required":
            return rules.calls
        return f"{output_rule} | {rules.calls}" if self.output_format else rules.text_or_calls


def build_grammar(
    syntax: ResponseSyntax | None, marker_ids: Mapping[str, int], output_format: OutputFormat | None
) -> GrammarSpec:
    return GrammarSpec(syntax, marker_ids, output_format)


async def compile_grammar_spec(spec: GrammarSpec, compile_text: Callable[[str], Awaitable[str]]) -> str:
    """Return a grammar that compiles. `compile_text` returns the compiler's error message, or an empty string.

    If the compiler rejects the grammar, the keywords that it rejects in isolation are dropped from non-strict schemas.
    A non-strict tool that still fails accepts any object. Grammars are compiled one at a time.
    """

    async def compile_spec(candidate: GrammarSpec) -> str:
        return await compile_text(await asyncio.to_thread(lambda: candidate.text))

    if error := await compile_spec(spec):
        probes = list(dict.fromkeys(spec.probes))[:_MAX_PROBES]
        if rejected_probes := {probe for probe in probes if await compile_text(f"start: %json {probe}")}:
            spec = replace(spec, rejected_probes=rejected_probes)
            error = await compile_spec(spec)
    if error and (syntax := spec.syntax):
        tools = {tool["function"]["name"]: tool for tool in syntax.tools}
        if failed_names := {
            name
            for name, tool in tools.items()
            if name not in spec.strict_tools
            and await compile_spec(replace(spec, syntax=replace(syntax, tools=[tool]), output_format=None))
        }:
            spec = replace(spec, unconstrained_tools=failed_names)
            error = await compile_spec(spec)
    if error:
        raise InvalidRequestError(spec.field_path, f"cannot be enforced: {error.strip()}")
    return spec.text
