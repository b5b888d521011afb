"""The variants of the attention kernel that a KV layout needs, and the cost model derived from their timings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from trunkline.kernels.attention_profile import AttentionProfile
from trunkline.kernels.kv_layout import BLOCK_SIZE, KEY_MEAN_PADDING_ROWS, KVLayout, LayerFormat
from trunkline.kernels.triton import configs
from trunkline.kernels.triton.attention.merge import SMALL_BATCH_ROWS
from trunkline.kernels.triton.configs import AttentionConfig, AttentionKey
from trunkline.kernels.triton.ops import Op, TritonOps
from trunkline.models.config import AttentionSpec, ModelConfig
from trunkline.worker.autotune.attention_case import AttentionCase, HeadConfig, PrefixTree
from trunkline.worker.autotune.kernel_checks import check_attention, check_write_kv
from trunkline.worker.autotune.timing import CACHE_FLUSH_BYTES, measure_ops
from trunkline.worker.autotune.variants import Variant, make_op_variant

# Longer than one product of key means, and not a whole number of any tile of keys.
_CHECKED_PREFIX = (KEY_MEAN_PADDING_ROWS // 2 + 1) * BLOCK_SIZE
_CHECKED_WINDOW = 3 * BLOCK_SIZE + 7
# Programs for each multiprocessor. Wide tiles take so many registers that few fit.
_NARROW_SPLITS, _WIDE_SPLITS = (1, 2, 3, 4, 6, 8, 12), (1, 2)
# Fewer programs are preferred within this factor of the best time, because they leave fewer partials to merge.
_NOISE_FACTOR = 1.015
_PREFILL_CONTEXT = 8192


class AttentionTiming(NamedTuple):
    key_seconds: float
    """What one key of one KV head adds to a tile's time, with the device full."""
    task_count: float
    """The number of programs that gave that time."""
    item_seconds: float
    """What one more task adds, with its partial results and their merge."""
    launch_seconds: float
    """The time of a launch that has almost nothing to do."""


class _Layer(NamedTuple):
    """The layers of one kind in one format. A mixed layout uses the cost model of its narrowest tensor for all."""

    attention: AttentionSpec
    bits: LayerFormat
    quantized_bits: int | None

    @property
    def profile_key(self) -> tuple[int, int, int | None]:
        return self.attention.padded_head_dim, self.attention.num_queries_per_kv, self.quantized_bits

    def make_key(self, tile: int, bits: LayerFormat) -> AttentionKey:
        spec = self.attention
        flags = (bool(spec.sliding_window), spec.sinks, self.quantized_bits is not None)
        return AttentionKey(spec.num_kv_heads, spec.num_queries_per_kv, spec.padded_head_dim, *bits, tile, *flags)

    def make_case(
        self, ops: TritonOps, tree: PrefixTree, window: int, profile: AttentionProfile, *, fill_with_nan: bool = True
    ) -> AttentionCase:
        spec = self.attention
        heads = HeadConfig(
            spec.num_kv_heads, spec.num_queries_per_kv, spec.padded_head_dim, spec.sliding_window and window, spec.sinks
        )
        return AttentionCase(
            ops, heads, self.bits, tree, profile=profile, min_bits=self.quantized_bits, fill_with_nan=fill_with_nan
        )


def _list_layers(model: ModelConfig, layout: KVLayout) -> list[_Layer]:
    pairs = zip(model.kv_layers.values(), layout.formats, strict=True)
    return list(dict.fromkeys(_Layer(attention, bits, layout.quantized_bits) for attention, bits in pairs))


def _make_profile(ops: TritonOps, layer: _Layer, tiles: tuple[int, ...], task_count: int) -> AttentionProfile:
    """Return a profile that shares every prefix, and that splits as `min_split_keys` and `task_count` allow."""
    default = configs.get_default_profile(ops.gpu, *layer.profile_key)
    return replace(default, tile_sizes=tiles, task_counts=(task_count,) * len(tiles), item_cost=0, min_saving=0)


def _make_check_cases(ops: TritonOps, layer: _Layer, tiles: tuple[int, ...]) -> list[AttentionCase]:
    """Return one split row, and a tree whose full and partial tiles outnumber the programs."""
    # The merge has a second variant for more than SMALL_BATCH_ROWS rows.
    tile_rows = max(tiles[-1] // layer.attention.num_queries_per_kv, SMALL_BATCH_ROWS)
    tree = PrefixTree(((1, _CHECKED_PREFIX), (3, tile_rows + 13)), row_counts=(1, tile_rows + 2, 2))
    return [
        layer.make_case(
            ops, PrefixTree(((1, 2 * _CHECKED_PREFIX + 5),)), 4 * _CHECKED_WINDOW, _make_profile(ops, layer, tiles, 64)
        ),
        layer.make_case(ops, tree, _CHECKED_WINDOW, _make_profile(ops, layer, tiles, 2)),
    ]


def _check_write_kv(ops: TritonOps, layer: _Layer, tiles: tuple[int, ...], norm_count: int) -> None:
    tree, profile = PrefixTree(((2, 2 * BLOCK_SIZE + 2),), row_counts=(4, 1)), _make_profile(ops, layer, tiles, 1)
    check_write_kv(layer.make_case(ops, tree, _CHECKED_WINDOW, profile, fill_with_nan=False), norm_count=norm_count)


def _measure_attention(ops: TritonOps, layer: _Layer, tiles: tuple[int, ...], is_widest: bool) -> list[float]:
    """The widest tile is timed on a prefill, and the others on keys that nothing shares."""
    spec, on_gpu = layer.attention, ops.device.type == "cuda"
    tile_count = max(1, ops.gpu.multiprocessors // spec.num_kv_heads)
    tile_rows = 1 if tiles[-1] <= 16 else tiles[-1] // spec.num_queries_per_kv
    task_count = tile_count * spec.num_kv_heads
    if is_widest and tiles[-1] > 16:
        context_length = _PREFILL_CONTEXT if on_gpu else 4 * BLOCK_SIZE
        tree = PrefixTree(((1, context_length + tile_count * tile_rows),), row_counts=(tile_count * tile_rows,))
    else:
        key_bytes = spec.padded_head_dim * sum(layer.bits) // 8
        context_length = 2 * CACHE_FLUSH_BYTES // (task_count * key_bytes) if on_gpu else 4 * BLOCK_SIZE
        tree = PrefixTree(((tile_count, context_length),), row_counts=(tile_rows,))
    case = layer.make_case(ops, tree, tree.context_length, _make_profile(ops, layer, tiles, task_count))

    def time_split(split_count: int, program_count: int) -> float:
        profile = _make_profile(ops, layer, tiles, task_count * split_count)
        case.rebuild_metadata(
            share_prefixes=False, profile=replace(profile, min_split_keys=BLOCK_SIZE, runs_in_waves=False)
        )
        launch_groups = tuple(
            replace(launch_group, task_count=program_count) for launch_group in case.metadata.launch_groups
        )
        case.metadata = replace(case.metadata, launch_groups=launch_groups)
        return measure_ops(ops, lambda _: case.run_attention(), 1).seconds

    splits = (_NARROW_SPLITS if tiles[-1] <= 32 else _WIDE_SPLITS)[: None if on_gpu else 2]
    times = {split: time_split(split, split * ops.gpu.multiprocessors) for split in splits}
    best = next(split for split in splits if times[split] <= _NOISE_FACTOR * min(times.values()))
    program_count = best * ops.gpu.multiprocessors
    item_seconds = (time_split(3 * best, program_count) - times[best]) / (2 * best * task_count)
    small_case = layer.make_case(
        ops, PrefixTree(((1, 3 * BLOCK_SIZE),)), BLOCK_SIZE, _make_profile(ops, layer, tiles, program_count)
    )
    launch_seconds = measure_ops(ops, lambda _: small_case.run_attention(), 8 if on_gpu else 1).seconds
    return list(
        AttentionTiming(times[best] / (task_count * context_length), program_count, item_seconds, launch_seconds)
    )


def _make_variant(
    ops: TritonOps, layer: _Layer, key: AttentionKey, tiles: tuple[int, ...], exhaustive: bool
) -> Variant:
    """`tiles` ends with the variant's own. The unquantized pool of a 4-bit cache takes the first."""
    get_cases = cache(partial(_make_check_cases, ops, layer, tiles))

    def select_config(config: AttentionConfig) -> None:
        ops.attention_configs[key] = config

    def check_case(index: int) -> None:
        check_attention(get_cases()[index])

    candidates = configs.list_attention_configs(ops.gpu, key, exhaustive=exhaustive)
    checks = [partial(check_case, index) for index in range(2)]
    return Variant(str(key), candidates, select_config, checks, [configs.get_plain_attention_config(ops.gpu, key)])


def list_attention_variants(
    ops: TritonOps, model: ModelConfig, layout: KVLayout, *, exhaustive: bool
) -> Iterator[Variant]:
    for layer in _list_layers(model, layout):
        spec, tiles = layer.attention, configs.get_default_profile(ops.gpu, *layer.profile_key).tile_sizes
        norm_count = spec.head_norm * (2 + spec.value_norm)
        shape = (layer.make_key(0, layer.bits), layout.has_unquantized_pool, norm_count)
        yield make_op_variant(ops, Op.WRITE_KV, shape, [partial(_check_write_kv, ops, layer, tiles, norm_count)])
        if layout.has_unquantized_pool:
            # Its items have two blocks at most, so there is nothing to tune.
            variant = _make_variant(ops, layer, layer.make_key(tiles[0], LayerFormat()), tiles[:1], False)
            yield replace(variant, candidates=variant.candidates[:1])
        for tile in tiles:
            variant_tiles = tuple(sorted({tiles[0], tile})) if layout.has_unquantized_pool else (tile,)
            variant = _make_variant(ops, layer, layer.make_key(tile, layer.bits), variant_tiles, exhaustive)
            yield replace(variant, measure=partial(_measure_attention, ops, layer, variant_tiles, tile == tiles[-1]))


def derive_profiles(ops: TritonOps, model: ModelConfig, layout: KVLayout, timings: Mapping[str, list[float]]) -> None:
    """Set `ops.attention_profiles` from the selected candidates' timings, which are keyed by variant name."""
    # Where layers that share a profile differ, those without a window come last and decide.
    for layer in sorted(_list_layers(model, layout), key=lambda layer: not layer.attention.sliding_window):
        default = configs.get_default_profile(ops.gpu, *layer.profile_key)
        tile_timings = [timings.get(str(layer.make_key(tile, layer.bits))) for tile in default.tile_sizes]
        measured = [AttentionTiming(*values) for values in tile_timings if values]
        if len(measured) < len(tile_timings):
            continue
        narrow, wide = measured[0], measured[-1]
        ops.attention_profiles[layer.profile_key] = replace(
            default,
            task_counts=tuple(int(timing.task_count) for timing in measured),
            vectors_per_read=default.tile_sizes[-1] * narrow.key_seconds / wide.key_seconds,
            item_cost=min(max(narrow.item_seconds / narrow.key_seconds, BLOCK_SIZE), 16 * BLOCK_SIZE),
            # Sharing adds a launch, and the L2 cache would serve the reads that it saves about twice as fast as memory.
            min_saving=2 * wide.launch_seconds / narrow.key_seconds,
        )
