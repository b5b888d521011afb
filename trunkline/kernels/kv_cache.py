"""Allocates and holds the tensors that a `KVLayout` describes."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.kernels.allocator import allocate_empty
from trunkline.kernels.kv_layout import BLOCK_SIZE, SCALES_PER_TOKEN, UNQUANTIZED, KVLayout, LayerFormat

SCALE_DTYPE = torch.float16


@dataclass(frozen=True)
class KVTensor:
    codes: Tensor
    scales: Tensor | None

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8 * self.codes.itemsize

    def select_layer(self, index: int) -> "KVTensor":
        return KVTensor(self.codes[index], None if self.scales is None else self.scales[index])


@dataclass(frozen=True)
class KVPool:
    keys: KVTensor
    values: KVTensor


@dataclass(frozen=True)
class KeyTransform:
    affine: Tensor
    """fp32 `[2, num_kv_heads, head_dim]`: the key mean, then the smoothing scale."""
    block_key_means: Tensor
    """fp16 `[num_kv_heads, key mean rows, head_dim]`, in the same transformed space as the stored keys."""

    @classmethod
    def create_on_device(
        cls, affine: Tensor, block_key_means: Tensor, layout: KVLayout, device: torch.device
    ) -> "KeyTransform":
        """Copy the transform to `device`, with `block_key_means` in the same memory order as the keys of `layout`."""
        means = block_key_means.to(device, SCALE_DTYPE)
        return cls(affine.to(device), means.mT.contiguous().mT if layout.tokens_innermost else means.contiguous())


@dataclass(frozen=True)
class LayerCache:
    main: KVPool
    unquantized: KVPool | None
    transform: KeyTransform | None
    float_dtype: torch.dtype

    def get_pool(self, unquantized: bool) -> KVPool:
        pool = self.unquantized if unquantized else self.main
        assert pool is not None
        return pool

    @property
    def affine(self) -> Tensor | None:
        return self.transform.affine if self.transform else None

    def get_block_key_means(self, unquantized: bool = False) -> Tensor | None:
        """Return the block means that were subtracted from the pool's keys, or `None` if its keys are not quantized."""
        return (
            self.transform.block_key_means
            if self.transform and self.get_pool(unquantized).keys.scales is not None
            else None
        )


class _StackedPools:
    """One `KVPool` per layer in `formats`. Tensors of the same type are stacked, so a block is copied in few ops."""

    def __init__(
        self, layout: KVLayout, formats: dict[int, LayerFormat], num_blocks: int, device: torch.device
    ) -> None:
        kinds = [
            (role, bits, layout.get_head_shape(index))
            for index, layer in formats.items()
            for role, bits in enumerate(layer)
        ]
        stacks = {
            kind: _allocate_kv_tensor(layout, *kind, (count, num_blocks), device)
            for kind, count in Counter(kinds).items()
        }
        kv_tensors = [stacks[kind].select_layer(kinds[:position].count(kind)) for position, kind in enumerate(kinds)]
        self.pools = {
            index: KVPool(*kv_tensors[2 * position : 2 * position + 2]) for position, index in enumerate(formats)
        }
        self.tensors = [x for stack in stacks.values() for x in (stack.codes, stack.scales) if x is not None]
        """Each tensor is `[layers, blocks, ...]`."""


class KVCache:
    """All KV tensors and recurrent states.

    The memory is uninitialized, so no kernel may let an unwritten slot affect its output.
    """

    def __init__(
        self,
        layout: KVLayout,
        num_blocks: int,
        num_unquantized_blocks: int,
        device: torch.device,
        transforms: list[KeyTransform] | None = None,
        num_hybrid_blocks: int = 0,
    ) -> None:
        assert transforms or not layout.quantized_bits
        self.layout, self.device, formats = layout, device, dict(enumerate(layout.formats))
        main = _StackedPools(
            layout,
            {index: layer_format for index, layer_format in formats.items() if not layout.is_windowed(index)},
            num_blocks,
            device,
        )
        hybrid = _StackedPools(
            layout,
            {index: layer_format for index, layer_format in formats.items() if layout.is_windowed(index)},
            num_hybrid_blocks,
            device,
        )
        unquantized = _StackedPools(
            layout,
            dict.fromkeys(formats if layout.has_unquantized_pool else (), LayerFormat()),
            num_unquantized_blocks,
            device,
        )
        self.main_tensors = main.tensors
        self.unquantized_tensors = unquantized.tensors
        self.hybrid_tensors = hybrid.tensors
        self.states: Tensor | None = None
        if layout.state_shape:
            self.states = allocate_empty(
                (layout.state_shape[0], num_hybrid_blocks, layout.state_shape[1]), torch.float32, device
            )
            self.hybrid_tensors = [self.states]
        pools = main.pools | hybrid.pools
        self.layers = [
            LayerCache(
                pools[index],
                unquantized.pools.get(index),
                transforms[index] if transforms else None,
                getattr(torch, layout.float_type),
            )
            for index in formats
        ]

    def list_tensors(self) -> list[Tensor]:
        return self.main_tensors + self.unquantized_tensors + self.hybrid_tensors

    def prefault_pages(self, byte_count: int) -> None:
        """Fault in the pages of the first `byte_count` bytes. This zeroes them, so call it before any write."""
        fraction = min(1, byte_count / sum(tensor.nbytes for tensor in self.list_tensors()))
        for tensor in self.list_tensors():
            tensor[:, : math.ceil(fraction * tensor.shape[1])].zero_()

    def copy_block(self, source: int, target: int, *, hybrid: bool = False) -> None:
        for tensor in self.hybrid_tensors if hybrid else self.main_tensors:
            tensor[:, target] = tensor[:, source]


def _allocate_kv_tensor(
    layout: KVLayout, role: int, bits: int, shape: tuple[int, int], outer_shape: tuple[int, int], device: torch.device
) -> KVTensor:
    dtype = {UNQUANTIZED: getattr(torch, layout.float_type), 8: torch.int8, 4: torch.uint8}[bits]
    num_kv_heads, head_dim = shape
    width = head_dim // 2 if bits == 4 else head_dim
    transposed = layout.tokens_innermost and role == 0
    codes = allocate_empty(
        (*outer_shape, num_kv_heads, *((width, BLOCK_SIZE) if transposed else (BLOCK_SIZE, width))), dtype, device
    )
    scales = None
    if bits != UNQUANTIZED:
        scales = allocate_empty((*outer_shape, num_kv_heads, SCALES_PER_TOKEN[bits], BLOCK_SIZE), SCALE_DTYPE, device)
    return KVTensor(codes.mT if transposed else codes, scales)
