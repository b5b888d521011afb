"""Reads a model's tensors from GGUF files, a range of rows at a time."""

import logging
import math
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import WeightFormat
from trunkline.models.loader.gguf.blocks import Bytes, dequantize_rows, quantize_to_q8_0, unpack_rows
from trunkline.models.loader.gguf.model import GgufModel
from trunkline.models.loader.gguf.tensor_map import TensorView
from trunkline.models.loader.gguf.tensor_types import FLOAT_DTYPES, Q8_0_TYPE, TensorType
from trunkline.models.loader.matrix_transforms import slice_columns

logger = logging.getLogger(__name__)


def _decode_rows(rows: Bytes, tensor_type: TensorType) -> Tensor:
    if not tensor_type.is_float:
        return dequantize_rows(rows, tensor_type)
    return torch.from_numpy(rows).view(getattr(torch, FLOAT_DTYPES[tensor_type.name]))


def _reorder_column_heads[Rows: (Tensor, Bytes)](rows: Rows, view: TensorView) -> Rows:
    if view.column_heads is None:
        return rows
    return rows.reshape(len(rows), len(view.column_heads), -1)[:, view.column_heads.tolist()].reshape(len(rows), -1)


class GgufSource:
    def __init__(self, model: GgufModel, paths: list[Path]) -> None:
        """`paths` has the local path of each of `model.files`."""
        self._views = model.tensor_views
        self._paths = {file.name: path for file, path in zip(model.files, paths, strict=True)}
        converted = Counter(view.stored.type.name for view in self._views.values() if view.is_converted)
        if converted:
            logger.warning(
                "Converting tensors that the kernels cannot run as stored to Q8_0, at 8.5 bits a weight: %s.",
                ", ".join(f"{count} of type {name}" for name, count in sorted(converted.items())),
            )

    def _map_bytes(self, view: TensorView) -> Bytes:
        # Each read maps the file again, so that its pages do not stay resident alongside the packed weights.
        stored = view.stored
        return np.asarray(np.memmap(self._paths[stored.file.name], np.uint8, "r", stored.offset, stored.size))

    def get_format(self, name: str) -> WeightFormat | None:
        return self._views[name].format

    def read_tensor(self, name: str) -> Tensor:
        view = self._views[name]
        stored = view.stored
        values = _decode_rows(self._map_bytes(view).reshape(-1, stored.row_bytes).copy(), stored.type).float()
        axis = view.row_axis
        values = values.view(*view.shape[:axis], -1, *view.shape[axis + 1 :])
        values = values.index_select(axis, torch.from_numpy(view.get_stored_rows(slice(None))))
        return torch.from_numpy(view.restore_values(values.numpy())) if view.restore_values else values

    def read_matrix(
        self, name: str, rows: slice, columns: slice, expert: int | None = None
    ) -> Tensor | QuantizedWeight:
        view = self._views[name]
        tensor_type, expert_count = view.stored.type, math.prod(view.shape[:-2])
        matrix = self._map_bytes(view).reshape(expert_count, -1, view.stored.row_bytes)[expert or 0]
        selected = matrix[view.get_stored_rows(rows)]
        if tensor_type.is_float:
            return _reorder_column_heads(_decode_rows(selected, tensor_type), view)[:, columns]
        if view.is_converted:
            selected = quantize_to_q8_0(_reorder_column_heads(dequantize_rows(selected, tensor_type), view))
            return slice_columns(unpack_rows(selected, Q8_0_TYPE), columns)
        return slice_columns(unpack_rows(_reorder_column_heads(selected, view), tensor_type), columns)
