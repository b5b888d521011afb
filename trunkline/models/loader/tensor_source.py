"""The interface between a checkpoint's files and the loader. It does not import PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from trunkline.kernels.quantization.weight_format import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

    from trunkline.kernels.quantization.quantized_weight import QuantizedWeight


class TensorSource(Protocol):
    """Reads the tensors of `ModelSpec.shapes`, whatever their names and layouts are in the files.

    The names are those of a text-only transformers model, except that each of the experts' three projections is one
    tensor `experts.{gate,up,down}_proj.weight` of shape `[experts, out_features, in_features]`. A result may be a view
    of a mapped file, so the caller must not modify it.
    """

    def get_format(self, name: str) -> WeightFormat | None:
        """Return the format of the matrix `name` without reading it, or `None` if it is read as floats."""

    def read_tensor(self, name: str) -> Tensor:
        """Read a whole tensor that is not a matrix, such as a norm's weight or a bias."""

    def read_matrix(
        self, name: str, rows: slice, columns: slice, expert: int | None = None
    ) -> Tensor | QuantizedWeight:
        """Read part of a matrix, or of one expert's matrix.

        The slices have explicit bounds and no step. `columns` starts at a multiple of `get_column_alignment`, and stops
        at one or at the end of the row.
        """
