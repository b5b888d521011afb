"""The activation buffers of a step, which all layers share."""

import torch
from torch import Tensor

from trunkline.kernels.ops import Precision
from trunkline.models.buffer_specs import Buffer, BufferSpecs, DtypeRole


class ActivationBuffers:
    def __init__(self, specs: BufferSpecs, precision: Precision, max_rows: int, device: torch.device) -> None:
        dtypes = {
            DtypeRole.ACTIVATION: precision.activations,
            DtypeRole.LINEAR_INPUT: precision.linear_inputs,
            DtypeRole.FLOAT32: torch.float32,
            DtypeRole.INT32: torch.int32,
        }
        self._storage = {
            buffer: torch.zeros(max_rows * width, dtype=dtypes[buffer.dtype_role], device=device)
            for buffer, width in specs.items()
        }

    def get_view(self, buffer: Buffer, row_count: int, width: int) -> Tensor:
        """Return a contiguous `[row_count, width]` view of the start of `buffer`."""
        return self._storage[buffer][: row_count * width].view(row_count, width)
