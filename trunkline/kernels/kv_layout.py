"""The KV cache formats and their sizes. This module is the only definition of each layout.

A `KVTensor` holds the keys or the values of one layer as `codes[block, head, token, channel]`:

| Bits   | Codes                                             | `scales[block, head, :, token]` | Value              |
|--------|---------------------------------------------------|---------------------------------|--------------------|
| 16, 32 | floats                                            | none                            | code               |
| 8      | int8                                              | scale                           | code * scale       |
| 4      | uint8: channel 2j in the low nibble, 2j+1 above   | scale, low                      | code * scale + low |

A quantized cache stores keys as `rotate((key - key_mean) / smoothing_scale)` and values as `rotate(value)`, where
`rotate` is the orthonormal Hadamard transform. Queries become `rotate(query * smoothing_scale)`, which shifts all
scores of a query by one constant and so leaves its softmax unchanged. A layout with any 4-bit tensor also has an
unquantized pool. It stores the same transformed vectors as floats, so partial outputs from both pools merge directly.

Most of a key's magnitude is a constant vector rotated by RoPE. That vector changes little within a block, so a
quantized key tensor stores only the difference from the *block key mean*, and attention adds one dot product per block.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

BLOCK_SIZE = 32
UNQUANTIZED = 16
FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_SCALE_BYTES = 2
# Kernels load up to this many block key means at once, so the table extends this many rows past `max_model_len`.
KEY_MEAN_PADDING_ROWS = 32
SCALES_PER_TOKEN = {8: 1, 4: 2}


class LayerFormat(NamedTuple):
    """The bit widths of one layer's keys and values: 4, 8 or `UNQUANTIZED`."""

    key_bits: int = UNQUANTIZED
    value_bits: int = UNQUANTIZED


class SlidingWindow(NamedTuple):
    size: int
    num_kv_heads: int
    head_dim: int
    layer_indices: frozenset[int]


@dataclass(frozen=True)
class KVLayout:
    """Full-attention layers use the main pool. The hybrid pool holds sliding-window blocks or recurrent states."""

    formats: tuple[LayerFormat, ...]
    """One format for each layer that writes keys and values."""
    num_kv_heads: int
    head_dim: int
    float_type: str
    tokens_innermost: bool = False
    """If true, one key channel of a block's tokens is contiguous, as the CPU's SIMD kernels require."""
    window: SlidingWindow | None = None
    state_shape: tuple[int, int] | None = None
    """The number of recurrent layers, and the number of floats in one layer's state."""

    @property
    def num_layers(self) -> int:
        return len(self.formats)

    @property
    def quantized_bits(self) -> int | None:
        """The smallest quantized bit width, or `None` if no tensor is quantized."""
        min_bits = min(map(min, self.formats))
        return None if min_bits == UNQUANTIZED else min_bits

    def get_type_name(self, bits: int) -> str:
        return self.float_type if bits == UNQUANTIZED else f"q{bits}"

    @property
    def name(self) -> str:
        """A description such as `q4` or `q4 (q8 in 3 of 30 layers) keys and q4 values`."""

        def describe_bit_widths(bit_widths: tuple[int, ...]) -> str:
            (most_common_bits, _), *other_counts = Counter(bit_widths).most_common()
            others = ", ".join(f"{self.get_type_name(bits)} in {count}" for bits, count in other_counts)
            return self.get_type_name(most_common_bits) + (
                f" ({others} of {self.num_layers} layers)" if other_counts else ""
            )

        keys, values = map(describe_bit_widths, zip(*self.formats, strict=True))
        return keys if keys == values else f"{keys} keys and {values} values"

    @property
    def has_unquantized_pool(self) -> bool:
        """Whether a query reads block 0 and its own block unquantized."""
        return self.quantized_bits == 4

    @property
    def unquantized_block_bytes(self) -> int:
        return 2 * sum(self._get_page_bytes(index, UNQUANTIZED) for index in range(self.num_layers))

    @cached_property
    def block_bytes(self) -> int:
        return self._sum_page_bytes(windowed=False)

    @cached_property
    def hybrid_block_bytes(self) -> int:
        """The size of one block of the sliding-window layers, or of one state of all recurrent layers."""
        return 4 * math.prod(self.state_shape) if self.state_shape else self._sum_page_bytes(windowed=True)

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values across all layers."""
        return (self.block_bytes + self._sum_page_bytes(windowed=True)) // BLOCK_SIZE

    @property
    def num_resume_blocks(self) -> int:
        """The number of hybrid blocks that a sequence needs to resume at a block boundary."""
        return math.ceil((self.window.size - 1) / BLOCK_SIZE) if self.window else int(bool(self.state_shape))

    def is_windowed(self, layer_index: int) -> bool:
        return self.window is not None and layer_index in self.window.layer_indices

    def get_head_shape(self, layer_index: int) -> tuple[int, int]:
        """Return the layer's `(num_kv_heads, head_dim)`."""
        return self.window[1:3] if self.window and self.is_windowed(layer_index) else (self.num_kv_heads, self.head_dim)

    def get_record_bytes(self, block_index: int) -> int:
        """Return the bytes that the main and unquantized pools hold for the prefix block at `block_index`."""
        return self.block_bytes + (self.unquantized_block_bytes if self.has_unquantized_pool and not block_index else 0)

    def get_key_mean_bytes(self, max_model_len: int) -> int:
        """Return the size of the table of block key means, which all sequences share."""
        row_bytes = sum(math.prod(self.get_head_shape(index)) for index in range(self.num_layers)) * _SCALE_BYTES
        return count_key_mean_rows(max_model_len) * row_bytes if self.quantized_bits else 0

    def _sum_page_bytes(self, *, windowed: bool) -> int:
        layers = (index for index in range(self.num_layers) if self.is_windowed(index) == windowed)
        return sum(self._get_page_bytes(index, bits) for index in layers for bits in self.formats[index])

    def _get_page_bytes(self, layer_index: int, bits: int) -> int:
        num_kv_heads, head_dim = self.get_head_shape(layer_index)
        if bits == UNQUANTIZED:
            return num_kv_heads * BLOCK_SIZE * head_dim * FLOAT_BYTES[self.float_type]
        return num_kv_heads * BLOCK_SIZE * (head_dim * bits // 8 + SCALES_PER_TOKEN[bits] * _SCALE_BYTES)


def count_key_mean_rows(max_model_len: int) -> int:
    return -(-max_model_len // BLOCK_SIZE) + KEY_MEAN_PADDING_ROWS
