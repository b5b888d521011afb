"""The grammar state of one sequence, which can advance along a draft and then return."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class GrammarMatcher:
    def __init__(self, initial_matcher: Any, token_count: int) -> None:
        """`initial_matcher` is an `llguidance.LLMatcher`, which is copied and never modified."""
        self._initial_matcher = initial_matcher
        self._matcher = initial_matcher.deep_copy()
        # The tokenizer can have more or fewer tokens than the model has logits.
        self._tokenizer_mask = np.zeros(-(-token_count // 32), np.int32)
        self._accepted_tokens: list[int] = []
        self._draft_token_count = 0
        self.supports_drafts = True

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    @property
    def accepted_token_count(self) -> int:
        """The number of the sequence's output tokens that the parser has consumed."""
        return len(self._accepted_tokens)

    def accept_tokens(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._accepted_tokens += tokens

    def fill_bitmask(self, mask: np.ndarray) -> None:
        """Set the bit of each allowed next token. Clear all bits if the parser has exceeded one of its limits."""
        self._matcher.unsafe_compute_mask_ptr(self._tokenizer_mask.ctypes.data, self._tokenizer_mask.nbytes)
        word_count = 0 if self.has_failed else min(len(mask), len(self._tokenizer_mask))
        mask[:word_count], mask[word_count:] = self._tokenizer_mask[:word_count], 0

    def compute_forced_tokens(self) -> list[int]:
        """Return the next tokens, as far as the grammar allows no others."""
        return self._matcher.compute_ff_tokens()

    def try_draft_token(self, token: int) -> bool:
        """Consume `token` if the grammar allows it, and return whether it does. Call it within `explore_draft`."""
        is_allowed = token < 32 * len(self._tokenizer_mask) and self._matcher.try_consume_tokens([token]) == 1
        self._draft_token_count += is_allowed
        return is_allowed

    @contextmanager
    def explore_draft(self) -> Iterator[None]:
        """On exit, undo every `try_draft_token`, and any parser failure that it caused."""
        yield
        if self._draft_token_count:
            self._matcher.rollback(self._draft_token_count)
            self._draft_token_count = 0
        if self.has_failed:
            # The error state is permanent. Parsing the output again takes linear time, so it happens at most once.
            self._matcher, self.supports_drafts = self._initial_matcher.deep_copy(), False
            self._matcher.consume_tokens(self._accepted_tokens)
