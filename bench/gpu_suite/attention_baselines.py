"""Other attention kernels on the same shapes, in 16 bits. Each gives a function of the layer to time."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.worker.autotune.attention_case import AttentionCase, PrefixTree
from trunkline.worker.autotune.timing import CACHE_FLUSH_BYTES, measure_callable, repeat_calls

BaselineFunction = Callable[[int], object]
_MAX_CONTIGUOUS_BYTES = {"cuda": 20 << 30, "cpu": 2 << 30}
_SDPA_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def _list_sdpa_baselines(case: AttentionCase) -> Iterator[tuple[str, Callable[[], BaselineFunction]]]:
    """Yield SDPA on contiguous keys and values, a copy for each sequence.

    New tokens after a long context go unmasked, which is the fastest form and adds under 1% of work.
    """
    tree, heads, device, dtype = case.tree, case.heads, case.ops.device, case.ops.precision.weights
    rows, shape = tree.row_counts[0], (2, tree.sequence_count, heads.num_kv_heads, tree.context_length, heads.head_dim)
    size = math.prod(shape) * dtype.itemsize
    if len(tree.row_counts) > 1 or size > _MAX_CONTIGUOUS_BYTES[device.type]:
        return
    copy_count = min(len(case.cache.layers), math.ceil(CACHE_FLUSH_BYTES / size))
    kv_copies = torch.empty(copy_count, *shape, dtype=dtype, device=device).uniform_(-1, 1)
    queries = case.queries.to(dtype).unflatten(0, (tree.sequence_count, rows)).transpose(1, 2)

    def run_sdpa(backend: SDPBackend, folded: bool, layer: int) -> Tensor:
        # One decoding token's query heads can stand as the rows of their KV head, which is often faster.
        q = queries.reshape(tree.sequence_count, heads.num_kv_heads, -1, heads.head_dim) if folded else queries
        keys, values = kv_copies[layer % copy_count]
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, keys, values, is_causal=rows == tree.context_length, enable_gqa=not folded
            )

    backends = _SDPA_BACKENDS if device.type == "cuda" else _SDPA_BACKENDS[:1]
    for backend, folded in itertools.product(backends, (False, True) if rows == 1 else (False,)):
        yield f"sdpa {backend.name.removesuffix('_ATTENTION').lower()}", partial(partial, run_sdpa, backend, folded)


def _build_page_lists(block_tables: list[list[int]], tokens: int, device: torch.device) -> list[Tensor]:
    """Return FlashInfer's index pointer, page indices and last page lengths, for tables of equal length."""
    lists = (
        [index * len(block_tables[0]) for index in range(len(block_tables) + 1)],
        [block for block_table in block_tables for block in block_table],
        [(tokens - 1) % BLOCK_SIZE + 1] * len(block_tables),
    )
    return [torch.tensor(values, dtype=torch.int32, device=device) for values in lists]


def _prepare_flashinfer(case: AttentionCase, cascade: bool) -> BaselineFunction:
    """Run FlashInfer on our own pool, whose pages are in FlashInfer's "HND" layout."""
    import flashinfer

    tree, heads, device = case.tree, case.heads, case.ops.device
    block_tables = sorted(chunk.block_table.tolist() for chunk in case.chunks)
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
    sizes = (heads.num_kv_heads * heads.num_queries_per_kv, heads.num_kv_heads, heads.head_dim, BLOCK_SIZE)
    if cascade:
        levels, start = [], 0
        for depth, (_, tokens) in enumerate(tree.levels):
            members = tree.sequence_count // PrefixTree(tree.levels[: depth + 1]).sequence_count
            end = start + math.ceil(tokens / BLOCK_SIZE)
            query_starts = torch.arange(0, tree.sequence_count + 1, members, dtype=torch.int32, device=device)
            levels.append(
                [
                    query_starts,
                    *_build_page_lists(
                        [block_table[start:end] for block_table in block_tables[::members]], tokens, device
                    ),
                ]
            )
            start = end
        wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(levels), workspace, "HND")
        wrapper.plan(*map(list, zip(*levels, strict=True)), *sizes, q_data_type=case.queries.dtype)
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
        wrapper.plan(
            *_build_page_lists(block_tables, tree.context_length, device), *sizes, q_data_type=case.queries.dtype
        )
    pools = [(layer.main.keys.codes, layer.main.values.codes) for layer in case.cache.layers]
    return lambda layer: wrapper.run(case.queries, pools[layer])


def _list_baselines(case: AttentionCase) -> Iterator[tuple[str, Callable[[], BaselineFunction]]]:
    yield from _list_sdpa_baselines(case)
    if case.ops.device.type == "cuda" and case.tree.row_counts == (1,) and importlib.util.find_spec("flashinfer"):
        yield "flashinfer", partial(_prepare_flashinfer, case, cascade=False)
        if len(case.tree.levels) > 1:
            yield "cascade", partial(_prepare_flashinfer, case, cascade=True)


def time_baselines(case: AttentionCase) -> tuple[dict[str, float], list[str]]:
    """Return each baseline's best time for a layer, and why any variant could not run."""
    times: dict[str, float] = {}
    failures, layer_count = [], len(case.cache.layers)
    for name, prepare in _list_baselines(case):
        try:
            baseline = prepare()
            seconds = measure_callable(repeat_calls(baseline, layer_count), case.ops.device, layer_count).seconds
            times[name] = min(seconds, times.get(name, math.inf))
        except Exception as error:  # A backend may lack this shape, or fail to build.
            failures.append(f"{name}: {str(error)[:120]}")
    return times, failures
