"""A hash index that finds earlier occurrences of a token suffix in constant time and bounded memory."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

SEPARATOR = -1
"""A token that matches nothing."""
MAX_MATCH_LENGTH = 24

_NGRAM_SIZES = (1, 2, 4, 8)
# The golden-ratio multiplier, negated modulo 2**32 so that products fit in an int64.
_HASH_MULTIPLIER = 0x61C88647
_MIN_TABLE_BITS, _MAX_TABLE_BITS = 10, 19
MAX_INDEXED_TOKENS = (1 << _MAX_TABLE_BITS) // len(_NGRAM_SIZES) // 2
"""Only this many of the latest tokens are indexed, which keeps the table at most half full."""
_MIN_VECTORIZED_TOKENS = 24


def _hash_suffixes(reversed_tokens: Iterable[Any], table_bits: int) -> Iterator[Any]:
    """Yield the table slot of the suffix of each n-gram size. A token may be an int, or an array for many suffixes."""
    state = 0
    for size, token in zip(range(1, _NGRAM_SIZES[-1] + 1), reversed_tokens, strict=False):
        state = ((state ^ state >> 15) + token + 2) * _HASH_MULTIPLIER & 0xFFFFFFFF
        if size in _NGRAM_SIZES:
            yield state >> 32 - table_bits


class TokenIndex:
    """Maps each n-gram of `tokens` to the position after its latest occurrence. `tokens` may grow between calls."""

    def __init__(self, tokens: array) -> None:
        self.tokens = tokens
        self._table = array("i")
        self._table_bits = 0
        self._indexed_end = 1

    def find_longest_match(self, suffix: Sequence[int]) -> tuple[int, int]:
        """Return the length of the longest match of the end of `suffix`, and the position of the token after it."""
        self._index_new_tokens()
        positions = {self._table[slot] for slot in _hash_suffixes(reversed(suffix), self._table_bits)}
        return max((self.measure_match(suffix, position), position) for position in positions)

    def measure_match(self, suffix: Sequence[int], position: int) -> int:
        """Return how many tokens before `position` equal the end of `suffix`, or 0 if `position` holds no token."""
        tokens, length, max_length = self.tokens, 0, min(len(suffix), position, MAX_MATCH_LENGTH)
        if position >= len(tokens) or tokens[position] == SEPARATOR:
            return 0
        while length < max_length and tokens[position - 1 - length] == suffix[-1 - length]:
            length += 1
        return length

    def _index_new_tokens(self) -> None:
        tokens, end, context = self.tokens, len(self.tokens), _NGRAM_SIZES[-1]
        table_bits = min(max(_MIN_TABLE_BITS, (2 * len(_NGRAM_SIZES) * end).bit_length()), _MAX_TABLE_BITS)
        if table_bits != self._table_bits:
            self._table, self._table_bits, self._indexed_end = array("i", [0]) * (1 << table_bits), table_bits, 1
        start, self._indexed_end = max(self._indexed_end, end - MAX_INDEXED_TOKENS), end
        if end - start < _MIN_VECTORIZED_TOKENS:
            for position in range(start, end):
                for slot in _hash_suffixes(reversed(tokens[max(0, position - context) : position]), table_bits):
                    self._table[slot] = position
            return
        window = np.array(tokens[max(0, start - context) : end], np.int64)
        window = np.pad(window, (max(0, context - start), 0), constant_values=SEPARATOR)
        columns = (window[context - distance : -distance] for distance in range(1, context + 1))
        table, positions = np.frombuffer(self._table, np.int32), np.arange(start, end, dtype=np.int32)
        for slots in _hash_suffixes(columns, table_bits):
            table[slots] = positions
