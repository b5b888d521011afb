"""Fuzz tests: each parser returns a result or raises a `TrunklineError`. FUZZ_EXAMPLES sets the example count."""

import json
import os
import string
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.frontend.test_response_parser import FORMATS, RESPONSES, TOOLS
from trunkline.cli.audit.divergences import find_divergences
from trunkline.cli.audit.request_log import RequestLog
from trunkline.cli.cost.command import EXAMPLE_PRICES
from trunkline.cli.cost.comparison import compare_costs
from trunkline.cli.cost.prices import Prices
from trunkline.cli.cost.usage_reader import read_usage
from trunkline.config.toml_loader import read_toml
from trunkline.config.units import parse_duration, parse_size
from trunkline.errors import TrunklineError
from trunkline.frontend.detokenizer import Completion
from trunkline.frontend.parsers.formats import REASONING_FORMATS
from trunkline.frontend.parsers.response_parser import ResponseSyntax, StreamingResponseParser

fuzz_settings = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "150")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
EDGE_CASE_FRAGMENTS = st.sampled_from(
    [*'{}[]",:;\\\n\r\0 .-/', "null", "1e999", "9" * 400, "[" * 3000, "\\ud800", "NaN", "true", "-1", "{}", "[]"]
)
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**exponent
    for exponent, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
# The parsers limit the digit count, and reject the 400-digit fragment of `EDGE_CASE_FRAGMENTS`.
MAX_QUANTITY = 1e100
USAGE = [
    "Time;Input tokens;Output tokens;Prefix ID;Success\n13/01/2027 10:00 "
    "+01:00;20.500;5;a;yes\n4 Jan 2027 1:00 PM;7;5;a;no\n",
    '{"time": "2027-01-04T10:00:00Z", "usage": {"prompt_tokens": 2000, "completion_tokens": 5}, "total_seconds": 1.5}\n'
    * 2,
]
REQUESTS = [
    {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
        "tools": [{"function": {"name": "a"}}],
    },
    {
        "system": "be",
        "messages": [{"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]}],
    },
    {"input": [{"type": "function_call", "name": "a", "arguments": "{}"}], "instructions": "be"},
]


@st.composite
def mutate_sample(draw, samples):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 4))):
        offset, source_offset = (draw(st.integers(0, len(text))) for _ in range(2))
        text = (
            text[:offset]
            + draw(EDGE_CASE_FRAGMENTS | st.text(max_size=3) | st.just(text[source_offset : source_offset + 20]))
            + text[offset + draw(st.integers(0, 6)) :]
        )
    return text


def parse_response(syntax, chunks, is_truncated):
    """Return the reasoning, the text, and each tool call's name and arguments."""
    parser = StreamingResponseParser(syntax)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed(
        "", is_final=True, is_truncated=is_truncated
    )
    completion = Completion.merge_deltas(
        [Completion("".join(part.text for part in parts if part.kind == "text"), parts=parts)]
    )
    return completion.reasoning, completion.text, [(part.text, arguments) for part, arguments in completion.tool_calls]


@pytest.mark.parametrize("format_name", FORMATS)
@fuzz_settings
@given(st.data(), st.sampled_from([None, *REASONING_FORMATS]), st.integers(1, 30), st.booleans())
def test_a_response_parses_identically_at_any_chunk_size(format_name, data, reasoning_format, chunk_size, is_truncated):
    text = data.draw(mutate_sample([sample for name, sample, _ in RESPONSES.values() if name == format_name] or ["{}"]))
    syntax = ResponseSyntax(FORMATS[format_name], reasoning_format, TOOLS, False)
    chunks = [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]
    assert parse_response(syntax, chunks, is_truncated) == parse_response(syntax, [text], is_truncated)


@fuzz_settings
@given(mutate_sample(USAGE), mutate_sample([EXAMPLE_PRICES.read_text()]) | st.just(EXAMPLE_PRICES.read_text()))
def test_usage_log_and_prices_give_finite_costs_or_are_rejected(tmp_path, log, prices):
    (tmp_path / "log").write_text(log)
    (tmp_path / "prices").write_text(prices)
    with suppress(TrunklineError):
        result = compare_costs(read_usage(tmp_path / "log", None), read_toml(tmp_path / "prices", Prices))
        assert all(row["total"] >= 0 for row in result["options"]) and json.dumps(result, allow_nan=False)


@fuzz_settings
@given(mutate_sample([f"{json.dumps(body)}\n" * 2 for body in REQUESTS]))
def test_request_log_gives_a_valid_hit_rate_or_is_rejected(tmp_path, log):
    (tmp_path / "log").write_text(log)
    with suppress(TrunklineError):
        assert 0 <= find_divergences(RequestLog(tmp_path / "log"))["hit_rate_if_fixed"] <= 1


def evaluate_quantity(text, units):
    """Return the value of a decimal number followed by a key of `units`, or `None` for any other text."""
    text = text.strip().lower()
    number = text.rstrip(string.ascii_lowercase)
    digit_groups, unit = number.rstrip().split(".", 1), text[len(number) :]
    is_number = all(group.isdecimal() for group in digit_groups)
    return float(number) * units[unit] if is_number and unit in units else None


def generate_quantities(units):
    valid = [f"{number}{unit}" for number in ("0", "90", "1.5 ") for unit in (*units, *map(str.upper, units))]
    return st.sampled_from(valid) | mutate_sample(valid)


@fuzz_settings
@given(generate_quantities(SECONDS_PER_UNIT))
def test_a_duration_is_evaluated_or_rejected(text):
    seconds = evaluate_quantity(text, SECONDS_PER_UNIT)
    assert parse_duration(text) == (seconds if seconds and seconds < MAX_QUANTITY else None)


@fuzz_settings
@given(generate_quantities(BYTES_PER_UNIT))
def test_a_size_is_evaluated_or_rejected(text):
    size = evaluate_quantity(text, BYTES_PER_UNIT)
    if size is not None and size < MAX_QUANTITY:
        assert parse_size(text) == int(size)
    else:
        with pytest.raises(TrunklineError, match="size"):
            parse_size(text)
