"""Adds drafts to the engine's decode steps, within a budget from measured acceptance and measured step cost."""

from array import array

from trunkline.engine.speculation.budget import compute_min_probability, select_draft_lengths
from trunkline.engine.speculation.corpus import ResponseCorpus
from trunkline.engine.speculation.drafter import PROMPT_TAIL_TOKENS, Draft, SequenceDrafter
from trunkline.engine.speculation.step_cost import StepCostModel
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import MAX_DRAFT_TOKENS, SchedulerOutput, Sequence
from trunkline.worker.model_runner import ModelRunner
from trunkline.worker.sampling.grammar_matcher import GrammarMatcher


def _count_context_tokens(step: SchedulerOutput) -> int:
    return sum([chunk.start for chunk in step.chunks])


class Speculator:
    def __init__(self, scheduler: Scheduler, runner: ModelRunner, cost_model: StepCostModel) -> None:
        self.corpus = ResponseCorpus()
        # A flush can also come from another server that shares the cache directory.
        scheduler.flush_listeners.append(self.corpus.flush_responses)
        self.cost_model = cost_model
        self._scheduler, self._runner = scheduler, runner
        self._drafters: dict[int, SequenceDrafter] = {}
        self._last_decode_time: float | None = None

    def add_sequence(self, sequence: Sequence, matcher: GrammarMatcher | None, prediction: array) -> None:
        vocab_size = self._runner.decoder.config.vocab_size
        self._drafters[sequence.id] = SequenceDrafter(sequence, matcher, prediction, self.corpus, vocab_size)

    def finish_sequence(self, sequence_id: int) -> None:
        """Add the response to the corpus, if its request allows all of it to be cached. An unknown id is ignored."""
        if (drafter := self._drafters.pop(sequence_id, None)) is None:
            return
        # The engine may be idle before its next step.
        sequence, self._last_decode_time = drafter.sequence, None
        if sequence.prompt_length + 1 < len(sequence.tokens) <= sequence.max_cached_tokens:
            response = sequence.tokens[max(0, sequence.prompt_length - PROMPT_TAIL_TOKENS) :]
            deadline = self._scheduler.cache_manager.eviction_manager.get_deadline(sequence)
            self.corpus.add_response(sequence.namespace, response, deadline)

    def expects_drafts(self, step_in_flight: SchedulerOutput) -> bool:
        """Return whether drafts are likely to repay a wait for the tokens of `step_in_flight`."""
        return bool(self._select_drafts(step_in_flight))

    def add_drafts(self, step: SchedulerOutput) -> None:
        """Extend the chunks of `step`, which must be the only uncommitted step."""
        selected = self._select_drafts(step)
        if head_lengths := {index: length for index, (draft, length) in selected.items() if draft.uses_head}:
            self._run_head(step, head_lengths)
        if selected:
            drafts = {index: draft.tokens[:length] for index, (draft, length) in selected.items()}
            self._scheduler.add_drafts(step, drafts)

    def record_step(self, step: SchedulerOutput, end_time: float, *, is_representative: bool) -> None:
        """Measure `step` from the end of the previous step, so that its time includes all host work."""
        start_time, self._last_decode_time = self._last_decode_time, end_time if step.is_decode else None
        if step.is_decode and len(step.chunks) < self._runner.max_logit_rows:
            seconds = end_time - start_time if start_time is not None and is_representative else None
            self.cost_model.record_step(len(step.chunks), _count_context_tokens(step), step.draft_row_count, seconds)

    def _run_head(self, step: SchedulerOutput, lengths: dict[int, int]) -> None:
        assert self._runner.mtp_drafter
        indices = sorted(lengths, key=lengths.__getitem__, reverse=True)
        chunks = [step.chunks[index] for index in indices]
        drafts = self._runner.mtp_drafter.draft_tokens(chunks, [lengths[index] for index in indices])
        for chunk, tokens in zip(chunks, drafts, strict=True):
            self._drafters[chunk.sequence_id].set_head_tokens(tokens)

    def _select_drafts(self, step: SchedulerOutput) -> dict[int, tuple[Draft, int]]:
        """Return the drafts to verify, each with its number of selected tokens, by chunk index."""
        sequence_count = len(step.chunks)
        spare_rows = min(self._runner.max_logit_rows - sequence_count, sequence_count * MAX_DRAFT_TOKENS)
        if not step.is_decode or spare_rows <= 0:
            return {}
        costs = self.cost_model.estimate_costs(sequence_count, _count_context_tokens(step), spare_rows)
        if not len(costs) or (min_probability := compute_min_probability(sequence_count, costs)) >= 1:
            return {}
        drafts, head = [], self._runner.mtp_drafter
        for chunk in step.chunks:
            drafter = self._drafters.get(chunk.sequence_id)
            if drafter and (max_length := min(spare_rows, self._scheduler.get_max_draft_length(drafter.sequence))):
                # The head runs before the draft's slots are allocated, so it must stay in the current block.
                head_length = -drafter.sequence.num_scheduled_tokens % BLOCK_SIZE + 1
                head_length = min(max_length, head_length) if head and head.can_draft(chunk) else 0
                drafts.append(drafter.propose_draft(max_length, min_probability, head_length))
            else:
                drafts.append(Draft())
        lengths = select_draft_lengths([draft.probabilities for draft in drafts], costs)
        return {index: (drafts[index], length) for index, length in enumerate(lengths) if length}
