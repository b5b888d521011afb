"""The KV cache of a model that is split across ranks. A block has the same index in every rank's pool."""

from dataclasses import replace

from trunkline.kernels.kv_cache import KVCache
from trunkline.kernels.kv_layout import KVLayout
from trunkline.worker.parallel.mirroring import mirrored


class ShardedKVCache(KVCache):
    """One rank's tensors. Its `layout` describes that rank alone."""

    @mirrored
    def copy_block(self, source: int, target: int, *, hybrid: bool = False) -> None:
        super().copy_block(source, target, hybrid=hybrid)

    @mirrored
    def prefault_pages(self, byte_count: int) -> None:
        super().prefault_pages(byte_count)


def combine_layouts(layout: KVLayout, rank_count: int) -> KVLayout:
    """Return a layout whose sizes are the totals of `rank_count` ranks with `layout`, including replicated heads."""
    window, state_shape = layout.window, layout.state_shape
    return replace(
        layout,
        num_kv_heads=layout.num_kv_heads * rank_count,
        window=window and window._replace(num_kv_heads=window.num_kv_heads * rank_count),
        state_shape=state_shape and (state_shape[0], state_shape[1] * rank_count),
    )
