"""Reference implementations of the activations, the mixture of experts and the delta rule in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.ops import (
    L2_EPS,
    Activation,
    DeltaRuleParams,
    ElementwiseFunction,
    Linear,
    MoeLayer,
    RecurrentMetadata,
)
from trunkline.kernels.reference.weights import unpack_weight

ELEMENTWISE_FUNCTIONS = {
    ElementwiseFunction.IDENTITY: lambda x: x,
    ElementwiseFunction.SIGMOID: torch.sigmoid,
    ElementwiseFunction.SILU: functional.silu,
    ElementwiseFunction.GELU: lambda x: functional.gelu(x, approximate="tanh"),
    ElementwiseFunction.TANH: torch.tanh,
}


def apply_gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, offset = activation
    gate, up = gate_up.float().chunk(2, dim=-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(slope * gate + cubic * gate**3) * (up + offset)


def select_experts(router_logits: Tensor, layer: MoeLayer) -> tuple[Tensor, Tensor]:
    """Return each row's routing weights and expert IDs."""
    topk_weights, topk_ids = router_logits.softmax(-1, dtype=torch.float32).topk(layer.top_k)
    if layer.renormalize:
        topk_weights /= topk_weights.sum(-1, keepdim=True)
    return topk_weights if layer.expert_scales is None else topk_weights * layer.expert_scales[topk_ids], topk_ids


def run_moe(x: Tensor, router_logits: Tensor, layer: MoeLayer) -> Tensor:
    def apply_expert(rows: Tensor, matrices: Linear, expert: int) -> Tensor:
        return functional.linear(
            rows, unpack_weight(matrices, rows.dtype, expert), None if matrices.bias is None else matrices.bias[expert]
        )

    (topk_weights, topk_ids) = select_experts(router_logits, layer)
    accumulator = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        rows, ranks = torch.where(topk_ids == expert)
        gate_up = apply_expert(x[rows], layer.gate_up, expert)
        intermediate = apply_gated_activation(gate_up, layer.activation).to(x.dtype)
        accumulator[rows] += apply_expert(intermediate, layer.down, expert) * topk_weights[rows, ranks, None]
    return accumulator


def run_delta_rule(
    projected: Tensor, params: DeltaRuleParams, metadata: RecurrentMetadata, states: Tensor, out: Tensor
) -> None:
    conv_dim, num_heads, head_dim = params.conv_weight.shape[1], params.num_value_heads, params.head_dim
    for first_row, row_count, slot, position in metadata.chunk_table[: int(metadata.chunk_count[0])].tolist():
        if not position:
            states[slot] = 0
        state = states[slot, : num_heads * head_dim**2].view(num_heads, head_dim, head_dim)
        conv_state = states[slot, num_heads * head_dim**2 :].view(-1, conv_dim)
        for row in range(first_row, first_row + row_count):
            x, _, raw_beta, dt = projected[row].float().split([conv_dim, num_heads * head_dim, num_heads, num_heads])
            conv_window = torch.cat([conv_state, x[None]])
            conv_state.copy_(conv_window[1:])
            q, k, v = (
                functional.silu((conv_window * params.conv_weight).sum(0))
                .view(-1, head_dim)
                .split([params.num_key_heads] * 2 + [num_heads])
            )
            q, k = (
                (y * torch.rsqrt(y.square().sum(-1, keepdim=True) + L2_EPS)).repeat_interleave(num_heads // len(y), 0)[
                    ..., None
                ]
                for y in (q, k)
            )
            state *= (params.decay_params[0] * functional.softplus(dt + params.decay_params[1])).exp()[:, None, None]
            state += k * ((v - (state * k).sum(1)) * raw_beta.sigmoid()[:, None])[:, None]
            out[row] = (state * q).sum(1).flatten() * params.query_scale
