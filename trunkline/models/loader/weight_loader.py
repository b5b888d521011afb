"""Reads a source's tensors and shards, fuses, pads and packs them into a backend's layout."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from trunkline.kernels.ops import Linear, Ops, format_dtype
from trunkline.models.config import ModelConfig
from trunkline.models.loader.matrix_layout import (
    PADDING,
    Axis,
    get_column_alignment,
    get_padded_size,
    get_source_indices,
    get_stored_size,
)
from trunkline.models.loader.matrix_transforms import (
    Matrix,
    concatenate_rows,
    dequantize_matrix,
    gather_columns,
    gather_padded,
    map_rows,
)
from trunkline.models.loader.tensor_source import TensorSource
from trunkline.models.loader.weight_specs import MatrixSpec, TensorTransform, WeightSpecCollector, identity
from trunkline.models.weights import ModelWeights

logger = logging.getLogger(__name__)

# A quantized matrix is read in chunks of this many weights, which bounds the mapped pages and the temporaries.
_CHUNK_ELEMENTS = 1 << 21


def _get_enclosing_range(indices: np.ndarray, alignment: int, size: int) -> tuple[slice, np.ndarray]:
    """Return the aligned range of an axis of `size` that covers `indices`, and `indices` relative to its start."""
    stored_indices = indices[indices != PADDING] if indices.max() != PADDING else np.zeros(1, int)
    start, stop = int(stored_indices.min()), int(stored_indices.max()) + 1
    start -= start % alignment
    return slice(start, min(size, stop + -stop % alignment)), np.where(indices == PADDING, PADDING, indices - start)


def _split_rows(indices: np.ndarray, max_row_count: int, axis: Axis) -> Iterator[np.ndarray]:
    """Split `indices` into chunks that each lie in one part of `axis`, between which are other ranks' rows."""
    part_sizes = [] if isinstance(axis, int) else [get_padded_size((heads,)) for heads in axis[:-1]]
    for part in np.split(indices, np.cumsum(part_sizes, dtype=int)):
        yield from (part[start : start + max_row_count] for start in range(0, len(part), max_row_count))


def _list_row_indices(spec: MatrixSpec) -> list[np.ndarray]:
    """Return the checkpoint's rows of each module."""
    row_indices = [get_source_indices(outputs) for _, outputs in spec.modules]
    if spec.selected_rows is not None:
        row_indices[0] = row_indices[0][spec.selected_rows]
    return row_indices


class WeightLoader(WeightSpecCollector):
    def __init__(self, source: TensorSource, ops: Ops) -> None:
        super().__init__(source.get_format)
        self._source, self._ops = source, ops

    def load_stacked(
        self,
        names: list[str],
        axis: Axis,
        trailing_shape: tuple[int, ...] = (),
        preprocess: TensorTransform = identity,
        postprocess: TensorTransform = identity,
    ) -> Tensor:
        stack = preprocess(torch.stack([self._source.read_tensor(name).to("cpu", torch.float32) for name in names]))
        return postprocess(gather_padded(stack, get_source_indices(axis), 1)).to(self._ops.device)

    def make_constant(self, factor: float, rounded_factor: float = 1) -> Tensor:
        return (
            torch.tensor([[rounded_factor]], dtype=self._ops.precision.weights, device=self._ops.device).float()
            * factor
        )

    def _load_matrix(self, spec: MatrixSpec) -> Linear:
        weight = concatenate_rows(self._read_chunks(spec), max(1, spec.expert_count) * spec.shape.outputs)
        if spec.expert_count:
            weight = map_rows(weight, lambda x: x.unflatten(0, (spec.expert_count, -1)))
        return self._ops.pack_weight(weight, self._read_bias(spec) if spec.has_bias else None, gated=spec.gated)

    def _read_bias(self, spec: MatrixSpec) -> Tensor:
        parts = [
            gather_padded(self._source.read_tensor(f"{module}.bias"), indices, -1)
            for (module, _), indices in zip(spec.modules, _list_row_indices(spec), strict=True)
        ]
        bias = torch.cat(parts, -1)
        return bias.zero_() if spec.zero_bias else bias

    def _read_chunks(self, spec: MatrixSpec) -> Iterator[Matrix]:
        """Yield consecutive rows of the fused matrix, or of one expert's after another, in `spec.format`."""
        row_indices, column_indices = _list_row_indices(spec), get_source_indices(spec.inputs)
        for expert in range(spec.expert_count) or [None]:
            for (module, outputs), indices in zip(spec.modules, row_indices, strict=True):
                name = f"{module}.weight"
                stored_format = self._source.get_format(name)
                alignment = get_column_alignment(stored_format)
                # A float matrix is a view of its file, which the backend can pack without an intermediate copy.
                chunk_rows = max(1, _CHUNK_ELEMENTS // len(column_indices)) if stored_format else len(indices)
                columns, local_columns = _get_enclosing_range(column_indices, alignment, get_stored_size(spec.inputs))
                for chunk_indices in _split_rows(indices, chunk_rows, outputs):
                    rows, local_rows = _get_enclosing_range(chunk_indices, 1, get_stored_size(outputs))
                    chunk = self._source.read_matrix(name, rows, columns, expert)
                    yield self._convert_chunk(chunk, local_rows, local_columns, spec)

    def _convert_chunk(self, chunk: Matrix, rows: np.ndarray, columns: np.ndarray, spec: MatrixSpec) -> Matrix:
        if spec.format is None:
            chunk = gather_padded(dequantize_matrix(chunk).to(self._ops.precision.weights), columns, 1)
        else:
            assert not isinstance(chunk, Tensor)
            chunk = gather_columns(chunk, columns, spec.format)
        return map_rows(chunk, lambda x: gather_padded(x, rows))


def load_weights(config: ModelConfig, source: TensorSource, ops: Ops) -> ModelWeights:
    loader = WeightLoader(source, ops)
    weights = ModelWeights(loader, config, tqdm(range(len(config.layers)), desc="Loading weights", unit="layer"))
    if modules := loader.dequantized_modules:
        logger.warning(
            "%d quantized matrices, such as %s, are dequantized to %s, because no kernel layout holds them exactly.",
            len(modules),
            modules[0],
            format_dtype(ops.precision.weights),
        )
    return weights
