"""Adds a checkpoint's MTP head to the model config and to the KV layout.

The head's KV is one more layer of every block, so it is shared, evicted and offloaded with its prefix.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from trunkline.errors import StartupError
from trunkline.kernels.kv_cache import KeyTransform
from trunkline.kernels.kv_layout import KVLayout, LayerFormat
from trunkline.models.config import ModelConfig
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.worker.kv_quantization.format_selection import KVFormat

# The head's keys are not calibrated, which 8 bits tolerate. Their error affects only which tokens are drafted.
_QUANTIZED_HEAD_FORMAT = LayerFormat(8, 8)


def add_head_to_config(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    settings = checkpoint.config.get("text_config", checkpoint.config)
    layer_count = settings.get("mtp_num_hidden_layers", 0)
    if checkpoint.gguf:
        problem = "it is a GGUF file"
    elif not checkpoint.config["model_type"].startswith("qwen3_5"):
        problem = f"its model_type is {checkpoint.config['model_type']}"
    elif layer_count != 1:
        problem = f"its config.json has mtp_num_hidden_layers={layer_count}"
    elif settings.get("mtp_use_dedicated_embeddings"):
        problem = "its config.json sets mtp_use_dedicated_embeddings"
    else:
        return replace(config, mtp_layer_index=len(config.layers))
    raise StartupError(
        f"--speculative-method mtp needs a Qwen3.5 safetensors checkpoint with one MTP layer, but {problem}. "
        "Use --speculative-method suffix."
    )


def add_head_to_layout(layout: KVLayout, config: ModelConfig) -> KVLayout:
    if config.mtp_layer_index is None:
        return layout
    head_format = _QUANTIZED_HEAD_FORMAT if layout.quantized_bits else LayerFormat()
    return replace(layout, formats=(*layout.formats, head_format))


def select_format_with_head(
    select_format: Callable[[KVLayout], KVFormat], requested: KVLayout, config: ModelConfig
) -> KVFormat:
    """Call `select_format` for the model's own layers of `requested`, and add the head's layer to its result."""
    if config.mtp_layer_index is None:
        return select_format(requested)
    kv_format = select_format(replace(requested, formats=requested.formats[:-1]))
    if transforms := kv_format.transforms:
        identity = KeyTransform(torch.zeros_like(transforms[0].affine), torch.zeros_like(transforms[0].block_key_means))
        identity.affine[1] = 1
        transforms = [*transforms, identity]
    layout = add_head_to_layout(kv_format.layout, config)
    return replace(kv_format, layout=layout, requested=requested, transforms=transforms)
