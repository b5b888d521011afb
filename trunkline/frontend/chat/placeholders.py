"""Placeholders pass through a chat template in place of text that it would reject, drop or reorder."""

import secrets

from trunkline.frontend.chat.template_capabilities import TemplateCapabilities
from trunkline.frontend.parsers.formats import HARMONY


class Placeholders:
    """The placeholders of one prompt. They are random, so a request cannot contain one."""

    def __init__(self, capabilities: TemplateCapabilities) -> None:
        self._capabilities = capabilities
        # `!` sorts before letters, digits and `_`, so appending a placeholder to a key preserves the order of keys.
        self._prefix = f"!{secrets.token_hex(8)}"
        self._tool_call_texts: list[str] = []
        self.empty_text = f"{self._prefix}empty!"
        self.omitted_turn = f"{self._prefix}omitted!"
        """The content of an assistant message that is removed from the prompt together with its delimiters."""

    def add_tool_call_text(self, text: str) -> str:
        """Return a prefix for the name of a tool call. `substitute` inserts `text` before that tool call."""
        if self._capabilities.tool_call_format is HARMONY:
            text = f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"
        self._tool_call_texts.append(text)
        return f"{self._prefix}{len(self._tool_call_texts) - 1}!"

    def substitute(self, prompt: str) -> str:
        if self._prefix not in prompt:
            return prompt
        omitted_turn = self.omitted_turn.join(self._capabilities.assistant_delimiters)
        for placeholder in (omitted_turn, self.omitted_turn, self.empty_text):
            prompt = prompt.replace(placeholder, "")
        delimiter = self._capabilities.tool_call_format.delimiters[0]
        first_segment, *segments = prompt.split(self._prefix)
        parts = [first_segment]
        for segment in segments:
            index, _, remainder = segment.partition("!")
            # A template may repeat the name in the tool result, where the delimiter does not precede it.
            if parts[-1].endswith(delimiter):
                parts[-1] = parts[-1].removesuffix(delimiter) + self._tool_call_texts[int(index)] + delimiter
            parts.append(remainder)
        return "".join(parts)
