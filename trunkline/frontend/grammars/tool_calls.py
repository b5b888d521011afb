"""Grammar rules for the tool calls of each model family, in every form that its documentation shows."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trunkline.frontend.grammars.markup_arguments import GemmaArgumentsBuilder, XmlArgumentsBuilder
from trunkline.frontend.grammars.rule_builder import (
    OPTIONAL_SPACE_JSON_STYLE,
    TEMPLATE_JSON_STYLE,
    RuleBuilder,
    quote_string,
)
from trunkline.frontend.grammars.schema_branches import BranchReader
from trunkline.frontend.grammars.schema_normalizer import name_tool_in_errors
from trunkline.frontend.parsers.formats import GEMMA, HARMONY, HERMES, LLAMA, QWEN_XML
from trunkline.frontend.parsers.response_parser import ResponseSyntax


class _CallSyntax(NamedTuple):
    """Lark expressions in which backticks enclose markup. NAME and ARGUMENTS stand for those of each tool."""

    start_marker: str
    """The marker that separates the text from the first tool call."""
    call: str
    separator: str = ""
    """The expression between two calls. It is empty if a turn has only one."""
    opening: str = ""
    closing: str = ""


_JSON_CALL = r'`{"name": "` NAME `", "arguments": ` ARGUMENTS'
_HARMONY_CHANNEL = '`<|channel|>` ("commentary" | "analysis")'
_HARMONY_MESSAGE = '" "? (`<|constrain|>`? "json")? `<|message|>`'
_GENERIC_SYNTAX = _CallSyntax("<tool_call>", rf'"\n" {_JSON_CALL} "}}\n" `</tool_call>`', r'"\n" `<tool_call>`')
_CALL_SYNTAXES = {
    "hermes": _CallSyntax(
        "<tool_call>",
        rf'"\n"? ({_JSON_CALL} "}}" | `{{"arguments": ` ARGUMENTS `, "name": "` NAME `"}}`) "\n"? `</tool_call>`',
        r'"\n"? `<tool_call>`',
    ),
    "llama": _CallSyntax(
        "",
        '(`{"name": "` | `{"type": "function", "name": "`) NAME `", "parameters": ` ARGUMENTS "}"',
        opening="`<|python_tag|>`?",
    ),
    "harmony": _CallSyntax(
        "",
        f'(" to=functions." NAME " "? {_HARMONY_CHANNEL} | {_HARMONY_CHANNEL} " to=functions." NAME) '
        f"{_HARMONY_MESSAGE} ARGUMENTS",
    ),
    "qwen xml": _CallSyntax(
        "<tool_call>",
        r'NAME ">\n" ARGUMENTS "</function>" "\n" `</tool_call>`',
        r'"\n" `<tool_call>` "\n<function="',
        opening=r'"\n<function="',
    ),
    "gemma": _CallSyntax("<|tool_call>", '"call:" NAME ARGUMENTS `<tool_call|>`', "`<|tool_call>`"),
    "mistral list": _CallSyntax(
        "[TOOL_CALLS]", f'{_JSON_CALL} (`, "id": "` /[A-Za-z0-9]{{9}}/ `"`)? "}}"', '"," " "?', '" "? "["', '"]"'
    ),
    "mistral": _CallSyntax("[TOOL_CALLS]", "NAME (`[CALL_ID]` /[A-Za-z0-9]{9}/)? `[ARGS]` ARGUMENTS", "`[TOOL_CALLS]`"),
}


class ToolCallRules(NamedTuple):
    calls: str
    """Matches one or more tool calls and nothing else."""
    text_or_calls: str


def build_arguments_rule(builder: RuleBuilder, syntax: ResponseSyntax, schema: dict[str, Any], *, strict: bool) -> str:
    if syntax.tool_call_format is GEMMA:
        return GemmaArgumentsBuilder(builder, BranchReader(schema, strict=strict)).build_rule()
    if syntax.tool_call_format is QWEN_XML:
        return XmlArgumentsBuilder(builder, BranchReader(schema, strict=strict)).build_rule()
    is_hermes = syntax.tool_call_format is HERMES
    return builder.add_json_rule(schema, TEMPLATE_JSON_STYLE if is_hermes else OPTIONAL_SPACE_JSON_STYLE)


def build_tool_call_rules(
    builder: RuleBuilder,
    syntax: ResponseSyntax,
    schemas: Mapping[str, dict[str, Any]],
    strict_tools: Collection[str],
    *,
    parallel: bool,
) -> ToolCallRules:
    """`schemas` maps each tool's name to its normalized parameter schema."""
    tool_call_format = syntax.tool_call_format
    # A model that has `<tool_call>` as a token was trained on its forms, even if its template renders no tool calls.
    is_generic = syntax.uses_generic_tool_calls and "<tool_call>" not in builder.marker_ids
    call_syntax = _GENERIC_SYNTAX if is_generic else _CALL_SYNTAXES[tool_call_format.name]
    call_template = builder.format_markup(call_syntax.call)
    alternatives = []
    for name, schema in schemas.items():
        with name_tool_in_errors(name):
            arguments = build_arguments_rule(builder, syntax, schema, strict=name in strict_tools)
        segments = (segment.replace("NAME", quote_string(name)) for segment in call_template.split("ARGUMENTS"))
        alternatives.append(arguments.join(segments))
    call = builder.add_rule(" | ".join(alternatives))
    separator, opening, closing = map(builder.format_markup, call_syntax[2:])
    call_list = builder.add_rule(f"{call} {f'({separator} {call})*' if separator and parallel else ''} {closing}")
    calls = builder.add_rule(f"{builder.format_literal(call_syntax.start_marker)} {opening} {call_list}")
    if tool_call_format is HARMONY:
        # A preamble is a commentary message for the user that precedes the tool call.
        preamble = f"{builder.match_text_until('<|end|>')} {builder.format_literal('<|start|>assistant')}"
        if syntax.is_prefilled:
            return ToolCallRules(
                f"{builder.format_literal('<|end|><|start|>assistant')} {calls}", f"TEXT | {preamble} {calls}"
            )
        calls = builder.add_rule(
            builder.format_markup('(`<|channel|>` "commentary" `<|message|>` ') + f"{preamble})? {calls}"
        )
        return ToolCallRules(calls, f"{format_harmony_final_header(builder)} TEXT | {calls}")
    if tool_call_format is LLAMA:
        return ToolCallRules(calls, rf"/[^{{](?s:.*)/ | {calls}")
    text_or_calls = f"TEXT | {builder.match_text_until(call_syntax.start_marker)} {opening} {call_list}"
    if tool_call_format is QWEN_XML:
        # The parser accepts a call without its opening marker, so that form must be constrained too.
        text_or_calls += f" | {builder.match_text_until('<function=')} {call_list}"
    return ToolCallRules(calls, text_or_calls)


def format_harmony_final_header(builder: RuleBuilder) -> str:
    return builder.format_markup('`<|channel|>` "final" (" "? `<|constrain|>` "json")? `<|message|>`')
