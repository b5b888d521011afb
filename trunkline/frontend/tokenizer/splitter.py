"""Splits text into segments that can be tokenized independently without changing any token.

A tokenizer splits at special tokens before any other step, so the position before one is a safe boundary. The end of a
word is also safe if no token spans a letter and a following space, and the tokenizer adds nothing to a segment.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import product

from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper

# Each tokenizer call has a fixed overhead, so segments that end at a turn or at a word have a minimum length.
_MIN_TURN_SEGMENT_LENGTH, _MIN_WORD_SEGMENT_LENGTH = 512, 2048
_WORD_END = re.compile(r"(?<=[A-Za-z]) ")
# A vocabulary represents a space literally, as U+0120 (byte-level BPE) or as U+2581 (SentencePiece).
_CROSS_WORD_TOKEN = re.compile("[A-Za-z][ \u0120\u2581]")
_PROBES = tuple(product(("a", "Ab cab"), (" ab", "  A", " \n1", " ")))


def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a regex that matches `tokens` as the tokenizer does: leftmost first, and then longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _can_split_at_words(tokenizer: TokenizerWrapper) -> bool:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, None, add_special_tokens=False)

    return (
        bool(token_strings := tokenizer.list_token_strings())
        and not _CROSS_WORD_TOKEN.search("\0".join(token_strings))
        and not any(token.rstrip and token.content[-1:].isalpha() for token in tokenizer.added_tokens.values())
        and all(encode(left + right) == encode(left) + encode(right) for left, right in _PROBES)
    )


class TokenizationSplitter:
    def __init__(self, tokenizer: TokenizerWrapper) -> None:
        added_tokens = [token for token in tokenizer.added_tokens.values() if not token.normalized]
        self._added_token_pattern = compile_token_pattern(token.content for token in added_tokens)
        # A `single_word` token depends on the adjacent characters, which a split would change.
        can_split = not any(token.single_word for token in added_tokens)
        self._boundary_tokens = {
            token.content for token in added_tokens if can_split and token.special and not token.lstrip
        }
        self._word_end = _WORD_END if _can_split_at_words(tokenizer) else compile_token_pattern(())

    def split_segments(self, text: str) -> Iterator[str]:
        """Yield the segments of `text`. Texts with a common prefix have the same boundaries within that prefix."""
        start = 0
        turn_starts = (
            match.start() for match in self._added_token_pattern.finditer(text) if match[0] in self._boundary_tokens
        )
        for turn_start in (*turn_starts, len(text)):
            while word_end := self._word_end.search(text, start + _MIN_WORD_SEGMENT_LENGTH, turn_start):
                yield text[start : word_end.start()]
                start = word_end.start()
            if turn_start - start >= _MIN_TURN_SEGMENT_LENGTH or turn_start == len(text):
                yield text[start:turn_start]
                start = turn_start
