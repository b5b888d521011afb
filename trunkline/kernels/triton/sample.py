"""Sampling without a sort. A program is one row, and a lane sees every `LANES`-th token of it.

The first pass keeps each lane's largest logit. The top-k and top-p cutoffs of those maxima are lower bounds of the true
cutoffs, so a second pass collects the few tokens above the bound. The exact cutoffs are then found among those
candidates, by a search on the bits of their weights. Top-p without top-k takes a third pass, for the total mass.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels import ops, sampling_noise
from trunkline.kernels.ops import SamplingMetadata
from trunkline.kernels.triton.launch import Launch, begin_kernel

_MIX_1, _MIX_2 = tl.constexpr(sampling_noise.HASH_MULTIPLIER_1), tl.constexpr(sampling_noise.HASH_MULTIPLIER_2)
_NOISE_SHIFT, _NOISE_RANGE = tl.constexpr(32 - sampling_noise.NOISE_BITS), tl.constexpr(2.0**sampling_noise.NOISE_BITS)
_FAILED_SAMPLE = tl.constexpr(ops.FAILED_SAMPLE)
_LOG2_E = tl.constexpr(1.4426950408889634)
# A bound asks for this much more mass than top-p does, which covers a different order of summation.
_MASS_MARGIN = tl.constexpr(1.0001)
_MAX_LANES = 4096


@triton.jit
def _load_logits(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, mask=tokens < VOCAB, other=float("-inf"))


@triton.jit
def _load_candidate_weights(logits: tl.tensor, counts: tl.tensor, rank: int) -> tl.tensor:
    """Return the weight of each lane's candidate number `rank`, or zero. The weights have replaced the logits."""
    return tl.load(logits + rank * counts.shape[0] + tl.arange(0, counts.shape[0]), mask=rank < counts, other=0.0)


@triton.jit
def _find_cutoff(
    first_weights: tl.tensor, logits: tl.tensor, counts: tl.tensor, max_count: int, target: float, BY_MASS: tl.constexpr
) -> tl.tensor:
    """Return the largest weight at or above which the count or mass reaches `target`, or zero if there is none.

    The search covers `first_weights`, and the candidates of rank 1 to `max_count`.
    """
    cutoff = tl.zeros([], tl.float32)
    for bit in range(30):
        trial = (cutoff.to(tl.int32, bitcast=True) | 1 << 29 >> bit).to(tl.float32, bitcast=True)
        totals = tl.where(first_weights >= trial, first_weights if BY_MASS else 1.0, 0.0)
        for rank in range(1, max_count):
            weights = _load_candidate_weights(logits, counts, rank)
            totals += tl.where(weights >= trial, weights if BY_MASS else 1.0, 0.0)
        cutoff = tl.where(tl.sum(totals) >= target, trial, cutoff)
    return tl.minimum(cutoff, 1.0)


@triton.jit
def _mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _MIX_1
    x = (x ^ x >> 16) * _MIX_2
    return x ^ x >> 16


@triton.jit
def _apply_noise(weights: tl.tensor, tokens: tl.tensor, seed: tl.tensor) -> tl.tensor:
    draws = _mix_bits(_mix_bits(tokens.to(tl.uint32)) ^ seed) >> _NOISE_SHIFT
    uniform = (draws.to(tl.float32) + 0.5) / _NOISE_RANGE
    # The hardware logarithm is inexact near 1, where -log(u) is never below 1 - u.
    return weights / tl.maximum(-tl.log(uniform), 1 - uniform)


@triton.jit
def _find_first_best(values: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), tokens, VOCAB))


@triton.jit
def _draw_token(
    logits: tl.tensor,
    candidates: tl.tensor,
    lane_max: tl.tensor,
    settings: tl.tensor,
    seed: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    LANES: tl.constexpr = lane_max.shape[0]
    lanes, counts = tl.arange(0, LANES), tl.zeros([LANES], tl.int32)
    row_max, scale = tl.max(lane_max), _LOG2_E / tl.load(settings)
    top_k, top_p, min_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)

    lane_weights, mass, bound = tl.exp2((lane_max - row_max) * scale), 0.0, 0.0
    if top_k > 0:
        bound = _find_cutoff(lane_weights, logits, counts, 0, top_k, False)
    elif top_p < 1:
        masses = tl.zeros([LANES], tl.float32)
        for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
            masses += tl.exp2((_load_logits(logits, start + lanes, VOCAB) - row_max) * scale)
        mass = tl.sum(masses)
        bound = _find_cutoff(lane_weights, logits, counts, 0, top_p * mass * _MASS_MARGIN, True)
    else:
        bound = min_p

    # A lane's candidates overwrite only logits that it has already read.
    next_logits = _load_logits(logits, lanes, VOCAB)
    for start in range(0, VOCAB, LANES):
        weights = tl.exp2((next_logits - row_max) * scale)
        next_logits = _load_logits(logits, start + LANES + lanes, VOCAB)
        is_candidate = (weights >= bound) & (weights > 0)
        tl.store(logits + counts * LANES + lanes, weights, mask=is_candidate)
        tl.store(candidates + counts * LANES + lanes, start + lanes, mask=is_candidate)
        counts += is_candidate
    tl.debug_barrier()

    max_count, first_weights, cutoff = tl.max(counts), _load_candidate_weights(logits, counts, 0), 0.0
    if top_k > 0:
        cutoff = _find_cutoff(first_weights, logits, counts, max_count, top_k, False)
        masses = tl.zeros([LANES], tl.float32)
        for rank in range(max_count):
            weights = _load_candidate_weights(logits, counts, rank)
            masses += tl.where(weights >= cutoff, weights, 0.0)
        mass = tl.sum(masses)
    if top_p < 1:
        cutoff = tl.maximum(cutoff, _find_cutoff(first_weights, logits, counts, max_count, top_p * mass, True))
    cutoff = tl.maximum(cutoff, min_p)

    best, best_tokens = tl.zeros([LANES], tl.float32), lanes
    for rank in range(max_count):
        weights = _load_candidate_weights(logits, counts, rank)
        tokens = tl.load(candidates + rank * LANES + lanes, mask=rank < counts, other=0)
        scores = tl.where(weights >= cutoff, _apply_noise(weights, tokens, seed), 0.0)
        best, best_tokens = tl.maximum(best, scores), tl.where(scores > best, tokens, best_tokens)
    return _find_first_best(best, best_tokens, VOCAB)


@triton.jit
def _sample_kernel(
    all_logits: tl.tensor,
    all_candidates: tl.tensor,
    all_settings: tl.tensor,
    seeds: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits, settings = all_logits + row * VOCAB, all_settings + 4 * row
    lane_max, lane_tokens = tl.full([LANES], float("-inf"), tl.float32), lanes
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x = _load_logits(logits, start + lanes, VOCAB)
        x = tl.where(x == x, x, float("inf"))
        lane_max, lane_tokens = tl.maximum(lane_max, x), tl.where(x > lane_max, start + lanes, lane_tokens)
    token = _find_first_best(lane_max, lane_tokens, VOCAB)
    if tl.abs(tl.max(lane_max)) == float("inf"):
        token = _FAILED_SAMPLE
    elif tl.load(settings) > 0:
        seed = tl.load(seeds + row).to(tl.uint32, bitcast=True)
        token = _draw_token(logits, all_candidates + row * VOCAB, lane_max, settings, seed, VOCAB)
    tl.store(out + row, token)


def make_sample_launch(logits: Tensor, rows: SamplingMetadata, out: Tensor) -> Launch:
    row_count, vocab_size = logits.shape
    candidates = out.new_empty(logits.shape)
    constants = {"VOCAB": vocab_size, "LANES": min(_MAX_LANES, triton.next_power_of_2(vocab_size))}
    return Launch(_sample_kernel, (row_count,), (logits, candidates, rows.params, rows.seeds, out), constants, 16)
