"""The state of one generated sequence, and the plain values that describe a step."""

import math
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.protocol.cache_control import CacheControl, CacheReport, Namespace
from trunkline.scheduler.cache.radix_tree import RadixNode

NO_SAMPLE = -1
MAX_DRAFT_TOKENS = 31


class Marker(NamedTuple):
    """The cache key that replaces the token at `position`, from which on the KV is approximate."""

    position: int
    key: int


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: array
    """The prompt, followed by the committed output tokens."""
    max_new_tokens: int
    namespace: Namespace = Namespace()
    stop_tokens: frozenset[int] = frozenset()
    num_scored_tokens: int | None = None
    """The number of prompt positions scheduled for prompt logprobs, or `None` if those are not requested."""
    cache_control: CacheControl = field(default_factory=CacheControl)
    is_first_choice: bool = True
    priority: int = 0
    is_background: bool = False

    cache_keys: array = field(init=False)
    """What the radix tree matches. It is `tokens` itself, unless there are `markers`."""
    markers: tuple[Marker, ...] = ()
    prompt_length: int = field(init=False)
    max_cached_tokens: float = field(init=False)
    report: CacheReport | None = None
    """The cache report, created at the first admission."""
    arrival_time: float = 0
    admission_time: float = 0
    overtake_count: int = 0
    prerequisite_ids: set[int] | None = None
    """The unfinished sequences that load its modules. It is not admitted until the set is empty."""
    was_preempted: bool = False
    new_block_category: int = 0
    """The eviction category of the blocks that this sequence computes."""
    is_restoring: bool = False
    """Whether an offload tier may be writing to its blocks. If so, it can neither run nor release them."""

    block_table: array = field(default_factory=lambda: array("i"))
    block_table_version: int = 0
    """Incremented on every change to `block_table` other than an append."""
    last_node: RadixNode | None = None
    """The node of its last full block in the radix tree. While it waits, the last node that is known to match."""
    last_saved_node: RadixNode | None = None
    """The last node that was submitted to the offload tiers."""
    tail_slot: int | None = None
    """The slot of the block being written in the unquantized pool, if there is one."""

    hybrid_block_table: array = field(default_factory=lambda: array("i"))
    """Parallel to `block_table` if there is a hybrid pool. Entries before `first_hybrid_index` are `NO_BLOCK`."""
    first_hybrid_index: int = 0
    hybrid_table_version: int = 0
    state_slot: int | None = None
    backup_state_slot: int | None = None
    """While a draft is being verified, the copy of the recurrent state from before that step."""
    checkpoint_depths: set[int] = field(default_factory=set)
    """The depths, in blocks, at which later prompts are likely to resume."""

    prefill_end: int = 0
    """The number of tokens at the latest admission."""
    num_computed_tokens: int = 0
    num_scheduled_tokens: int = 0
    """The number of tokens that are computed or in an uncommitted step."""
    pending_sample_index: int = NO_SAMPLE
    """The index of the next token among the samples of the uncommitted step."""
    allows_drafts: bool = True

    blocked_spans: tuple[range, ...] = ()
    """The positions of the images whose embeddings are not available, in order. No chunk includes any of them."""
    bidirectional_spans: tuple[range, ...] = ()
    """The runs of prompt positions that all attend to each other, in order. No chunk ends inside one."""

    def __post_init__(self) -> None:
        self.cache_keys, self.prompt_length = self.tokens, len(self.tokens)
        self.max_cached_tokens = self.cache_control.store_tokens

    @property
    def shared_blocks(self) -> int:
        return self.cache_control.shared_blocks

    @property
    def exact_length(self) -> float:
        """The number of leading tokens whose KV is exact."""
        return min(self.markers).position if self.markers else math.inf

    @property
    def counts_as_reuse(self) -> bool:
        """Whether its hits count for eviction. Later choices and preempted sequences hit their own request's blocks."""
        return self.is_first_choice and not self.was_preempted

    @property
    def num_cached_blocks(self) -> int:
        return self.last_node.depth if self.last_node else 0

    @property
    def num_runnable_tokens(self) -> int:
        if self.is_restoring:
            return 0
        token_count = len(self.tokens)
        if self.blocked_spans and (start := self.num_scheduled_tokens) < self.blocked_spans[-1].stop:
            return max(0, next(span.start for span in self.blocked_spans if start < span.stop) - start)
        if self.pending_sample_index != NO_SAMPLE and token_count + 1 - self.prompt_length < self.max_new_tokens:
            token_count += 1
        return token_count - self.num_scheduled_tokens

    @property
    def num_indivisible_tokens(self) -> int:
        """The remaining length of the bidirectional span that has the first unscheduled token, or 0 outside a span."""
        if not self.bidirectional_spans or (start := self.num_scheduled_tokens) >= self.prompt_length:
            return 0
        return next((span.stop - start for span in self.bidirectional_spans if start in span), 0)

    @property
    def num_reusable_tokens(self) -> int:
        """The longest prefix that may come from the cache, which stores no logits."""
        if self.num_scored_tokens is not None and self.num_scored_tokens < self.prompt_length - 1:
            return self.num_scored_tokens
        return len(self.tokens) - 1


@dataclass(slots=True)
class ScheduledChunk:
    """Consecutive tokens of one sequence. The last row always yields logits, which are at least checked for NaN."""

    sequence_id: int
    start: int
    num_tokens: int
    tokens: array
    """The chunk's tokens, followed by the sequence's next token if that is known."""
    block_table: array
    """A copy of the sequence's block table. `hybrid_block_table` is the equivalent for the hybrid pool."""
    hybrid_block_table: array
    block_table_version: int = 0
    hybrid_table_version: int = 0
    is_sampled: bool = True
    """Whether the token sampled after the chunk is appended to the sequence."""
    input_sample_index: int = NO_SAMPLE
    """If the chunk's only token is still on the device, its index among the samples of the previous step."""
    unquantized_slots: tuple[int, ...] = ()
    """With an unquantized pool: the slot of block 0, then the slot of each block that the chunk writes to."""
    scored_positions: range = range(0)
    """The positions whose logits give prompt logprobs."""
    state_slot: int | None = None
    checkpoint_block: int | None = None
    """The hybrid block that receives a copy of the recurrent state after the chunk."""
    row_indices: array | None = None
    """The ascending index in the sequence of each token, if the tokens are not consecutive. The first is `start`."""


class RunCopy(NamedTuple):
    """Copies the KV of `length` consecutive tokens to another index, and rotates the keys accordingly."""

    source_blocks: array
    """The blocks that hold the run, beginning with the block of `source_start`."""
    source_start: int
    target_start: int
    length: int


class QueryProbe(NamedTuple):
    """Runs the end of a prompt to select the `selection_count` tokens of `runs` that are most relevant to it."""

    chunk: ScheduledChunk
    runs: list[range]
    """The indices of each run's tokens in the sequence."""
    selection_count: int


class ReuseWork(NamedTuple):
    """What a step does for reuse beyond the prefix, after its block copies and before its forward pass."""

    copies: list[tuple[array, list[RunCopy]]]
    """The block table of each target sequence, with its runs."""
    probe: QueryProbe | None


@dataclass(slots=True)
class SchedulerOutput:
    """One step, as plain values that do not refer to the scheduler's state. Only `add_drafts` changes them."""

    chunks: list[ScheduledChunk]
    """Empty if the step only copies or restores blocks."""
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    """The (source, target) block pairs to copy, in this order, before the forward pass."""
    hybrid_block_copies: list[tuple[int, int]] = field(default_factory=list)
    restore_sequence_ids: list[int] = field(default_factory=list)
    """The sequences whose next blocks are looked up in the offload tiers after the copies."""
    is_decode: bool = False
    """Whether `schedule` gave every chunk one token, and none needs prompt logprobs."""
    draft_row_count: int = 0
    """If it is positive, all tokens after the first of each chunk are drafts, and every row is sampled."""
    reuse_work: ReuseWork | None = None


class StateReplay(NamedTuple):
    """The accepted rows of a partly rejected chunk, by which the restored recurrent state must advance again."""

    first_row: int
    row_count: int
    state_slot: int
    start: int
