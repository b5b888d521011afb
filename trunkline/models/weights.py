"""Builds a model's layers from its config. With a `WeightSpecCollector`, this yields only their shapes and sizes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from trunkline.models.buffer_specs import Buffer, BufferSpecs, merge_buffer_specs
from trunkline.models.config import AttentionSpec, ModelConfig
from trunkline.models.layers.attention import AttentionLayer
from trunkline.models.layers.feed_forward import FeedForward
from trunkline.models.layers.gated_delta_net import GatedDeltaNetLayer
from trunkline.models.loader.matrix_layout import shard_axis
from trunkline.models.loader.weight_specs import EMBEDDING, LM_HEAD, PER_LAYER_EMBEDDING, WeightSpecCollector
from trunkline.models.sharding import split_dimension

if TYPE_CHECKING:
    from torch import Tensor


def _load_norm_weight(loader: WeightSpecCollector, config: ModelConfig, name: str, factor: float = 1) -> Tensor:
    return loader.load_vector(f"{name}.weight", config.hidden_size, lambda x: (x + config.norm_offset) * factor)


class LayerWeights:
    def __init__(self, loader: WeightSpecCollector, config: ModelConfig, index: int) -> None:
        prefix, layer, hidden_size = config.get_layer_name(index), config.layers[index], config.hidden_size
        self.mixer: AttentionLayer | GatedDeltaNetLayer = (
            AttentionLayer(loader, config, index, layer.mixer)
            if isinstance(layer.mixer, AttentionSpec)
            else GatedDeltaNetLayer(loader, config, index, layer.mixer)
        )
        self.feed_forward = FeedForward(loader, config, index, layer)
        self.pre_mixer_norm = _load_norm_weight(loader, config, f"{prefix}.input_layernorm")
        self.pre_feed_forward_norm = _load_norm_weight(loader, config, f"{prefix}.post_attention_layernorm")
        if config.post_norms:
            self.post_mixer_norm = self.pre_feed_forward_norm
            self.pre_feed_forward_norm = _load_norm_weight(loader, config, f"{prefix}.pre_feedforward_layernorm")
            self.post_feed_forward_norm = _load_norm_weight(loader, config, f"{prefix}.post_feedforward_layernorm")
        if per_layer_size := config.per_layer_input_size:
            self.input_gate = loader.load_linear([(f"{prefix}.per_layer_input_gate", per_layer_size)], hidden_size)
            self.input_projection = loader.load_linear(
                [(f"{prefix}.per_layer_projection", hidden_size)], per_layer_size
            )
            self.post_input_norm = _load_norm_weight(loader, config, f"{prefix}.post_per_layer_input_norm")
        self.scalar = loader.load_stacked([f"{prefix}.layer_scalar"], 1) if config.layer_scalars else None


class MtpHeadWeights:
    """The multi-token prediction head, whose layer is like the model's last attention layer."""

    def __init__(self, loader: WeightSpecCollector, config: ModelConfig) -> None:
        layers = (*config.layers, config.layers[max(config.kv_layers)])
        self.layer = LayerWeights(loader, replace(config, layers=layers), len(config.layers))
        self.fc = loader.load_linear([("mtp.fc", config.hidden_size)], 2 * config.hidden_size)
        self.embedding_norm = _load_norm_weight(loader, config, "mtp.pre_fc_norm_embedding")
        self.hidden_norm = _load_norm_weight(loader, config, "mtp.pre_fc_norm_hidden")
        self.final_norm = _load_norm_weight(loader, config, "mtp.norm")
        self.buffer_specs: BufferSpecs = {
            Buffer.MTP_HIDDEN_STATES: config.hidden_size,
            Buffer.MTP_INPUT: 2 * config.hidden_size,
            **merge_buffer_specs([self.layer.mixer.buffer_specs, self.layer.feed_forward.buffer_specs]),
        }


class ModelWeights:
    def __init__(self, loader: WeightSpecCollector, config: ModelConfig, layer_indices: Iterable[int]) -> None:
        hidden_size, softcap = config.hidden_size, config.logit_softcap
        self.local_tokens = split_dimension(config, config.vocab_size)
        """This rank's rows of the embedding tables and the LM head."""
        vocabulary = shard_axis(config.vocab_size, self.local_tokens)
        self.embedding = loader.load_linear([(EMBEDDING.removesuffix(".weight"), vocabulary)], hidden_size)
        self.embedding_scale = loader.make_constant(1, hidden_size**0.5) if config.scaled_embeddings else None
        self.lm_head = (
            self.embedding
            if config.tied_embeddings
            else loader.load_linear([(LM_HEAD.removesuffix(".weight"), vocabulary)], hidden_size)
        )
        self.layers = [LayerWeights(loader, config, index) for index in layer_indices]
        # Soft-capping divides the logits by the cap. That division is folded into the final norm's weight.
        self.final_norm = _load_norm_weight(loader, config, "model.norm", 1 / (softcap or 1))
        self.logit_softcap = loader.make_constant(softcap) if softcap else None
        per_layer_size, all_layers_size = config.per_layer_input_size, config.per_layer_input_size * len(config.layers)
        if per_layer_size:
            self.per_layer_embedding = loader.load_linear([(PER_LAYER_EMBEDDING, vocabulary)], all_layers_size)
            self.per_layer_embedding_scale = loader.make_constant(0.5**0.5, per_layer_size**0.5)
            self.per_layer_projection = loader.load_linear(
                [("model.per_layer_model_projection", all_layers_size)], hidden_size
            )
            self.per_layer_norm = loader.load_vector(
                "model.per_layer_projection_norm.weight", per_layer_size, lambda x: x * 0.5**0.5
            )
        self.mtp_head = None if config.mtp_layer_index is None else MtpHeadWeights(loader, config)
        mixer_output_size = max(layer.mixer.output_size for layer in self.layers)
        decoder_specs: BufferSpecs = {
            **dict.fromkeys((Buffer.RESIDUAL, Buffer.GATHERED_RESIDUAL, Buffer.HIDDEN_STATES), hidden_size),
            **dict.fromkeys((Buffer.ATTENTION_OUTPUT, Buffer.GATHERED_ATTENTION_OUTPUT), mixer_output_size),
            **dict.fromkeys((Buffer.PER_LAYER_INPUTS, Buffer.PER_LAYER_EMBEDDINGS), all_layers_size),
            Buffer.NORMED: hidden_size,
            Buffer.QKV: per_layer_size,
            Buffer.MLP_INTERMEDIATE: per_layer_size,
        }
        self.buffer_specs = merge_buffer_specs(
            [
                decoder_specs,
                self.mtp_head.buffer_specs if self.mtp_head else {},
                *(sublayer.buffer_specs for layer in self.layers for sublayer in (layer.mixer, layer.feed_forward)),
            ]
        )


class ModelSpec:
    """The tensor shapes, matrix formats and buffer sizes of a model, computed without loading any weights."""

    def __init__(self, config: ModelConfig) -> None:
        loader = WeightSpecCollector(config.quantization.get_format)
        self.buffer_specs = ModelWeights(loader, config, range(len(config.layers))).buffer_specs
        self.shapes = loader.shapes
        self.optional_modules = loader.optional_modules
        self.matrices = loader.matrices
        self.count_weight_bytes = loader.count_weight_bytes
        self.linear_shapes = loader.linear_shapes
