"""Measures how much a prompt's query attends to each earlier token, and selects the tokens to recompute."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline.kernels.kv_cache import LayerCache
from trunkline.worker.reuse.token_access import ConsecutiveTokens, read_keys


def count_unmeasured_layers(layer_count: int) -> int:
    """The KV of the first layers hardly depends on distant context, and they attend mostly to frequent tokens."""
    return layer_count // 3


def sum_attention(
    queries: Tensor, cache: LayerCache, tokens: ConsecutiveTokens, scale: float, max_elements: int
) -> Tensor:
    """Return the attention probability of each of `tokens`, summed over `queries` and their heads.

    `queries` is `[rows, num_query_heads, head_dim]`, and belongs to the last tokens. No temporary tensor exceeds
    `max_elements`, unless that of a single KV head does.
    """
    row_count, _, head_dim = queries.shape
    num_kv_heads, token_count = cache.main.keys.codes.shape[1], tokens.length
    grouped_queries = (queries.float() * scale).transpose(0, 1).reshape(num_kv_heads, -1, head_dim)
    is_masked = torch.ones(row_count, row_count, dtype=torch.bool, device=queries.device).triu(1)
    head_count = max(1, max_elements // (token_count * max(head_dim, grouped_queries.shape[1])))
    total = torch.zeros(token_count, device=queries.device)
    for first_head in range(0, num_kv_heads, head_count):
        heads = slice(first_head, first_head + head_count)
        keys = read_keys(cache, tokens, heads).permute(1, 2, 0)
        scores = (grouped_queries[heads] @ keys).view(-1, row_count, token_count)
        scores[:, :, -row_count:].masked_fill_(is_masked, -math.inf)
        total += scores.softmax(-1).sum((0, 1))
    return total


def select_relevant_tokens(attention_by_run: Sequence[Tensor], count: int) -> Tensor:
    """Return the indices, in the concatenated runs, of the `count` tokens with the most attention for their run.

    A run's total attention depends on where it was computed. A document that has moved to the start of the prompt gets
    almost none, even if it holds the answer. So each token is compared with the mean of its own run.
    """
    tiny = torch.finfo(torch.float32).tiny
    return torch.cat([attention / (attention.mean() + tiny) for attention in attention_by_run]).topk(count).indices
