"""Converts one sequence's engine outputs to text, for both streaming and non-streaming responses."""

import codecs
import re
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

from trunkline.frontend.parsers.json_tool_calls import ResponsePart
from trunkline.frontend.parsers.response_parser import ResponseSyntax, StreamingResponseParser
from trunkline.frontend.parsers.stop_strings import StopStringFilter
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.outputs import EngineOutput, FinishReason, Logprobs
from trunkline.protocol.request import SamplingParams

# Every marker of a reasoning format starts with one of these characters.
_MARKER_START = re.compile(rb"[<\[]")


@dataclass(slots=True)
class Completion:
    """A complete response, or one streaming delta of it."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    parts: list[ResponsePart] = field(default_factory=list)
    """The text and, for a chat response, the reasoning and tool calls, in generation order."""
    stop_string: str | None = None

    @classmethod
    def merge_deltas(cls, deltas: list["Completion"]) -> "Completion":
        if len(deltas) == 1 and len(deltas[0].parts) <= 1:
            return deltas[0]
        parts: list[ResponsePart] = []
        for kind, group in groupby((part for delta in deltas for part in delta.parts), attrgetter("kind")):
            group_parts = list(group)
            parts += group_parts if kind == "call" else [ResponsePart(kind, "".join(part.text for part in group_parts))]
        return cls(
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            logprobs=[entry for delta in deltas for entry in delta.logprobs],
            finish_reason=deltas[-1].finish_reason,
            parts=parts,
            stop_string=deltas[-1].stop_string,
        )

    @property
    def is_plain_text(self) -> bool:
        """Whether `text` is all that this delta has to report, apart from its token ids."""
        return len(self.parts) == 1 and bool(self.text) and not self.finish_reason and not self.logprobs

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def tool_calls(self) -> list[tuple[ResponsePart, str]]:
        """Each tool call of a complete response, paired with its unparsed arguments."""
        pairs = pairwise([*self.parts, ResponsePart("text")])
        return [
            (part, next_part.text if next_part.kind == "arguments" else "")
            for part, next_part in pairs
            if part.kind == "call"
        ]


class IncrementalDetokenizer:
    def __init__(
        self,
        tokenizer: TokenizerWrapper,
        params: SamplingParams,
        syntax: ResponseSyntax | None = None,
        *,
        continues_prompt: bool,
    ) -> None:
        self.reasoning_tokens = 0
        self._has_tool_calls = False
        self._tokenizer = tokenizer
        self._parser = StreamingResponseParser(syntax) if syntax and not syntax.is_plain else None
        self._skipped_tokens = tokenizer.special_tokens if params.skip_special_tokens else frozenset()
        if syntax and self._parser:
            self._skipped_tokens -= set(tokenizer.get_marker_ids(syntax.markers).values())
        self._incomplete_character = b""
        stop_strings = params.stop_strings
        self._stop_filter = StopStringFilter(stop_strings) if stop_strings else None
        self._strip_leading_space = tokenizer.adds_leading_space and not continues_prompt
        self._has_reasoning = bool(syntax and syntax.reasoning_format)
        self._may_be_in_marker = self._has_reasoning
        self._token_count, self._min_tokens = 0, params.min_tokens
        self._has_logprobs = params.logprobs is not None

    def decode_outputs(self, outputs: list[EngineOutput]) -> Completion:
        """Return the merged deltas of consecutive `outputs`, up to the first that finishes the response."""
        deltas: list[Completion] = []
        start = 0
        end = len(outputs) - (outputs[-1].finish_reason is not None)
        while start < len(outputs) and not (deltas and deltas[-1].finish_reason):
            delta = self._decode_run(outputs[start:end]) if end - start > 1 else None
            deltas.append(delta or self.decode_output(outputs[start]))
            start = end if delta else start + 1
        return Completion.merge_deltas(deltas)

    def decode_output(self, output: EngineOutput) -> Completion:
        """Return the delta for `output`.

        If the delta has a finish reason and `output` has none, a stop string matched, and the caller must cancel the
        sequence.
        """
        token, finish_reason = output.token, output.finish_reason
        token_bytes = b""
        if token is not None and token not in self._skipped_tokens and finish_reason != "stop":
            token_bytes = self._tokenizer.get_token_bytes(token)
        logprobs = [output.logprobs] if output.logprobs else []
        return self._decode_bytes(token_bytes, [] if token is None else [token], logprobs, finish_reason)

    def _decode_run(self, outputs: list[EngineOutput]) -> Completion | None:
        """Decode unfinished `outputs` at once. Return `None` if a token count could depend on their boundaries."""
        if self._stop_filter or self._may_be_in_marker:
            return None
        tokens: list[Any] = [output.token for output in outputs]
        get_token_bytes, skipped_tokens = self._tokenizer.get_token_bytes, self._skipped_tokens
        data = b"".join([get_token_bytes(token) for token in tokens if token not in skipped_tokens])
        if self._has_reasoning and _MARKER_START.search(data):
            return None
        logprobs = [output.logprobs for output in outputs if output.logprobs] if self._has_logprobs else []
        return self._decode_bytes(data, tokens, logprobs, None)

    def _decode_bytes(
        self, data: bytes, tokens: list[int], logprobs: list[Logprobs], finish_reason: FinishReason | None
    ) -> Completion:
        if data and self._strip_leading_space:
            data, self._strip_leading_space = data.removeprefix(b" "), False
        is_final, data, parser = finish_reason is not None, self._incomplete_character + data, self._parser
        text, decoded_length = codecs.utf_8_decode(data, "replace", is_final)
        self._incomplete_character = data[decoded_length:]
        if parser:
            parts = parser.feed(text, is_final=is_final, is_truncated=finish_reason == "length")
            self.reasoning_tokens += parser.is_reasoning * max(1, len(tokens))
            self._may_be_in_marker = self._has_reasoning and (not parts or bool(_MARKER_START.search(data)))
        else:
            parts = [ResponsePart("text", text)] if text else []
        stop_string = None
        self._token_count += len(tokens)
        if self._stop_filter and self._token_count > self._min_tokens:
            parts = _apply_stop_strings(self._stop_filter, parts, is_final=is_final)
            stop_string = self._stop_filter.matched_stop
        if parser or self._stop_filter:
            text = "".join([part.text for part in parts if part.kind == "text"])
        if parser and parser.has_tool_calls and not self._has_tool_calls:
            self._has_tool_calls = any(part.kind == "call" for part in parts)
        if stop_string:
            finish_reason = "stop"
        elif finish_reason == "stop" and parser and parser.has_unfinished_tool_call:
            finish_reason = "length"
        if finish_reason == "stop" and self._has_tool_calls:
            finish_reason = "tool_calls"
        return Completion(text, tokens, logprobs, finish_reason, parts, stop_string)


def _apply_stop_strings(
    stop_filter: StopStringFilter, parts: list[ResponsePart], *, is_final: bool
) -> list[ResponsePart]:
    """Cut `parts` at the first stop string in the text. Reasoning and tool calls are not searched."""
    kept_parts = []
    for part in parts:
        if part.kind == "text":
            kept_parts.append(ResponsePart("text", stop_filter.feed(part.text)))
        else:
            kept_parts += [ResponsePart("text", stop_filter.flush()), part]
        if stop_filter.matched_stop:
            break
    if is_final:
        kept_parts.append(ResponsePart("text", stop_filter.flush()))
    return [part for part in kept_parts if part.text or part.kind != "text"]
