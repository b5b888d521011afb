"""The attention microbenchmark: one layer's time over batch, context, GQA ratio, head size, format and tree."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from bench.common.report import Row
from bench.gpu_suite.attention_baselines import time_baselines
from bench.gpu_suite.ceilings import HardwarePeaks, measure_peaks
from bench.gpu_suite.tuning import load_tuned_ops
from trunkline.kernels.kv_layout import LayerFormat
from trunkline.kernels.ops import Ops
from trunkline.worker.autotune.attention_case import FORMATS, AttentionCase, HeadConfig, PrefixTree
from trunkline.worker.autotune.timing import CACHE_FLUSH_BYTES, Timing, measure_ops

LLAMA_8B = HeadConfig(num_kv_heads=8, num_queries_per_kv=4, head_dim=128)
SMOL_135M = HeadConfig(num_kv_heads=3, num_queries_per_kv=3, head_dim=64)
_MAX_LAYERS = 32


def _get_scale(device: torch.device, small: bool) -> tuple[HeadConfig, int, int, int]:
    """Return the heads, the batch size, the context length and each sequence's own length."""
    if small:
        return HeadConfig(1, 4, 32), 8, 256, 32
    return (LLAMA_8B, 64, 8192, 512) if device.type == "cuda" else (SMOL_135M, 16, 4096, 128)


def _list_shapes(
    heads: HeadConfig, batch_size: int, context_length: int, suffix_length: int
) -> Iterator[tuple[str, HeadConfig, PrefixTree, bool]]:
    """Yield what varies, the heads, the tree, and whether to time every format."""
    for size in (1, batch_size // 8, 4 * batch_size):
        yield "batch", heads, PrefixTree(((size, context_length),)), False
    for length in (context_length // 16, 4 * context_length):
        yield "context", heads, PrefixTree(((batch_size, length),)), False
    for num_queries_per_kv in (1, 8):
        yield (
            "group",
            replace(heads, num_queries_per_kv=num_queries_per_kv),
            PrefixTree(((batch_size, context_length),)),
            False,
        )
    yield "head size", replace(heads, head_dim=192 - heads.head_dim), PrefixTree(((batch_size, context_length),)), False
    for levels in (
        ((1, context_length), (batch_size, suffix_length)),
        ((1, context_length), (4 * batch_size, suffix_length)),
        (
            (1, context_length // 4),
            (4, context_length // 4),
            (2, context_length // 4),
            (batch_size // 8, suffix_length),
        ),
        ((batch_size // 2, context_length // 2), (2, suffix_length)),
        ((1, 512), (8, suffix_length)),
        ((1, context_length), (2, suffix_length)),
        ((1, 64), (batch_size, context_length // 4)),
    ):
        yield "tree", heads, PrefixTree(levels), False
    yield (
        "mixed rows",
        heads,
        PrefixTree(((1, context_length), (batch_size, suffix_length)), row_counts=(1, 1, 1, 16)),
        False,
    )


def make_uncached_case(ops: Ops, heads: HeadConfig, bits: LayerFormat, tree: PrefixTree) -> AttentionCase:
    """Return a case with enough layers that a pass over all of them evicts each from the processor's caches."""
    layer_bytes = tree.distinct_token_count * heads.num_kv_heads * heads.head_dim * sum(bits) // 8
    layer_count = 1 if tree.row_counts[0] > 64 else min(_MAX_LAYERS, math.ceil(CACHE_FLUSH_BYTES / layer_bytes))
    return AttentionCase(ops, heads, bits, tree, layer_count=layer_count)


def time_case(case: AttentionCase) -> Timing:
    return measure_ops(case.ops, case.run_attention, len(case.cache.layers))


def _prepare_ops(device: torch.device) -> tuple[Ops, HardwarePeaks]:
    ops = load_tuned_ops(device)
    return ops, measure_peaks(ops)


def _measure_shapes(
    ops: Ops, ceilings: HardwarePeaks, shapes: Iterable[tuple[str, HeadConfig, PrefixTree, bool]]
) -> Iterator[Row]:
    yield {f"giga_{name}_per_s": value / 1e9 for name, value in vars(ceilings).items()}
    for varied, heads, tree, every_format in shapes:
        for name, bits in itertools.islice(FORMATS.items(), None if every_format else 1):
            case = make_uncached_case(ops, heads, bits, tree)
            if bits == LayerFormat():
                peers, failures = time_baselines(case)
            timing, read = time_case(case), case.bytes_read
            case.rebuild_metadata(share_prefixes=False)
            # Where nothing was shared, both settings give the same metadata.
            unshared = timing if case.bytes_read == read else time_case(case)
            plain_peers = [seconds for peer, seconds in peers.items() if peer != "cascade"]
            yield {
                "sweep": varied.ljust(12),
                "tree": str(tree).ljust(32),
                "heads": f"{heads.num_kv_heads}x{heads.num_queries_per_kv}x{heads.head_dim}",
                "format": name,
                "us": timing.seconds * 1e6,
                "spread": timing.spread,
                "read/distinct": read / case.distinct_bytes,
                "of_bandwidth": case.distinct_bytes / timing.seconds / ceilings.bytes,
                "tflops": case.flops / timing.seconds / 1e12,
                "of_flops": case.flops / timing.seconds / ceilings.flops,
                "vs_unshared": unshared.seconds / timing.seconds,
                "vs_peer": min(plain_peers) / timing.seconds if plain_peers else None,
                "vs_cascade": peers["cascade"] / timing.seconds if "cascade" in peers else None,
                "peers_us": {peer: round(seconds * 1e6, 1) for peer, seconds in peers.items()},
                "peer_failures": failures,
            }
            del case


def measure_targets(device: torch.device, *, small: bool) -> Iterator[Row]:
    """Time the headline shapes in every KV format."""
    heads, batch, context, suffix_length = _get_scale(device, small)
    shapes = [
        ("decode", heads, PrefixTree(((batch, context),)), True),
        ("tree", heads, PrefixTree(((4, context), (batch // 4, suffix_length))), True),
        ("prefill", heads, PrefixTree(((1, context),), row_counts=(context,)), True),
        (
            "long context",
            heads,
            PrefixTree(((1, 8 * context + 2 * suffix_length - 24),), row_counts=(2 * suffix_length - 24,)),
            True,
        ),
    ]
    return _measure_shapes(*_prepare_ops(device), shapes)


def sweep_attention(device: torch.device, *, small: bool) -> Iterator[Row]:
    shapes = itertools.islice(_list_shapes(*_get_scale(device, small)), 1 if small else None)
    return _measure_shapes(*_prepare_ops(device), shapes)
