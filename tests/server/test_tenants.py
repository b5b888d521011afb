"""Tests the keys file, tenant isolation, metrics and the usage log."""

import json
import random
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from tests.server.harness import KEYS, make_random_text, run_server, wait_until
from trunkline import StartupError
from trunkline.cli.main import app
from trunkline.protocol.cache_control import TenantQuota
from trunkline.server.observability.usage_log import UsageLog
from trunkline.server.tenants import Tenants, hash_api_key


def format_key_hashes(*keys):
    return json.dumps([hash_api_key(key.encode()) for key in keys])


KEYS_FILE = f"""
[tenants.ops]
keys = {format_key_hashes(KEYS[0])}
admin = true

[tenants.research]
keys = {format_key_hashes("ann", "bob")}
lease_quota = "1MiB"
reserved_share = "20%"

[tenants.webui]
keys = {format_key_hashes("front")}
subtenant_header = "X-OpenWebUI-User-Id"
"""


def load_tenants(tmp_path, text):
    (tmp_path / "keys.toml").write_bytes(text.encode())
    return Tenants.load(path=tmp_path / "keys.toml")


@pytest.fixture(scope="module")
def multi_tenant_server(model_directory, tmp_path_factory):
    with run_server(model_directory, tenants=load_tenants(tmp_path_factory.mktemp("keys"), KEYS_FILE)) as server:
        yield server


def test_a_keys_file_accepts_a_byte_order_mark_crlf_and_uppercase_hash_prefixes(tmp_path):
    tenants = load_tenants(tmp_path, KEYS_FILE)
    assert tenants.quotas["research"] == TenantQuota(1 << 20, 0.2)
    assert load_tenants(tmp_path, "\ufeff" + KEYS_FILE.replace("\n", "\r\n").replace("sha256", "SHA256")) == tenants


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tenants.a]\nkeys = ["plain-secret"]', "holds hashes"),
        ('[tenants.a]\nkey = "plain-secret"', "tenants.a.key: Extra"),
        ("[tenants.a]\nreserved_share = 0.2", 'like "20%"'),
        ('[tenants.a]\nlease_quota = "lots"', "tenants.a.lease_quota"),
        ('[tenants."a b"]', "a name is"),
        ("[tenants.a]", "lists no keys"),
        (
            f"[tenants.a]\nkeys = {format_key_hashes('k')}\n[tenants.b]\nkeys = {format_key_hashes('k')}",
            "already belongs to a",
        ),
        ("tenants = ", "TOML"),
    ],
)
def test_an_invalid_keys_file_is_rejected_without_echoing_a_key(tmp_path, text, message):
    with pytest.raises(StartupError, match=message) as exc_info:
        load_tenants(tmp_path, text)
    assert "plain-secret" not in str(exc_info.value)


def test_the_key_command_prints_an_entry_that_authenticates_its_key(tmp_path):
    result = CliRunner().invoke(app, ["key", "research"])
    key = re.search(r"tl-\S+", result.stderr)[0]
    assert (
        key not in result.stdout
        and load_tenants(tmp_path, result.stdout).key_records[hash_api_key(key.encode())].tenant == "research"
    )


def test_a_tenants_keys_share_a_cache_and_its_subtenants_do_not(multi_tenant_server):
    def is_cache_hit(key, user=None):
        headers = {"X-OpenWebUI-User-Id": user} if user else {}
        response = multi_tenant_server.create_completion(make_random_text(100, 1), key, headers)
        return response["prompt_cache"]["cached_tokens"] > 0

    hits = [is_cache_hit("ann"), is_cache_hit("bob"), is_cache_hit("bob", "ignored"), is_cache_hit(KEYS[0])]
    assert hits == [False, True, True, False]
    assert [is_cache_hit("front", user) for user in ("u1", "u2", None, "u1")] == [False, False, False, True]
    response = multi_tenant_server.send_request("DELETE", "/v1/cache", "front", {"X-OpenWebUI-User-Id": "u1"})
    removed = response.json()["removed"]
    assert removed["device_blocks"] == 4 and [is_cache_hit("front", user) for user in ("u1", "u2")] == [False, True]
    assert (
        multi_tenant_server.send_request("GET", "/v1/models", "ann", {"X-Trunkline-Subtenant": "u1"}).status_code == 403
    )


def test_server_wide_statistics_require_an_admin_key(multi_tenant_server):
    tenant_stats, admin_stats = (
        multi_tenant_server.send_request("GET", "/v1/cache", key).json() for key in ("ann", KEYS[0])
    )
    assert {"blocks", "tiers", "requests", "occupancy", "computed_tokens"} <= admin_stats.keys() - tenant_stats.keys()
    assert (
        tenant_stats["own"]["lease_quota_bytes"] == 1 << 20
        and tenant_stats["capacity_tokens"] == admin_stats["capacity_tokens"]
    )
    for path in ("/metrics", "/v1/cache?tenant=ops", "/v1/cache/leases?tenant=*"):
        statuses = [multi_tenant_server.send_request("GET", path, key).status_code for key in ("ann", KEYS[0])]
        assert statuses == [403, 200]


def collect_second_tenant_observations(model_directory, tmp_path, tier, sends_same_prompt):
    rng = random.Random(0)
    probe_prompt, unrelated_prompt, *eviction_prompts = (
        rng.choices(range(100, 9000), k=length) for length in (500, 500, 1000, 1000)
    )
    options = {
        "device": {},
        "host": {"host_cache_size": "8MiB"},
        "disk": {"cache_dir": tmp_path / str(sends_same_prompt)},
    }
    with run_server(
        model_directory, kv_cache_size="2MiB" if tier == "device" else "1MiB", max_model_len=1024, **options[tier]
    ) as server:
        observations = []
        for _ in range(2):
            server.create_completion(
                probe_prompt if sends_same_prompt else unrelated_prompt, cache_salt="copied", prompt_cache={"ttl": "1h"}
            )
            for prompt in eviction_prompts if tier != "device" else ():
                server.create_completion(prompt)
            server.core.offload_manager.drain_queues()
            before = server.get_stats()
            response = server.create_completion(probe_prompt, KEYS[1], cache_salt="copied")
            server.core.offload_manager.drain_queues()
            after = server.get_stats()
            # The computed tokens and restored blocks determine the time to first token, so they stand in for timing.
            work_counts = [after["computed_tokens"] - before["computed_tokens"]]
            work_counts += [
                after["tiers"][name]["restored_blocks"] - before["tiers"][name]["restored_blocks"]
                for name in after["tiers"]
            ]
            listings = [server.send_request("GET", path, KEYS[1]).json() for path in ("/v1/cache", "/v1/cache/leases")]
            observations.append(
                (response["prompt_cache"], response["usage"], response["choices"], work_counts, listings)
            )
        return observations


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_a_tenant_cannot_observe_whether_another_tenant_sent_the_same_prompt(
    model_directory, tmp_path, monkeypatch, tier
):
    monkeypatch.setattr("trunkline.offload.manager.ThroughputEstimator.record_sample", lambda *_: None)
    same, different = (
        collect_second_tenant_observations(model_directory, tmp_path, tier, sends_same_prompt)
        for sends_same_prompt in (True, False)
    )
    assert same == different
    assert [(report["reason"], report["tier"]) for report, *_ in same] == [("first_seen", None), ("hit", tier)]


def test_a_tenant_that_fills_the_queue_does_not_block_other_tenants(model_directory):
    with run_server(model_directory, max_queued=2, max_num_seqs=2) as server:
        body = {"prompt": "hi", "n": 4, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        server.engine_enabled.clear()
        with server.http.stream("POST", "/v1/completions", json=body):
            statuses = [server.send_request("POST", "/tokenize", key, prompt="hi").status_code for key in KEYS]
        server.engine_enabled.set()
        assert statuses == [429, 200]


def test_metrics_and_the_usage_log_agree_with_the_responses(model_directory, tmp_path):
    log = tmp_path / "usage.jsonl"
    with run_server(
        model_directory, state_options={"usage_log": UsageLog(log)}, kv_cache_size="1MiB", max_model_len=1024
    ) as server:
        text = "private words " + make_random_text(400)
        usages = [server.create_completion(prompt, max_tokens=3)["usage"] for prompt in (text, text, [5] * 1020, text)]
        wait_until(lambda: log.read_text().count("\n") == 4)
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {
        (
            sample.name,
            *(label_value for label, label_value in sample.labels.items() if label not in ("model_name", "engine")),
        ): sample.value
        for family in families
        for sample in family.samples
    }
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    prompt_tokens, cached_tokens = usages[0]["prompt_tokens"], usages[1]["prompt_cache_hit_tokens"]
    written_tokens = [usage["prompt_tokens_details"]["cache_write_tokens"] for usage in usages]
    assert written_tokens == [prompt_tokens, 0, 1020, prompt_tokens]
    assert [line["reason"] for line in lines] == ["first_seen", "hit", "first_seen", "evicted"]
    assert [line["cached_tokens"] for line in lines] == [0, cached_tokens, 0, 0] and cached_tokens == prompt_tokens - 1
    assert lines[0]["prefix_id"] == lines[3]["prefix_id"] != lines[2]["prefix_id"]
    assert "private" not in log.read_text() and KEYS[0] not in log.read_text() and not log.stat().st_mode & 0o077
    expected = {
        ("vllm:prefix_cache_queries_total",): 3 * prompt_tokens + 1020,
        ("vllm:prefix_cache_hits_total",): cached_tokens,
        ("vllm:generation_tokens_total",): 12,
        ("vllm:request_success_total", "length"): 4,
        ("vllm:time_to_first_token_seconds_count",): 4,
        ("vllm:num_requests_running",): 0,
        ("vllm:kv_cache_usage_perc",): 0,
        ("trunkline:prompts_total", "evicted"): 1,
        ("trunkline:hit_rate", "requests"): 1 / 4,
        ("trunkline:hit_rate", "input_tokens"): cached_tokens / (3 * prompt_tokens + 1020),
        ("trunkline:hit_rate", "reusable_tokens"): cached_tokens / (cached_tokens + cached_tokens // 32 * 32),
    }
    assert {name: samples[name] for name in expected} == expected
    assert samples["trunkline:prefill_saved_seconds_total",] > 0
    assert (
        sum(value for name, value in samples.items() if name[0] == "trunkline:cache_bytes" and "device" in name)
        == 1 << 20
    )
