"""Estimates the probability that a draft token is accepted, from one sequence's own drafts."""

from bisect import bisect_right
from collections import Counter
from enum import IntEnum, auto
from functools import cache


class DraftSource(IntEnum):
    PROMPT = auto()
    OUTPUT = auto()
    CORPUS = auto()
    PREDICTION = auto()
    GRAMMAR = auto()
    MTP_HEAD = auto()


DraftClass = tuple[DraftSource, int]
"""Tokens of one class share an estimate: the source, and the bucket of the match length or the depth of the head."""

_MATCH_LENGTH_BOUNDS = (2, 3, 4, 6, 8, 12, 24)
# The estimates before any measurement. Those of the first three sources follow SmolLM2's rates on chat tasks.
_PRIORS = {
    DraftSource.PROMPT: (0.15, 0.45, 0.6, 0.8, 0.88, 0.93, 0.96, 0.97),
    DraftSource.OUTPUT: (0.12, 0.33, 0.42, 0.55, 0.75, 0.82, 0.85, 0.92),
    DraftSource.CORPUS: (0.06, 0.15, 0.22, 0.3, 0.55, 0.7, 0.85, 0.95),
    DraftSource.PREDICTION: (0.3, 0.55, 0.7, 0.85, 0.9, 0.94, 0.97, 0.98),
    DraftSource.GRAMMAR: (0.99,),
    DraftSource.MTP_HEAD: (0.8, 0.7, 0.6),
}
_INITIAL_PROBABILITIES = {(source, bucket): p for source in _PRIORS for bucket, p in enumerate(_PRIORS[source])}
MAX_HEAD_DEPTH = len(_PRIORS[DraftSource.MTP_HEAD])
_PRIOR_WEIGHT, _MIN_LEARNING_RATE = 8, 1 / 32


@cache
def _classify_lengths(source: DraftSource, first_length: int, count: int) -> tuple[DraftClass, ...]:
    return tuple((source, bisect_right(_MATCH_LENGTH_BOUNDS, first_length + index)) for index in range(count))


def classify_matches(source: DraftSource, match_length: int, count: int) -> tuple[DraftClass, ...]:
    """Return the classes of the `count` tokens that follow a match, each of which lengthens it."""
    return _classify_lengths(source, min(match_length, _MATCH_LENGTH_BOUNDS[-1]), count)


class AcceptanceEstimator:
    """No estimate is shared between sequences, so one request's drafts reveal nothing about another's acceptance."""

    def __init__(self) -> None:
        self._probabilities = _INITIAL_PROBABILITIES.copy()
        self._sample_counts = Counter[DraftClass]()

    def get_probability(self, draft_class: DraftClass) -> float:
        return self._probabilities[draft_class]

    def record_outcome(self, draft_class: DraftClass, is_accepted: bool) -> None:
        self._sample_counts[draft_class] += 1
        learning_rate = max(_MIN_LEARNING_RATE, 1 / (_PRIOR_WEIGHT + self._sample_counts[draft_class]))
        self._probabilities[draft_class] += learning_rate * (is_accepted - self._probabilities[draft_class])
