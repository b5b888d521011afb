"""Counts verified drafts and their accepted tokens."""

from dataclasses import dataclass, field

from trunkline.scheduler.sequence import MAX_DRAFT_TOKENS


@dataclass(slots=True)
class DraftCounters:
    draft_count: int = 0
    draft_tokens: int = 0
    accepted_tokens_by_position: list[int] = field(default_factory=lambda: [0] * MAX_DRAFT_TOKENS)

    def record_draft(self, draft_tokens: int, accepted_tokens: int) -> None:
        self.draft_count += 1
        self.draft_tokens += draft_tokens
        for position in range(accepted_tokens):
            self.accepted_tokens_by_position[position] += 1
