"""Tests the attention metadata of large steps, with an H100's cost model and Llama-3.1-8B's head counts."""

import math

import pytest

from trunkline.kernels.kv_layout import BLOCK_SIZE, KVLayout
from trunkline.kernels.triton.configs import H100, get_default_profile
from trunkline.worker.attention.metadata_builder import AttentionMetadataBuilder
from trunkline.worker.attention.partitioner import SplitKVPartitioner
from trunkline.worker.autotune.attention_case import FORMATS, PrefixTree, count_bytes_read, make_tree_chunks
from trunkline.worker.memory_plan import BatchLimits

NUM_KV_HEADS, NUM_QUERIES_PER_KV = 8, 4


def make_builder(bits=FORMATS["16-bit"], share_prefixes=True):
    layout = KVLayout((bits,), NUM_KV_HEADS, 128, "bfloat16")
    profile = get_default_profile(H100, 128, NUM_QUERIES_PER_KV, layout.quantized_bits)
    partitioner = SplitKVPartitioner(
        profile, BLOCK_SIZE, NUM_QUERIES_PER_KV, NUM_KV_HEADS, BatchLimits(4096, 256).max_entries
    )
    return AttentionMetadataBuilder(
        partitioner, has_unquantized_pool=layout.has_unquantized_pool, share_prefixes=share_prefixes
    )


def measure_read_amplification(tree, bits=FORMATS["16-bit"], share_prefixes=True):
    layout = KVLayout((bits,), NUM_KV_HEADS, 128, "bfloat16")
    metadata = make_builder(bits, share_prefixes).build_metadata(make_tree_chunks(tree, layout.has_unquantized_pool)[0])
    return count_bytes_read(metadata, layout) / (tree.distinct_token_count * layout.block_bytes / BLOCK_SIZE)


@pytest.mark.parametrize("kv_cache_type", FORMATS)
def test_four_prefixes_are_each_read_about_once(kv_cache_type):
    tree = PrefixTree(((4, 8192), (16, 512)))
    assert 1 <= measure_read_amplification(tree, FORMATS[kv_cache_type]) <= 1.25
    assert measure_read_amplification(tree, FORMATS[kv_cache_type], share_prefixes=False) > 8


def test_nested_prefixes_are_shared_at_every_depth():
    assert measure_read_amplification(PrefixTree(((2, 4096), (2, 4096), (2, 4096), (2, 4096), (2, 64)))) == 1


@pytest.mark.parametrize("levels", [((1, 512), (8, 256)), ((1, 32), (64, 2048))], ids=["small batch", "short prefix"])
def test_prefix_is_not_shared_when_the_cost_exceeds_the_saving(levels):
    assert measure_read_amplification(PrefixTree(levels)) == measure_read_amplification(
        PrefixTree(levels), share_prefixes=False
    )


@pytest.mark.parametrize("levels", [((1, 8192),), ((8, 8192),), ((256, 8192),), ((1, 8192), (64, 512))], ids=str)
def test_every_launch_fills_its_waves_with_equal_items(levels):
    metadata = make_builder().build_metadata(make_tree_chunks(PrefixTree(levels), has_unquantized_pool=False)[0])
    task_counts = get_default_profile(H100, 128, NUM_QUERIES_PER_KV, None).task_counts
    for (first, count), task_count in zip(metadata.launch_groups, task_counts, strict=False):
        if count:
            keys, waves = metadata.items[first : first + count, 1], count * NUM_KV_HEADS / task_count
            assert waves >= 0.9 * math.ceil(waves) and keys.max() <= 1.25 * keys.mean()


@pytest.mark.parametrize("kv_cache_type", FORMATS)
def test_metadata_is_reused_across_decode_steps(kv_cache_type):
    builder, tree = make_builder(FORMATS[kv_cache_type]), PrefixTree(((4, 8192), (16, 500)))
    chunks = make_tree_chunks(tree, has_unquantized_pool=kv_cache_type == "q4")[0]
    first = builder.build_metadata(chunks)
    for _ in range(90):
        for chunk in chunks:
            chunk.start += 1
            if chunk.start % BLOCK_SIZE == 0:
                chunk.block_table.append(0)
        metadata = builder.build_metadata(chunks)
    assert metadata.entry_rows is first.entry_rows
    assert metadata.entry_key_counts.sum() == 64 * (tree.context_length + 90)
    assert builder.build_metadata(chunks[1:]).entry_rows is not first.entry_rows
