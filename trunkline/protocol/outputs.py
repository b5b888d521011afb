"""The per-step outputs that the engine returns for each sequence."""

import struct
from typing import Literal, NamedTuple

from trunkline.protocol.cache_control import CacheReport

FinishReason = Literal["stop", "length", "error", "tool_calls", "grammar_limit", "image_error"]

_TOP_RECORD = struct.Struct("=if")


class Logprobs(NamedTuple):
    """Log-probabilities from the raw logits, before temperature, penalties and logit bias."""

    token: int
    logprob: float
    top_records: bytes
    """An int32 token and an fp32 logprob for each entry of `top`.

    As tuples, the entries of one large response would make every garbage collection stall all other requests.
    """

    @property
    def top(self) -> list[tuple[int, float]]:
        """The most likely tokens and their logprobs, in descending order."""
        return list(_TOP_RECORD.iter_unpack(self.top_records))

    def trim_top(self, top_count: int) -> "Logprobs":
        return Logprobs(self.token, self.logprob, self.top_records[: top_count * _TOP_RECORD.size])

    def __repr__(self) -> str:
        return f"Logprobs(token={self.token}, logprob={self.logprob}, top={self.top})"


class EngineOutput(NamedTuple):
    """One token of one sequence. A step that verifies a draft returns several consecutive outputs for a sequence."""

    sequence_id: int
    token: int | None
    finish_reason: FinishReason | None
    cache_report: CacheReport | None = None
    """This is set only in the sequence's first output."""
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """One entry for each prompt token except the first. This is set only in the sequence's first output."""
    is_accepted_draft: bool = False
    """Whether `token` was drafted, and so took no step of its own."""
    rejected_draft_count: int = 0
    """The number of draft tokens that the step discarded. This is set only in the sequence's last output of a step."""
