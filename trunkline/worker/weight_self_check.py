"""Measures the accuracy that `--quantization` costs, and stores the result for later startups."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from trunkline.config.engine_options import EngineOptions
from trunkline.kernels.ops import Ops, format_dtype
from trunkline.models.config import ModelConfig
from trunkline.models.config_parser import parse_config
from trunkline.models.decoder import Decoder
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.source_selection import open_stored_source, open_tensor_source
from trunkline.models.loader.tensor_source import TensorSource
from trunkline.models.loader.weight_loader import WeightLoader
from trunkline.models.weights import LayerWeights, ModelSpec, ModelWeights
from trunkline.worker.fingerprint import compute_hash, list_quantization_parts, serialize_precision
from trunkline.worker.kv_quantization.report_file import get_state_directory, write_report_file
from trunkline.worker.kv_quantization.sample_text import load_sample_tokens, prefill_tokens
from trunkline.worker.kv_quantization.self_check import compute_kl_divergences, compute_logprobs
from trunkline.worker.layout_selection import select_kv_layout
from trunkline.worker.memory_plan import BatchLimits

logger = logging.getLogger(__name__)

_CHECK_TOKENS, _LOGIT_ROWS = 384, 32


class _StreamedLayers:
    """Loads each layer when the decoder reaches it, so that at most two are in memory."""

    def __init__(self, loader: WeightLoader, config: ModelConfig) -> None:
        self._loader, self._config = loader, config

    def __len__(self) -> int:
        return len(self._config.layers)

    def __iter__(self) -> Iterator[LayerWeights]:
        return (LayerWeights(self._loader, self._config, index) for index in range(len(self)))


def stream_logprobs(source: TensorSource, config: ModelConfig, ops: Ops, tokens: list[int]) -> Iterator[Tensor]:
    """Run `tokens` in one step, and yield their log-probabilities in slices of rows."""
    layout = select_kv_layout(
        EngineOptions(), config, ops.device.type, format_dtype(ops.precision.kv), ops.tokens_innermost
    )
    loader = WeightLoader(source, ops)
    weights = ModelWeights(loader, config, [0])
    weights.layers = _StreamedLayers(loader, config)  # type: ignore[assignment]
    weights.buffer_specs = ModelSpec(config).buffer_specs
    decoder = Decoder(config, weights, ops, len(tokens) + 1, len(tokens))
    hidden_states = prefill_tokens(decoder, layout, BatchLimits(len(tokens), 1), tokens)[1]
    return (compute_logprobs(decoder, rows) for rows in hidden_states.split(_LOGIT_ROWS))


def load_check_tokens(checkpoint: Checkpoint, config: ModelConfig) -> list[int]:
    token_count = min(_CHECK_TOKENS, config.max_model_len)
    return load_sample_tokens("self_check.txt", token_count, checkpoint.load_tokenizer(), config.vocab_size)


def measure_weight_kl(
    checkpoint: Checkpoint, files: list[Path], config: ModelConfig, ops: Ops, tokens: list[int]
) -> float:
    """Return the mean KL divergence of the quantized model from the stored one, in nats per token."""
    expected = [
        logprobs.to("cpu", torch.float16)
        for logprobs in stream_logprobs(open_stored_source(checkpoint, files, config), config, ops, tokens)
    ]
    actual = stream_logprobs(open_tensor_source(checkpoint, files, config, ops), config, ops, tokens)
    # Normalizing again cancels the first-order effect of rounding to fp16.
    divergences = [
        compute_kl_divergences(reference.to(ops.device).float().log_softmax(-1), logprobs)
        for reference, logprobs in zip(expected, actual, strict=True)
    ]
    return float(torch.cat(divergences).mean())


def _get_report_path(checkpoint: Checkpoint, files: list[Path], config: ModelConfig, ops: Ops) -> Path:
    # The report is only logged, so file metadata identifies the weights well enough, and is faster than their hash.
    metadata = [part for path in files for part in (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)]
    key = compute_hash(
        *metadata,
        repr(checkpoint.config),
        *list_quantization_parts(config.quantization, is_dummy=False),
        serialize_precision(ops.precision),
        ops.device.type,
        type(ops).__name__,
    )
    return get_state_directory() / "weight-checks" / key


def report_weight_quantization(options: EngineOptions, checkpoint: Checkpoint, files: list[Path], ops: Ops) -> None:
    """Log the KL divergence that `--quantization` causes. Call it before loading the weights, while memory is free."""
    if not (files and options.quantization):
        return
    # The check runs the whole model on one device, even if the engine shards it.
    config = parse_config(checkpoint.config, options.quantization)
    if not config.quantization.quantizes_on_load:
        return
    float_modules = (
        module for matrix in ModelSpec(config).matrices if not matrix.format for module, _ in matrix.modules
    )
    if skipped := [module for module in float_modules if config.quantization.get_format(f"{module}.weight")]:
        logger.warning(
            "%d matrices, such as %s, stay in floats: no quantized layout fits their input features.",
            len(skipped),
            skipped[0],
        )
    name, path = config.quantization.name, _get_report_path(checkpoint, files, config, ops)
    try:
        kl, origin = float(path.read_text()), "cached"
    except (OSError, ValueError):
        logger.info("Checking %s weights on this checkpoint. The report is stored for later startups.", name)
        tokens = load_check_tokens(checkpoint, config)
        kl, origin = measure_weight_kl(checkpoint, files, config, ops, tokens), "measured"
        write_report_file(path, f"{kl!r}\n".encode())
    logger.info("Self-check (%s): %s weights give KL %.2g from the unquantized model.", origin, name, kl)
