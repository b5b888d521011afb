"""Hashes everything that determines a checkpoint's KV, so that no other configuration loads its stored blocks.

The hashed bytes are a stored format: a change to any string literal here invalidates every block on disk.
"""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from trunkline.kernels.kv_layout import BLOCK_SIZE, KVLayout, SlidingWindow
from trunkline.kernels.ops import Ops, Precision
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.quantization_scheme import QuantizationScheme

# Increment this when `--quantization` produces other values.
_QUANTIZER_VERSION = 1


def compute_hash(*parts: torch.Tensor | bytes | str | float | None) -> str:
    """Hash tensors and bytes by their content, and scalars by their Python literal."""
    hasher = hashlib.sha256()
    for part in parts:
        data: bytes | memoryview
        match part:
            case torch.Tensor():
                data = part.contiguous().view(torch.uint8).numpy().data
            case bytes():
                data = part
            case str() | int() | float() | None:
                data = repr(part).encode()
            case _:
                raise TypeError(f"{type(part).__name__} must be serialized explicitly before it is hashed.")
        hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()


def serialize_precision(precision: Precision) -> bytes:
    return (
        f"Precision(weights={precision.weights}, stream={precision.activations}, "
        f"operands={precision.linear_inputs}, kv={precision.kv})"
    ).encode()


def _serialize_window(window: SlidingWindow) -> str:
    # The stored order is that of a CPython set filled in ascending order, which is not always sorted.
    layers = frozenset(sorted(window.layer_indices))
    return f"Window(tokens={window.size}, heads={window.num_kv_heads}, head_size={window.head_dim}, layers={layers})"


def serialize_layout(layout: KVLayout) -> bytes:
    layers = [f"LayerFormat(key_bits={layer.key_bits}, value_bits={layer.value_bits})" for layer in layout.formats]
    formats = ", ".join(layers) + ("," if len(layers) == 1 else "")
    window = _serialize_window(layout.window) if layout.window else "None"
    state_shape = f"({layout.state_shape[0]}, {layout.state_shape[1]})" if layout.state_shape else "None"
    return (
        f"KVLayout(formats=({formats}), heads={layout.num_kv_heads}, head_size={layout.head_dim}, "
        f"float_type='{layout.float_type}', tokens_innermost={layout.tokens_innermost}, "
        f"window={window}, state_shape={state_shape})"
    ).encode()


def compute_block_fingerprint(model_fingerprint: str, layout: KVLayout, statistics: torch.Tensor | None) -> str:
    return compute_hash(model_fingerprint, BLOCK_SIZE, serialize_layout(layout), statistics)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_quantization_parts(scheme: QuantizationScheme, *, is_dummy: bool) -> list[str | int]:
    """Return what determines the weights' values besides config.json and the weight files, which hold their codes."""
    if scheme.quantizes_on_load or (is_dummy and scheme.name):
        return [scheme.name, _QUANTIZER_VERSION]
    # GPTQ's version may come from a side file.
    return ["gptq", scheme.is_gptq_v1] if scheme.method == "gptq" else []


def start_model_fingerprint(
    checkpoint: Checkpoint, weight_files: list[Path], ops: Ops, scheme: QuantizationScheme
) -> Callable[[], str]:
    """Start hashing the checkpoint's files on worker threads, so that it overlaps with loading the weights.

    The returned function blocks until the fingerprint is ready.
    """
    executor = ThreadPoolExecutor(thread_name_prefix="trunkline-fingerprint")
    futures = [executor.submit(_hash_file, path) for path in (*checkpoint.config_files, *weight_files)]
    executor.shutdown(wait=False)
    return lambda: compute_hash(
        *(future.result() for future in futures),
        serialize_precision(ops.precision),
        ops.device.type,
        *list_quantization_parts(scheme, is_dummy=not weight_files),
        *([json.dumps(checkpoint.config_overrides, sort_keys=True)] if checkpoint.config_overrides else []),
    )
