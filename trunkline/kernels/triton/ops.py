"""The Triton back end. Large matrix products and gathers stay PyTorch's, which calls the vendor's libraries."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum, auto

import torch
import triton
from torch import Tensor
from torch.nn import functional

from trunkline.errors import StartupError
from trunkline.kernels.attention_profile import AttentionProfile
from trunkline.kernels.kv_cache import LayerCache
from trunkline.kernels.ops import (
    SILU,
    Activation,
    AttentionMetadata,
    DeltaRuleParams,
    HeadNorm,
    Linear,
    MoeLayer,
    MoeWorkspace,
    RecurrentMetadata,
    SamplingMetadata,
    SlotMapping,
)
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.reference import layers
from trunkline.kernels.reference.ops import ReferenceOps
from trunkline.kernels.triton import configs, routing
from trunkline.kernels.triton.attention.kernel import make_attention_launch
from trunkline.kernels.triton.attention.merge import make_merge_launch
from trunkline.kernels.triton.configs import AttentionConfig, AttentionKey, Gpu, LinearConfig, LinearKey
from trunkline.kernels.triton.delta_rule import make_delta_rule_launches
from trunkline.kernels.triton.experts import make_grouped_matmul_launch
from trunkline.kernels.triton.launch import Launch
from trunkline.kernels.triton.linear import make_linear_launch
from trunkline.kernels.triton.quantized.configs import MatmulConfig
from trunkline.kernels.triton.quantized.conversion import make_dequantize_launch
from trunkline.kernels.triton.quantized.layout import pack_quantized_weight
from trunkline.kernels.triton.quantized.runner import QuantizedRunner
from trunkline.kernels.triton.rows import make_activation_launch, make_add_norm_launch
from trunkline.kernels.triton.sample import make_sample_launch
from trunkline.kernels.triton.write_kv import make_write_kv_launch


class Op(StrEnum):
    """The ops whose fallback is the reference implementation in PyTorch."""

    ADD_NORM = auto()
    GATED_ACTIVATION = auto()
    SAMPLE = auto()
    WRITE_KV = auto()
    EXPERTS = auto()
    DELTA_RULE = auto()


# Their reference implementations read tensors on the host.
_NOT_CAPTURABLE = {Op.WRITE_KV, Op.EXPERTS, Op.DELTA_RULE}


def describe_gpu(device: torch.device, dtype: torch.dtype) -> Gpu:
    """Raise `StartupError` if the kernels cannot run there. The interpreter stands in for a small Ampere."""
    if triton.knobs.runtime.interpret:
        if dtype == torch.bfloat16:
            raise StartupError("Triton's interpreter multiplies bfloat16 wrongly. Use --dtype float16 or float32.")
        return Gpu(capability=80, multiprocessors=1)
    if device.type != "cuda":
        raise StartupError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 to run in Triton's interpreter.")
    if dtype == torch.float32:
        raise StartupError("--dtype float32 is not implemented on a GPU. Use bfloat16 or float16.")
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise StartupError(f"{properties.name} is older than Ampere (sm_80), which the kernels need. Use --device cpu.")
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


class TritonOps(ReferenceOps):
    """The tuner fills the tables. An absent key means the default configuration."""

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu | None = None) -> None:
        super().__init__(device, dtype)
        self.gpu = gpu or describe_gpu(device, dtype)
        self.attention_configs: dict[AttentionKey, AttentionConfig] = {}
        self.linear_configs: dict[LinearKey, LinearConfig | None] = {}
        self.attention_profiles: dict[tuple[int, int, int | None], AttentionProfile] = {}
        self.quantized = QuantizedRunner(device, self.gpu, self.submit_launch)
        self.reference_ops: set[Op] = set()
        self.overlaps_launches = self.gpu.supports_pdl
        self._handler: Callable[[Launch], object] | None = None

    @property
    def supports_cuda_graphs(self) -> bool:
        return not self.reference_ops & _NOT_CAPTURABLE

    @contextmanager
    def divert_launches(self, handler: Callable[[Launch], object]) -> Iterator[None]:
        """Pass each launch to `handler` instead of running it, which leaves the ops' outputs undefined."""
        self._handler = handler
        try:
            yield
        finally:
            self._handler = None

    def compile_launch(self, launch: Launch) -> None:
        launch.run(self.gpu.supports_pdl, self.overlaps_launches, compile_only=True)

    def submit_launch(self, launch: Launch) -> None:
        if self._handler is None:
            launch.run(self.gpu.supports_pdl, self.overlaps_launches)
        else:
            self._handler(launch)

    def get_attention_profile(
        self, head_dim: int, num_queries_per_kv: int, quantized_bits: int | None
    ) -> AttentionProfile:
        key = (head_dim, num_queries_per_kv, quantized_bits)
        return self.attention_profiles.get(key) or configs.get_default_profile(self.gpu, *key)

    def pack_weight(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear:
        if not isinstance(weight, QuantizedWeight):
            return super().pack_weight(weight, bias, gated=gated)
        bias = None if bias is None else bias.to(self.device, self.precision.weights).contiguous()
        return pack_quantized_weight(weight, bias, self.device)

    def embed_tokens(self, token_ids: Tensor, embedding: Linear, out: Tensor) -> None:
        if embedding.format:
            self.submit_launch(make_dequantize_launch(embedding, token_ids, out))
        else:
            self.gather_rows(embedding.weight, token_ids, out)

    def _run_quantized_linear(self, x: Tensor, layer: Linear, out: Tensor, activation: Activation | None) -> None:
        config = self.quantized.get_config(layer, x.shape[1], len(x), gated=activation is not None)
        if isinstance(config, MatmulConfig):
            self.quantized.run_kernel(x, layer, out, activation, config)
        elif activation is None:
            self.quantized.run_library_matmul(x, layer, out, config)
        else:
            gate_up = x.new_empty(len(x), len(layer.weight))
            self.quantized.run_library_matmul(x, layer, gate_up, config)
            self._apply_gated_activation(gate_up, out, activation)

    def _apply_gated_activation(self, gate_up: Tensor, out: Tensor, activation: Activation) -> None:
        if Op.GATED_ACTIVATION in self.reference_ops:
            out.copy_(layers.apply_gated_activation(gate_up, activation))
        else:
            self.submit_launch(make_activation_launch(gate_up, out, activation))

    def _get_linear_config(self, row_count: int, layer: Linear, *, gated: bool) -> LinearConfig | None:
        limits = configs.LINEAR_ROW_LIMITS
        if row_count > limits[-1]:
            return None
        (outputs, inputs), max_rows = layer.weight.shape, limits[bisect_left(limits, row_count)]
        return self.linear_configs.get(LinearKey(outputs, inputs, layer.bias is not None, gated, max_rows))

    def run_linear(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        if layer.format:
            self._run_quantized_linear(x, layer, out, None)
        elif config := self._get_linear_config(len(x), layer, gated=False):
            self.submit_launch(make_linear_launch(x, layer, out, None, config))
        else:
            super().run_linear(x, layer, out)

    def run_gated_linear(self, x: Tensor, layer: Linear, out: Tensor, activation: Activation = SILU) -> None:
        if layer.format:
            self._run_quantized_linear(x, layer, out, activation)
        elif config := self._get_linear_config(len(x), layer, gated=True):
            self.submit_launch(make_linear_launch(x, layer, out, activation, config))
        else:
            self._apply_gated_activation(functional.linear(x, layer.weight, layer.bias), out, activation)

    def run_expert_matmul(
        self, x: Tensor, layer: Linear, order: Tensor, sizes: Tensor, out: Tensor, activation: Activation | None
    ) -> None:
        if layer.format:
            config = self.quantized.get_config(layer, x.shape[1], len(out), gated=activation is not None)
            assert isinstance(config, MatmulConfig)
            self.quantized.run_kernel(x, layer, out, activation, config, (order, sizes))
        else:
            self.submit_launch(make_grouped_matmul_launch(x, layer, order, sizes, out, activation))

    def run_fused_moe(
        self, x: Tensor, router_logits: Tensor, layer: MoeLayer, workspace: MoeWorkspace, out: Tensor
    ) -> None:
        uses_pytorch = Op.EXPERTS in self.reference_ops
        if uses_pytorch and not (layer.gate_up.format or layer.down.format):
            super().run_fused_moe(x, router_logits, layer, workspace, out)
            return
        (choices, order), sizes = workspace.topk_ids, workspace.groups[: router_logits.shape[1]]
        weights, intermediate, outputs = workspace.topk_weights, workspace.intermediate, workspace.outputs
        # Only the kernels read quantized experts, so PyTorch can replace only the routing around them.
        if uses_pytorch:
            weights, expert_ids = layers.select_experts(router_logits, layer)
            order.copy_(expert_ids.flatten().argsort(stable=True))
            sizes.copy_(expert_ids.flatten().bincount(minlength=len(sizes)))
        else:
            self.submit_launch(routing.make_select_launch(router_logits, layer, choices, weights))
            self.submit_launch(routing.make_group_launch(choices, order, sizes))
        self.run_expert_matmul(x, layer.gate_up, order, sizes, intermediate, layer.activation)
        self.run_expert_matmul(intermediate, layer.down, order, sizes, outputs, None)
        if uses_pytorch:
            out.copy_(torch.bmm(weights[:, None].to(outputs.dtype), outputs.view(*weights.shape, -1))[:, 0])
        else:
            self.submit_launch(routing.make_combine_launch(outputs, weights, out))

    def run_delta_rule(
        self,
        projected: Tensor,
        params: DeltaRuleParams,
        metadata: RecurrentMetadata,
        states: Tensor,
        conv_output: Tensor,
        out: Tensor,
    ) -> None:
        if Op.DELTA_RULE in self.reference_ops:
            super().run_delta_rule(projected, params, metadata, states, conv_output, out)
            return
        for launch in make_delta_rule_launches(projected, params, metadata, states, conv_output, out):
            self.submit_launch(launch)

    def fused_add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        if Op.ADD_NORM in self.reference_ops:
            super().fused_add_rms_norm(residual, hidden_states, weight, eps, out)
        else:
            self.submit_launch(make_add_norm_launch(residual, hidden_states, weight, eps, out))

    def write_kv(
        self,
        qkv: Tensor,
        rope: Tensor,
        norm: HeadNorm | None,
        slot_mapping: SlotMapping,
        cache: LayerCache,
        queries: Tensor,
    ) -> None:
        if Op.WRITE_KV in self.reference_ops:
            super().write_kv(qkv, rope, norm, slot_mapping, cache, queries)
        else:
            self.submit_launch(make_write_kv_launch(qkv, rope, norm, slot_mapping, cache, queries))

    def run_paged_attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        metadata: AttentionMetadata,
        scale: float,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        (_, num_query_heads, head_dim), rotated = queries.shape, cache.transform is not None
        flags = (metadata.entry_key_starts is not None, sinks is not None, rotated)
        # The widest tiles go first: they are bound by arithmetic, and the narrow ones fill memory's idle time.
        for index, launch_group in enumerate(reversed(metadata.launch_groups)):
            pool = cache.get_pool(launch_group.unquantized)
            num_kv_heads, bits = pool.keys.codes.shape[1], (min(16, pool.keys.bits), min(16, pool.values.bits))
            key = AttentionKey(
                num_kv_heads, num_query_heads // num_kv_heads, head_dim, *bits, launch_group.tile_size, *flags
            )
            if key not in self.attention_configs:
                self.attention_configs[key] = configs.list_attention_configs(self.gpu, key)[0]
            config = self.attention_configs[key]
            self.submit_launch(
                make_attention_launch(queries, cache, metadata, launch_group, scale, sinks, out, config, index == 0)
            )
        self.submit_launch(make_merge_launch(metadata, rotated, sinks, out))

    def sample_tokens(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        if Op.SAMPLE in self.reference_ops:
            super().sample_tokens(logits, metadata, out)
        else:
            self.submit_launch(make_sample_launch(logits, metadata, out))
