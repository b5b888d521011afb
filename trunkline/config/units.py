"""Parses and formats byte sizes and durations."""

import math
import re

from trunkline.errors import StartupError

_SIZE_PATTERN = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATION_PATTERN = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*([smhd]?)", re.IGNORECASE)
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_size(size: int | str) -> int:
    """Parse `2GiB` (powers of 1,024), `500MB` (powers of 1,000) or a number without a unit into bytes."""
    match = _SIZE_PATTERN.fullmatch(str(size).strip())
    if not match:
        raise StartupError(f"{size!r} is not a size. Use a value such as 2GiB, 512MiB or 1.5GB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def parse_duration(duration: float | str) -> float | None:
    """Parse `90s`, `5m`, `1.5h`, `7d` or a number into seconds. Return `None` if `duration` is invalid or zero."""
    match = _DURATION_PATTERN.fullmatch(str(duration).strip())
    return match and (float(match[1]) * _SECONDS_PER_UNIT[match[2].lower()] or None)


def validate_duration(value: object, max_seconds: float = math.inf) -> float:
    """Parse `value` into seconds for a pydantic validator, which reports a `ValueError` under the field's name."""
    seconds = parse_duration(value) if isinstance(value, str | int | float) else None
    if seconds is None or seconds > max_seconds:
        bound = f", of at most {max_seconds / _SECONDS_PER_UNIT['d']:g}d" if max_seconds < math.inf else ""
        raise ValueError(f"must be a duration such as 90s, 5m or 12h{bound}")
    return seconds


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"
