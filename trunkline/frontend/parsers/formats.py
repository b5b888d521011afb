"""The tool call and reasoning formats of the model families. They are detected from the chat template."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    detection_pattern: str
    """A regex that matches only this format's rendering of a call to the tool `probe`."""
    start_pattern: str
    """A regex that matches the start of the tool calls in a response."""
    delimiters: tuple[str, str, str]
    """The literals before the first tool name, between a name and its arguments, and after the arguments."""
    markers: tuple[str, ...] = ()
    """Markup strings that may be single tokens."""
    header_pattern: str | None = None
    """A regex that captures the `name` before the arguments. If it is `None`, one JSON object contains both."""
    requires_short_ids: bool = False
    """The template requires tool call ids of nine alphanumeric characters."""


@dataclass(frozen=True)
class ReasoningFormat:
    detection_marker: str
    """A substring of the source of every template that uses this format."""
    start_marker: str
    end_marker: str
    message_field: str = "reasoning_content"


GEMMA_QUOTE = '<|"|>'

HERMES = ToolCallFormat(
    "hermes",
    detection_pattern=r'<tool_call>\s*\{"name": "probe"',
    start_pattern=r"\s*<tool_call>",
    delimiters=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA = ToolCallFormat(
    "llama",
    detection_pattern=r'\{"name": "probe", "parameters": \{"a"',
    start_pattern=r"\A\s*(?:<\|python_tag\|>\s*)?\{",
    delimiters=('{"name": "', '", "parameters": ', "}"),
    markers=("<|python_tag|>",),
)
HARMONY = ToolCallFormat(
    "harmony",
    detection_pattern=r"to=functions\.probe",
    start_pattern=r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.",
    delimiters=(" to=functions.", "<|channel|>commentary json<|message|>", ""),
    markers=("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"),
    header_pattern=r"\A(?P<name>[^\s<]+)",
)
QWEN_XML = ToolCallFormat(
    "qwen xml",
    detection_pattern=r"<tool_call>\s*<function=probe>",
    start_pattern=r"\s*<tool_call>\s*<function=",
    delimiters=("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
    markers=("<tool_call>", "</tool_call>"),
)
GEMMA = ToolCallFormat(
    "gemma",
    detection_pattern=r"<\|tool_call>call:probe\{",
    start_pattern=r"<\|tool_call>call:",
    delimiters=("<|tool_call>call:", "", "<tool_call|>"),
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
)
TOOL_CALL_FORMATS = (
    HERMES,
    LLAMA,
    HARMONY,
    QWEN_XML,
    GEMMA,
    ToolCallFormat(
        "mistral list",
        detection_pattern=r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
        start_pattern=r"\[TOOL_CALLS\]",
        delimiters=('[TOOL_CALLS][{"name": "', '", "arguments": ', "}"),
        markers=("[TOOL_CALLS]",),
        requires_short_ids=True,
    ),
    ToolCallFormat(
        "mistral",
        detection_pattern=r"\[TOOL_CALLS\]probe\[",
        start_pattern=r"\[TOOL_CALLS\]",
        delimiters=("[TOOL_CALLS]", "[ARGS]", ""),
        markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        header_pattern=r"(?P<name>[^\s\[\]]+)(?:\[CALL_ID\](?P<id>\w*))?(?:\[ARGS\])?\s*\Z",
        requires_short_ids=True,
    ),
)

THINK = ReasoningFormat("</think>", "<think>", "</think>")
ANALYSIS = ReasoningFormat("<|channel|>", "<|channel|>analysis<|message|>", "<|end|>", "thinking")
REASONING_FORMATS = (
    ANALYSIS,
    ReasoningFormat("<|channel>", "<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[THINK]", "[/THINK]"),
    THINK,
)
