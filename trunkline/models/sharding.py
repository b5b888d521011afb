"""Divides a model among tensor-parallel ranks. It does not import PyTorch.

A rank's config has that rank's head counts, so its KV cache, attention metadata and kernels are those of a smaller
model. Its vocabulary and intermediate sizes stay whole, because their boundaries depend on the weights' formats.
"""

import math
from dataclasses import replace

from trunkline.errors import StartupError
from trunkline.kernels.quantization.weight_format import IN_FEATURES_MULTIPLE
from trunkline.models.config import AttentionSpec, DeltaNetSpec, ModelConfig
from trunkline.models.loader.matrix_layout import PaddedHeads

_MIN_ALIGNMENT, _PREFERRED_ALIGNMENT = 2, 64
# With at least this many units per rank, one more unit adds at most 3% to a rank's share.
_MIN_UNITS_PER_RANK = 32
_MAX_LISTED_SIZE = 64


def _find_obstacle(config: ModelConfig, rank_count: int) -> str | None:
    """Return the dimension of `config` that `rank_count` ranks cannot share, if there is one."""
    for layer in config.layers:
        mixer = layer.mixer
        (head_count, name), (shared_count, shared_name) = (
            ((mixer.num_query_heads, "attention heads"), (mixer.num_kv_heads, "KV heads"))
            if isinstance(mixer, AttentionSpec)
            else ((mixer.num_value_heads, "recurrent value heads"), (mixer.num_key_heads, "recurrent key heads"))
        )
        if head_count % rank_count:
            return f"{head_count} {name}"
        if shared_count % rank_count and rank_count % shared_count:
            return f"{shared_count} {shared_name}"
        for size in (layer.intermediate_size, layer.moe.intermediate_size if layer.moe else 0):
            if 0 < size < _MIN_ALIGNMENT * rank_count:
                return f"intermediate size of {size}"
    return f"vocabulary of {config.vocab_size}" if config.vocab_size < _MIN_ALIGNMENT * rank_count else None


def list_tensor_parallel_sizes(config: ModelConfig, max_size: int = _MAX_LISTED_SIZE) -> list[int]:
    return [size for size in range(1, max_size + 1) if size == 1 or not _find_obstacle(config, size)]


def check_tensor_parallel_size(config: ModelConfig, size: int, gpu_count: int | None = None) -> None:
    """Raise `StartupError` unless `size` ranks divide `config` and each has one of `gpu_count` GPUs."""
    if size > 1 and (obstacle := _find_obstacle(config, size)):
        problem = f"does not divide this model's {obstacle}"
    elif gpu_count is not None and size > gpu_count:
        problem = f"needs {size} GPUs, but {gpu_count} {'is' if gpu_count == 1 else 'are'} visible"
    else:
        return
    sizes = list_tensor_parallel_sizes(config, gpu_count or _MAX_LISTED_SIZE)
    raise StartupError(f"--tensor-parallel-size {size} {problem}. Sizes that work: {', '.join(map(str, sizes))}.")


def _shard_mixer(mixer: AttentionSpec | DeltaNetSpec, rank_count: int) -> AttentionSpec | DeltaNetSpec:
    if isinstance(mixer, AttentionSpec):
        return replace(
            mixer,
            num_query_heads=mixer.num_query_heads // rank_count,
            num_kv_heads=math.ceil(mixer.num_kv_heads / rank_count),
            ranks_per_kv_head=math.ceil(rank_count / mixer.num_kv_heads),
        )
    return replace(
        mixer,
        num_value_heads=mixer.num_value_heads // rank_count,
        num_key_heads=math.ceil(mixer.num_key_heads / rank_count),
        ranks_per_key_head=math.ceil(rank_count / mixer.num_key_heads),
    )


def shard_config(config: ModelConfig, rank: int, rank_count: int) -> ModelConfig:
    """Return the config of one rank of the whole model `config`."""
    check_tensor_parallel_size(config, rank_count)
    # Layers that shared a spec must still share one, because attention specs are compared by identity.
    mixers = {layer.mixer: _shard_mixer(layer.mixer, rank_count) for layer in config.layers}
    layers = tuple(replace(layer, mixer=mixers[layer.mixer]) for layer in config.layers)
    return replace(config, layers=layers, rank=rank, rank_count=rank_count)


def shard_heads(config: ModelConfig, head: PaddedHeads, local_count: int, ranks_per_head: int = 1) -> PaddedHeads:
    """Return an axis of heads that are padded like `head`, of which this rank holds `local_count`."""
    first = config.rank // ranks_per_head * local_count
    return head._replace(
        num_heads=local_count * config.rank_count // ranks_per_head, local_heads=range(first, first + local_count)
    )


def split_dimension(config: ModelConfig, size: int, alignment: int = 1, layer_index: int = 0) -> range:
    """Return this rank's part of `range(size)`. Parts start on multiples of `alignment` if every rank gets one.

    The larger parts go to other ranks in each layer, so that the ranks hold the same total.
    """
    rank_count = config.rank_count
    units = (math.lcm(alignment, _MIN_ALIGNMENT), math.gcd(alignment, IN_FEATURES_MULTIPLE))
    unit = next((unit for unit in units if unit > 1 and size // unit >= rank_count), _MIN_ALIGNMENT)
    # Matrix kernels are faster on aligned sizes.
    while unit < _PREFERRED_ALIGNMENT and size >= 2 * unit * _MIN_UNITS_PER_RANK * rank_count:
        unit *= 2
    unit_count, offset = math.ceil(size / unit), layer_index % rank_count
    start, stop = ((unit_count * rank + offset) // rank_count * unit for rank in (config.rank, config.rank + 1))
    return range(start, min(stop, size))
