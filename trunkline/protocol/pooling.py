"""The messages between the server and the process of an embedding model or a reranker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trunkline.protocol.cache_control import Namespace

PoolingTask = Literal["embed", "rerank"]


class InputTemplate(NamedTuple):
    """The tokens around one text, or around a query and a document."""

    prefix: Sequence[int]
    separator: Sequence[int]
    suffix: Sequence[int]


@dataclass(frozen=True)
class PoolingInfo:
    """What the server needs to tokenize, validate and batch the inputs of a model."""

    max_model_len: int
    vocab_size: int
    dimensions: int
    max_batch_tokens: int
    tokenizer_json: str
    template: InputTemplate
    is_decoder: bool
    """Whether the model runs in the engine, which caches prefixes. A decoder that reranks uses Qwen3's prompt."""
    is_normalized: bool
    prompts: Mapping[str, str] = field(default_factory=dict)
    """The texts that the checkpoint prepends to its inputs, by name."""
    default_prompt_name: str | None = None


class PoolingInput(NamedTuple):
    tokens: Sequence[int]
    first_segment_length: int
    """The number of tokens before the document of a pair. An encoder gives the others another token type."""
    prompt: str = ""
    """The named prompt with which `tokens` starts. Some models exclude it from their pooling."""


class PoolingItem(NamedTuple):
    input: PoolingInput
    namespace: Namespace
    is_cacheable: bool


class PoolingOutput(NamedTuple):
    values: Any
    """A float32 NumPy array with a row for each input: its embedding, or its score."""
    cached_tokens: list[int]
