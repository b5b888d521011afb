"""Reuse beyond the prefix, computed with transformers, and a check of an engine against it.

The reference rotates no key: it computes each run's source at shifted positions, which RoPE makes equivalent.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import DynamicCache

from testing.random_models import VOCAB_SIZE, get_logprobs, make_greedy_params, make_random_prompt
from trunkline import Engine

_SYSTEM_PROMPT, _QUERY = make_random_prompt(37, seed=90), make_random_prompt(30, seed=91)
# The first and last tokens are distinct, so no run extends beyond its document.
_DOCUMENTS = [[index, *make_random_prompt(70 + 17 * index, seed=index), index] for index in range(3)]
_SEPARATOR = [VOCAB_SIZE - 1] * 5


class ReuseErrors(NamedTuple):
    """The largest differences between an engine and the reference."""

    logprob: float
    attention: float
    """Relative to the mean attention of a token."""
    logprob_without_reuse: float
    """The difference from exact prefill, which shows that the check can tell the two apart."""


class _ReferenceCache:
    def __init__(self, model: Any, tokens: list[int]) -> None:
        self._model, self._tokens = model, torch.tensor(tokens)
        self._layers = [torch.zeros_like(kv) for kv in self._compute_kv(tokens, 0)]

    def _compute_kv(self, tokens: list[int], shift: int) -> list[Tensor]:
        output = self._model(torch.tensor([tokens]), position_ids=torch.arange(len(tokens))[None] + shift)
        return [torch.stack([layer.keys, layer.values]) for layer in output.past_key_values.layers]

    def copy_run(self, source: list[int], source_start: int, target: range) -> None:
        for layer, kv in zip(self._layers, self._compute_kv(source, target.start - source_start), strict=True):
            layer[..., target.start : target.stop, :] = kv[..., source_start : source_start + len(target), :]

    def compute_tokens(self, index_list: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Compute the tokens at ascending indices. Return their logprobs, and the attention that each token gets."""
        indices, length, cache = torch.tensor(index_list), len(self._tokens), DynamicCache()
        for layer_index, layer in enumerate(self._layers):
            cache.update(layer[0], layer[1], layer_index)
        key_indices = torch.cat([torch.arange(length).index_fill(0, indices, length), indices])
        mask = torch.where(key_indices <= indices[:, None], 0.0, -math.inf)[None, None]
        output = self._model(
            self._tokens[indices][None],
            position_ids=indices[None],
            attention_mask=mask,
            past_key_values=cache,
            output_attentions=True,
        )
        for layer, updated in zip(self._layers, cache.layers, strict=True):
            layer[..., indices, :] = torch.stack([updated.keys, updated.values])[..., length:, :]
        measured = torch.stack(output.attentions[len(output.attentions) // 3 :])
        attention = torch.zeros(length + 1).index_add(0, key_indices, measured.sum((0, 1, 2, 3)))
        return output.logits[0].log_softmax(-1), attention[:length]


@torch.no_grad()
def measure_reuse_errors(engine: Engine, model: Any, output_tokens: int = 6) -> ReuseErrors:
    """Ask about reordered documents. `engine` must have `cache_reuse` of at most 64, and an empty cache."""
    model.set_attn_implementation("eager")
    source = _SYSTEM_PROMPT + [token for document in _DOCUMENTS for token in document]
    prompt, runs, gaps = list(_SYSTEM_PROMPT), [], list(range(len(_SYSTEM_PROMPT)))
    for index in (2, 0, 1):
        gaps += range(len(prompt), len(prompt) + len(_SEPARATOR))
        prompt += _SEPARATOR + (document := _DOCUMENTS[index])
        source_start = len(_SYSTEM_PROMPT) + sum(map(len, _DOCUMENTS[:index]))
        runs.append((source_start, range(len(prompt) - len(document), len(prompt))))
    query_start, prompt = len(prompt), prompt + _QUERY

    engine.prewarm(source)
    runner, probes = engine.core.runner.reuse_runner, []
    select_indices = runner.select_indices

    def record_probe(attention_by_run: Sequence[Tensor], count: int) -> Tensor:
        assert [len(attention) for attention in attention_by_run] == [len(target) for _, target in runs]
        probes.append((torch.cat([*attention_by_run]), selected := select_indices(attention_by_run, count)))
        return selected

    with patch.object(runner, "select_indices", record_probe):
        [result] = engine.generate(prompt, make_greedy_params(output_tokens))
    candidates = torch.tensor([index for _, target in runs for index in target])
    selected = sorted(candidates[probes[0][1]].tolist()) if probes else []
    expected_counts = (len(_SYSTEM_PROMPT), sum(map(len, _DOCUMENTS)) - len(selected), len(selected))
    assert (result.cached_tokens, result.approximate_tokens, result.cache.recomputed_tokens) == expected_counts

    tokens = prompt + result.token_ids[:-1]
    reference = _ReferenceCache(model, tokens)
    for source_start, target in runs:
        reference.copy_run(source, source_start, target)
    reference.compute_tokens(gaps)
    attention = reference.compute_tokens(range(query_start, len(prompt)))[1][candidates]
    expected = reference.compute_tokens([*selected, *range(query_start, len(tokens))])[0]

    def compute_difference(logprobs: Tensor) -> float:
        return float((logprobs[range(-output_tokens, 0), result.token_ids] - get_logprobs(result)).abs().max())

    return ReuseErrors(
        compute_difference(expected),
        float((probes[0][0] - attention).abs().max() / attention.mean()) if probes else 0,
        compute_difference(model(torch.tensor([tokens])).logits[0].log_softmax(-1)),
    )
