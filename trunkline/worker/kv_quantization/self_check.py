"""Measures a checkpoint's accuracy loss under a quantized KV cache, and raises the precision to meet a budget."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from trunkline.kernels.kv_cache import KeyTransform
from trunkline.kernels.kv_layout import BLOCK_SIZE, KVLayout, LayerFormat
from trunkline.models.decoder import Decoder
from trunkline.worker.kv_quantization.precision_search import Formats, promote_precision
from trunkline.worker.kv_quantization.sample_text import prefill_tokens
from trunkline.worker.memory_plan import BatchLimits

logger = logging.getLogger(__name__)

KL_BUDGETS = {8: 0.0003, 4: 0.008}
_RANKING_TOKENS = 384
_LOGIT_ROWS = 32
# Replaces a non-finite divergence, which JSON cannot represent.
_NON_FINITE_KL = 9999.0


@dataclass(frozen=True)
class QuantizationReport:
    """The result of a self-check. Each divergence is the mean KL from the unquantized cache, in nats per token."""

    formats: Formats
    kl: float
    requested_kl: float
    budget: float
    rounding_kl: float | None
    """The KL of rounding alone, which is added to the budget. Measured only if `requested_kl` exceeds `budget`."""


def compute_kl_divergences(expected: Tensor, actual: Tensor) -> Tensor:
    """Return the KL divergence of each row. Both arguments are log-probabilities."""
    return (expected.exp() * (expected - actual)).sum(-1)


def compute_logprobs(decoder: Decoder, hidden_states: Tensor) -> Tensor:
    logits = hidden_states.new_empty(
        len(hidden_states), decoder.config.vocab_size, dtype=decoder.ops.precision.activations
    )
    decoder.apply_lm_head(hidden_states, logits)
    return logits.log_softmax(-1, dtype=torch.float32)


def _compute_mean_kl(decoder: Decoder, expected: Tensor, actual: Tensor) -> float:
    """Return the mean KL given final hidden states. Rows are batched, because the full logits may exceed memory."""
    pairs = zip(expected.split(_LOGIT_ROWS), actual.split(_LOGIT_ROWS), strict=True)
    divergences = [compute_kl_divergences(compute_logprobs(decoder, a), compute_logprobs(decoder, b)) for a, b in pairs]
    mean = float(torch.cat(divergences).mean())
    return max(0, mean) if math.isfinite(mean) else _NON_FINITE_KL


def run_self_check(
    decoder: Decoder,
    layout: KVLayout,
    limits: BatchLimits,
    transforms: list[KeyTransform],
    tokens: list[int],
    budget: float,
) -> QuantizationReport:
    unquantized = (LayerFormat(),) * layout.num_layers
    expected = prefill_tokens(decoder, replace(layout, formats=unquantized), limits, tokens)[1]

    @cache
    def measure_kl(formats: Formats, length: int = len(tokens)) -> float:
        actual = prefill_tokens(decoder, replace(layout, formats=formats), limits, tokens[:length], transforms)[1]
        # Early positions attend mostly to unquantized keys, so they would understate the loss.
        scored = slice(min(max(2 * BLOCK_SIZE, len(actual) // 4), len(actual) // 2), len(actual))
        return _compute_mean_kl(decoder, expected[scored], actual[scored])

    requested_kl = measure_kl(layout.formats)
    if requested_kl <= budget:
        return QuantizationReport(layout.formats, requested_kl, requested_kl, budget, None)
    # With 16-bit activations, the rounding in any change of basis can cost as much as q8's whole budget or more.
    rounding_kl = measure_kl(unquantized)
    if rounding_kl > max(KL_BUDGETS.values()):
        return QuantizationReport(unquantized, 0, requested_kl, budget, None)
    formats = layout.formats
    if requested_kl > budget + rounding_kl:
        logger.info(
            "%s KV gives KL %.2g, above its budget of %.2g. Raising its precision.", layout.name, requested_kl, budget
        )
        formats = promote_precision(
            formats, lambda f: measure_kl(f) <= budget + rounding_kl, lambda f: measure_kl(f, _RANKING_TOKENS)
        )
    return QuantizationReport(
        formats, 0 if formats == unquantized else measure_kl(formats), requested_kl, budget, rounding_kl
    )
