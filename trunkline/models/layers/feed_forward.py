"""The feed-forward sublayer: a dense MLP, a mixture of experts, or both."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from trunkline.kernels.ops import ElementwiseFunction, MoeLayer, MoeWorkspace
from trunkline.models.buffer_specs import Buffer, BufferSpecs
from trunkline.models.config import LayerSpec, ModelConfig, MoeSpec
from trunkline.models.loader.matrix_layout import shard_axis
from trunkline.models.loader.weight_specs import WeightSpecCollector
from trunkline.models.sharding import split_dimension

if TYPE_CHECKING:
    from torch import Tensor

    from trunkline.models.forward_batch import ForwardContext


class FeedForward:
    """In an MoE layer, Qwen's MLP is a gated shared expert, and Gemma's is a parallel branch with its own norms."""

    def __init__(self, loader: WeightSpecCollector, config: ModelConfig, index: int, layer: LayerSpec) -> None:
        prefix = config.get_layer_name(index)
        hidden_size = config.hidden_size
        moe = layer.moe
        self._config, self._intermediate_size, self._moe_spec = config, 0, moe
        if layer.intermediate_size:
            mlp = f"{prefix}.mlp.shared_expert" if moe and not config.post_norms else f"{prefix}.mlp"
            alignment = loader.get_input_alignment(f"{mlp}.down_proj.weight")
            local_channels = split_dimension(config, layer.intermediate_size, alignment, index)
            intermediate, self._intermediate_size = (
                shard_axis(layer.intermediate_size, local_channels),
                len(local_channels),
            )
            gate_up = [(f"{mlp}.gate_proj", intermediate), (f"{mlp}.up_proj", intermediate)]
            self._gate_up = loader.load_linear(gate_up, hidden_size, bias=config.mlp_bias, gated=True)
            self._down = loader.load_linear(
                [(f"{mlp}.down_proj", hidden_size)], intermediate, bias=config.mlp_bias, zero_bias=config.rank > 0
            )
        self.buffer_specs: BufferSpecs = {Buffer.MLP_INTERMEDIATE: self._intermediate_size}
        if moe:
            self._load_experts(loader, index, moe)

    def _load_experts(self, loader: WeightSpecCollector, index: int, spec: MoeSpec) -> None:
        config, hidden_size, prefix = self._config, self._config.hidden_size, self._config.get_layer_name(index)
        module = ".".join(filter(None, (prefix, spec.module_name, "experts")))
        self._router = loader.load_linear(
            [(f"{prefix}.{spec.router_name}", spec.num_experts)], hidden_size, bias=spec.has_bias
        )
        # Every rank holds a part of every expert, so the load is equal whichever experts are selected.
        alignment = loader.get_input_alignment(f"{module}.down_proj.weight")
        local_channels = split_dimension(config, spec.intermediate_size, alignment, index)
        self._expert_intermediate_size = len(local_channels)
        gate_up, down = loader.load_experts(
            module,
            spec,
            hidden_size,
            shard_axis(spec.intermediate_size, local_channels),
            zero_down_bias=config.rank > 0,
        )
        self._moe_layer = MoeLayer(
            gate_up,
            down,
            spec.top_k,
            spec.renormalize,
            loader.load_vector(f"{prefix}.router.per_expert_scale", spec.num_experts) if config.post_norms else None,
            config.activation,
        )
        if config.post_norms:
            self._router_norm = loader.load_vector(
                f"{prefix}.router.scale", hidden_size, lambda x: x * hidden_size**-0.5
            )
            names = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
            self._norms = [loader.load_vector(f"{prefix}.{name}.weight", hidden_size) for name in names]
        elif self._intermediate_size:
            self._shared_gate = loader.load_linear([(f"{prefix}.mlp.shared_expert_gate", 1)], hidden_size)
        self.buffer_specs |= {
            Buffer.ROUTER_LOGITS: spec.num_experts,
            Buffer.MOE_OUTPUT: hidden_size,
            Buffer.TOPK_IDS: 2 * spec.top_k,
            Buffer.TOPK_WEIGHTS: spec.top_k,
            Buffer.EXPERT_INPUTS: spec.top_k * hidden_size,
            Buffer.EXPERT_INTERMEDIATE: spec.top_k * self._expert_intermediate_size,
            Buffer.EXPERT_OUTPUTS: spec.top_k * hidden_size,
            Buffer.EXPERT_GROUPS: 3 * spec.num_experts + 4,
        }

    def forward(
        self, context: ForwardContext, residual: Tensor, x: Tensor, out: Tensor, all_reduce: Callable[[Tensor], None]
    ) -> Tensor | None:
        """Compute the sublayer from `x`, which holds the normalized `residual` and may be overwritten.

        `all_reduce` sums a tensor over the ranks. Return a tensor that the caller must add to `out`, or `None`.
        """
        ops, row_count, eps = context.ops, len(x), self._config.norm_eps
        if self._intermediate_size:
            intermediate = context.buffers.get_view(Buffer.MLP_INTERMEDIATE, row_count, self._intermediate_size)
            ops.run_gated_linear(x, self._gate_up, intermediate, self._config.activation)
            ops.run_linear(intermediate, self._down, out)
        if self._moe_spec is None:
            all_reduce(out)
            return None
        router_logits = context.buffers.get_view(Buffer.ROUTER_LOGITS, row_count, self._moe_spec.num_experts)
        moe_output = context.buffers.get_view(Buffer.MOE_OUTPUT, *out.shape) if self._intermediate_size else out
        if self._config.post_norms:
            post_mlp_norm, pre_moe_norm, post_moe_norm = self._norms
            all_reduce(out)
            ops.fused_add_rms_norm(out, None, post_mlp_norm, eps, out)
            ops.fused_add_rms_norm(residual, None, self._router_norm, eps, x)
            ops.run_linear(x, self._router, router_logits)
            ops.fused_add_rms_norm(residual, None, pre_moe_norm, eps, x)
            ops.run_fused_moe(
                x, router_logits, self._moe_layer, self._get_workspace(context, row_count, self._moe_spec), moe_output
            )
            all_reduce(moe_output)
            ops.fused_add_rms_norm(moe_output, None, post_moe_norm, eps, moe_output)
            return moe_output
        ops.run_linear(x, self._router, router_logits)
        ops.run_fused_moe(
            x, router_logits, self._moe_layer, self._get_workspace(context, row_count, self._moe_spec), moe_output
        )
        if self._intermediate_size:
            gate = context.buffers.get_view(Buffer.ROUTER_LOGITS, row_count, 1)
            ops.run_linear(x, self._shared_gate, gate)
            ops.apply_elementwise(ElementwiseFunction.SIGMOID, gate, out, moe_output, out)
        # The shared expert's gate is linear in its output, so one sum covers both parts.
        all_reduce(out)
        return None

    def _get_workspace(self, context: ForwardContext, row_count: int, spec: MoeSpec) -> MoeWorkspace:
        get_view, pair_count, hidden_size = context.buffers.get_view, row_count * spec.top_k, self._config.hidden_size
        return MoeWorkspace(
            get_view(Buffer.TOPK_IDS, 2, pair_count),
            get_view(Buffer.TOPK_WEIGHTS, row_count, spec.top_k),
            get_view(Buffer.EXPERT_GROUPS, 1, 3 * spec.num_experts + 4)[0],
            get_view(Buffer.EXPERT_INPUTS, pair_count, hidden_size),
            get_view(Buffer.EXPERT_INTERMEDIATE, pair_count, self._expert_intermediate_size),
            get_view(Buffer.EXPERT_OUTPUTS, pair_count, hidden_size),
        )
