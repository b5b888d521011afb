"""A scheduler that reuses cached runs at other positions.

After a prompt's prefix has been matched and restored, its remaining tokens take up to four stages:

1. The KV of its runs is copied to its blocks.
2. The *gaps* between the runs are computed.
3. A *probe* runs the prompt's last tokens, the *query*, and selects the most attended tokens of each run.
4. The selected tokens are recomputed, and then the query.

Its `num_computed_tokens` advances only after the last stage, so no block is cached before its final write.
"""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from trunkline.protocol.outputs import FinishReason
from trunkline.scheduler.cache.radix_tree import TOKEN_TYPE
from trunkline.scheduler.reuse.branch_markers import MarkerRegistry, build_marked_keys
from trunkline.scheduler.reuse.cache_manager import IndexedCacheManager
from trunkline.scheduler.reuse.run_index import Run
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import (
    Marker,
    QueryProbe,
    ReuseWork,
    RunCopy,
    ScheduledChunk,
    SchedulerOutput,
    Sequence,
)
from trunkline.scheduler.token_budget import Demand

# The query is what follows the last run, up to this many tokens.
MAX_QUERY_TOKENS = 64


@dataclass(slots=True)
class _ReusePlan:
    pending_indices: array
    """The tokens that the current stage has yet to schedule."""
    probe: QueryProbe | None
    """The probe that follows `pending_indices`, or `None` in the last stage."""
    inherited_markers: tuple[Marker, ...]


class ReuseScheduler(Scheduler):
    cache_manager: IndexedCacheManager

    def __init__(
        self,
        cache_manager: IndexedCacheManager,
        token_budget: int,
        max_running: int,
        may_be_offloaded: Callable[[bytes], bool],
        recompute_share: float,
    ) -> None:
        super().__init__(cache_manager, token_budget, max_running, may_be_offloaded)
        self.recompute_share = recompute_share
        self.marker_registry = MarkerRegistry(
            cache_manager.tree, cache_manager.block_size, cache_manager.pool.total_blocks
        )
        self._unplanned: set[Sequence] = set()
        """The sequences that may use approximate KV, and whose runs have not been looked up."""
        self._plans: dict[Sequence, _ReusePlan] = {}
        self._copies: list[tuple[array, list[RunCopy]]] = []
        self._probe: QueryProbe | None = None

    def add_sequence(self, sequence: Sequence) -> None:
        if self.cache_manager.get_approximation_start(sequence) < sequence.prompt_length:
            self._unplanned.add(sequence)
            self._continue_marked_prompt(sequence)
        super().add_sequence(sequence)

    def cancel_sequence(self, sequence_id: int) -> None:
        if sequence := self.waiting.get(sequence_id) or self.running.get(sequence_id):
            super().cancel_sequence(sequence_id)
            self._unplanned.discard(sequence)

    def schedule(self) -> SchedulerOutput | None:
        step = super().schedule()
        if self._copies or self._probe:
            step = step or SchedulerOutput([], *self.cache_manager.finalize_step())
            step.reuse_work, self._copies, self._probe = ReuseWork(self._copies, self._probe), [], None
        return step

    def finish_probe(self, sequence_id: int, selected_indices: Iterable[int]) -> None:
        """Record the ascending result of the probe that the last `schedule` returned."""
        plan = self._plans[sequence := self.running[sequence_id]]
        assert plan.probe is not None
        query_indices = range(plan.probe.chunk.start, sequence.prompt_length)
        plan.pending_indices, plan.probe = array("i", [*selected_indices, *query_indices]), None

    def _set_markers(self, sequence: Sequence, markers: tuple[Marker, ...]) -> None:
        sequence.markers, sequence.cache_keys = markers, build_marked_keys(sequence.tokens, markers)

    def _continue_marked_prompt(self, sequence: Sequence) -> None:
        """Take over the markers of an earlier prompt that `sequence` starts with, if only its branch is cached."""
        prompt = self.marker_registry.find_continued_prompt(sequence)
        if prompt is None or min(prompt.markers).position < self.cache_manager.get_approximation_start(sequence):
            return
        tree, namespace, shared_blocks = self.cache_manager.tree, sequence.namespace, sequence.shared_blocks
        end = prompt.length - prompt.length % self.cache_manager.block_size

        def is_on_device(keys: array) -> bool:
            match = tree.match_prefix(namespace, keys, end, None, shared_blocks)
            return self.cache_manager.count_matched_tokens(match) == end

        if is_on_device(sequence.tokens):
            return
        keys = build_marked_keys(sequence.tokens, prompt.markers)
        is_being_computed = any(other.markers == prompt.markers for other in self._plans)
        if (
            is_being_computed
            or is_on_device(keys)
            or self._may_be_offloaded([*tree.iter_block_hashes(namespace, keys, end, None, shared_blocks)][-1])
        ):
            self._set_markers(sequence, prompt.markers)

    def _allocate_token_budget(self) -> list[Demand]:
        if self._unplanned:
            for sequence in self.running.values():
                if sequence in self._unplanned and not sequence.is_restoring:
                    self._unplanned.remove(sequence)
                    self._plan_reuse(sequence)
        if not self._plans:
            return super()._allocate_token_budget()
        # A probe is a forward pass of its own, so a step has at most one.
        self._probe = next((p.probe for p in self._plans.values() if p.probe and not p.pending_indices), None)
        demands = []
        for sequence in self.running.values():
            plan = self._plans.get(sequence)
            is_in_stages = plan and (plan.pending_indices or plan.probe)
            if num_tokens := len(plan.pending_indices) if plan and is_in_stages else sequence.num_runnable_tokens:
                demands.append((sequence, num_tokens))
        return self._divide_token_budget(demands)

    def _plan_reuse(self, sequence: Sequence) -> None:
        tokens, length, report = sequence.tokens, sequence.prompt_length, sequence.report
        assert report is not None
        report.cached_tokens = int(min(report.cached_tokens, sequence.exact_length))
        report.approximate_tokens = int(max(0, sequence.num_computed_tokens - sequence.exact_length))
        report.recomputed_tokens = 0
        if not (runs := self.cache_manager.find_runs(sequence, sequence.num_computed_tokens)):
            return
        self._copies.append((block_table := sequence.block_table[:], [*map(self._build_run_copy, runs)]))
        reused, gaps, gap_start = array("i"), array("i"), sequence.num_computed_tokens
        for run in runs:
            gaps.extend(range(gap_start, run.target_start))
            reused.extend(range(run.target_start, gap_start := run.target_end))
        recomputed_count, probe = round(self.recompute_share * len(reused)), None
        if 0 < recomputed_count < len(reused):
            query_start = max(gap_start, length - min(MAX_QUERY_TOKENS, self._token_budget))
            pending_indices = gaps + array("i", range(gap_start, query_start))
            query = ScheduledChunk(
                sequence.id, query_start, length - query_start, tokens[query_start:], block_table, block_table
            )
            probe = QueryProbe(query, [range(run.target_start, run.target_end) for run in runs], recomputed_count)
        else:
            pending_indices = array("i", sorted([*gaps, *reused[:recomputed_count], *range(gap_start, length)]))
        self._plans[sequence] = _ReusePlan(pending_indices, probe, sequence.markers)
        report.approximate_tokens += len(reused) - recomputed_count
        report.recomputed_tokens = recomputed_count
        self._set_markers(sequence, self.marker_registry.mark_prompt(sequence, runs[0].target_start, sequence.markers))
        if sequence.max_cached_tokens >= length:
            self._share_markers(sequence)

    def _share_markers(self, sequence: Sequence) -> None:
        """Let the queued sequences with the prompt of `sequence`, such as its other choices, wait for its blocks."""
        for other in self.waiting.values():
            if (
                other.prompt_length == sequence.prompt_length
                and other in self._unplanned
                and (other.namespace, other.tokens) == (sequence.namespace, sequence.tokens)
                and self.cache_manager.get_approximation_start(other) <= sequence.exact_length
            ):
                self.cache_manager.clear_match(other)
                self._set_markers(other, sequence.markers)

    def _build_run_copy(self, run: Run) -> RunCopy:
        block_count = run.last_node.depth - run.source_start // self.cache_manager.block_size
        blocks = array("i", [node.block for node in islice(run.last_node.iter_to_root(), block_count)][::-1])
        return RunCopy(blocks, run.source_start, run.target_start, run.length)

    def _schedule_chunk(self, sequence: Sequence, num_tokens: int, index: int) -> ScheduledChunk:
        plan = self._plans.get(sequence)
        if plan is None or not plan.pending_indices:
            return super()._schedule_chunk(sequence, num_tokens, index)
        row_indices = plan.pending_indices[:num_tokens]
        del plan.pending_indices[:num_tokens]
        if is_sampled := row_indices[-1] == sequence.prompt_length - 1:
            sequence.num_scheduled_tokens, sequence.pending_sample_index = sequence.prompt_length, index
        # The attention metadata of an earlier step must not be reused, because the rows have other distances.
        sequence.block_table_version += 1
        return ScheduledChunk(
            sequence.id,
            row_indices[0],
            num_tokens,
            array(TOKEN_TYPE, map(sequence.tokens.__getitem__, row_indices)),
            sequence.block_table[:],
            sequence.hybrid_block_table,
            sequence.block_table_version,
            is_sampled=is_sampled,
            row_indices=row_indices,
        )

    def _mark_computed(self, sequence: Sequence, token_count: int) -> None:
        self._plans.pop(sequence, None)
        super()._mark_computed(sequence, token_count)

    def _append_token(self, sequence: Sequence, token: int) -> tuple[int | None, FinishReason | None]:
        if sequence.markers:
            sequence.cache_keys.append(token)
        return super()._append_token(sequence, token)

    def _stop_sequence(self, sequence: Sequence) -> None:
        if plan := self._plans.pop(sequence, None):
            self._set_markers(sequence, plan.inherited_markers)
        super()._stop_sequence(sequence)

    def _preempt_sequences(self, victims: list[Sequence]) -> bool:
        interrupted = [victim for victim in victims if victim in self._plans]
        if is_preempted := super()._preempt_sequences(victims):
            self._unplanned.update(interrupted)
        return is_preempted
