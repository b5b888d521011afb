"""Slices, pads and concatenates dense or quantized matrices without changing a value."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.allocator import allocate_empty
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import SUPERBLOCK_SIZE, OffsetType, ScaleType, WeightFormat
from trunkline.models.loader.matrix_layout import PADDING, split_groups

Matrix = Tensor | QuantizedWeight


def map_rows(matrix: Matrix, transform: Callable[[Tensor], Tensor]) -> Matrix:
    return transform(matrix) if isinstance(matrix, Tensor) else matrix.map_rows(transform)


def dequantize_matrix(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def get_group_slice(columns: slice, group_size: int) -> slice:
    """Return the groups that cover `columns`. A `group_size` of 0 means one group for the whole row."""
    return slice(columns.start // group_size, -(-columns.stop // group_size)) if group_size else slice(0, 1)


def slice_columns(matrix: Matrix, columns: slice) -> Matrix:
    """Return a view of `columns`, which must start at a multiple of `get_column_alignment`."""
    if isinstance(matrix, Tensor):
        return matrix[:, columns]
    groups = get_group_slice(columns, matrix.format.group_size)
    superblocks = get_group_slice(columns, SUPERBLOCK_SIZE * (matrix.format.scale_type == ScaleType.INT8))
    optional = ((matrix.offsets, groups), (matrix.outer_scales, superblocks), (matrix.outer_offsets, superblocks))
    return QuantizedWeight(
        matrix.format,
        matrix.codes[:, columns],
        matrix.scales[:, groups],
        *(None if tensor is None else tensor[:, part] for tensor, part in optional),
    )


def gather_padded(x: Tensor, indices: np.ndarray, dim: int = 0) -> Tensor:
    """Select `indices` of `x` along `dim`, with zeros where an index is `PADDING`."""
    if np.array_equal(indices, np.arange(x.shape[dim])):
        return x
    index = torch.from_numpy(indices).to(x.device)
    # PyTorch does not implement `index_fill_` for float8.
    bits = x.view(torch.uint8) if x.itemsize == 1 else x
    selected = bits.index_select(dim, index.clamp(min=0))
    return selected.index_fill_(dim, torch.where(index == PADDING)[0], 0).view(x.dtype)


def _get_zero_code(weight_format: WeightFormat) -> int:
    is_biased = weight_format.code_type.is_integer and weight_format.offset_type == OffsetType.NONE
    return 2 ** (weight_format.code_type.bits - 1) if is_biased else 0


def gather_columns(weight: QuantizedWeight, indices: np.ndarray, target: WeightFormat) -> QuantizedWeight:
    """Return the columns `indices` of `weight` in `target`, which must come from `select_column_format`."""
    if target == weight.format and np.array_equal(indices, np.arange(weight.shape[1])):
        return weight

    def gather_groups(x: Tensor | None, size: int, source_size: int) -> Tensor | None:
        if x is None or not size:
            return x
        return gather_padded(x, split_groups(indices, size).max(1) // source_size, 1)

    scales, outer_scales, sizes = weight.scales, weight.outer_scales, (target.group_size, weight.format.group_size)
    if target.scale_type != weight.format.scale_type:
        assert outer_scales is not None
        scales = scales * outer_scales.float().repeat_interleave(SUPERBLOCK_SIZE // weight.format.group_size, 1)
        outer_scales = None
    offsets = gather_groups(weight.offsets, *sizes)
    codes = gather_padded(weight.codes, indices, 1) + (_get_zero_code(target) - _get_zero_code(weight.format))
    padding = np.flatnonzero(indices == PADDING)
    if offsets is not None and target.offset_type == OffsetType.ZERO_POINT:
        codes[:, padding] = offsets[:, padding // (target.group_size or len(indices))]
    else:
        codes[:, padding] = _get_zero_code(target)
    superblock_size = SUPERBLOCK_SIZE * (target.scale_type == ScaleType.INT8)
    return replace(
        weight,
        format=target,
        codes=codes,
        scales=gather_groups(scales, *sizes),  # type: ignore[arg-type]
        offsets=offsets,
        outer_scales=gather_groups(outer_scales, superblock_size, superblock_size),
        outer_offsets=gather_groups(weight.outer_offsets, superblock_size, superblock_size),
    )


def concatenate_rows(parts: Iterable[Matrix], row_count: int) -> Matrix:
    """Concatenate `parts`, which have one format and `row_count` rows in total, holding only one of them at a time."""
    result: Matrix | None = None
    start = 0
    for part in parts:
        if part.shape[0] == row_count:
            return map_rows(part, Tensor.contiguous)
        if result is None:
            # PyTorch's aligned host allocations do not reuse a freed block of the same size, which then stays resident.
            result = map_rows(part, lambda x: allocate_empty((row_count, *x.shape[1:]), x.dtype, x.device))
        targets, sources = ((x,) if isinstance(x, Tensor) else x.tensors for x in (result, part))
        for target, source in zip(targets, sources, strict=True):
            if target is not None and source is not None:
                target[start : start + len(source)] = source
        start += part.shape[0]
    assert result is not None and start == row_count
    return result
