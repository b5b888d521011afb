"""Builds one attention step over a tree of prefixes, with its cache and metadata, for checks and for timing."""

import itertools
import math
import random
from array import array
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trunkline.kernels.attention_profile import AttentionProfile
from trunkline.kernels.kv_cache import KeyTransform, KVCache
from trunkline.kernels.kv_layout import BLOCK_SIZE, KVLayout, LayerFormat, SlidingWindow, count_key_mean_rows
from trunkline.kernels.ops import AttentionMetadata, Ops, SlotMapping, format_dtype
from trunkline.kernels.reference.ops import ReferenceOps
from trunkline.scheduler.sequence import ScheduledChunk
from trunkline.worker.attention.buffers import AttentionBuffers
from trunkline.worker.attention.metadata_builder import HostAttentionMetadata
from trunkline.worker.memory_plan import BatchLimits

FORMATS = {"16-bit": LayerFormat(), "q8": LayerFormat(8, 8), "q4": LayerFormat(4, 4)}
ALL_FORMATS = FORMATS | {f"k{k}v{v}": LayerFormat(k, v) for k, v in itertools.permutations((16, 8, 4), 2)}


@dataclass(frozen=True)
class HeadConfig:
    num_kv_heads: int
    num_queries_per_kv: int
    head_dim: int
    window: int | None = None
    sinks: bool = False


@dataclass(frozen=True)
class PrefixTree:
    """`levels` gives, from the root down, how many branches each node has and how many tokens each adds.

    Every leaf is a sequence, and its last `row_counts` tokens are the step's queries. Inner levels are whole blocks.
    """

    levels: tuple[tuple[int, int], ...]
    row_counts: tuple[int, ...] = (1,)
    """The leaves cycle through these counts."""

    @property
    def sequence_count(self) -> int:
        return math.prod(branches for branches, _ in self.levels)

    @property
    def context_length(self) -> int:
        return sum(tokens for _, tokens in self.levels)

    @property
    def distinct_token_count(self) -> int:
        return sum(
            PrefixTree(self.levels[: depth + 1]).sequence_count * tokens
            for depth, (_, tokens) in enumerate(self.levels)
        )

    def __str__(self) -> str:
        return " > ".join(f"{branches}x{tokens}" for branches, tokens in self.levels)


def make_tree_chunks(
    tree: PrefixTree, has_unquantized_pool: bool, first_block: int = 0
) -> tuple[list[ScheduledChunk], int, int]:
    """Return chunks on shuffled blocks, and the numbers of blocks and unquantized slots that the cache needs."""
    block_tables: list[list[int]] = [[]]
    block_count = 0
    for branches, tokens in tree.levels:
        width, parents, block_tables = math.ceil(tokens / BLOCK_SIZE), block_tables, []
        for parent in parents * branches:
            block_tables.append([*parent, *range(block_count, block_count + width)])
            block_count += width
    shuffled = random.Random(0).sample(range(first_block, first_block + block_count), block_count)
    chunks = []
    slots: dict[tuple[str, int], int] = {}
    for index, block_table in enumerate(block_tables):
        rows = tree.row_counts[index % len(tree.row_counts)]
        blocks = array("i", [shuffled[block] for block in block_table])
        chunk = ScheduledChunk(index, tree.context_length - rows, rows, array("i", [0]) * rows, blocks, blocks)
        if has_unquantized_pool:
            touched = [("own", block) for block in block_table[chunk.start // BLOCK_SIZE :]]
            chunk.unquantized_slots = tuple(
                slots.setdefault(key, len(slots)) for key in [("first", block_table[0]), *touched]
            )
        chunks.append(chunk)
    return chunks, first_block + block_count, len(slots)


def count_bytes_read(host_metadata: HostAttentionMetadata, layout: KVLayout) -> int:
    """Return the bytes of one layer's keys and values that `host_metadata` reads."""
    unquantized_key_count = int(host_metadata.items[host_metadata.launch_groups[-1, 0] :, 1].sum())
    main_key_count = int(host_metadata.items[:, 1].sum()) - unquantized_key_count
    return (
        main_key_count * layout.token_bytes + unquantized_key_count * layout.unquantized_block_bytes // BLOCK_SIZE
    ) // layout.num_layers


def _fill_random(x: Tensor, is_scale: bool) -> None:
    if not x.is_contiguous():
        x = x.mT
    if not x.is_floating_point():
        x.random_(torch.iinfo(x.dtype).min + 1, torch.iinfo(x.dtype).max)
    elif not is_scale:
        x.uniform_(-1.7, 1.7)
    elif x.shape[-2] == 1:
        x.uniform_(0.01, 0.02)
    else:
        x[..., 0, :].uniform_(0.15, 0.3)
        x[..., 1, :].uniform_(-2, -1.5)


class AttentionCase:
    """Every layer holds the same random contents. `first_block` offsets the used blocks into a large pool."""

    def __init__(
        self,
        ops: Ops,
        heads: HeadConfig,
        bits: LayerFormat,
        tree: PrefixTree,
        *,
        share_prefixes: bool = True,
        first_block: int = 0,
        layer_count: int = 1,
        profile: AttentionProfile | None = None,
        min_bits: int | None = None,
        fill_with_nan: bool = False,
    ) -> None:
        """With `min_bits`, the layers belong to a mixed layout whose narrowest tensor has that width."""
        self.ops, self.heads, self.tree = ops, heads, tree
        formats = (bits,) * layer_count
        if min_bits and min_bits < min(bits):
            formats += (LayerFormat(min_bits, min_bits),)
        windowed = frozenset(range(len(formats)))
        window = SlidingWindow(heads.window, heads.num_kv_heads, heads.head_dim, windowed) if heads.window else None
        self.layout = layout = KVLayout(
            formats, heads.num_kv_heads, heads.head_dim, format_dtype(ops.precision.kv), ops.tokens_innermost, window
        )
        self.chunks, blocks, unquantized_blocks = make_tree_chunks(tree, layout.has_unquantized_pool, first_block)
        torch.manual_seed(0)
        affine = torch.rand(2, heads.num_kv_heads, heads.head_dim) + 0.5
        block_key_means = torch.rand(heads.num_kv_heads, count_key_mean_rows(tree.context_length), heads.head_dim) - 0.5
        transforms = (
            [KeyTransform.create_on_device(affine, block_key_means, layout, ops.device)] * len(formats)
            if layout.quantized_bits
            else None
        )
        self.cache = KVCache(layout, blocks, unquantized_blocks, ops.device, transforms, num_hybrid_blocks=blocks)
        for pool, start in ((self.cache.layers[0].main, first_block), (self.cache.layers[0].unquantized, 0)):
            for kv_tensor in (pool.keys, pool.values) if pool else ():
                _fill_random(kv_tensor.codes[start:], is_scale=False)
                if kv_tensor.scales is not None:
                    _fill_random(kv_tensor.scales[start:], is_scale=True)
        if fill_with_nan:
            self._fill_unwritten_slots()
        for tensor in self.cache.list_tensors() if layer_count > 1 else ():
            tensor[1:] = tensor[0]
        self.row_count = sum(chunk.num_tokens for chunk in self.chunks)
        shape = (self.row_count, heads.num_kv_heads * heads.num_queries_per_kv, heads.head_dim)
        self.queries = (2 * torch.randn(shape, device=ops.device)).to(ops.precision.activations)
        self.out = torch.empty(shape, dtype=ops.precision.linear_inputs, device=ops.device)
        self.sinks = (3 * torch.randn(shape[1])).to(ops.device) if heads.sinks else None
        self.rebuild_metadata(share_prefixes, profile)

    def _fill_unwritten_slots(self) -> None:
        """Put NaN past each sequence's end, as another request may have left it."""
        layer, end = self.cache.layers[0], (self.tree.context_length - 1) % BLOCK_SIZE + 1
        for unquantized in {False, layer.unquantized is not None}:
            blocks = [(chunk.unquantized_slots if unquantized else chunk.block_table)[-1] for chunk in self.chunks]
            for kv_tensor in (layer.get_pool(unquantized).keys, layer.get_pool(unquantized).values):
                (kv_tensor.codes if kv_tensor.scales is None else kv_tensor.scales.mT)[blocks, :, end:] = math.nan

    def _prepare_metadata(
        self, share_prefixes: bool, profile: AttentionProfile | None
    ) -> tuple[AttentionBuffers, SlotMapping, AttentionMetadata]:
        # A higher sequence limit allows more entries, so that the partitioner is free to split.
        limits = BatchLimits(
            max(self.row_count, 256), max(len(self.chunks), 256 if self.ops.device.type == "cuda" else 1)
        )
        buffers = AttentionBuffers(
            self.ops,
            self.layout,
            self.heads.num_queries_per_kv,
            limits,
            self.tree.context_length,
            share_prefixes=share_prefixes,
            windowed=bool(self.heads.window),
            profile=profile,
        )
        return buffers, *buffers.get_metadata(self.row_count, buffers.prepare_inputs(self.chunks))

    def rebuild_metadata(self, share_prefixes: bool, profile: AttentionProfile | None = None) -> None:
        self.buffers, self.slot_mapping, self.metadata = self._prepare_metadata(share_prefixes, profile)
        self.entry_count = len(self.buffers.host_metadata.entry_rows)

    @cached_property
    def expected(self) -> Tensor:
        """The reference's result in fp32, from separate metadata that neither shares nor splits."""
        reference, out = ReferenceOps(self.ops.device, torch.float32), torch.empty_like(self.out, dtype=torch.float32)
        metadata = self._prepare_metadata(
            False, reference.get_attention_profile(self.heads.head_dim, self.heads.num_queries_per_kv, None)
        )[2]
        reference.run_paged_attention(
            self.queries, self.cache.layers[0], metadata, self.heads.head_dim**-0.5, out, self.sinks
        )
        return out

    def run_attention(self, layer: int = 0) -> Tensor:
        self.ops.run_paged_attention(
            self.queries, self.cache.layers[layer], self.metadata, self.heads.head_dim**-0.5, self.out, self.sinks
        )
        return self.out

    @property
    def bytes_read(self) -> int:
        return count_bytes_read(self.buffers.host_metadata, self.layout)

    @property
    def distinct_bytes(self) -> int:
        return self.tree.distinct_token_count * self.layout.token_bytes // self.layout.num_layers

    @property
    def flops(self) -> int:
        pairs = sum(chunk.num_tokens * (2 * chunk.start + chunk.num_tokens + 1) // 2 for chunk in self.chunks)
        return 4 * pairs * self.heads.num_kv_heads * self.heads.num_queries_per_kv * self.heads.head_dim
