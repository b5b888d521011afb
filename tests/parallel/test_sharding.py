"""Tests how a model is divided, which sizes are rejected, and what `plan` reports. No rank is started."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from bench.gpu_suite.engine_benchmarks import LLAMA_3_1_8B
from bench.tensor_parallel import LLAMA_3_1_70B
from testing.random_models import save_family
from tests.cli.helpers import run_cli, run_cli_json
from trunkline import Engine, StartupError
from trunkline.client.replicas.cluster import _plan_replica_resources
from trunkline.config.engine_options import EngineOptions
from trunkline.kernels.reference.ops import ReferenceOps
from trunkline.models.config_parser import parse_config
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.source_selection import open_tensor_source
from trunkline.models.loader.weight_loader import load_weights
from trunkline.models.sharding import shard_config, split_dimension


@pytest.fixture
def llama_directory(tmp_path):
    """A 70B model without weights, so a test that tried to load it would fail with another error."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_1_70B))
    return tmp_path


def test_parts_cover_a_dimension_on_group_boundaries_and_balance_over_the_layers():
    for _ in range(300):
        rank_count, alignment = random.randint(1, 8), random.choice([1, 32, 96, 128, 256])
        size = 2 * random.randint(rank_count, random.choice([40, 20_000]))
        totals = [0] * rank_count
        for layer_index in range(rank_count):
            parts = [
                split_dimension(SimpleNamespace(rank=rank, rank_count=rank_count), size, alignment, layer_index)
                for rank in range(rank_count)
            ]
            assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), size]
            assert all(part and len(part) % 2 == 0 for part in parts)
            assert size < alignment * rank_count or all(part.start % alignment == 0 for part in parts)
            totals = [total + len(part) for total, part in zip(totals, parts, strict=True)]
        # Only the last group may be short.
        assert max(totals) < size + max(alignment, 64)


def test_a_rank_reads_only_its_part_of_the_matrices(tmp_path):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_key_value_heads": 4}
    save_family(tmp_path, "qwen3_5_moe", **heads, vocab_size=1024, moe_intermediate_size=128)
    checkpoint, ops = Checkpoint.from_pretrained(str(tmp_path)), ReferenceOps(torch.device("cpu"), torch.float32)

    def count_read_elements(rank, rank_count):
        config, counts = shard_config(parse_config(checkpoint.config), rank, rank_count), []
        source = open_tensor_source(checkpoint, checkpoint.fetch_weight_files(), config, ops)
        read_matrix = source.read_matrix
        source.read_matrix = lambda *arguments: counts.append((x := read_matrix(*arguments)).numel()) or x
        load_weights(config, source, ops)
        return sum(counts)

    assert max(count_read_elements(rank, 4) for rank in range(4)) < 1.05 / 4 * count_read_elements(0, 1)


@pytest.mark.parametrize(
    ("size", "gpu_count", "message"),
    [
        (3, 0, "3 does not divide this model's 64 attention heads. Sizes that work: 1, 2, 4, 8, 16, 32, 64.$"),
        (8, 6, "8 needs 8 GPUs, but 6 are visible. Sizes that work: 1, 2, 4.$"),
    ],
)
def test_a_bad_size_is_rejected_before_any_rank_starts(llama_directory, monkeypatch, size, gpu_count, message):
    monkeypatch.setattr("trunkline.engine.tensor_parallel.FollowerProcesses", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with pytest.raises(StartupError, match=message):
        Engine(llama_directory, tensor_parallel_size=size, device="cuda" if gpu_count else "cpu")


def test_kv_heads_must_divide_the_size_or_be_a_multiple_of_it():
    config = parse_config(LLAMA_3_1_8B | {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 768})
    with pytest.raises(StartupError, match=r"4 does not divide this model's 3 KV heads. Sizes that work: 1, 3, 6, 12."):
        shard_config(config, 0, 4)


def test_each_replica_gets_its_gpus_from_one_node(llama_directory):
    options, nodes = EngineOptions(llama_directory, tensor_parallel_size=4), [{"CPU": 8}, {"GPU": 6}, {"GPU": 6}]
    assert _plan_replica_resources(options, 2, nodes, is_local=False)[1] == {"num_cpus": 0, "num_gpus": 4}
    with pytest.raises(StartupError, match=r"4 GPUs on one node .* have 0, 6, 6. Sizes that work: 1, 2.$"):
        _plan_replica_resources(options, 3, nodes, is_local=False)


def test_plan_gives_each_gpu_its_share_and_suggests_the_fewest_gpus(llama_directory):
    arguments = ("plan", llama_directory, "--memory", "80GiB", "--concurrency", 16)
    plans = {size: run_cli_json(*arguments, "-tp", size) for size in (1, 2, 4, 16)}
    for size, plan in plans.items():
        assert plan["weight_bytes"] == pytest.approx(2 * 70.55e9, rel=0.03)
        assert plan["per_rank"]["weight_bytes"] == pytest.approx(plan["weight_bytes"] / size, rel=0.001)
        # Beyond eight ranks, the eight KV heads are replicated.
        assert plan["per_rank"]["kv_bytes"] == (40 << 30) // min(size, 8) == plan["kv_bytes_total"] // size
        assert (plan["memory"]["fits"], plan["memory"]["min_tensor_parallel_size"]) == (size >= 4, 4)
    assert "--tensor-parallel-size 4" in plans[1]["memory"]["changes"][-1]
    assert "Each of 4 GPUs" in run_cli(*arguments, "-tp", 4).stdout
    assert "Sizes that work" in run_cli(*arguments, "-tp", 5).stderr
