"""The attention layer: its weights, its buffers, and its forward pass up to the output projection."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from trunkline.kernels.ops import ElementwiseFunction, HeadNorm, SlotMapping
from trunkline.models.buffer_specs import Buffer, BufferSpecs
from trunkline.models.config import AttentionSpec, ModelConfig
from trunkline.models.loader.matrix_layout import PaddedHeads
from trunkline.models.loader.weight_specs import WeightSpecCollector
from trunkline.models.sharding import shard_heads

if TYPE_CHECKING:
    from torch import Tensor

    from trunkline.models.forward_batch import ForwardContext


class AttentionLayer:
    def __init__(self, loader: WeightSpecCollector, config: ModelConfig, index: int, spec: AttentionSpec) -> None:
        kv_source_layer, prefix = config.layers[index].kv_source_layer, f"{config.get_layer_name(index)}.self_attn"
        self._spec, self._writes_kv = spec, kv_source_layer is None
        self._cache_index = list(config.kv_layers).index(index if kv_source_layer is None else kv_source_layer)
        self._table_index = config.attention_specs.index(spec)
        single_head = PaddedHeads(1, spec.padded_head_dim, spec.channel_indices)
        queries = shard_heads(config, single_head, spec.num_query_heads)
        keys = shard_heads(config, single_head, spec.num_kv_heads, spec.ranks_per_kv_head)
        value_channels = loader.select_value_channels(config, spec)
        values, outputs = (heads._replace(channel_indices=value_channels) for heads in (keys, queries))
        self.output_size = spec.num_query_heads * spec.padded_head_dim
        self._qkv_width = self.output_size + 2 * spec.num_kv_heads * spec.padded_head_dim

        query_rows = shard_heads(config, single_head, spec.num_query_heads * (1 + spec.output_gate))
        modules = [(f"{prefix}.q_proj", (query_rows,))]
        if self._writes_kv:
            modules += [
                (f"{prefix}.k_proj", (keys,)),
                (f"{prefix}.{'k' if spec.keys_as_values else 'v'}_proj", (values,)),
            ]
        else:
            loader.optional_modules |= {f"{prefix}.{name}" for name in ("k_proj", "v_proj", "k_norm")}
        if spec.output_gate:
            # In `q_proj`, each query head is followed by its gate.
            self._gate_proj = loader.load_linear(
                [(f"{prefix}.q_proj", (query_rows._replace(channel_indices=value_channels),))],
                config.hidden_size,
                bias=spec.qkv_bias,
                selected_rows=self._get_interleaved_rows(1),
            )
        selected_rows = self._get_interleaved_rows(0) if spec.output_gate else None
        self._qkv_proj = loader.load_fused_linear(
            modules, config.hidden_size, bias=spec.qkv_bias, selected_rows=selected_rows
        )
        self.out_proj = loader.load_linear(
            [(f"{prefix}.o_proj", config.hidden_size)], (outputs,), bias=spec.output_bias, zero_bias=config.rank > 0
        )

        self._norm = None
        if spec.head_norm:

            def reset_value_norm(stack: Tensor) -> Tensor:
                # The value norm has no learned weight.
                stack[2:] = 1
                return stack

            kinds = ("qk" if self._writes_kv else "qq") + "q" * spec.value_norm
            weights = loader.load_stacked(
                [f"{prefix}.{kind}_norm.weight" for kind in kinds],
                (single_head,),
                (),
                lambda x: x + config.norm_offset,
                reset_value_norm,
            )
            self._norm = HeadNorm(weights, config.norm_eps, spec.head_dim)
        sinks = (queries._replace(padded_head_dim=1, channel_indices=(0,)),)
        self._sinks = loader.load_vector(f"{prefix}.sinks", sinks, lambda x: x / math.log(2)) if spec.sinks else None
        self.buffer_specs: BufferSpecs = {
            Buffer.QKV: self._qkv_width,
            Buffer.QUERIES: self.output_size,
            Buffer.QUERY_SCALES: int(spec.query_scaling is not None),
            Buffer.UNGATED_ATTENTION_OUTPUT: self.output_size * spec.output_gate,
        }

    def _get_interleaved_rows(self, parity: int) -> list[int]:
        return [row for row in range(2 * self.output_size) if row // self._spec.padded_head_dim % 2 == parity]

    def forward(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, spec, row_count, is_windowed = context.ops, self._spec, len(x), bool(self._spec.sliding_window)
        slot_mapping, metadata = context.batch.attention[is_windowed]
        cache = context.cache.layers[self._cache_index]
        qkv = context.buffers.get_view(Buffer.QKV, row_count, self._qkv_width)
        queries = context.buffers.get_view(Buffer.QUERIES, row_count, self.output_size)

        def split_heads(flat: Tensor) -> Tensor:
            return flat.unflatten(1, (-1, spec.padded_head_dim))

        self._qkv_proj.run(ops, x, qkv if self._writes_kv else qkv[:, : self.output_size])
        if not self._writes_kv:
            slot_mapping = SlotMapping(slot_mapping.positions, context.batch.null_slots, context.batch.null_slots)
        rope_table = context.rope_tables[self._table_index]
        ops.write_kv(split_heads(qkv), rope_table, self._norm, slot_mapping, cache, split_heads(queries))
        if (scale_table := context.query_scale_tables[self._table_index]) is not None:
            scales = context.buffers.get_view(Buffer.QUERY_SCALES, row_count, 1)
            ops.gather_rows(scale_table, slot_mapping.positions, scales)
            ops.apply_elementwise(ElementwiseFunction.IDENTITY, queries, scales, None, queries)
        if context.query_hook is not None:
            context.query_hook(self._cache_index, split_heads(queries))
        attention_output = (
            context.buffers.get_view(Buffer.UNGATED_ATTENTION_OUTPUT, row_count, self.output_size)
            if spec.output_gate
            else out
        )
        ops.run_paged_attention(
            split_heads(queries), cache, metadata, spec.scale, split_heads(attention_output), self._sinks
        )
        if spec.output_gate:
            ops.run_linear(x, self._gate_proj, queries)
            ops.apply_elementwise(ElementwiseFunction.SIGMOID, queries, attention_output, None, out)
