"""The stored state of files and batches. Field names are the stored format."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trunkline.server.http.serialization import Json

MAX_REQUESTS = 100_000
MAX_RETENTION_SECONDS = 30 * 86_400

BatchApi = Literal["openai", "anthropic"]
BatchStatus = Literal["validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"]
Outcome = Literal["succeeded", "errored", "canceled", "expired"]


def generate_ordered_id(prefix: str) -> str:
    """Return an ID that sorts by creation time, so that it remains a valid page cursor after its object is deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


@dataclass
class BatchRecord:
    id: str
    api: BatchApi
    endpoint: str
    model: str
    """Only a server with this model resumes the batch."""
    input_file_id: str
    output_file_id: str
    error_file_id: str
    created_at: float
    expires_at: float
    retention_seconds: float
    """How long the batch and its results are kept after it has ended."""
    request_count: int = 0
    metadata: dict[str, str] | None = None
    status: BatchStatus = "validating"
    status_times: dict[str, float] = field(default_factory=dict)
    outcome_counts: dict[str, int] = field(default_factory=dict)
    token_counts: dict[str, int] = field(default_factory=dict)
    errors: list[Json] = field(default_factory=list)
    """Why the batch as a whole has failed."""

    @property
    def is_active(self) -> bool:
        return self.status in ("validating", "in_progress", "cancelling")

    def set_status(self, status: BatchStatus) -> None:
        self.status = status
        self.status_times[status] = time.time()

    def get_count(self, *outcomes: Outcome) -> int:
        return sum(self.outcome_counts.get(outcome, 0) for outcome in outcomes)


class Line(NamedTuple):
    """A line of a file, with its terminator. A result has the number of its request's line."""

    number: int
    data: bytes


class LineResult(NamedTuple):
    line: Line
    outcome: Outcome
    token_counts: dict[str, int]
