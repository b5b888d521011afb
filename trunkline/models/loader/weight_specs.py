"""The interface through which layers request weights.

`WeightSpecCollector` only records their shapes and formats. Its subclass `WeightLoader` loads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from trunkline.kernels.quantization.weight_format import CodeType, WeightFormat
from trunkline.models.loader.matrix_layout import (
    Axis,
    get_column_alignment,
    get_padded_size,
    get_stored_size,
    select_column_format,
    select_common_format,
)

if TYPE_CHECKING:
    from torch import Tensor

    from trunkline.kernels.ops import Linear, Ops
    from trunkline.models.config import AttentionSpec, ModelConfig, MoeSpec

Shapes = dict[str, tuple[int, ...]]
EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer"

TensorTransform = Callable[[Any], Any]
Modules = Sequence[tuple[str, Axis]]


def identity(x: Any) -> Any:
    return x


class LinearShape(NamedTuple):
    """A linear layer's shape after fusing and padding, as the kernels receive it."""

    outputs: int
    inputs: int
    has_bias: bool
    gated: bool


@dataclass(frozen=True)
class MatrixSpec:
    """One matrix, or one stack of experts, in a backend."""

    modules: Modules
    inputs: Axis
    format: WeightFormat | None
    has_bias: bool
    zero_bias: bool
    gated: bool
    selected_rows: list[int] | None
    expert_count: int
    """0 for a plain linear layer."""

    @property
    def is_embedding(self) -> bool:
        return f"{self.modules[0][0]}.weight" == EMBEDDING or self.modules[0][0] == PER_LAYER_EMBEDDING

    @property
    def shape(self) -> LinearShape:
        row_counts = [get_padded_size(outputs) for _, outputs in self.modules]
        if self.selected_rows is not None:
            row_counts[0] = len(self.selected_rows)
        return LinearShape(sum(row_counts), get_padded_size(self.inputs), self.has_bias, self.gated)

    def count_bytes(self, float_bytes: int) -> int:
        outputs, inputs, _, _ = self.shape
        row_bytes = self.format.count_row_bytes(inputs) if self.format else inputs * float_bytes
        return max(1, self.expert_count) * outputs * (row_bytes + self.has_bias * float_bytes)


class FusedLinear(NamedTuple):
    """Projections of one input. Consecutive projections with the same format share a matrix."""

    parts: list[tuple[Linear, slice]]
    """Each matrix and its columns of the output."""

    def run(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        for layer, columns in self.parts:
            ops.run_linear(x, layer, out[:, columns] if self.parts[1:] else out)


class WeightSpecCollector:
    def __init__(self, get_format: Callable[[str], WeightFormat | None] = lambda name: None) -> None:
        self._get_format = get_format
        self.shapes: Shapes = {}
        """The shape of each tensor in the checkpoint, before sharding, padding and packing."""
        self.optional_modules: set[str] = set()
        """Unused modules that a checkpoint may contain."""
        self.matrices: list[MatrixSpec] = []
        self.dequantized_modules: list[str] = []
        """The quantized modules that no kernel layout holds exactly."""
        self._vector_element_count = 0

    @property
    def linear_shapes(self) -> set[LinearShape]:
        """The shapes of the unquantized linear layers."""
        # An embedding table is multiplied only if the LM head is tied to it, which the per-layer table never is.
        return {
            matrix.shape
            for matrix in self.matrices
            if not (matrix.format or matrix.expert_count or matrix.modules[0][0] == PER_LAYER_EMBEDDING)
        }

    def count_weight_bytes(self, float_bytes: int) -> int:
        """Return the memory that the weights occupy, including padding, if an unquantized one takes `float_bytes`."""
        return 4 * self._vector_element_count + sum(matrix.count_bytes(float_bytes) for matrix in self.matrices)

    def get_input_alignment(self, name: str) -> int:
        """Return the multiple of input features at which the tensor `name` can be sharded in its stored format."""
        return get_column_alignment(self._get_format(name))

    def select_value_channels(self, config: ModelConfig, spec: AttentionSpec) -> Sequence[int]:
        """Return the index of each of the checkpoint's value channels in a padded head.

        The keys' order is the stored format of the KV cache for unquantized and FP8 output projections. Other formats
        keep the checkpoint's order, because permuting their columns would split groups.
        """
        formats = (self._get_format(f"model.layers.{index}.self_attn.o_proj.weight") for index in config.kv_layers)
        if any(weight_format and weight_format.code_type != CodeType.FP8 for weight_format in formats):
            return range(spec.head_dim)
        return spec.channel_indices

    def load_stacked(
        self,
        names: list[str],
        axis: Axis,
        trailing_shape: tuple[int, ...] = (),
        preprocess: TensorTransform = identity,
        postprocess: TensorTransform = identity,
    ) -> Any:
        """Stack small tensors of one shape in fp32, apply `preprocess`, pad with zeros, and apply `postprocess`."""
        self._vector_element_count += len(names) * get_padded_size(axis) * math.prod(trailing_shape)
        self.shapes |= dict.fromkeys(names, (get_stored_size(axis), *trailing_shape))

    def load_vector(self, name: str, size: Axis, preprocess: TensorTransform = identity) -> Any:
        return self.load_stacked([name], size, (), preprocess, lambda stack: stack[0])

    def load_linear(
        self,
        modules: Modules,
        inputs: Axis,
        *,
        bias: bool = False,
        zero_bias: bool = False,
        gated: bool = False,
        selected_rows: list[int] | None = None,
        expert_count: int = 0,
    ) -> Any:
        """Fuse `modules`, each a name and an output axis, into one matrix, or into one for each expert.

        `selected_rows` indexes the first module's padded rows. With `zero_bias`, the checkpoint's bias is replaced by
        zeros, for the ranks whose outputs are added to those of the rank that has it.
        """
        weight_format = select_common_format(self._select_format(module, inputs) for module, _ in modules)
        expert_shape = (expert_count,) if expert_count else ()
        for module, outputs in modules:
            self.shapes[f"{module}.weight"] = (*expert_shape, get_stored_size(outputs), get_stored_size(inputs))
            self.shapes |= {f"{module}.bias": (*expert_shape, get_stored_size(outputs))} if bias else {}
            if weight_format is None and self._get_format(f"{module}.weight"):
                self.dequantized_modules.append(module)
        self.matrices.append(
            MatrixSpec(modules, inputs, weight_format, bias, zero_bias, gated, selected_rows, expert_count)
        )
        return self._load_matrix(self.matrices[-1])

    def load_fused_linear(
        self, modules: Modules, inputs: Axis, *, bias: bool = False, selected_rows: list[int] | None = None
    ) -> FusedLinear:
        """Load `modules` like `load_linear`, but keep each one's format if their formats differ."""
        parts: list[tuple[Linear, slice]] = []
        start = 0
        for _, run in groupby(modules, lambda module: self._select_format(module[0], inputs)):
            layer = self.load_linear(list(run), inputs, bias=bias, selected_rows=None if parts else selected_rows)
            end = start + self.matrices[-1].shape.outputs
            parts.append((layer, slice(start, end)))
            start = end
        return FusedLinear(parts)

    def load_experts(
        self, module: str, moe: MoeSpec, hidden_size: int, intermediate: Axis, *, zero_down_bias: bool = False
    ) -> tuple[Any, Any]:
        """Return the experts' gated matrix and their down projection."""
        options: dict[str, Any] = {"bias": moe.has_bias, "expert_count": moe.num_experts}
        gate_up = [(f"{module}.gate_proj", intermediate), (f"{module}.up_proj", intermediate)]
        return (
            self.load_linear(gate_up, hidden_size, gated=True, **options),
            self.load_linear([(f"{module}.down_proj", hidden_size)], intermediate, zero_bias=zero_down_bias, **options),
        )

    def make_constant(self, factor: float, rounded_factor: float = 1) -> Any:
        """Return `factor * rounded_factor` as `[1, 1]`.

        `rounded_factor` is first rounded to the weights' dtype, as it is in training.
        """

    def _select_format(self, module: str, inputs: Axis) -> WeightFormat | None:
        return select_column_format(self._get_format(f"{module}.weight"), inputs)

    def _load_matrix(self, spec: MatrixSpec) -> Any:
        """Return the packed matrix, if this object loads weights."""
