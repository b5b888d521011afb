"""Drafts one sequence's next tokens from its grammar, its prediction, its own tokens and its namespace's corpus."""

from array import array
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.engine.speculation.acceptance import (
    MAX_HEAD_DEPTH,
    AcceptanceEstimator,
    DraftClass,
    DraftSource,
    classify_matches,
)
from trunkline.engine.speculation.corpus import ResponseCorpus
from trunkline.engine.speculation.token_index import MAX_MATCH_LENGTH, SEPARATOR, TokenIndex
from trunkline.scheduler.cache.radix_tree import TOKEN_TYPE, count_common_tokens
from trunkline.scheduler.sequence import Sequence
from trunkline.worker.sampling.grammar_matcher import GrammarMatcher

PROMPT_TAIL_TOKENS = 4
"""A prediction or a stored response is preceded by this many prompt tokens, so that its start can match."""
# After a match of at least `_MIN_RESUME_LENGTH` ends, an edit usually continues within the next tokens of the source.
_MIN_RESUME_LENGTH, _RESUME_WINDOW, _RESUME_BONUS = 6, 8, 3
# A match of this length is continued without a search for a longer one.
_TRUSTED_MATCH_LENGTH = 12


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    classes: list[DraftClass] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    """For each token, the probability that it and all tokens before it are accepted."""

    @property
    def uses_head(self) -> bool:
        """Whether `tokens` stays empty until the MTP head has run."""
        return bool(self.classes) and self.classes[0][0] == DraftSource.MTP_HEAD


class _Match(NamedTuple):
    length: int
    text: TokenIndex
    position: int
    """The position in `text` of the token that the match predicts."""

    @property
    def token(self) -> int:
        tokens = self.text.tokens
        return tokens[self.position] if self.position < len(tokens) else SEPARATOR

    def advance_past(self, tokens: array) -> "_Match":
        """Return the match after those leading `tokens` that it predicts."""
        predicted_tokens = self.text.tokens[self.position : self.position + len(tokens)]
        count = count_common_tokens(predicted_tokens.tobytes(), tokens.tobytes())
        return _Match(self.length + count, self.text, self.position + count)


class SequenceDrafter:
    def __init__(
        self,
        sequence: Sequence,
        matcher: GrammarMatcher | None,
        prediction: array,
        corpus: ResponseCorpus,
        vocab_size: int,
    ) -> None:
        self.sequence, self._matcher, self._corpus = sequence, matcher, corpus
        self._vocab_size = vocab_size
        self._own_text = TokenIndex(sequence.tokens)
        self._prediction = TokenIndex(sequence.tokens[-PROMPT_TAIL_TOKENS:] + prediction) if prediction else None
        self._estimator = AcceptanceEstimator()
        self._match: _Match | None = None
        self._ended_match: _Match | None = None
        self._draft, self._draft_start = Draft(), len(sequence.tokens)

    def propose_draft(self, max_length: int, min_probability: float, max_head_length: int = 0) -> Draft:
        """Return the tokens whose probability is at least `min_probability`. The caller may verify any prefix."""
        self._observe_new_tokens()
        if self._matcher:
            self._matcher.accept_tokens(
                self.sequence.tokens[self.sequence.prompt_length + self._matcher.accepted_token_count :].tolist()
            )
            if self._matcher.has_failed or not self._matcher.supports_drafts:
                return self._draft
        with self._matcher.explore_draft() if self._matcher else nullcontext():
            self._extend_draft(max_length, min_probability)
        if max_head_length:
            head_draft = self._plan_head_draft(max_head_length, min_probability)
            self._draft = max(self._draft, head_draft, key=lambda draft: sum(draft.probabilities))
        return self._draft

    def set_head_tokens(self, tokens: list[int]) -> None:
        """Complete the last draft with the MTP head's `tokens`, as far as the sequence can continue with them."""
        with self._matcher.explore_draft() if self._matcher else nullcontext():
            for token in tokens:
                if not self._try_token(token):
                    break
                self._draft.tokens.append(token)

    def _observe_new_tokens(self) -> None:
        """Measure acceptance on the previous draft, whether or not it was verified, and follow the current match."""
        draft, tokens = self._draft, self.sequence.tokens
        new_tokens = tokens[self._draft_start :]
        for draft_token, draft_class, token in zip(draft.tokens, draft.classes, new_tokens, strict=False):
            self._estimator.record_outcome(draft_class, draft_token == token)
            if draft_token != token:
                break
        if self._match:
            match = self._match.advance_past(new_tokens)
            self._match = match if match.position == self._match.position + len(new_tokens) else None
            if self._match is None and match.length >= _MIN_RESUME_LENGTH:
                self._ended_match = match
        self._draft, self._draft_start = Draft(), len(tokens)

    def _extend_draft(self, max_length: int, min_probability: float) -> None:
        """Append runs of forced tokens and of matched tokens. A grammar is consulted after each matched token."""
        draft, suffix, probability = self._draft, self.sequence.tokens[-MAX_MATCH_LENGTH:], 1.0
        match = self._match = self._find_match(suffix, self._match)
        while (remaining_count := max_length - len(draft.tokens)) > 0:
            if self._matcher and (forced_tokens := self._matcher.compute_forced_tokens()):
                run = array(TOKEN_TYPE, forced_tokens[:remaining_count])
                classes: tuple[DraftClass, ...] = ((DraftSource.GRAMMAR, 0),) * len(run)
            else:
                if draft.tokens and (match is None or match.token == SEPARATOR):
                    match = self._find_match(suffix, None)
                if match is None:
                    return
                run = match.text.tokens[match.position : match.position + (1 if self._matcher else remaining_count)]
                classes = classify_matches(self._get_source(match), match.length, len(run))
            for token, draft_class in zip(run, classes, strict=True):
                probability *= self._estimator.get_probability(draft_class)
                # An unlikely first token is kept without a probability, so that its class is still measured.
                if (probability < min_probability and draft.tokens) or not self._try_token(token):
                    return
                draft.tokens.append(token)
                draft.classes.append(draft_class)
                if probability < min_probability:
                    return
                draft.probabilities.append(probability)
            suffix += run
            if match:
                advanced = match.advance_past(run)
                match = advanced if advanced.position == match.position + len(run) else None

    def _plan_head_draft(self, max_length: int, min_probability: float) -> Draft:
        draft, probability = Draft(), 1.0
        for depth in range(min(max_length, MAX_HEAD_DEPTH)):
            probability *= self._estimator.get_probability((DraftSource.MTP_HEAD, depth))
            if probability < min_probability:
                break
            draft.classes.append((DraftSource.MTP_HEAD, depth))
            draft.probabilities.append(probability)
        return draft

    def _try_token(self, token: int) -> bool:
        # A tokenizer can have more tokens than the model. Nothing follows a stop token, so its row would be wasted.
        if not 0 <= token < self._vocab_size or token in self.sequence.stop_tokens:
            return False
        return not self._matcher or self._matcher.try_draft_token(token)

    def _find_match(self, suffix: array, current: _Match | None) -> _Match | None:
        """Return the match that most likely predicts the token after `suffix`. `current` wins a tie."""
        candidates = [current] if current and current.token != SEPARATOR else []
        if candidates and candidates[0].length >= _TRUSTED_MATCH_LENGTH:
            return current
        if resumed_match := self._find_resumed_match(suffix):
            candidates.append(resumed_match)
        for text in (self._prediction, self._own_text, self._corpus.get_index(self.sequence.namespace)):
            if text is not None:
                length, position = text.find_longest_match(suffix)
                candidates += [_Match(length, text, position)] if length else []
        return max(candidates, key=self._estimate_probability, default=None)

    def _find_resumed_match(self, suffix: array) -> _Match | None:
        if self._ended_match is None:
            return None
        _, text, start = self._ended_match
        window = text.tokens[start : start + _RESUME_WINDOW]
        if suffix[-1] not in window:
            return None
        position = start + window.index(suffix[-1]) + 1
        length = text.measure_match(suffix, position)
        return _Match(length + _RESUME_BONUS, text, position) if length else None

    def _estimate_probability(self, match: _Match) -> float:
        return self._estimator.get_probability(*classify_matches(self._get_source(match), match.length, 1))

    def _get_source(self, match: _Match) -> DraftSource:
        if match.text is self._own_text:
            return DraftSource.PROMPT if match.position < self.sequence.prompt_length else DraftSource.OUTPUT
        return DraftSource.PREDICTION if match.text is self._prediction else DraftSource.CORPUS
