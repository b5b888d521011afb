"""Continuous batching. Each step divides one token budget among the uncomputed tokens of the running sequences.

`schedule` may be called before the previous step is committed, so that scheduling on the host overlaps execution on the
device. Steps must run and be committed in order. A step with drafts must be the only uncommitted step.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from trunkline.protocol.cache_control import CacheReport, Scope
from trunkline.protocol.outputs import FinishReason
from trunkline.scheduler.bidirectional_spans import align_to_spans, allocate_span
from trunkline.scheduler.cache.kv_cache_manager import KVCacheManager, PinnedPrefix
from trunkline.scheduler.cache.radix_tree import TOKEN_TYPE, RadixNode
from trunkline.scheduler.draft_counters import DraftCounters
from trunkline.scheduler.fair_shares import select_exhaustion_victim
from trunkline.scheduler.request_queue import RequestQueue
from trunkline.scheduler.sequence import (
    MAX_DRAFT_TOKENS,
    NO_SAMPLE,
    ScheduledChunk,
    SchedulerOutput,
    Sequence,
    StateReplay,
)
from trunkline.scheduler.token_budget import Demand, allocate_token_budget, limit_long_context_prefills

_NO_BLOCKS = array("i")


@dataclass(slots=True)
class SampleOutcome:
    sample_index: int
    sequence: Sequence
    token: int | None
    finish_reason: FinishReason | None
    is_accepted_draft: bool = False
    rejected_draft_count: int = 0


class CacheInsertEvent(NamedTuple):
    """`sequence` has computed its prompt or has stopped, and the radix tree holds its tokens up to `last_node`."""

    sequence: Sequence
    last_node: RadixNode | None
    is_finished: bool


class Scheduler:
    def __init__(
        self,
        cache_manager: KVCacheManager,
        token_budget: int,
        max_running: int,
        may_be_offloaded: Callable[[bytes], bool] = lambda block_hash: False,
    ) -> None:
        """`may_be_offloaded(block_hash)` returns whether to look for that block in the offload tiers."""
        self.cache_manager = cache_manager
        self.running: dict[int, Sequence] = {}
        """The running sequences by id, oldest first."""
        self.cache_events: list[CacheInsertEvent] = []
        """The caller must consume these before the next `schedule`, which can evict their nodes."""
        self.state_replays: list[StateReplay] = []
        """The caller must run these before the next step."""
        self.flush_listeners: list[Callable[[Scope], None]] = []
        self.draft_counters = DraftCounters()
        self.preemption_count = 0
        self.computed_tokens = 0
        self.spare_rows = 0
        """The rows by which a step may exceed the token budget, to complete a bidirectional span."""
        self.balanced_context_length = math.inf
        """The position at which a token's attention costs as much as the rest of the model."""
        self._request_queue = RequestQueue(cache_manager, max_running)
        self.waiting = self._request_queue.waiting
        self._token_budget = token_budget
        self._may_be_offloaded = may_be_offloaded
        self._cancelled_during_restore: set[Sequence] = set()
        """The cancelled sequences whose blocks an offload tier is still writing to."""
        self._uncommitted_step_count = 0
        self._may_admit = False

    def add_sequence(self, sequence: Sequence) -> None:
        """Queue `sequence`. It must fit in the pool by itself, which guarantees progress."""
        assert (
            len(sequence.tokens) + sequence.max_new_tokens
            <= self.cache_manager.pool.total_blocks * self.cache_manager.block_size
        )
        sequence.arrival_time = self.cache_manager.eviction_manager.now
        self._request_queue.add_sequence(sequence)
        self._may_admit = True

    def cancel_sequence(self, sequence_id: int) -> None:
        if sequence := self.waiting.get(sequence_id):
            self._request_queue.remove_sequence(sequence)
        elif (sequence := self.running.get(sequence_id)) and sequence.is_restoring:
            self._cancelled_during_restore.add(self.running.pop(sequence_id))
        elif sequence:
            self._stop_sequence(sequence)
        self._may_admit = True

    def flush_cache(self, scope: Scope) -> int:
        """Remove the blocks in `scope`, and stop its running sequences from caching. Return the number of blocks."""
        for sequence in (*self.running.values(), *self._cancelled_during_restore):
            if scope.includes_namespace(sequence.namespace):
                sequence.max_cached_tokens = 0
        for sequence in self.waiting.values():
            if scope.includes_namespace(sequence.namespace):
                self.cache_manager.clear_match(sequence)
        for listener in self.flush_listeners:
            listener(scope)
        self._may_admit = True
        return self.cache_manager.flush_cache(scope)

    def unpin_prefix(self, pin: PinnedPrefix) -> None:
        self.cache_manager.unpin_prefix(pin)
        self._may_admit = True

    def schedule(self) -> SchedulerOutput | None:
        """Return the next step, or `None` if nothing can run until a step or transfer ends or a sequence is added."""
        preemption_count, admitted, restore_sequence_ids = self.preemption_count, [], []
        if not self._allocate_or_preempt():
            return None
        if self._may_admit and self.preemption_count == preemption_count:
            self._may_admit = False
            admitted = self._request_queue.admit_sequences(self.running.values(), self._preempt_sequences)
            if self._may_admit and self._uncommitted_step_count and not admitted:
                return None
            for sequence in admitted:
                self.running[sequence.id] = sequence
                if sequence.report is None:
                    sequence.report, sequence.admission_time = (
                        self._build_cache_report(sequence),
                        self.cache_manager.eviction_manager.now,
                    )
                sequence.is_restoring = any(
                    map(self._may_be_offloaded, islice(self.cache_manager.iter_uncached_hashes(sequence), 1))
                )
                if sequence.is_restoring:
                    restore_sequence_ids.append(sequence.id)
        demands: Iterable[tuple[Sequence, int]] = self._allocate_token_budget()
        if self.spare_rows:
            demands = align_to_spans([*demands], self.cache_manager, self.spare_rows, is_alone=len(self.running) == 1)
        allocations = enumerate(demands)
        chunks = [self._schedule_chunk(sequence, num_tokens, index) for index, (sequence, num_tokens) in allocations]
        # An admitted sequence that waits for an image has no chunk, but may have block copies.
        if not chunks and not admitted:
            return None
        self._uncommitted_step_count += bool(chunks)
        is_decode = bool(chunks) and not any(chunk.num_tokens > 1 or chunk.scored_positions for chunk in chunks)
        return SchedulerOutput(chunks, *self.cache_manager.finalize_step(), restore_sequence_ids, is_decode)

    def get_max_draft_length(self, sequence: Sequence) -> int:
        """Return how many draft tokens may follow the last token of `sequence` that is scheduled."""
        end = sequence.num_scheduled_tokens
        if not sequence.allows_drafts or end < len(sequence.tokens) or end <= sequence.prompt_length:
            return 0
        length = min(MAX_DRAFT_TOKENS, sequence.prompt_length + sequence.max_new_tokens - end - 1)
        return min(length, -end % self.cache_manager.block_size) if self.cache_manager.drafts_end_at_blocks else length

    def add_drafts(self, step: SchedulerOutput, drafts: Mapping[int, list[int]]) -> None:
        """Append `drafts` to the chunks at their keys, as far as they fit. This can evict, like `schedule`."""
        assert step.is_decode and self._uncommitted_step_count == 1
        cache_manager = self.cache_manager
        for index, draft in drafts.items():
            chunk = step.chunks[index]
            sequence = self.running[chunk.sequence_id]
            spare_rows = self._token_budget - len(step.chunks) - step.draft_row_count
            length = min(len(draft), spare_rows, self.get_max_draft_length(sequence))
            if not (length := cache_manager.allocate_draft(sequence, length, len(self.running) - 1)):
                continue
            sequence.num_scheduled_tokens += length
            step.draft_row_count += length
            chunk.num_tokens += length
            chunk.tokens += array(TOKEN_TYPE, draft[:length])
            if cache_manager.hybrid_manager:
                chunk.checkpoint_block = cache_manager.hybrid_manager.allocate_checkpoint(sequence)
            chunk.block_table, chunk.hybrid_block_table = sequence.block_table[:], sequence.hybrid_block_table[:]
        step.hybrid_block_copies += cache_manager.finalize_step()[1]

    def finish_restore(self, sequence: Sequence, block_count: int) -> None:
        """Record that `block_count` blocks after the cached blocks of `sequence` were loaded from an offload tier."""
        sequence.is_restoring = False
        if self.cache_manager.hybrid_manager and block_count:
            self.cache_manager.hybrid_manager.finish_restore(sequence, block_count)
        restored_tokens = (sequence.num_cached_blocks + block_count) * self.cache_manager.block_size
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = max(
            sequence.num_computed_tokens, restored_tokens
        )
        self.cache_manager.cache_blocks(sequence, include_partial=False)
        self._may_admit = True
        if sequence in self._cancelled_during_restore:
            self._cancelled_during_restore.remove(sequence)
            self.cache_manager.free_sequence(sequence)

    def commit_step(self, step: SchedulerOutput, samples: list[int]) -> list[SampleOutcome]:
        """Record the results of `step`.

        `samples` has one token per chunk, or per row if `step` has drafts. A negative token means non-finite logits.
        """
        self._uncommitted_step_count -= 1
        outcomes: list[SampleOutcome] = []
        next_index, has_drafts = 0, bool(step.draft_row_count)
        for chunk in step.chunks:
            index, sample_count = next_index, chunk.num_tokens if has_drafts else 1
            next_index += sample_count
            self.computed_tokens += chunk.num_tokens + 1 - sample_count
            if (sequence := self.running.get(chunk.sequence_id)) is None:
                continue
            if sample_count > 1:
                outcomes += self._commit_draft(sequence, chunk, samples[index:next_index], index)
            elif (token := samples[index]) < 0:
                # `num_computed_tokens` does not advance, so nothing that the chunk wrote is cached.
                self._stop_sequence(sequence)
                outcomes.append(SampleOutcome(index, sequence, None, "error"))
            else:
                if chunk.row_indices is None:
                    self._mark_computed(sequence, chunk.start + chunk.num_tokens)
                elif chunk.is_sampled:
                    self._mark_computed(sequence, sequence.prompt_length)
                if chunk.is_sampled:
                    appended_token, finish_reason = self._append_token(sequence, token)
                    outcomes.append(SampleOutcome(index, sequence, appended_token, finish_reason))
        assert next_index == len(samples)
        return outcomes

    def check_invariants(self) -> None:
        self.cache_manager.check_invariants([*self.running.values(), *self._cancelled_during_restore])
        assert not any(sequence.block_table for sequence in self.waiting.values())

    def _build_cache_report(self, sequence: Sequence) -> CacheReport:
        cache_manager, cached_tokens = self.cache_manager, sequence.num_computed_tokens
        known_tokens = cache_manager.count_matched_tokens(
            cache_manager.tree.match_prefix(
                sequence.namespace,
                sequence.cache_keys,
                len(sequence.tokens),
                sequence.last_node,
                sequence.shared_blocks,
            )
        )
        full_match = cache_manager.tree.match_prefix(
            sequence.namespace,
            sequence.cache_keys,
            sequence.num_reusable_tokens,
            sequence.last_node,
            sequence.shared_blocks,
        )
        lost_blocks, loss_facts = cache_manager.eviction_manager.find_lost_blocks(
            cache_manager.iter_uncached_hashes(sequence, full_match.last_node)
        )
        lacks_state = full_match.last_node is not None and full_match.last_node is not sequence.last_node
        loss_facts.had_state = full_match.last_node is not None and full_match.last_node.was_resumable
        once_cached_tokens = (full_match.block_count + lost_blocks) * cache_manager.block_size
        return CacheReport(
            cached_tokens,
            max(cached_tokens, known_tokens),
            once_cached_tokens - cached_tokens if lost_blocks or lacks_state else 0,
            loss_facts,
            "device" if cached_tokens else None,
        )

    def _mark_computed(self, sequence: Sequence, token_count: int) -> None:
        sequence.num_computed_tokens = token_count
        if token_count <= sequence.prefill_end or not token_count % self.cache_manager.block_size:
            self.cache_manager.cache_blocks(sequence, include_partial=token_count == sequence.prefill_end)
            self._may_admit = True
        if token_count == sequence.prompt_length == len(sequence.tokens):
            self.cache_events.append(CacheInsertEvent(sequence, sequence.last_node, is_finished=False))

    def _commit_draft(
        self, sequence: Sequence, chunk: ScheduledChunk, samples: list[int], first_row: int
    ) -> list[SampleOutcome]:
        """Commit each row whose input equals the previous row's sample, as if it were a plain step of its own."""
        verified_count = next(
            (row for row in range(1, len(samples)) if chunk.tokens[row] != samples[row - 1]), len(samples)
        )
        if min(samples) < 0:
            # A draft row may have caused the failure, and spread a NaN to earlier rows. Plain decoding decides.
            verified_count, sequence.allows_drafts = 0, False
        is_rolled_back = verified_count < chunk.num_tokens
        sequence.num_scheduled_tokens, sequence.pending_sample_index = chunk.start + verified_count, NO_SAMPLE
        if hybrid_manager := self.cache_manager.hybrid_manager:
            hybrid_manager.finish_draft(sequence, chunk.checkpoint_block, is_rolled_back=is_rolled_back)
        outcomes = []
        for row, sample in enumerate(samples[:verified_count]):
            self._mark_computed(sequence, chunk.start + row + 1)
            token, finish_reason = self._append_token(sequence, sample)
            is_last = bool(finish_reason) or row == verified_count - 1
            rejected_count = chunk.num_tokens - 1 - row if is_last else 0
            outcomes.append(SampleOutcome(first_row + row, sequence, token, finish_reason, not is_last, rejected_count))
            if is_last:
                break
        self.computed_tokens += max(0, len(outcomes) - 1)
        self.draft_counters.record_draft(chunk.num_tokens - 1, max(0, len(outcomes) - 1))
        if is_rolled_back and verified_count and sequence.state_slot is not None:
            self.state_replays.append(StateReplay(first_row, verified_count, sequence.state_slot, chunk.start))
        return outcomes

    def _append_token(self, sequence: Sequence, token: int) -> tuple[int | None, FinishReason | None]:
        if sequence.num_scheduled_tokens == sequence.num_computed_tokens:
            sequence.pending_sample_index = NO_SAMPLE
        if not sequence.max_new_tokens:
            self._stop_sequence(sequence)
            return None, "length"
        sequence.tokens.append(token)
        if token in sequence.stop_tokens:
            self._stop_sequence(sequence)
            return token, "stop"
        if len(sequence.tokens) - sequence.prompt_length == sequence.max_new_tokens:
            self._stop_sequence(sequence)
            return token, "length"
        return token, None

    def _stop_sequence(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self.cache_events.append(
            CacheInsertEvent(sequence, self.cache_manager.free_sequence(sequence), is_finished=True)
        )
        self._may_admit = True

    def _allocate_or_preempt(self) -> bool:
        """Allocate a block to each sequence whose last block is full, preempting other sequences if necessary.

        The oldest sequence is never preempted, so it always advances. Return False if a step or a transfer must end
        first.
        """
        block_size = self.cache_manager.block_size
        for sequence in [
            s
            for s in self.running.values()
            if (not s.num_scheduled_tokens % block_size or s.bidirectional_spans) and s.num_runnable_tokens
        ]:
            while sequence.id in self.running and not (
                self.cache_manager.allocate_slots(sequence)
                and allocate_span(self.cache_manager, sequence, is_alone=len(self.running) == 1)
            ):
                victim = select_exhaustion_victim(self.running.values())
                if (
                    self._uncommitted_step_count
                    or victim.is_restoring
                    or self._cancelled_during_restore
                    or self.cache_manager.pinned_prefixes
                ):
                    return False
                self._preempt_sequences([victim])
        return True

    def _preempt_sequences(self, victims: list[Sequence]) -> bool:
        """Requeue `victims`, newest first. Return False and do nothing if a step must be committed first."""
        self._may_admit = True
        if self._uncommitted_step_count:
            return False
        for victim in victims:
            victim.was_preempted = True
            self._stop_sequence(victim)
            self._request_queue.add_sequence(victim, at_front=True)
        self.preemption_count += len(victims)
        return True

    def _allocate_token_budget(self) -> list[Demand]:
        demands = [
            (sequence, num_tokens) for sequence in self.running.values() if (num_tokens := sequence.num_runnable_tokens)
        ]
        if hybrid_manager := self.cache_manager.hybrid_manager:
            demands = [
                (sequence, hybrid_manager.limit_chunk_size(sequence, num_tokens)) for sequence, num_tokens in demands
            ]
        return self._divide_token_budget(demands)

    def _divide_token_budget(self, demands: list[Demand]) -> list[Demand]:
        budget, block_size = self._token_budget, self.cache_manager.block_size
        demands = limit_long_context_prefills(demands, budget, self.balanced_context_length, block_size)
        return allocate_token_budget(demands, budget)

    def _schedule_chunk(self, sequence: Sequence, num_tokens: int, index: int) -> ScheduledChunk:
        unquantized_slots: tuple[int, ...] = ()
        if hybrid_manager := self.cache_manager.hybrid_manager:
            num_tokens = hybrid_manager.allocate_chunk(sequence, num_tokens)
        if self.cache_manager.num_unquantized_slots:
            num_tokens, unquantized_slots = self.cache_manager.stage_unquantized_slots(sequence, num_tokens)
        start = sequence.num_scheduled_tokens
        sequence.num_scheduled_tokens = end = start + num_tokens
        # This runs for every sequence in every step, and keyword arguments would double its time.
        chunk = ScheduledChunk(
            sequence.id,
            start,
            num_tokens,
            sequence.tokens[start : end + 1],
            sequence.block_table[:],
            sequence.hybrid_block_table[:] if hybrid_manager else _NO_BLOCKS,
            sequence.block_table_version,
            sequence.hybrid_table_version,
            is_sampled := end >= len(sequence.tokens),
            sequence.pending_sample_index,
            unquantized_slots,
        )
        if hybrid_manager:
            chunk.state_slot, chunk.checkpoint_block = sequence.state_slot, hybrid_manager.allocate_checkpoint(sequence)
        if is_sampled:
            sequence.pending_sample_index = index
        if sequence.num_scored_tokens is not None:
            chunk.scored_positions = range(max(start, sequence.num_scored_tokens), min(end, sequence.prompt_length - 1))
            sequence.num_scored_tokens += len(chunk.scored_positions)
        return chunk
