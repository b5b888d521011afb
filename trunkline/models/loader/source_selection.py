"""Selects the `TensorSource` of a checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path

from trunkline.kernels.ops import Ops
from trunkline.models.config import ModelConfig
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.gguf.source import GgufSource
from trunkline.models.loader.quantizing_source import QuantizingSource
from trunkline.models.loader.random_source import RandomSource
from trunkline.models.loader.safetensors_source import SafetensorsSource
from trunkline.models.loader.tensor_source import TensorSource
from trunkline.models.quantization_scheme import format_scheme_name
from trunkline.models.weights import ModelSpec

logger = logging.getLogger(__name__)


def open_stored_source(checkpoint: Checkpoint, files: list[Path], config: ModelConfig) -> TensorSource:
    """Return the tensors of `files` in their stored formats."""
    if checkpoint.gguf:
        return GgufSource(checkpoint.gguf, files)
    model_spec = ModelSpec(config)
    return SafetensorsSource(files, model_spec.shapes, model_spec.optional_modules, config.quantization)


def open_tensor_source(checkpoint: Checkpoint, files: list[Path], config: ModelConfig, ops: Ops) -> TensorSource:
    """Return the tensors that the engine runs. Without `files`, they are random."""
    scheme, shapes = config.quantization, ModelSpec(config).shapes
    if not files:
        return RandomSource(shapes, scheme.get_format, ops.device, ops.precision.weights, config.norm_offset)
    source = open_stored_source(checkpoint, files, config)
    return QuantizingSource(source, shapes, scheme, ops.device) if scheme.quantizes_on_load else source


def apply_source_formats(config: ModelConfig, source: TensorSource) -> ModelConfig:
    """Return `config` with the formats that `source` has, or `config` itself if its settings predicted them all."""
    scheme = config.quantization
    matrices = (name for name, shape in ModelSpec(config).shapes.items() if name.endswith(".weight") and len(shape) > 1)
    formats = {name: source.get_format(name) for name in matrices}
    if all(weight_format == scheme.get_format(name) for name, weight_format in formats.items()):
        return config
    float_names = [name for name, weight_format in formats.items() if not weight_format and scheme.get_format(name)]
    if float_names and not scheme.quantizes_on_load:
        logger.warning(
            "%d matrices that the config describes as quantized, such as %s, load as floats.",
            len(float_names),
            float_names[0],
        )
    if any(formats.values()) and not scheme.quantizes_on_load:
        scheme = replace(scheme, name=format_scheme_name(formats.values()), has_scattered_groups=False)
    return replace(config, quantization=replace(scheme, formats=formats))
