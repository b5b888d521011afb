"""The Gated DeltaNet layer: its weights, its buffers, and its forward pass up to the output projection."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from trunkline.kernels.ops import DeltaRuleParams, ElementwiseFunction
from trunkline.models.buffer_specs import Buffer, BufferSpecs
from trunkline.models.config import DeltaNetSpec, ModelConfig
from trunkline.models.loader.matrix_layout import Axis, PaddedHeads
from trunkline.models.loader.weight_specs import WeightSpecCollector
from trunkline.models.sharding import shard_heads

if TYPE_CHECKING:
    from torch import Tensor

    from trunkline.models.forward_batch import ForwardContext


def _compute_decay_params(stack: Tensor) -> Tensor:
    """Convert the stacked `A_log` and `dt_bias` to `DeltaRuleParams.decay_params`."""
    stack[0] = -stack[0].exp()
    return stack


class GatedDeltaNetLayer:
    def __init__(self, loader: WeightSpecCollector, config: ModelConfig, index: int, spec: DeltaNetSpec) -> None:
        prefix = f"model.layers.{index}.linear_attn"
        head_dim = spec.padded_head_dim
        num_value_heads = spec.num_value_heads
        self._spec, self._state_index = spec, list(config.delta_net_layers).index(index)
        key_head, value_head = (
            PaddedHeads(1, head_dim, range(size)) for size in (spec.key_head_dim, spec.value_head_dim)
        )
        keys = shard_heads(config, key_head, spec.num_key_heads, spec.ranks_per_key_head)
        values = shard_heads(config, value_head, num_value_heads)
        scalars = (shard_heads(config, PaddedHeads(1, 1, (0,)), num_value_heads),)
        self.output_size = num_value_heads * head_dim
        self._projected_width = spec.projected_size
        modules: list[tuple[str, Axis]] = [
            ("qkv", (keys, keys, values)),
            ("z", (values,)),
            ("b", scalars),
            ("a", scalars),
        ]
        self._in_proj = loader.load_fused_linear(
            [(f"{prefix}.in_proj_{name}", axis) for name, axis in modules], config.hidden_size
        )
        self._params = DeltaRuleParams(
            spec.num_key_heads,
            num_value_heads,
            head_dim,
            spec.key_head_dim**-0.5,
            loader.load_stacked(
                [f"{prefix}.conv1d.weight"],
                (keys, keys, values),
                (1, spec.conv_kernel_size),
                postprocess=lambda x: x[0, :, 0].T.contiguous(),
            ),
            loader.load_stacked([f"{prefix}.A_log", f"{prefix}.dt_bias"], scalars, (), _compute_decay_params),
        )
        # An RMS norm over a padded head also averages the zero channels. The scaled weight and epsilon compensate.
        unpadded_fraction = spec.value_head_dim / head_dim
        self._norm = loader.load_vector(
            f"{prefix}.norm.weight", (value_head,), lambda x: x * math.sqrt(unpadded_fraction)
        )
        self._eps = config.norm_eps * unpadded_fraction
        self.out_proj = loader.load_linear([(f"{prefix}.out_proj", config.hidden_size)], (values,))
        self.buffer_specs: BufferSpecs = {
            Buffer.QKV: self._projected_width,
            Buffer.CONV_OUTPUT: spec.conv_dim,
            Buffer.UNGATED_ATTENTION_OUTPUT: self.output_size,
        }

    def forward(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, spec, kept_inputs = context.ops, self._spec, context.batch.recurrent_inputs
        projected = (
            context.buffers.get_view(Buffer.QKV, len(x), self._projected_width)
            if kept_inputs is None
            else kept_inputs[self._state_index]
        )
        self._in_proj.run(ops, x, projected)
        attention_output = self.advance_states(context, projected)
        by_head = attention_output.view(-1, spec.padded_head_dim)
        ops.fused_add_rms_norm(by_head, None, self._norm, self._eps, by_head)
        ops.apply_elementwise(
            ElementwiseFunction.SILU,
            projected[:, spec.conv_dim : spec.conv_dim + self.output_size],
            attention_output,
            None,
            out,
        )

    def advance_states(self, context: ForwardContext, projected: Tensor) -> Tensor:
        """Run the delta rule on the rows of `projected`, and return its output."""
        metadata, states = context.batch.recurrent_metadata, context.cache.states
        assert metadata is not None and states is not None
        conv_output = context.buffers.get_view(Buffer.CONV_OUTPUT, len(projected), self._spec.conv_dim)
        out = context.buffers.get_view(Buffer.UNGATED_ATTENTION_OUTPUT, len(projected), self.output_size)
        context.ops.run_delta_rule(projected, self._params, metadata, states[self._state_index], conv_output, out)
        return out
