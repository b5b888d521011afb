"""A tenant's limits on requests and tokens per minute, as token buckets that refill continuously."""

import math
import time
from collections.abc import Callable

from trunkline.errors import OverloadedError

_WINDOW_SECONDS = 60
# Batch requests start only above this fraction of each limit, which leaves the rest to interactive requests.
_INTERACTIVE_RESERVE = 0.5


class _Bucket:
    """Holds at most `limit` units. Its balance can be negative, because a request's output is charged afterward."""

    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self.limit, self._clock = limit, clock
        self._balance, self._updated_at = float(limit), clock()

    @property
    def balance(self) -> float:
        return min(self.limit, self._balance + (self._clock() - self._updated_at) * self.limit / _WINDOW_SECONDS)

    def charge_units(self, amount: int) -> None:
        self._balance, self._updated_at = self.balance - amount, self._clock()

    def get_seconds_until(self, balance: float) -> float:
        return max(0.0, balance - self.balance) * _WINDOW_SECONDS / self.limit


class RateLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[str, _Bucket] = {}

    def set_limits(self, requests_per_minute: int | None, tokens_per_minute: int | None) -> None:
        """Change the limits. The balance of a limit that already applied is kept, so a reload grants nothing."""
        for unit, limit in (("requests", requests_per_minute), ("tokens", tokens_per_minute)):
            if limit is None:
                self._buckets.pop(unit, None)
            else:
                bucket = self._buckets.setdefault(unit, _Bucket(limit, self._clock))
                bucket.charge_units(0)
                bucket.limit = limit

    def charge_request(self) -> None:
        """Count one request, or raise `OverloadedError` if either limit is exhausted."""
        self._check_balance("requests")
        self._check_balance("tokens")
        self.charge_background_request(0)

    def charge_background_request(self, prompt_tokens: int) -> None:
        """Count one request and its prompt, without a check."""
        if bucket := self._buckets.get("requests"):
            bucket.charge_units(1)
        self.charge_tokens(prompt_tokens)

    def charge_prompt(self, token_count: int) -> None:
        """Count a prompt, or raise `OverloadedError`. Any positive balance admits it, so no prompt is too long."""
        self._check_balance("tokens")
        self.charge_tokens(token_count)

    def charge_tokens(self, token_count: int) -> None:
        """Count `token_count` tokens. A negative count is a refund."""
        if bucket := self._buckets.get("tokens"):
            bucket.charge_units(token_count)

    def get_background_delay(self) -> float:
        """Return the seconds until a batch request may start."""
        delays = (
            bucket.get_seconds_until(max(1, bucket.limit * _INTERACTIVE_RESERVE)) for bucket in self._buckets.values()
        )
        return max(delays, default=0)

    def get_retry_seconds(self) -> int:
        return max([1, *(math.ceil(bucket.get_seconds_until(1)) for bucket in self._buckets.values())])

    def build_headers(self, *, is_anthropic: bool) -> dict[str, str]:
        """Return each limit, its balance and when that is full again, in OpenAI's or Anthropic's headers."""
        headers = {}
        for unit, bucket in self._buckets.items():
            seconds = math.ceil(bucket.get_seconds_until(bucket.limit))
            reset_time = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
            values = {
                "limit": str(bucket.limit),
                "remaining": str(max(0, int(bucket.balance))),
                "reset": reset_time if is_anthropic else f"{seconds}s",
            }
            for name, value in values.items():
                headers[f"anthropic-ratelimit-{unit}-{name}" if is_anthropic else f"x-ratelimit-{name}-{unit}"] = value
        return headers

    def _check_balance(self, unit: str) -> None:
        if (bucket := self._buckets.get(unit)) and bucket.balance < 1:
            raise OverloadedError(
                f"The tenant's rate limit of {bucket.limit} {unit} per minute is reached. "
                f"Please try again in {self.get_retry_seconds()}s."
            )
