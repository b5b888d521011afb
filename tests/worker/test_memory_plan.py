import json
import re

import pytest

from testing.random_models import BASE_CONFIG, make_greedy_params, make_random_prompt
from tests.engine_helpers import make_tiny_engine
from trunkline import StartupError
from trunkline.config.units import parse_size
from trunkline.engine import factory
from trunkline.system.resource_limits import read_cgroup_cpu_quota, read_cgroup_memory_headroom

GIB = 1 << 30
# 2 layers, 2 KV heads of 32 channels, keys and values, 2 bytes each.
TOKEN_BYTES = 512


@pytest.fixture
def long_context_model(tmp_path, monkeypatch):
    """Return a model directory without weights, so any rejection provably happens before weights are loaded."""
    monkeypatch.setattr(factory, "get_available_memory", lambda: GIB)
    config = BASE_CONFIG | {"model_type": "llama", "max_position_embeddings": 131_072}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_default_max_model_len_is_reduced_to_fit_the_pool_and_logged(long_context_model, caplog):
    caplog.set_level("INFO", "trunkline")
    engine = make_tiny_engine(long_context_model, load_format="dummy", kv_cache_size=8192 * TOKEN_BYTES)
    assert engine.core.info.max_model_len == 8192
    assert "8,192 tokens (reduced from the model's 131,072" in caplog.text
    [result] = engine.generate(make_random_prompt(8190), make_greedy_params(100))
    assert (len(result.token_ids), result.choices[0].finish_reason) == (2, "length")


def test_oversized_max_model_len_error_suggests_a_valid_value(long_context_model):
    with pytest.raises(
        StartupError, match=r"131072 tokens needs 64 MiB .*512 bytes per token.* 4 MiB.*len 8192 would fit"
    ):
        make_tiny_engine(long_context_model, kv_cache_size="4MiB", max_model_len=131_072)


def test_oversized_kv_cache_size_error_suggests_a_valid_value(long_context_model):
    with pytest.raises(StartupError, match=r"1.00 GiB of RAM available - .* of weights - .* of workspace") as raised:
        make_tiny_engine(long_context_model, kv_cache_size="2GiB")
    suggested_size = re.search(r"--kv-cache-size (\w+) would fit", str(raised.value))[1]
    engine = make_tiny_engine(long_context_model, kv_cache_size=suggested_size, load_format="dummy")
    assert engine.cache_stats()["kv_bytes_total"] == parse_size(suggested_size)


def test_model_larger_than_memory_is_rejected(long_context_model, monkeypatch):
    monkeypatch.setattr(factory, "get_available_memory", lambda: 1 << 20)
    with pytest.raises(StartupError, match="The model does not fit"):
        make_tiny_engine(long_context_model)


@pytest.mark.parametrize("kv_cache_type", ["auto", "q8", "q4"])
def test_default_pool_is_a_fraction_of_memory_and_matches_the_reported_size(long_context_model, kv_cache_type):
    engine = make_tiny_engine(long_context_model, load_format="dummy", kv_cache_size=None, kv_cache_type=kv_cache_type)
    allocated = sum(tensor.nbytes for tensor in engine.core.runner.cache.list_tensors())
    assert GIB / 8 < allocated == engine.cache_stats()["kv_bytes_total"] < GIB / 4


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 * GIB), ("1.5 gb", 1_500_000_000), (" 64Mi", 64 << 20), ("77", 77)]
)
def test_parse_size_accepts_common_notations(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1GiB", "1,5GiB", "lots"])
def test_parse_size_rejects_malformed_sizes(text):
    with pytest.raises(StartupError, match="not a size"):
        parse_size(text)


CGROUPS = {
    "v2, limited by a parent": {
        "proc/self/cgroup": "0::/team/job\n",
        "sys/fs/cgroup/team/job/memory.max": "max",
        "sys/fs/cgroup/team/job/memory.current": "100",
        "sys/fs/cgroup/team/job/cpu.max": "max 100000",
        "sys/fs/cgroup/team/memory.max": "1000",
        "sys/fs/cgroup/team/memory.current": "400",
        "sys/fs/cgroup/team/memory.stat": "anon 250\ninactive_file 100\nactive_file 50\n",
        "sys/fs/cgroup/team/cpu.max": "250000 100000",
    },
    "v1, in a container that mounts only its own group": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "400",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 150\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("name", CGROUPS)
def test_cgroup_memory_and_cpu_limits_are_read(tmp_path, name):
    for path, content in CGROUPS[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(content)
    assert (read_cgroup_memory_headroom(tmp_path), read_cgroup_cpu_quota(tmp_path)) == (750, 2.5)
