"""Data written by commit ac80af3 loads without loss. `data/write_stored_data.py` describes the fixture."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch

from tests.cli.helpers import run_cli_json
from tests.server.harness import KEYS, run_server
from trunkline.kernels.kv_layout import KVLayout, LayerFormat, SlidingWindow
from trunkline.kernels.ops import Precision
from trunkline.server.observability.usage_log import UsageLog
from trunkline.server.tenants import Tenants
from trunkline.worker.fingerprint import compute_hash, serialize_layout, serialize_precision
from trunkline.worker.kv_quantization import format_selection

FIXTURE = Path(__file__).parent / "data" / "ac80af3"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
HEADERS = {"X-User": "user-1"}
# The largest logprob difference between processors. A 4-bit value at a rounding boundary can take the adjacent code.
TOLERANCE = {"auto": 2e-4, "q4": 0.1}


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    """Copy the fixture, and set the clock to ten minutes after it was written."""
    offset = EXPECTED["written_at"] + 600 - time.time()
    monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + offset)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stored" / "state"))
    return shutil.copytree(FIXTURE, tmp_path / "stored")


def start_server(directory, kv_type="auto", **options):
    tenants = Tenants.load(path=directory / "keys.toml")
    options = {"dtype": "float32", "kv_cache_type": kv_type, "kv_cache_max_kl": 0.05, "max_model_len": 1024} | options
    return run_server(directory / "model", tenants=tenants, cache_dir=directory / "cache", **options)


@pytest.mark.parametrize("kv_type", ["auto", "q4"])
def test_stored_blocks_leases_cached_contents_and_self_check_are_used(stored_directory, monkeypatch, kv_type):
    expected, block_files = EXPECTED[kv_type], set(stored_directory.rglob("*.kv"))
    monkeypatch.setattr(
        format_selection, "run_self_check", lambda *_: pytest.fail("The saved self-check was not loaded.")
    )
    monkeypatch.setattr("trunkline.offload.manager.ThroughputEstimator.record_sample", lambda *_: None)
    with start_server(stored_directory, kv_type) as server:
        assert server.get_stats()["kv_format"] == expected["kv_format"]
        leases = server.send_request("GET", "/v1/cache/leases", headers=HEADERS).json()["data"]
        assert leases == expected["leases"] and len(leases) == 2
        assert server.send_request("GET", "/v1/cache/leases", KEYS[1]).json()["data"] == []

        for completion in expected["completions"]:
            response = server.create_completion(headers=HEADERS, **completion["request"])
            assert (response["prompt_cache"]["tier"], response["prompt_cache"]["cached_tokens"]) == ("disk", 64)
            logprobs = response["choices"][0]["logprobs"]["token_logprobs"]
            assert logprobs == pytest.approx(completion["logprobs"], abs=TOLERANCE[kv_type])

        resource = expected["cached_content"]
        assert server.send_request("GET", f"/v1beta/{resource['name']}", headers=HEADERS).json() == resource
        assert server.send_request("GET", f"/v1beta/{resource['name']}", KEYS[1]).status_code == 403
        body = {"cachedContent": resource["name"], "contents": [{"role": "user", "parts": [{"text": "Well?"}]}]}
        body["generationConfig"] = {"maxOutputTokens": 1}
        report = server.send_request("POST", "/v1beta/models/tiny:generateContent", headers=HEADERS, **body).json()
        full_block_tokens = resource["usageMetadata"]["totalTokenCount"] // 32 * 32
        assert (report["prompt_cache"]["tier"], report["prompt_cache"]["cached_tokens"]) == ("disk", full_block_tokens)

        assert server.send_request("DELETE", "/v1/cache/leases?prompt_cache_key=group").json() == {"released": 1}
        assert server.get_stats()["tiers"]["disk"]["errors"] == server.get_stats()["tiers"]["disk"]["damaged"] == 0
    assert block_files and block_files <= set(stored_directory.rglob("*.kv"))


def test_the_stored_keys_file_keeps_its_quotas():
    quota = Tenants.load(path=FIXTURE / "keys.toml").quotas["first"]
    assert (quota.lease_bytes, quota.reserved_share) == (1 << 20, 0.1)


def test_the_stored_usage_log_is_priced_and_appended_to(stored_directory):
    log_path = stored_directory / "usage.jsonl"
    stored_text = log_path.read_text()
    assert run_cli_json("cost", log_path)["requests"] == len(stored_text.splitlines()) == 6
    with start_server(stored_directory, state_options={"usage_log": UsageLog(log_path)}) as server:
        server.create_completion("Hello")
    assert log_path.read_text().startswith(stored_text) and run_cli_json("cost", log_path)["requests"] == 7


@pytest.mark.parametrize(("bits", "arguments", "window", "state_shape", "expected"), EXPECTED["layouts"])
def test_a_layout_has_the_released_digest(bits, arguments, window, state_shape, expected):
    # The set is filled in reverse order, which must not change the hash.
    window = window and SlidingWindow(*window[:3], frozenset(reversed(window[3])))
    formats = tuple(LayerFormat(*pair) for pair in bits)
    assert compute_hash(serialize_layout(KVLayout(formats, *arguments, window, state_shape))) == expected


@pytest.mark.parametrize(("names", "expected"), EXPECTED["precisions"])
def test_a_precision_has_the_released_digest(names, expected):
    assert compute_hash(serialize_precision(Precision(*(getattr(torch, name) for name in names)))) == expected


def test_an_object_is_never_hashed_by_its_class_and_field_names():
    with pytest.raises(TypeError, match="LayerFormat must be serialized"):
        compute_hash(LayerFormat())
