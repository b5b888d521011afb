"""The ways to multiply by a quantized matrix, among which the tuner chooses. The first of each list is the default."""

import itertools
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from trunkline.kernels.quantization.weight_format import CodeType, OffsetType, WeightFormat
from trunkline.kernels.triton.configs import Gpu

WORKSPACE_BYTES = 128 << 20
"""Holds split-K partial sums, a dequantized slice of a matrix, or FP8 activations."""
MAX_SPLIT_TILES = 1024
ROW_LIMITS = (8, 16, 32, 64, 256, 2048)
"""A step uses the configuration of the first limit that it does not exceed, or else of the last."""
EXPERT_ROW_LIMITS = (4, 48, 128)
"""The same, for the mean number of rows of an expert."""


class QuantizedKey(NamedTuple):
    format: WeightFormat
    outputs: int
    """Of a gated layer, both the gate's and the up projection's."""
    inputs: int
    has_bias: bool
    gated: bool
    max_rows: int
    expert_count: int = 0


@dataclass(frozen=True)
class MatmulConfig:
    """The kernel that decodes weights in registers."""

    rows: int
    columns: int
    """The matrix rows of one program. Of a gated layer, half are the gate's."""
    depth: int
    warps: int
    stages: int
    splits: int = 1
    assembly: bool = True
    prefetch_bytes: int = 0


class LibraryMatmul(StrEnum):
    DEQUANTIZED = auto()
    """cuBLAS, on slices of the matrix that are dequantized into the workspace."""
    FP8 = auto()
    """`torch._scaled_mm`, on activations that are quantized to FP8 with a scale for each row."""


QuantizedConfig = MatmulConfig | LibraryMatmul


def supports_fp8_matmul(gpu: Gpu, key: QuantizedKey) -> bool:
    code_type, group_size, scale_type, offset_type = key.format
    has_row_scales = not group_size and scale_type.item_size > 1 and offset_type == OffsetType.NONE
    return gpu.capability >= 89 and code_type == CodeType.FP8 and has_row_scales and key.outputs % 16 == 0


def _split_inputs(gpu: Gpu, key: QuantizedKey, config: MatmulConfig, warps_per_multiprocessor: int) -> MatmulConfig:
    """Split the inputs among programs until the GPU has `warps_per_multiprocessor` warps to schedule."""
    # These have no bound on their tiles, which the workspace would need.
    if key.expert_count or key.max_rows == ROW_LIMITS[-1]:
        return config
    tile_count = -(-key.outputs // config.columns) * -(-key.max_rows // config.rows)
    step_count = -(-key.inputs // config.depth)
    splits = round(gpu.multiprocessors * warps_per_multiprocessor / (tile_count * config.warps))
    splits = max(1, min(splits, step_count // 2, 8)) if tile_count <= MAX_SPLIT_TILES else 1
    # No split may be empty.
    splits = -(-step_count // -(-step_count // splits))
    return replace(config, splits=splits, prefetch_bytes=(12 << 20) * (key.max_rows <= 64))


def _list_tiles(key: QuantizedKey) -> list[tuple[MatmulConfig, int]]:
    """Return each tile shape and its warps for each multiprocessor. On Hopper, four warps use wgmma and two do not."""
    rows = {4: 8, 48: 32}.get(key.max_rows, 128) if key.expert_count else min(key.max_rows, 128)
    # wgmma takes its 8-bit codes from shared memory only two at a time.
    if rows <= 32 and key.format.code_type.bits == 8:
        return [(MatmulConfig(rows, 32 if rows <= 16 else 64, 128, 2, 5), 8), (MatmulConfig(rows, 64, 128, 2, 4), 6)]
    if rows <= 16:
        return [
            (MatmulConfig(rows, 32, 256, 2, 4), 8),
            (MatmulConfig(rows, 64, 256, 4, 4), 8),
            (MatmulConfig(rows, 64, 256, 4, 3), 16),
        ]
    if rows <= 64:
        return [(MatmulConfig(rows, 64, 128, 4, 4), 8), (MatmulConfig(rows, 128, 128, 4, 3), 4)]
    return [(MatmulConfig(rows, 128, 64, 8, 4), 8), (MatmulConfig(rows, 64, 64, 4, 3), 8)]


def list_quantized_configs(gpu: Gpu, key: QuantizedKey, *, exhaustive: bool = False) -> list[QuantizedConfig]:
    tiles = _list_tiles(key)
    if exhaustive:
        variations = itertools.product(tiles[:2], (1, 2), (3, 5), (4, 8, 16))
        tiles += [
            (replace(tile, columns=factor * tile.columns, stages=stages), warps)
            for (tile, _), factor, stages, warps in variations
        ]
    candidates: list[QuantizedConfig] = [_split_inputs(gpu, key, *tile) for tile in tiles]
    if key.max_rows > 64 and not key.expert_count:
        candidates.insert(0 if key.max_rows > 256 else len(candidates), LibraryMatmul.DEQUANTIZED)
        candidates[:0] = [LibraryMatmul.FP8] * supports_fp8_matmul(gpu, key)
    return list(dict.fromkeys(candidates))


PLAIN_CONFIG = MatmulConfig(rows=16, columns=32, depth=64, warps=2, stages=1, assembly=False)
"""The fallback, which has no pipelining, inline assembly, wgmma or split."""
