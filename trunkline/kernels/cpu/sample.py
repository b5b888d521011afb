"""Sort-free sampling: top-k and top-p thresholds are found by bisecting the weights' bits. A task samples one row."""

import math

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.program import Instruction, make_instruction
from trunkline.kernels.cpu.rows import LOG2_E, load_partial, store_partial
from trunkline.kernels.cpu.simd import (
    as_pointer,
    exp2,
    float_from_bits,
    keep_masked_lanes,
    maximum,
    read_words,
    reduce_max,
    reduce_sum,
    select_at_least,
    splat,
)
from trunkline.kernels.cpu.target import LANES, inline_jit
from trunkline.kernels.ops import FAILED_SAMPLE, SamplingMetadata
from trunkline.kernels.sampling_noise import HASH_MULTIPLIER_1, HASH_MULTIPLIER_2, NOISE_BITS

_BITS_OF_ONE = 0x3F800000


@inline_jit
def _sum_at_least(weights: int, vocab_size: int, threshold: float, by_mass: bool, scratch: int) -> float:
    """Return the sum (if `by_mass`) or the count of the weights that are at least `threshold`."""
    accumulator = splat(0.0)
    for token in range(0, vocab_size, LANES):
        x = load_partial(weights + 4 * token, vocab_size - token, -1.0, scratch)
        accumulator += select_at_least(x, threshold, x if by_mass else splat(1.0))
    return reduce_sum(accumulator)


@inline_jit
def _find_threshold(weights: int, vocab_size: int, target: float, by_mass: bool, scratch: int) -> float:
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_at_least(weights, vocab_size, float_from_bits(middle), by_mass, scratch) >= target:
            low = middle
        else:
            high = middle - 1
    return float_from_bits(low)


@inline_jit
def _hash_uint32(x: int) -> int:
    x = (x ^ x >> 16) * HASH_MULTIPLIER_1 & 0xFFFFFFFF
    x = (x ^ x >> 16) * HASH_MULTIPLIER_2 & 0xFFFFFFFF
    return x ^ x >> 16


@inline_jit
def _sample_exponential_race(weights: int, vocab_size: int, threshold: float, seed: int) -> int:
    best_token, best_score = 0, 0.0
    for token in range(vocab_size):
        weight = as_pointer(weights, np.float32)[token]
        if weight >= threshold:
            uniform = ((_hash_uint32(_hash_uint32(token) ^ seed) >> 32 - NOISE_BITS) + 0.5) / (1 << NOISE_BITS)
            # The bound -log(u) >= 1 - u rejects nearly every token without computing a logarithm.
            if weight > best_score * (1 - uniform) and weight > best_score * -math.log(uniform):
                best_token, best_score = token, weight / -math.log(uniform)
    return best_token


def _sample_kernel(arguments: int, row: int, scratch: int) -> None:
    logits, stride, vocab_size, all_params, seeds, out = read_words(arguments, 6)
    logits += row * stride
    params, result = as_pointer(all_params + 16 * row, np.float32), as_pointer(out + 4 * row, np.int32)
    temperature, top_k, top_p, min_p = params[0], params[1], params[2], params[3]
    lane_max, non_nan_counts = splat(-np.inf), splat(0.0)
    for token in range(0, vocab_size, LANES):
        x = load_partial(logits + 4 * token, vocab_size - token, np.nan, scratch)
        lane_max = maximum(x, lane_max)
        non_nan_counts += select_at_least(x, -np.inf, 1.0)
    max_logit = reduce_max(lane_max)
    if reduce_sum(non_nan_counts) != vocab_size or not math.isfinite(max_logit):
        result[0] = FAILED_SAMPLE
    elif temperature == 0:
        token = 0
        while as_pointer(logits, np.float32)[token] != max_logit:
            token += 1
        result[0] = token
    else:
        for token in range(0, vocab_size, LANES):
            x = load_partial(logits + 4 * token, vocab_size - token, 0.0, scratch)
            store_partial(
                logits + 4 * token, 4, exp2((x - max_logit) * (LOG2_E / temperature)), vocab_size - token, scratch
            )
        threshold = _find_threshold(logits, vocab_size, top_k, False, scratch) if top_k else np.float32(0)
        if top_p < 1:
            mass = top_p * _sum_at_least(logits, vocab_size, threshold, True, scratch)
            threshold = max(threshold, _find_threshold(logits, vocab_size, mass, True, scratch))
        result[0] = _sample_exponential_race(
            logits, vocab_size, max(threshold, min_p), np.int64(as_pointer(seeds, np.uint32)[row])
        )


def make_sample_instruction(logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> Instruction:
    return make_instruction(
        _sample_kernel,
        len(logits),
        logits,
        4 * logits.stride(0),
        logits.shape[1],
        metadata.params,
        metadata.seeds,
        out,
    )


def _mask_kernel(arguments: int, task: int, scratch: int) -> None:
    logits, stride, vocab_size, row_indices, masks, words_per_mask = read_words(arguments, 6)
    row = logits + stride * as_pointer(row_indices, np.int32)[task]
    mask = as_pointer(masks + 4 * words_per_mask * task, np.int32)
    for token in range(0, vocab_size, LANES):
        x = load_partial(row + 4 * token, vocab_size - token, 0.0, scratch)
        store_partial(
            row + 4 * token,
            4,
            keep_masked_lanes(x, mask[token // 32] >> token % 32, -np.inf),
            vocab_size - token,
            scratch,
        )


def make_mask_instruction(logits: Tensor, row_indices: Tensor, masks: Tensor) -> Instruction:
    return make_instruction(
        _mask_kernel,
        len(row_indices),
        logits,
        4 * logits.stride(0),
        logits.shape[1],
        row_indices,
        masks,
        masks.shape[1],
    )
