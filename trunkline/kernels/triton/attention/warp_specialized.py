"""Wide tiles of 16-bit KV on Hopper, in Gluon, Triton's dialect with explicit layouts and barriers.

One warp copies pages into a ring of shared-memory buffers with the tensor memory accelerator (TMA). One warp group
for each 64 query vectors consumes them, and computes a tile's softmax while the previous tile's values are multiplied.
Plain Triton can express neither that overlap nor a key tile that is assembled from several TMA copies.

Triton's interpreter cannot run Gluon, so only the self-test on a GPU checks this kernel's results.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.kernels.triton.attention import items as shared
from trunkline.kernels.triton.attention.items import MIN_SCORE, PAGE_SIZE
from trunkline.kernels.triton.launch import release_successor, wait_for_predecessor

_count_waves, _find_task, _load_entries, _load_page, _store_result = (
    gluon.jit(function.fn)
    for function in (shared.count_waves, shared.find_task, shared.load_entries, shared.load_page, shared.store_result)
)
# Triton 3.6 has these two under other names.
_copy_async = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
_WARP_GROUP_VECTORS = gl.constexpr(64)
# A TMA copy spans one swizzled row of 128 bytes.
_BOX_CHANNELS = gl.constexpr(64)
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


def make_page_descriptor(codes: Tensor) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
    return TensorDescriptor.from_tensor(codes.flatten(0, 1), [1, PAGE_SIZE.value, _BOX_CHANNELS.value], layout)


@gluon.jit
def _count_padding(page_start: gl.tensor, key_count: gl.tensor) -> gl.tensor:
    """Return how many slots of a page lie past `key_count`.

    Those slots may hold another request's NaN. The page is therefore copied from a negative offset, which TMA fills
    with zeros: the padding comes first in the buffer, and the keys follow it.
    """
    return gl.minimum(gl.maximum(page_start + PAGE_SIZE - key_count, 0), PAGE_SIZE)


@gluon.jit
def _copy_tiles(arguments: gl.tuple, HEAD_DIM: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr) -> None:
    """The producer. Buffer `2 * stage` holds a tile's keys, and the next one its values."""
    key_pages, value_pages, boxes, full_barriers, empty_barriers, item_range, items, block_tables, num_kv_heads = (
        arguments
    )
    PAGES: gl.constexpr = KEYS // PAGE_SIZE
    COLUMNS: gl.constexpr = HEAD_DIM // _BOX_CHANNELS
    tile = 0
    for wave in range(_count_waves(item_range, num_kv_heads)):
        item, kv_head = _find_task(items, item_range, wave, num_kv_heads)
        block_table, key_count = block_tables + gl.load(item), gl.load(item + 1)
        for start in range(0, gl.maximum(key_count, 1), KEYS):
            pages: gl.tuple = ()
            for page in gl.static_range(PAGES):
                pages += (_load_page(block_table, start + page * PAGE_SIZE, key_count, num_kv_heads, kv_head),)
            for is_value in gl.static_range(2):
                buffer = 2 * (tile % STAGES) + is_value
                mbarrier.wait(empty_barriers.index(buffer), tile // STAGES & 1 ^ 1)
                mbarrier.expect(full_barriers.index(buffer), KEYS * HEAD_DIM * 2)
                for page in gl.static_range(PAGES):
                    offset = -_count_padding(start + page * PAGE_SIZE, key_count)
                    for column in gl.static_range(COLUMNS):
                        _copy_async(
                            value_pages if is_value else key_pages,
                            [pages[page], offset, column * _BOX_CHANNELS],
                            full_barriers.index(buffer),
                            boxes.index((buffer * COLUMNS + column) * PAGES + page),
                        )
            tile += 1


@gluon.jit
def _update_softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    start: gl.tensor,
    key_count: gl.tensor,
    key_starts: gl.tensor,
    key_ends: gl.tensor,
    unmasked_start: gl.tensor,
    unmasked_end: gl.tensor,
    scale: gl.tensor,
) -> gl.tensor:
    KEYS: gl.constexpr = scores.shape[1]
    if start + KEYS > unmasked_end or start < unmasked_start:
        # Keys before the last page are in their own slots, and the rest follow that page's padding.
        slots = start + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        last_page = key_count & -PAGE_SIZE
        padding = _count_padding(last_page, key_count)
        starts = 0 if key_starts is None else key_starts[:, None]
        in_full_page = (slots >= starts) & (slots < gl.minimum(key_ends, last_page)[:, None])
        in_last_page = (slots >= gl.maximum(starts, last_page) + padding) & (slots < key_ends[:, None] + padding)
        scores = gl.where(in_full_page | in_last_page, scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    rescale_factor = gl.exp2(row_max - new_max)
    weights = gl.exp2(scores * scale - new_max[:, None])
    return weights, rescale_factor, new_max, row_sum * rescale_factor + gl.sum(weights, 1)


@gluon.jit
def _wait_for_keys(full_barriers: gl.tensor, tile: gl.tensor, exists: gl.tensor) -> None:
    STAGES: gl.constexpr = full_barriers.shape[0] // 2
    mbarrier.wait(full_barriers.index(2 * (tile % STAGES)), tile // STAGES & 1, exists)


@gluon.jit
def _consume_tiles(arguments: gl.tuple, WARP_GROUP: gl.constexpr, PINGPONG: gl.constexpr) -> None:
    (
        query_buffers, buffers, full_barriers, empty_barriers, pingpong_barriers, queries, item_range, items,
        entry_rows, entry_key_counts, entry_key_starts, row_starts, sinks, out, partials, partial_lse, scale,
        num_kv_heads, num_queries_per_kv,
    ) = arguments  # fmt: skip
    STAGES: gl.constexpr = buffers.shape[0] // 2
    KEYS: gl.constexpr = buffers.shape[1]
    HEAD_DIM: gl.constexpr = buffers.shape[2]
    VECTORS: gl.constexpr = _WARP_GROUP_VECTORS
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUTPUT, 2)
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    OUTPUT_ROWS: gl.constexpr = gl.SliceLayout(1, OUTPUT)
    FIRST: gl.constexpr = WARP_GROUP * VECTORS
    head_count, tile, pingpong_phase = num_kv_heads * num_queries_per_kv, 0, 0
    no_scores = gl.zeros([VECTORS, KEYS], gl.float32, SCORES)
    for wave in range(_count_waves(item_range, num_kv_heads)):
        item, kv_head = _find_task(items, item_range, wave, num_kv_heads)
        key_count = gl.load(item + 1)
        vectors = FIRST + gl.arange(0, VECTORS, gl.SliceLayout(1, COALESCED))
        entries, rows, heads, valid = _load_entries(item, entry_rows, vectors, kv_head, num_queries_per_kv)
        channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, COALESCED))
        offsets = (rows * head_count + heads).to(gl.int64)[:, None] * HEAD_DIM + channels[None, :]
        q = query_buffers.index(WARP_GROUP)
        q.store(gl.load(queries + offsets, mask=valid[:, None], other=0, cache_modifier=".cg").to(buffers.dtype))
        fence_async_shared()

        vectors = FIRST + gl.arange(0, VECTORS, SCORE_ROWS)
        entries, rows, heads, valid = _load_entries(item, entry_rows, vectors, kv_head, num_queries_per_kv)
        key_starts = None if entry_key_starts is None else gl.load(entry_key_starts + entries, mask=valid, other=0)
        key_ends = gl.load(entry_key_counts + entries, mask=valid, other=key_count)
        unmasked_start, unmasked_end = 0 if entry_key_starts is None else gl.max(key_starts, 0), gl.min(key_ends, 0)
        row_max = gl.full([VECTORS], MIN_SCORE, gl.float32, SCORE_ROWS)
        row_sum = gl.zeros([VECTORS], gl.float32, SCORE_ROWS)
        accumulator = gl.zeros([VECTORS, HEAD_DIM], gl.float32, OUTPUT)

        buffer = 2 * (tile % STAGES)
        mbarrier.wait(full_barriers.index(buffer), tile // STAGES & 1)
        scores = warpgroup_mma(q, buffers.index(buffer).permute((1, 0)), no_scores, use_acc=False)
        mbarrier.arrive(empty_barriers.index(buffer))
        exponentials, rescale_factor, row_max, row_sum = _update_softmax(
            scores, row_max, row_sum, 0, key_count, key_starts, key_ends, unmasked_start, unmasked_end, scale
        )
        weights = gl.convert_layout(exponentials.to(buffers.dtype), WEIGHTS)
        _wait_for_keys(full_barriers, tile + 1, key_count > KEYS)
        for start in range(KEYS, key_count, KEYS):
            value_buffer, value_phase = 2 * (tile % STAGES) + 1, tile // STAGES & 1
            tile += 1
            key_buffer = 2 * (tile % STAGES)
            # The two warp groups take turns to issue, so that one's products run during the other's softmax.
            if PINGPONG:
                mbarrier.wait(pingpong_barriers.index(WARP_GROUP), pingpong_phase & 1 ^ (1 - WARP_GROUP))
                pingpong_phase += 1
            k = buffers.index(key_buffer).permute((1, 0))
            pending_scores = warpgroup_mma(q, k, no_scores, use_acc=False, is_async=True)
            mbarrier.wait(full_barriers.index(value_buffer), value_phase)
            pending_output = warpgroup_mma(weights, buffers.index(value_buffer), accumulator, is_async=True)
            if PINGPONG:
                mbarrier.arrive(pingpong_barriers.index(1 - WARP_GROUP))
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            mbarrier.arrive(empty_barriers.index(key_buffer))
            exponentials, rescale_factor, row_max, row_sum = _update_softmax(
                scores, row_max, row_sum, start, key_count, key_starts, key_ends, unmasked_start, unmasked_end, scale
            )
            # This wait also keeps the assembler from moving the next one above the softmax, which ends the overlap.
            _wait_for_keys(full_barriers, tile + 1, start + KEYS < key_count)
            accumulator, weights = warpgroup_mma_wait(0, deps=[pending_output, weights])
            mbarrier.arrive(empty_barriers.index(value_buffer))
            accumulator *= gl.convert_layout(rescale_factor, OUTPUT_ROWS)[:, None]
            weights = gl.convert_layout(exponentials.to(buffers.dtype), WEIGHTS)
        buffer = 2 * (tile % STAGES) + 1
        mbarrier.wait(full_barriers.index(buffer), tile // STAGES & 1)
        accumulator = warpgroup_mma(weights, buffers.index(buffer), accumulator)
        mbarrier.arrive(empty_barriers.index(buffer))
        tile += 1

        vectors = FIRST + gl.arange(0, VECTORS, OUTPUT_ROWS)
        entries, rows, heads, valid = _load_entries(item, entry_rows, vectors, kv_head, num_queries_per_kv)
        _store_result(
            accumulator, gl.convert_layout(row_max, OUTPUT_ROWS), gl.convert_layout(row_sum, OUTPUT_ROWS), entries,
            rows, heads, valid, gl.arange(0, HEAD_DIM, gl.SliceLayout(0, OUTPUT)), head_count, row_starts, sinks, out,
            partials, partial_lse,
        )  # fmt: skip


@gluon.jit(do_not_specialize=["num_kv_heads", "num_queries_per_kv", "is_first"])
def attention_kernel(
    queries: gl.tensor,
    item_range: gl.tensor,
    items: gl.tensor,
    block_tables: gl.tensor,
    entry_rows: gl.tensor,
    entry_key_counts: gl.tensor,
    entry_key_starts: gl.tensor,
    row_starts: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    partial_lse: gl.tensor,
    scale: float,
    num_kv_heads: int,
    num_queries_per_kv: int,
    is_first: int,
    key_pages: gl.tensor,
    value_pages: gl.tensor,
    HEAD_DIM: gl.constexpr,
    TILE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    PINGPONG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARP_GROUPS: gl.constexpr = TILE // _WARP_GROUP_VECTORS
    BOX_COUNT: gl.constexpr = 2 * STAGES * (KEYS // PAGE_SIZE) * (HEAD_DIM // _BOX_CHANNELS)
    DTYPE: gl.constexpr = key_pages.dtype
    boxes = gl.allocate_shared_memory(DTYPE, [BOX_COUNT, 1, PAGE_SIZE, _BOX_CHANNELS], key_pages.layout)
    buffers = _reinterpret(boxes, DTYPE, [2 * STAGES, KEYS, HEAD_DIM], _TILE_LAYOUT)
    query_buffers = gl.allocate_shared_memory(DTYPE, [WARP_GROUPS, _WARP_GROUP_VECTORS, HEAD_DIM], _TILE_LAYOUT)
    full_barriers = gl.allocate_shared_memory(gl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout())
    empty_barriers = gl.allocate_shared_memory(gl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout())
    pingpong_barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for buffer in gl.static_range(2 * STAGES):
        mbarrier.init(full_barriers.index(buffer), 1)
        mbarrier.init(empty_barriers.index(buffer), WARP_GROUPS)
    for buffer in gl.static_range(2):
        mbarrier.init(pingpong_barriers.index(buffer), 1)
    fence_async_shared()
    if is_first:
        wait_for_predecessor(PDL)
    release_successor(PDL)
    producer = (
        key_pages, value_pages, boxes, full_barriers, empty_barriers, item_range, items, block_tables, num_kv_heads,
    )  # fmt: skip
    consumer = (
        query_buffers, buffers, full_barriers, empty_barriers, pingpong_barriers, queries, item_range, items,
        entry_rows, entry_key_counts, entry_key_starts, row_starts, sinks, out, partials, partial_lse, scale,
        num_kv_heads, num_queries_per_kv,
    )  # fmt: skip
    # The lists give the warps and registers of each partition after the first.
    if WARP_GROUPS == 1:
        gl.warp_specialize(
            [(_consume_tiles, (consumer, 0, False)), (_copy_tiles, (producer, HEAD_DIM, KEYS, STAGES))], [1], [40]
        )
    else:
        gl.warp_specialize(
            [
                (_consume_tiles, (consumer, 0, PINGPONG)),
                (_consume_tiles, (consumer, 1, PINGPONG)),
                (_copy_tiles, (producer, HEAD_DIM, KEYS, STAGES)),
            ],
            [4, 1],
            [240, 24],
        )
    if gl.program_id(0) == 0:
        wait_for_predecessor(PDL)
