"""The activation buffers that a model's layers use, sized before any memory is allocated and without PyTorch."""

from collections import defaultdict
from enum import Enum, auto


class DtypeRole(Enum):
    """Selects a buffer's dtype. The backend's `Precision` defines the first two."""

    ACTIVATION = auto()
    LINEAR_INPUT = auto()
    FLOAT32 = auto()
    INT32 = auto()


class Buffer(Enum):
    """An activation buffer. `auto()` keeps members with the same dtype role from becoming aliases."""

    RESIDUAL = auto(), DtypeRole.ACTIVATION
    HIDDEN_STATES = auto(), DtypeRole.ACTIVATION
    NORMED = auto(), DtypeRole.LINEAR_INPUT

    QKV = auto(), DtypeRole.ACTIVATION
    """Also holds the delta rule's input projection and the gate of a per-layer input."""
    QUERIES = auto(), DtypeRole.ACTIVATION
    QUERY_SCALES = auto(), DtypeRole.FLOAT32
    CONV_OUTPUT = auto(), DtypeRole.FLOAT32
    UNGATED_ATTENTION_OUTPUT = auto(), DtypeRole.ACTIVATION
    ATTENTION_OUTPUT = auto(), DtypeRole.LINEAR_INPUT

    # The rows whose logits are requested, gathered after the last layer that writes to the KV cache.
    GATHERED_RESIDUAL = auto(), DtypeRole.ACTIVATION
    GATHERED_ATTENTION_OUTPUT = auto(), DtypeRole.LINEAR_INPUT

    PER_LAYER_INPUTS = auto(), DtypeRole.ACTIVATION
    PER_LAYER_EMBEDDINGS = auto(), DtypeRole.ACTIVATION

    MLP_INTERMEDIATE = auto(), DtypeRole.LINEAR_INPUT
    ROUTER_LOGITS = auto(), DtypeRole.ACTIVATION
    TOPK_IDS = auto(), DtypeRole.INT32
    TOPK_WEIGHTS = auto(), DtypeRole.FLOAT32
    EXPERT_GROUPS = auto(), DtypeRole.INT32
    EXPERT_INPUTS = auto(), DtypeRole.LINEAR_INPUT
    EXPERT_INTERMEDIATE = auto(), DtypeRole.LINEAR_INPUT
    EXPERT_OUTPUTS = auto(), DtypeRole.ACTIVATION
    MOE_OUTPUT = auto(), DtypeRole.ACTIVATION

    MTP_HIDDEN_STATES = auto(), DtypeRole.ACTIVATION
    MTP_INPUT = auto(), DtypeRole.LINEAR_INPUT

    def __init__(self, _: int, dtype_role: DtypeRole) -> None:
        self.dtype_role = dtype_role


BufferSpecs = dict[Buffer, int]
"""The width of each buffer, in elements per row of a step."""


def merge_buffer_specs(all_specs: list[BufferSpecs]) -> BufferSpecs:
    """Return each buffer's maximum width in `all_specs`."""
    merged: BufferSpecs = defaultdict(int)
    for specs in all_specs:
        for buffer, width in specs.items():
            merged[buffer] = max(merged[buffer], width)
    return merged


def compute_row_bytes(specs: BufferSpecs, activation_bytes: int) -> int:
    return sum(
        width * (4 if buffer.dtype_role in (DtypeRole.FLOAT32, DtypeRole.INT32) else activation_bytes)
        for buffer, width in specs.items()
    )
