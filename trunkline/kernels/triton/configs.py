"""The launch configurations that the tuner chooses among, and the attention planner's costs before it has run.

The first candidate of each list is the default. It compiles without spills, and fits the shared memory of its
architecture: 227 KiB for a block on sm_90, and the 99 KiB of sm_86, sm_89 and sm_120 on every other.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trunkline.kernels.attention_profile import AttentionProfile


@dataclass(frozen=True)
class Gpu:
    capability: int
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability // 10 == 9

    @property
    def supports_pdl(self) -> bool:
        return self.capability >= 90


H100 = Gpu(capability=90, multiprocessors=132)


class AttentionKey(NamedTuple):
    """Identifies a variant of the attention kernel, and the head counts that it is timed with."""

    num_kv_heads: int
    num_queries_per_kv: int
    head_dim: int
    key_bits: int
    value_bits: int
    tile: int
    windowed: bool
    has_sinks: bool
    rotated: bool


@dataclass(frozen=True)
class AttentionConfig:
    keys: int
    """The number of keys in each iteration of the loop."""
    warps: int
    stages: int
    loop: Literal["row_major", "transposed", "warp_specialized"] = "row_major"
    always_mask: bool = False
    """The row-major loop masks every tile, instead of branching around the mask."""
    prefetch_pages: bool = False
    pingpong: bool = False
    max_registers: int | None = None


class LinearKey(NamedTuple):
    outputs: int
    """Of a gated layer, both the gate's and the up projection's."""
    inputs: int
    has_bias: bool
    gated: bool
    max_rows: int


@dataclass(frozen=True)
class LinearConfig:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    prefetch_bytes: int = 12 << 20


# A step of more rows than the last of these always uses cuBLAS.
LINEAR_ROW_LIMITS = (1, 16, 64)


def _get_row_major_config(gpu: Gpu, key: AttentionKey) -> AttentionConfig:
    # Five stages give two buffers of keys and values, because the block table's lookup takes the others.
    head_dim, tile, bits = key.head_dim, key.tile, min(key.key_bits, key.value_bits)
    # Without a limit, the assembler spills some of the narrow quantized variants to fit more programs.
    registers = 255 if bits <= 8 and tile <= 16 else None
    if head_dim > 256:
        keys, warps, stages = 32, 8, 3 if gpu.is_hopper and bits >= 16 else 1
    elif head_dim > 128 and bits <= 8:
        keys, warps, stages = 32, 8, 3 if tile <= 16 else 2
    elif head_dim > 128:
        keys, warps, stages = 32, 4, 5 if gpu.is_hopper and tile <= 16 else 3
    else:
        if tile <= 16:
            keys, warps = (32, 2) if bits == 4 and head_dim == 128 else (64, 2 if bits == 4 else 4)
        elif bits <= 8 and head_dim == 128 and not gpu.is_hopper:
            keys, warps = 32, tile // 8
        else:
            keys, warps = 64 if gpu.is_hopper and bits >= 16 else 32, tile // 16
        # Every thread must have 16 bytes to load.
        keys = max(keys, warps * 32 * 16 * 8 // (head_dim * bits))
        stages = 3 if (tile, head_dim) == (64, 128) and bits <= 8 else 5
    return AttentionConfig(keys, warps, stages, always_mask=tile <= 16, max_registers=registers)


def _supports_transposed(head_dim: int, key_bits: int, value_bits: int) -> bool:
    """Keys and values must both be quantized, and a row must have the 16 words that a matrix instruction needs."""
    return max(key_bits, value_bits) <= 8 and head_dim * min(key_bits, value_bits) >= 256 and head_dim <= 256


def get_plain_attention_config(gpu: Gpu, key: AttentionKey) -> AttentionConfig:
    """Return the fallback, which has no pipelining and masks every tile."""
    return replace(_get_row_major_config(gpu, key), stages=1, always_mask=True)


def _list_transposed_configs(key: AttentionKey) -> list[AttentionConfig]:
    # One warp's registers hold 1,024 accumulators beside the unpacked codes.
    warps = max(1, key.head_dim * key.tile // 1024)
    default = AttentionConfig(64 if warps == 1 else 32 * warps, warps, 3, "transposed")
    return [default, replace(default, stages=2), replace(default, keys=32 if warps == 1 else 2 * default.keys)]


def _list_warp_specialized_configs(key: AttentionKey) -> list[AttentionConfig]:
    default = AttentionConfig(128, 4, 2, "warp_specialized", pingpong=key.tile > 64)
    candidates = [default, replace(default, stages=3, pingpong=False), replace(default, keys=64, stages=4)]
    # With a window's extra mask, only the shorter tile of keys fits in registers.
    return candidates[::-1] if key.windowed else candidates


def list_attention_configs(gpu: Gpu, key: AttentionKey, *, exhaustive: bool = False) -> list[AttentionConfig]:
    row_major = _get_row_major_config(gpu, key)
    prefetching = replace(row_major, stages=min(3, row_major.stages), prefetch_pages=True)
    # The transposed loop spills with more accumulators than two warps hold.
    is_narrow = key.tile <= 16 and key.tile * key.head_dim <= 2048
    if is_narrow and _supports_transposed(key.head_dim, key.key_bits, key.value_bits):
        candidates = [*_list_transposed_configs(key), row_major]
    elif key.tile >= 64 and key.head_dim in (64, 128) and key.key_bits == key.value_bits == 16 and gpu.is_hopper:
        candidates = [*_list_warp_specialized_configs(key), prefetching, row_major]
    else:
        candidates = [row_major, prefetching, replace(row_major, always_mask=not row_major.always_mask)]
    for base in (prefetching, replace(candidates[0], prefetch_pages=candidates[0] == row_major)) if exhaustive else ():
        is_fixed = base.loop == "warp_specialized" or key.tile >= 64
        warp_counts = (base.warps,) if is_fixed else (base.warps, max(1, base.warps // 2), min(8, 2 * base.warps))
        shapes = itertools.product((32, 64, 128), warp_counts, (2, 3, 4))
        candidates += [replace(base, keys=keys, warps=warps, stages=stages) for keys, warps, stages in shapes]
    return list(dict.fromkeys(candidates))


def list_linear_configs(key: LinearKey, *, exhaustive: bool = False) -> list[LinearConfig | None]:
    """Return the candidates for `key`, among which `None` stands for cuBLAS."""
    rows = max(8, key.max_rows)
    if key.inputs % 16:
        return [None]
    if rows > 16:
        candidates = [LinearConfig(rows, 64, 64, 4, 4), LinearConfig(rows, 32, 128, 4, 4)]
    else:
        candidates = [LinearConfig(rows, 16, 256, 2, 4), LinearConfig(rows, 32, 256, 4, 3)]
    if key.max_rows == 1:
        candidates += [LinearConfig(1, 4, 1024, 4, 1), LinearConfig(1, 8, 1024, 8, 1, prefetch_bytes=0)]
    if exhaustive:
        shapes = itertools.product((16, 32, 64), (128, 256), (3, 5))
        candidates += [LinearConfig(rows, n, depth, min(4, n // 8), stages) for n, depth, stages in shapes]
        candidates += [replace(config, prefetch_bytes=size << 20) for config in candidates[:4] for size in (0, 24)]
    return [None, *dict.fromkeys(candidates)]


def _list_tiles(gpu: Gpu, head_dim: int, num_queries_per_kv: int, quantized_bits: int | None) -> tuple[int, ...]:
    """A tile has at least 16 vectors in the row-major loop and 8 in the transposed one. Hopper's wgmma takes 64."""
    wide: tuple[int, ...]
    if head_dim > 256 or (head_dim > 128 and quantized_bits == 4):
        wide = ()
    # Elsewhere than on Hopper, quantized tiles of 64 vectors spill, and Triton 3.9 cannot compile them for sm_100.
    elif head_dim > 128 or (quantized_bits and not gpu.is_hopper) or (quantized_bits, head_dim) == (4, 32):
        wide = (32,)
    else:
        wide = (64,) if quantized_bits else (64, 128)
    narrow = (8, 16) if quantized_bits and _supports_transposed(head_dim, quantized_bits, quantized_bits) else (16,)
    return tuple(tile for tile in narrow + wide if tile >= num_queries_per_kv)


def get_default_profile(
    gpu: Gpu, head_dim: int, num_queries_per_kv: int, quantized_bits: int | None
) -> AttentionProfile:
    tiles = _list_tiles(gpu, head_dim, num_queries_per_kv, quantized_bits)
    programs_per_multiprocessor = {8: 8, 16: 4 if quantized_bits else 2, 32: 2}
    return AttentionProfile(
        tile_sizes=tiles,
        task_counts=tuple(gpu.multiprocessors * programs_per_multiprocessor.get(tile, 1) for tile in tiles),
        min_split_keys=128,
        vectors_per_read=128 * (quantized_bits or 16) / 16,
        item_cost=64,
        min_saving=500 * gpu.multiprocessors,
        runs_in_waves=True,
    )
