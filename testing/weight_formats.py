"""The formats of published checkpoints, by their common names."""

from trunkline.kernels.quantization import weight_format
from trunkline.kernels.quantization.weight_format import CodeType, OffsetType, ScaleType, WeightFormat

WEIGHT_FORMATS = {
    "FP8": WeightFormat(CodeType.FP8, 0, ScaleType.FP32),
    "block FP8": WeightFormat(CodeType.FP8, 128, ScaleType.FP32),
    "INT8": WeightFormat(CodeType.INT8, 0, ScaleType.BF16),
    "GPTQ": WeightFormat(CodeType.INT4, 128, ScaleType.FP16),
    "AWQ": WeightFormat(CodeType.INT4, 128, ScaleType.FP16, OffsetType.ZERO_POINT),
    **{
        name: getattr(weight_format, name)
        for name in ("MXFP4", "NVFP4", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
    },
}
