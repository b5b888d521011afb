import json
import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.cli.helpers import run_cli, run_cli_json, write_json_lines
from trunkline.cli.cost.timestamps import parse_timestamp

START_TIME = 1_799_000_000
USAGE_LOG_FIELDS = {"api": "chat", "reusable_tokens": None, "cache_write_tokens": None, "finish_reason": "stop"}
GPU_WITH_RATES = "[gpu]\nhourly = 1\nprefill_tokens_per_second = 10000\noutput_tokens_per_second = 100\n"
CANONICAL_CSV = (
    "time,prompt_tokens,completion_tokens,prefix_id\n2027-01-14T10:00:00Z,20500,10,a\n2027-01-14T10:04:00Z,20500,10,a\n"
)


@pytest.fixture
def price_log(tmp_path):
    """Return a function that prices records. An uncached token costs 1, so totals are in token units."""

    def run_cost(records, write_multiplier=1.25, extra_toml=""):
        prices = f"[api.a]\ninput = 1e6\noutput = 0\ncache_write = {write_multiplier}e6\ncache_read = 1e5\n{extra_toml}"
        (tmp_path / "prices.toml").write_text(prices)
        result = run_cli_json("cost", write_json_lines(tmp_path / "log", records), "--prices", tmp_path / "prices.toml")
        return {row["option"]: row for row in result["options"]}

    return run_cost


def make_records(count, interval_seconds, **fields):
    return [
        {
            "time": START_TIME + interval_seconds * index,
            "prompt_tokens": 20_000,
            "completion_tokens": 0,
            "prefix_id": "p",
        }
        | fields
        for index in range(count)
    ]


@pytest.mark.parametrize(
    ("write_multiplier", "first_request_cost", "break_even"), [(1.25, 25_000, 1.28), (2, 40_000, 2.11)]
)
def test_a_prefix_is_written_once_and_then_read_unless_it_has_expired(
    price_log, write_multiplier, first_request_cost, break_even
):
    within_ttl, after_ttl = (
        price_log(make_records(6, 240), write_multiplier),
        price_log(make_records(6, 600), write_multiplier),
    )
    assert within_ttl["a API, cached"]["total"] == pytest.approx(first_request_cost + 5 * 2000)
    assert (after_ttl["a API, cached"]["total"], after_ttl["a API, no caching"]["total"]) == (
        6 * first_request_cost,
        120_000,
    )
    assert round(within_ttl["a API, cached"]["break_even_uses"], 2) == break_even


def test_minimum_prefix_length_fixed_ttl_and_storage_are_billed(price_log):
    assert price_log(make_records(3, 1), extra_toml="min_prefix_tokens = 20001")["a API, cached"]["total"] == 60_000
    fixed_ttl = price_log(make_records(3, 200), extra_toml="reads_renew = false\nstorage_per_hour = 3.6e6")[
        "a API, cached"
    ]
    assert (fixed_ttl["written_tokens"], fixed_ttl["charges"]["storage"]) == (
        40_000,
        pytest.approx(20_000 * 600 / 1000),
    )
    assert price_log(make_records(3, 200), extra_toml="storage_per_hour = 3.6e6")["a API, cached"]["charges"][
        "storage"
    ] == pytest.approx(14_000)


def test_tenants_do_not_share_and_a_conversation_writes_only_its_new_tokens(price_log):
    assert (
        price_log(make_records(1, 0, tenant="x") + make_records(1, 0, tenant="y"))["a API, cached"]["read_tokens"] == 0
    )
    turns = make_records(1, 0, cached_tokens=0, cache_write_tokens=20_000) + make_records(
        1, 0, prompt_tokens=20_500, cached_tokens=20_000, cache_write_tokens=500
    )
    assert price_log(turns)["a API, cached"]["total"] == pytest.approx(1.25 * 20_500 + 2000)


def test_anthropic_input_tokens_exclude_cache_reads_and_writes(price_log):
    usage = {
        "input_tokens": 10,
        "output_tokens": 1,
        "cache_read_input_tokens": 2000,
        "cache_creation_input_tokens": 400,
    }
    assert price_log([{"timestamp": START_TIME, "usage": usage}])["a API, cached"]["total"] == pytest.approx(
        10 + 200 + 500
    )


def test_gpu_options_include_labor_and_cost_per_successful_task(price_log):
    log = [
        *make_records(2, 450, total_seconds=900, task_id="retried", success=False),
        *make_records(
            1, 0, time=START_TIME + 3150, total_seconds=450, queue_seconds=9, task_id="retried", success=True
        ),
        *make_records(1, 0, total_seconds=1, task_id="failed", success=False),
    ]
    log = [record | USAGE_LOG_FIELDS for record in log]
    extra_toml = (
        "[gpu]\nhourly = 2\nshared_hourly = 3\n[labour]\nhourly = 60\nlocal_hours_per_month "
        "= 72\nrepair_minutes_per_failure = 5"
    )
    shared, dedicated, overflow = (
        price_log(log, extra_toml=extra_toml)[name] for name in ("shared GPU", "dedicated GPU", "GPU with overflow")
    )
    assert (shared["serving"], dedicated["serving"], dedicated["utilisation"]) == (1.5, 2, 0.5)
    assert (overflow["overflow_requests"], overflow["serving"]) == (1, 20_002)
    assert dedicated["per_successful_task"] == dedicated["total"] == pytest.approx(2 + 6 + 5)


def test_without_timings_a_queue_is_simulated(price_log):
    extra_toml = "[gpu]\nhourly = 1\nmax_wait = 5\nprefill_tokens_per_second = 10000\noutput_tokens_per_second = 100"
    assert (
        price_log(make_records(10, 0, cached_tokens=0), extra_toml=extra_toml)["GPU with overflow"]["overflow_requests"]
        == 7
    )


@pytest.mark.parametrize("durations", [{"latency_ms": 800}, {"total_seconds": 90, "queue_seconds": 9}])
def test_a_providers_durations_are_not_gpu_time(price_log, durations):
    log = make_records(200, 0.05, prompt_tokens=50_000, prefix_id=None)
    options = price_log([record | durations for record in log], extra_toml=GPU_WITH_RATES)
    assert options == price_log(log, extra_toml=GPU_WITH_RATES)
    # 1,000 GPU seconds of work arrive in 10 s, and the last request takes 5 s.
    assert (options["dedicated GPU"]["gpus"], options["dedicated GPU"]["basis"]) == (67, "estimated")


@pytest.mark.parametrize(("gpu_table", "expected_seconds"), [(GPU_WITH_RATES, 9 * 7 + 2), ("[gpu]\nhourly = 1", 70)])
def test_a_missing_duration_changes_only_its_own_request(price_log, gpu_table, expected_seconds):
    log = make_records(10, 60, total_seconds=7, cached_tokens=0, **USAGE_LOG_FIELDS)
    complete = price_log(log, extra_toml=gpu_table)["shared GPU"]
    log[3] |= {"total_seconds": None, "queue_seconds": float("nan")}
    incomplete = price_log(log, extra_toml=gpu_table)["shared GPU"]
    assert (complete["basis"], incomplete["basis"]) == ("measured", "estimated")
    assert (complete["gpu_hours"] * 3600, incomplete["gpu_hours"] * 3600) == pytest.approx((70, expected_seconds))


def test_gpus_are_not_priced_without_rates_or_measured_durations(price_log, tmp_path):
    assert [*price_log(make_records(2, 1, latency_ms=5), extra_toml="[gpu]\nhourly = 1")] == [
        "a API, no caching",
        "a API, cached",
    ]
    assert "GPUs are not priced" in run_cli("cost", tmp_path / "log", "--prices", tmp_path / "prices.toml").stdout


def test_a_burst_that_the_average_hides_shows_as_a_long_wait(price_log):
    log = make_records(100, 0, cached_tokens=0) + make_records(1, 0, time=START_TIME + 3600, cached_tokens=0)
    dedicated = price_log(log, extra_toml=GPU_WITH_RATES)["dedicated GPU"]
    assert (dedicated["gpus"], dedicated["longest_wait_seconds"]) == (1, pytest.approx(99 * 2))


@pytest.mark.parametrize("logged_hits", [[0, 0, 0], [0, 1024, 0], [4096, 1024, 8192]])
def test_logged_hits_take_precedence_over_an_equal_cache_key(price_log, logged_hits):
    log = [
        {
            "time": START_TIME + index,
            "input_tokens": 20_000,
            "output_tokens": 0,
            "prompt_cache_key": "a",
            "cached_tokens": hit,
        }
        for index, hit in enumerate(logged_hits)
    ]
    cached = price_log(log, write_multiplier=1)["a API, cached"]
    assert (cached["measured_read_tokens"], cached["estimated_read_tokens"]) == (sum(logged_hits), 0)
    assert cached["total"] == pytest.approx(60_000 - 0.9 * sum(logged_hits))


def test_hits_that_the_log_does_not_report_are_labeled_as_estimates(price_log, tmp_path):
    log = make_records(1, 0, prompt_tokens=5000) + make_records(1, 0, time=START_TIME + 1)
    options = price_log(log, extra_toml=GPU_WITH_RATES)
    cached = options["a API, cached"]
    assert (cached["basis"], cached["measured_read_tokens"], cached["estimated_read_tokens"]) == ("estimated", 0, 5000)
    assert options["shared GPU"]["gpu_hours"] * 3600 == pytest.approx(20_000 / 10_000)
    table = run_cli("cost", tmp_path / "log", "--prices", tmp_path / "prices.toml").stdout
    assert "5,000 more estimated" in table and "without them, the total is 31,250" in table
    logged = price_log(make_records(1, 0, cached_tokens=15_000, cache_write_tokens=5000))["a API, cached"]
    assert (logged["basis"], logged["read_tokens"]) == ("measured", 15_000)


def test_a_logged_hit_is_lost_after_the_ttl(price_log):
    assert price_log(make_records(3, 600, cached_tokens=9000))["a API, cached"]["read_tokens"] == 9000


def test_embedding_requests_are_not_priced_as_generation(price_log):
    log = make_records(1, 0, **USAGE_LOG_FIELDS) + make_records(5, 1, **USAGE_LOG_FIELDS | {"api": "embed"})
    assert price_log(log)["a API, no caching"]["total"] == 20_000


def test_exported_nulls_are_not_a_shared_prefix(tmp_path):
    (tmp_path / "log").write_text(CANONICAL_CSV.replace(",a\n", ",NULL\n"))
    assert run_cli_json("cost", tmp_path / "log")["requests_without_prefix_id"] == 2


@pytest.mark.parametrize(
    ("date_format", "day_first"),
    [
        ("%Y-%m-%dT%H:%M:%S.%fZ", None),
        ("%Y-%m-%d %H:%M:%S,%f", True),
        ("%Y/%m/%d %H:%M:%S.%f", True),
        ("%d/%m/%Y %H:%M:%S.%f", True),
        ("%m/%d/%y %I:%M:%S.%f %p", False),
        ("%H:%M:%S.%f,%d.%m.%Y", None),
        ("%d-%b-%Y %H:%M:%S.%f UTC", None),
        ("%a %b %d %Y %H:%M:%S.%f GMT%z", None),
        ("%Y%m%dT%H%M%S.%f", None),
    ],
)
def test_a_formatted_time_is_parsed_to_the_same_instant(date_format, day_first):
    rng = random.Random(0)
    for _ in range(100):
        expected = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.uniform(0, 366 * 86_400))
        local_time = expected.astimezone(timezone(timedelta(hours=2 if "%z" in date_format else 0)))
        assert parse_timestamp(local_time.strftime(date_format), day_first) == pytest.approx(
            expected.timestamp(), abs=1e-5
        )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (2027010409, "YYYYMMDDHH"),
        ("2027010409300", "YYYYMMDDHH"),
        ("27-01-04 10:00", "start or end with the year"),
        ("01 02 2027 10:00", "day first or month first"),
        ("2027-01-04 10:00 CST", "ambiguous time zone CST"),
        ("10:00:30", "must be a date and time"),
        (12, "must be a date and time"),
    ],
)
def test_an_ambiguous_or_incomplete_time_is_rejected(value, message):
    with pytest.raises(ValueError, match=message):
        parse_timestamp(value, None)


def test_compact_dates_and_unix_timestamps_are_told_apart():
    values = (202701040930, "20270104093000", 1799055000, 1799055000_000, "1799055000,0")
    assert {parse_timestamp(value, None) for value in values} == {1799055000}


@pytest.mark.parametrize(
    "serialize",
    [
        json.dumps,
        lambda records: json.dumps(records, indent=2),
        lambda records: "# Exported on Monday\n\n// by a script\n" * 20 + "\r".join(map(json.dumps, records)),
        lambda records: "".join(json.dumps(record, indent=1) for record in records),
    ],
)
def test_json_format_variants_produce_the_same_result(tmp_path, serialize):
    records = make_records(9, 1, prefix_id="[#a]")
    (tmp_path / "saved").write_text(serialize(records), newline="")
    assert run_cli_json("cost", tmp_path / "saved") == run_cli_json(
        "cost", write_json_lines(tmp_path / "clean", records)
    )


@pytest.mark.parametrize("seed", range(5))
def test_order_does_not_matter_and_every_token_is_billed_once(price_log, seed):
    rng = random.Random(seed)
    log = [
        make_records(1, 0, time=START_TIME + offset, prefix_id=rng.choice("abc"), prefix_tokens=rng.randrange(20_000))[
            0
        ]
        for offset in rng.sample(range(9000), 60)
    ]
    cached = price_log(log)["a API, cached"]
    assert price_log(rng.sample(log, len(log)))["a API, cached"] == cached and cached["read_tokens"]
    assert cached["read_tokens"] + cached["written_tokens"] + cached["uncached_tokens"] == 60 * 20_000


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n\r\n"),
        "Usage, January\n\n"
        + CANONICAL_CSV.upper().replace(",A", ",a").replace(",", ";").replace("20500", "20.500")
        + ";;;\nTotal;41.000;20;\n",
        "Timestamp, Input Tokens, Output tokens, Prefix ID\n"
        '1/14/2027 10:00 AM, "20,500", 10, a\n"Jan 14, 2027 10:04", 20500.0, 10, a\n',
        "Date\tTime\tprompt_tokens\tcompletion_tokens\tprefix\n14.01.2027\t10:00\t20500\t10\ta\n2027/01/14\t10:04\t20500\t10\ta\n",
        CANONICAL_CSV.replace("2027-01-14T10:00:00Z", "1799920800000").replace("10:04:00Z", "11:04:00+01:00"),
        f"```csv\n{CANONICAL_CSV.rstrip()}\n```\n",
        '```json\n{"time": 1799920800, "prompt_tokens": 20500, "completion_tokens": 10, "prefix_id": "a"}\n'
        '{"time": 1799921040, "prompt_tokens": 20500, "completion_tokens": 10, "prefix_id": "a"}\n```\n',
    ],
    ids=range(7),
)
def test_log_format_variants_produce_the_same_result(tmp_path, text):
    for name, content in (("clean", CANONICAL_CSV), ("saved", text)):
        (tmp_path / name).write_text(content, newline="")
    assert run_cli_json("cost", tmp_path / "saved") == run_cli_json("cost", tmp_path / "clean")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CANONICAL_CSV.replace("2027-01-14T", "01/02/2027 ").encode(),
            "line 2: time is '01/02/2027 10:00:00Z', which could be day first",
        ),
        (CANONICAL_CSV.replace("20500", "20,500").encode(), "line 2: the row has 5 cells"),
        (CANONICAL_CSV.replace("20500", "-1").encode(), "prompt_tokens is '-1'"),
        (CANONICAL_CSV.replace("time", "when").encode(), "time (or timestamp) is missing"),
        (CANONICAL_CSV.encode("utf-16"), "UTF-8"),
        (CANONICAL_CSV.splitlines()[0].encode(), "no requests"),
        (json.dumps([*make_records(3, 1), {"time": START_TIME}], indent=1).encode(), "line 20: prompt_tokens (or"),
        (b'# a comment\n{"time": 1,\n{"time": 2}', "line 2: the JSON object is incomplete"),
        (b"time,input_tokens,output_tokens\n2027-01-04,5,5\n2027-01-05,5,5", "no times of day"),
    ],
    ids=range(9),
)
def test_ambiguous_or_invalid_logs_are_rejected_with_the_cause(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    result = run_cli("cost", tmp_path / "log")
    assert result.exit_code == 1 and message in result.stderr


def test_non_breaking_spaces_in_prices_are_named_as_the_cause(tmp_path):
    (tmp_path / "log").write_text(CANONICAL_CSV)
    (tmp_path / "prices.toml").write_text("[api.a]\ninput =\u00a01\n")
    result = run_cli("cost", tmp_path / "log", "--prices", tmp_path / "prices.toml")
    assert result.exit_code == 1 and "line 2" in result.stderr and "non-breaking spaces" in result.stderr


def test_example_prices_are_labeled_as_examples(tmp_path):
    (tmp_path / "log").write_text(CANONICAL_CSV)
    assert (
        "EXAMPLES" in run_cli("cost", tmp_path / "log").stdout and "date = " in run_cli("cost", "--print-prices").stdout
    )
