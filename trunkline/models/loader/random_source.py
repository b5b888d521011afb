"""Generates the weights of `--load-format dummy`."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from trunkline.kernels.quantization.random_weight import make_random_weight
from trunkline.kernels.quantization.weight_format import WeightFormat
from trunkline.models.loader.matrix_transforms import Matrix, map_rows, slice_columns
from trunkline.models.loader.weight_specs import Shapes


class RandomSource:
    """A `TensorSource` of deterministic random weights, scaled to keep activations near unit variance."""

    def __init__(
        self,
        shapes: Shapes,
        get_format: Callable[[str], WeightFormat | None],
        device: torch.device,
        dtype: torch.dtype,
        norm_offset: float,
    ) -> None:
        self._shapes, self._get_format = shapes, get_format
        self._device, self._dtype, self._norm_offset = device, dtype, norm_offset
        # The loader reads a quantized matrix in chunks, so the last one is kept.
        self._last_matrix: dict[tuple[str, int | None], Matrix] = {}

    def get_format(self, name: str) -> WeightFormat | None:
        return self._get_format(name)

    def read_tensor(self, name: str) -> Tensor:
        shape = self._shapes[name]
        if len(shape) == 1 and not name.endswith("bias"):
            return torch.ones(shape) - (self._norm_offset if "linear_attn" not in name else 0)
        return self._generate_floats(name, shape)

    def read_matrix(self, name: str, rows: slice, columns: slice, expert: int | None = None) -> Matrix:
        matrix = self._last_matrix.get((name, expert)) or self._generate_matrix(name, expert)
        self._last_matrix = {} if isinstance(matrix, Tensor) else {(name, expert): matrix}
        return slice_columns(map_rows(matrix, lambda x: x[rows]), columns)

    def _make_generator(self, seed_text: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(seed_text.encode()))

    def _generate_floats(self, seed_text: str, shape: tuple[int, ...]) -> Tensor:
        bound = math.sqrt(3 / shape[-1])
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        return tensor.uniform_(-bound, bound, generator=self._make_generator(seed_text))

    def _generate_matrix(self, name: str, expert: int | None) -> Matrix:
        weight_format, shape = self.get_format(name), self._shapes[name][-2:]
        seed_text = name if expert is None else f"{name}.{expert}"
        if weight_format is None:
            return self._generate_floats(seed_text, shape)
        return make_random_weight(weight_format, shape, self._make_generator(seed_text), math.sqrt(3 / shape[-1]))
