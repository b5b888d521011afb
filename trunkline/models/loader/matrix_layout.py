"""Describes how a checkpoint's matrix is sharded and padded, and selects the format that holds the result exactly."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from trunkline.kernels.quantization.weight_format import (
    IN_FEATURES_MULTIPLE,
    SUPERBLOCK_SIZE,
    OffsetType,
    ScaleType,
    WeightFormat,
)

PADDING = -1
_MIN_GROUP_SIZE = 16


class PaddedHeads(NamedTuple):
    """Heads along one axis. The checkpoint's channels go to `channel_indices`, and the other channels are zero."""

    num_heads: int
    padded_head_dim: int
    channel_indices: Sequence[int]
    local_heads: range | None = None
    """The consecutive heads that this tensor-parallel rank loads, or `None` for all `num_heads`."""

    @property
    def stored_size(self) -> int:
        return self.num_heads * len(self.channel_indices)

    @property
    def loaded_heads(self) -> range:
        return range(self.num_heads) if self.local_heads is None else self.local_heads


Axis = int | tuple[PaddedHeads, ...]


def shard_axis(size: int, local_indices: range) -> Axis:
    """Return an axis of `size` elements in the checkpoint, of which only `local_indices` are loaded."""
    return (PaddedHeads(size, 1, (0,), local_indices),)


def get_stored_size(axis: Axis) -> int:
    return axis if isinstance(axis, int) else sum(heads.stored_size for heads in axis)


def get_padded_size(axis: Axis) -> int:
    return axis if isinstance(axis, int) else sum(len(heads.loaded_heads) * heads.padded_head_dim for heads in axis)


def get_source_indices(axis: Axis) -> np.ndarray:
    """Return the checkpoint's index of each element of the padded axis, or `PADDING`."""
    if isinstance(axis, int):
        return np.arange(axis)
    parts, offset = [], 0
    for heads in axis:
        head_dim, loaded = len(heads.channel_indices), heads.loaded_heads
        indices = np.full((len(loaded), heads.padded_head_dim), PADDING)
        stored_indices = np.arange(loaded.start * head_dim, loaded.stop * head_dim).reshape(-1, head_dim)
        indices[:, list(heads.channel_indices)] = offset + stored_indices
        parts.append(indices.ravel())
        offset += heads.stored_size
    return np.concatenate(parts)


def get_column_alignment(weight_format: WeightFormat | None) -> int:
    """Return the multiple of columns at which a matrix can be split without splitting a scale."""
    if weight_format is None:
        return 1
    if weight_format.scale_type == ScaleType.INT8:
        return SUPERBLOCK_SIZE
    return math.lcm(weight_format.group_size or 1, IN_FEATURES_MULTIPLE)


def split_groups(indices: np.ndarray, group_size: int) -> np.ndarray:
    """Return `indices` as `[groups, group_size]`, with `PADDING` at the end of the last group."""
    return np.pad(indices, (0, -len(indices) % group_size), constant_values=PADDING).reshape(-1, group_size)


def _keeps_groups(indices: np.ndarray, group_size: int, source_group_size: int) -> bool:
    """Return whether each group of `group_size` columns takes its values from one group of the source."""
    source_groups = split_groups(indices, group_size) // source_group_size
    return bool(((source_groups == source_groups.max(1, keepdims=True)) | (source_groups == PADDING)).all())


def select_column_format(stored_format: WeightFormat | None, inputs: Axis) -> WeightFormat | None:
    """Return the smallest format that holds the columns `inputs` of a matrix exactly, or `None` if there is none.

    If sharding or padding splits a group, the format has smaller groups, which repeat the scale.
    """
    if stored_format is None or get_padded_size(inputs) % IN_FEATURES_MULTIPLE:
        return None
    if not isinstance(inputs, int):
        inputs = tuple(heads._replace(channel_indices=tuple(heads.channel_indices)) for heads in inputs)
    return _select_group_size(stored_format, inputs) if stored_format.group_size else stored_format


@cache
def _select_group_size(stored_format: WeightFormat, inputs: Axis) -> WeightFormat | None:
    indices, stored_size = get_source_indices(inputs), stored_format.group_size
    if stored_format.offset_type == OffsetType.MINIMUM:
        # No code represents zero, so a group cannot mix padding and values.
        is_padding = split_groups(indices, stored_size) == PADDING
        if (is_padding.any(1) != is_padding.all(1)).any():
            return None
    if stored_format.scale_type == ScaleType.INT8 and (
        len(indices) % SUPERBLOCK_SIZE or not _keeps_groups(indices, SUPERBLOCK_SIZE, SUPERBLOCK_SIZE)
    ):
        if stored_format.offset_type == OffsetType.MINIMUM:
            return None
        stored_format = stored_format._replace(scale_type=ScaleType.FP32)
    for size in (*range(stored_size - stored_size % IN_FEATURES_MULTIPLE, 0, -IN_FEATURES_MULTIPLE), _MIN_GROUP_SIZE):
        if stored_size % size == 0 and _keeps_groups(indices, size, stored_size):
            return stored_format._replace(group_size=size)
    return None


def select_common_format(formats: Iterable[WeightFormat | None]) -> WeightFormat | None:
    """Return a format that holds each of `formats` exactly, or `None`. Integer codes fit in any wider integer."""
    distinct_formats = set(formats)
    quantized = [weight_format for weight_format in distinct_formats if weight_format is not None]
    if len(distinct_formats) == 1:
        return distinct_formats.pop()
    if (
        len(quantized) == len(distinct_formats)
        and all(weight_format.code_type.is_integer for weight_format in quantized)
        and len({weight_format[1:] for weight_format in quantized}) == 1
    ):
        return max(quantized, key=lambda weight_format: weight_format.code_type.bits)
    return None
