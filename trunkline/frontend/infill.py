"""Builds fill-in-the-middle prompts, for checkpoints whose tokenizer has the tokens for them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from transformers.utils import chat_template_utils

from trunkline.errors import InvalidRequestError
from trunkline.frontend.input_processor import InputProcessor, TokenizedRequest
from trunkline.frontend.request_params import RequestCacheOptions
from trunkline.frontend.tokenizer.splitter import compile_token_pattern
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper, replace_lone_surrogates
from trunkline.protocol.cache_control import Namespace
from trunkline.protocol.request import SamplingParams


class _InfillFormat(NamedTuple):
    prefix_marker: str
    suffix_marker: str
    middle_marker: str
    """If it is empty, the suffix comes first, and the response continues the prefix."""


_FORMATS = (
    _InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    _InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder's tokenizer
    _InfillFormat(
        "<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"
    ),  # DeepSeek Coder
    _InfillFormat("[PREFIX]", "[SUFFIX]", ""),  # Mistral
)
_FIELD = "suffix"
_FILE_MARKERS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
_REPOSITORY_MARKERS = ("<|repo_name|>", "<repo_name>")
_END_MARKERS = ("<|fim_pad|>", "<fim_pad>", "<|endoftext|>", "[MIDDLE]")


class ContextFile(NamedTuple):
    name: str
    text: str


class InfillEncoder:
    def __init__(self, tokenizer: TokenizerWrapper, input_processor: InputProcessor, max_model_len: int) -> None:
        self._tokenizer, self._input_processor, self._max_model_len = tokenizer, input_processor, max_model_len
        token_ids = {token.content: token_id for token_id, token in tokenizer.added_tokens.items()}
        self._format = next((entry for entry in _FORMATS if token_ids.keys() >= set(entry) - {""}), None)
        markers = (*(self._format or ()), *_FILE_MARKERS, *_REPOSITORY_MARKERS, *_END_MARKERS)
        self._marker_ids = {marker: token_ids[marker] for marker in markers if marker in token_ids}

    @property
    def is_supported(self) -> bool:
        return self._format is not None

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        special_tokens = (token.content for token in self._tokenizer.added_tokens.values() if token.special)
        return compile_token_pattern({*special_tokens, *self._marker_ids})

    def add_stop_tokens(self, params: SamplingParams) -> SamplingParams:
        """A model ends the middle with any of the markers, which are usually not among its end tokens."""
        marker_ids = () if params.ignore_eos else self._marker_ids.values()
        return replace(params, stop_token_ids=[*params.stop_token_ids, *marker_ids])

    def encode(
        self,
        prefix: str,
        suffix: str,
        cache_options: RequestCacheOptions,
        owner: Namespace = Namespace(),
        context_files: Sequence[ContextFile] = (),
    ) -> TokenizedRequest:
        """Tokenize the prompt. A control token in the user's code stays plain text."""
        if (markers := self._format) is None:
            raise InvalidRequestError(_FIELD, "this checkpoint's tokenizer has no fill-in-the-middle tokens.")
        has_control_tokens = any(map(self._control_tokens.search, (prefix, suffix, *chain(*context_files))))

        def escape_text(text: str) -> str:
            return chat_template_utils.mark_control_tokens(text, self._control_tokens) if has_control_tokens else text

        prefix, suffix = markers.prefix_marker + escape_text(prefix), markers.suffix_marker + escape_text(suffix)
        text = self._format_context([ContextFile(*map(escape_text, file)) for file in context_files])
        text += prefix + suffix + markers.middle_marker if markers.middle_marker else suffix + prefix
        if not has_control_tokens:
            return self._input_processor.process_prompt(text, cache_options, owner)
        self._tokenizer.check_prompt_length(text, self._max_model_len, _FIELD)
        hf_tokenizer = self._tokenizer.require_hf_tokenizer(_FIELD)
        try:
            tokens = chat_template_utils.encode_marked_chat(hf_tokenizer, replace_lone_surrogates(text))
        except ValueError as error:
            raise InvalidRequestError(_FIELD, str(error)) from error
        return self._input_processor.process_prompt(self._tokenizer.add_special_tokens(tokens), cache_options, owner)

    def _format_context(self, files: Sequence[ContextFile]) -> str:
        """Other files come first, so that they stay cached while the user types."""
        file_marker = next(filter(self._marker_ids.__contains__, _FILE_MARKERS), None)
        if not (files and file_marker):
            return "".join(f"{file.text}\n\n" for file in files)
        repository_marker = next(filter(self._marker_ids.__contains__, _REPOSITORY_MARKERS), None)
        header = f"{repository_marker}project\n" if repository_marker else ""
        return header + "".join(f"{file_marker}{name}\n{text}" for name, text in (*files, ("current_file", "")))
