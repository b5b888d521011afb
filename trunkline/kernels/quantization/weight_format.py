"""Describes how a quantized weight is encoded. It does not import PyTorch, so `plan` can count bytes with it."""

import math
from enum import StrEnum
from typing import NamedTuple

IN_FEATURES_MULTIPLE = 32
"""The kernels require that a quantized matrix has a multiple of this many input features."""
SUPERBLOCK_SIZE = 256
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


class CodeType(StrEnum):
    """Integer codes are unsigned. `FP4` is e2m1, and `FP8` is e4m3."""

    INT4 = "int4"
    INT5 = "int5"
    INT6 = "int6"
    INT8 = "int8"
    FP4 = "fp4"
    FP8 = "fp8"

    @property
    def bits(self) -> int:
        return int(self[-1])

    @property
    def is_integer(self) -> bool:
        return self.startswith("int")


class ScaleType(StrEnum):
    """The dtype of a group's scale. Each value names a PyTorch dtype."""

    FP32 = "float32"
    FP16 = "float16"
    BF16 = "bfloat16"
    E4M3 = "float8_e4m3fn"
    """Multiplied by an fp32 outer scale for each row, as in NVFP4."""
    E8M0 = "uint8"
    """The scale is `2 ** (byte - 127)`, as in MXFP4."""
    INT8 = "int8"
    """Multiplied by an fp16 outer scale for each `SUPERBLOCK_SIZE` inputs, as in GGUF's K formats."""

    @property
    def item_size(self) -> int:
        return {ScaleType.FP32: 4, ScaleType.FP16: 2, ScaleType.BF16: 2}.get(self, 1)


class OffsetType(StrEnum):
    NONE = "none"
    """A weight is `scale * value`. An integer code's value is `code - 2 ** (bits - 1)`."""
    ZERO_POINT = "zero_point"
    """A weight is `scale * (code - offset)`."""
    MINIMUM = "minimum"
    """A weight is `scale * code - outer_offset * offset`. It requires `ScaleType.INT8`."""


class WeightFormat(NamedTuple):
    code_type: CodeType
    group_size: int
    """The number of consecutive inputs with one scale: 16, a multiple of 32, or 0 for a whole row.

    The last group of a row may be shorter.
    """
    scale_type: ScaleType
    offset_type: OffsetType = OffsetType.NONE

    def __str__(self) -> str:
        return "_".join(map(str, self))

    def count_groups(self, in_features: int) -> int:
        return math.ceil(in_features / (self.group_size or in_features))

    def count_row_bytes(self, in_features: int) -> int:
        """Return the memory that one output feature occupies in a backend."""
        group_bytes = self.scale_type.item_size + (self.offset_type != OffsetType.NONE)
        superblock_bytes = 4 if self.offset_type == OffsetType.MINIMUM else 2
        outer_bytes = {ScaleType.E4M3: 4, ScaleType.INT8: in_features // SUPERBLOCK_SIZE * superblock_bytes}
        return (
            in_features * self.code_type.bits // 8
            + self.count_groups(in_features) * group_bytes
            + outer_bytes.get(self.scale_type, 0)
        )


Q8_0 = WeightFormat(CodeType.INT8, 32, ScaleType.FP16)
Q4_0 = WeightFormat(CodeType.INT4, 32, ScaleType.FP16)
Q5_0 = WeightFormat(CodeType.INT5, 32, ScaleType.FP16)
Q4_K = WeightFormat(CodeType.INT4, 32, ScaleType.INT8, OffsetType.MINIMUM)
Q5_K = WeightFormat(CodeType.INT5, 32, ScaleType.INT8, OffsetType.MINIMUM)
Q6_K = WeightFormat(CodeType.INT6, 16, ScaleType.INT8)
MXFP4 = WeightFormat(CodeType.FP4, 32, ScaleType.E8M0)
NVFP4 = WeightFormat(CodeType.FP4, 16, ScaleType.E4M3)
