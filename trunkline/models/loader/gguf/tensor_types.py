"""The GGUF tensor types and the format in which each runs.

Importing the `gguf` package imports Mistral's tokenizers, so only files with a rare type do it.
"""

from functools import cache
from typing import NamedTuple

from trunkline.kernels.quantization import weight_format
from trunkline.kernels.quantization.weight_format import WeightFormat


class TensorType(NamedTuple):
    name: str
    block_size: int
    """The number of consecutive values in a row that are encoded together."""
    block_bytes: int
    format: WeightFormat | None = None
    """The format that holds the type's values exactly, if it is quantized and the kernels have one."""

    @property
    def is_float(self) -> bool:
        return self.name in FLOAT_DTYPES


FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
Q8_0_TYPE = TensorType("Q8_0", 32, 34, weight_format.Q8_0)
NATIVE_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: TensorType("Q4_0", 32, 18, weight_format.Q4_0),
    6: TensorType("Q5_0", 32, 22, weight_format.Q5_0),
    8: Q8_0_TYPE,
    12: TensorType("Q4_K", 256, 144, weight_format.Q4_K),
    13: TensorType("Q5_K", 256, 176, weight_format.Q5_K),
    14: TensorType("Q6_K", 256, 210, weight_format.Q6_K),
    39: TensorType("MXFP4", 32, 17, weight_format.MXFP4),
}


@cache
def find_tensor_type(type_id: int) -> TensorType | None:
    """Return the type with `type_id`, or `None` if neither the kernels nor the `gguf` package can decode it."""
    if type_id in NATIVE_TYPES:
        return NATIVE_TYPES[type_id]
    import gguf
    import numpy as np

    try:
        library_type = gguf.GGMLQuantizationType(type_id)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[library_type]
        gguf.dequantize(np.zeros(block_bytes, np.uint8), library_type)
    except (ValueError, NotImplementedError):
        return None
    return TensorType(library_type.name, block_size, block_bytes)
