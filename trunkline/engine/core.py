"""The engine's step: schedule, execute and commit. Its inputs and outputs are token ids."""

import logging
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from trunkline.engine.module_loader import FIRST_INTERNAL_ID, ModuleLoader
from trunkline.engine.output_buffer import OutputBuffer
from trunkline.engine.speculation.speculator import Speculator
from trunkline.engine.speculation.step_cost import StepCostModel
from trunkline.engine.vision.coordinator import ImageCoordinator
from trunkline.engine.vision.encoder import ImageEncoder
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.offload.coordinator import OffloadCoordinator
from trunkline.offload.lease_manager import LeaseManager
from trunkline.offload.manager import OffloadManager
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.protocol.images import build_cache_keys
from trunkline.protocol.outputs import EngineOutput, Logprobs
from trunkline.protocol.request import EngineInfo, Request
from trunkline.scheduler.cache.radix_tree import TOKEN_TYPE
from trunkline.scheduler.reuse.scheduler import ReuseScheduler
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import NO_SAMPLE, ReuseWork, SchedulerOutput, Sequence
from trunkline.worker.kv_quantization.format_selection import KVFormat
from trunkline.worker.model_runner import AsyncModelOutput, ModelRunner
from trunkline.worker.sampling.grammar import GrammarCompiler
from trunkline.worker.sampling.sampler import SamplingState

logger = logging.getLogger(__name__)

# How long a step with nothing to run waits for a transfer before the loop checks for new requests.
_TRANSFER_POLL_SECONDS = 0.002
# How long an idle engine waits for the offload tiers to save blocks that the next prompt would evict.
_SAVE_TIMEOUT_SECONDS = 0.25


class EngineCore:
    def __init__(
        self,
        create_scheduler: Callable[[], Scheduler],
        runner: ModelRunner,
        offload_manager: OffloadManager,
        lease_manager: LeaseManager,
        info: EngineInfo,
        end_tokens: frozenset[int],
        kv_format: KVFormat,
        hardware: dict[str, Any],
        *,
        overlap: bool,
        speculates: bool = False,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """With `overlap`, a step without drafts is committed only after the next has been launched."""
        self.runner, self.offload_manager, self.lease_manager = runner, offload_manager, lease_manager
        self.info = info
        self.clock: Callable[[], float] = time.time
        self._create_scheduler = create_scheduler
        self._end_tokens = end_tokens
        self.kv_format, self.hardware = kv_format, hardware
        self._overlap = overlap
        self._cost_model = StepCostModel(runner.cache.device.type, overlap=overlap) if speculates else None
        self._grammar_compiler: GrammarCompiler | None = None
        self.image_encoder = image_encoder
        self.reset()

    def reset(self) -> None:
        """Discard every sequence and every block in the pool."""
        self.offload_manager.drain_queues()
        self.scheduler = self._create_scheduler()
        self.offload_coordinator = OffloadCoordinator(self.scheduler, self.offload_manager, self.lease_manager)
        self.speculator = Speculator(self.scheduler, self.runner, self._cost_model) if self._cost_model else None
        self._images = self.image_encoder and ImageCoordinator(self.scheduler, self.runner, self.image_encoder)
        self._module_loader = ModuleLoader(self.scheduler, self.add_request, self.cancel_sequence)
        self._output_buffer = OutputBuffer(
            self.offload_coordinator.pending_grants, self.offload_coordinator.pending_renewals
        )
        self._in_flight: AsyncModelOutput | None = None
        self._sampling_states: dict[int, SamplingState] = {}
        self._prompt_logprobs: dict[int, list[Logprobs]] = {}

    @property
    def has_work(self) -> bool:
        return (
            bool(self._sampling_states or self.offload_coordinator.pending_callback_count or self._output_buffer)
            or self._in_flight is not None
        )

    def expire_cache_entries(self) -> None:
        """Expire blocks and leases, and process completed transfers. An idle engine needs this periodically."""
        self.offload_coordinator.poll_transfers(now := self.clock())
        if self.speculator:
            self.speculator.corpus.expire_responses(now)
        if self._images:
            self._images.expire_embeddings(now)

    def add_request(self, request: Request) -> None:
        """Queue one sequence for each choice of `request`, whose parameters must come from `info.resolve_params`."""
        params = request.params
        assert params.max_tokens is not None
        stop_tokens = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._end_tokens)
        grammar_compiler = self._grammar_compiler if request.grammar else None
        stop_tokens |= grammar_compiler.end_tokens if grammar_compiler else frozenset()
        prompt = array(TOKEN_TYPE, request.prompt)
        keys = build_cache_keys(prompt, request.images) if request.images else prompt
        if request.cache.shared_blocks:
            shared_blocks = self.scheduler.cache_manager.tree.limit_shared_blocks(
                request.namespace, keys, request.cache.shared_blocks, self.lease_manager.lease_table.__contains__
            )
            request = replace(request, cache=replace(request.cache, shared_blocks=shared_blocks))
        self.scheduler.cache_manager.eviction_manager.now = self.clock()
        for choice_index in range(params.n):
            sequence = Sequence(
                request.id + choice_index,
                keys[:],
                params.max_tokens,
                request.namespace,
                stop_tokens,
                cache_control=replace(request.cache, leases=()) if choice_index else request.cache,
                is_first_choice=not choice_index,
                priority=params.priority,
                is_background=request.is_background,
            )
            if request.images:
                assert self._images
                self._images.add_sequence(sequence, request)
            # Prompt logprobs are the same for every choice, so only the first choice computes them.
            if params.prompt_logprobs is not None and not choice_index:
                sequence.num_scored_tokens = 0
                self._prompt_logprobs[sequence.id] = []
            grammar_matcher = (
                grammar_compiler.create_matcher(request.grammar or "", request.namespace) if grammar_compiler else None
            )
            self._sampling_states[sequence.id] = SamplingState(
                prompt, params, choice_index, self.info.vocab_size, grammar_matcher, stop_tokens
            )
            if request.cache.module_prompts:
                self._module_loader.load_modules(request, sequence)
            self.scheduler.add_sequence(sequence)
            if self.speculator:
                self.speculator.add_sequence(sequence, grammar_matcher, array(TOKEN_TYPE, request.prediction))

    def cancel_sequence(self, sequence_id: int) -> None:
        """Cancel a sequence and release its blocks. The id of a finished sequence is ignored."""
        self.scheduler.cancel_sequence(sequence_id)
        self.offload_coordinator.process_cache_events()
        self._forget_sequence(sequence_id)
        self._output_buffer.discard_outputs(sequence_id)

    def step(self) -> list[EngineOutput]:
        self._wait_for_pending_saves()
        self.expire_cache_entries()
        if outputs := self._output_buffer.pop_ready_outputs():
            return outputs
        speculator, start_time = self.speculator, time.perf_counter()
        if speculator and self._in_flight and speculator.expects_drafts(self._in_flight.step):
            # Drafts continue from the last token, which is still on the device.
            in_flight, self._in_flight = self._in_flight, None
            return self._output_buffer.filter_outputs(self._commit_step(in_flight, start_time))
        if self._images and (failed_sequences := self._images.update_sequences()):
            for sequence in failed_sequences:
                self.cancel_sequence(sequence.id)
            return [EngineOutput(sequence.id, None, "image_error", sequence.report) for sequence in failed_sequences]
        step = self.scheduler.schedule()
        self.offload_coordinator.process_cache_events()
        if speculator and step and not self._in_flight:
            speculator.add_drafts(step)
        async_output = self._launch_step(step) if step else None
        if async_output is None and self._in_flight is None:
            if self._images and step is None:
                self._images.wait_for_job(_TRANSFER_POLL_SECONDS)
            self.offload_coordinator.poll_transfers(
                self.clock(), _TRANSFER_POLL_SECONDS if self.offload_coordinator.pending_callback_count else 0
            )
        if self._overlap and not (step and step.draft_row_count):
            async_output, self._in_flight = self._in_flight, async_output
        return self._output_buffer.filter_outputs(self._commit_step(async_output, start_time)) if async_output else []

    def get_lease_usage(self, tenant: str, pending_blocks: int, pending_leases: int) -> tuple[int, int]:
        """Return the leased bytes of `tenant`, and an upper bound for `pending_blocks` in `pending_leases` leases."""
        layout = self.offload_manager.layout
        bytes_per_lease = (
            layout.get_record_bytes(0) - layout.block_bytes + layout.num_resume_blocks * layout.hybrid_block_bytes
        )
        pending_bytes = pending_blocks * layout.block_bytes + pending_leases * bytes_per_lease
        return self.lease_manager.lease_table.leased_bytes[tenant], pending_bytes

    def release_leases(
        self, scope: Scope, lease_id: str | None = None, group: str | None = None, holder: str | None = None
    ) -> Future[int]:
        return self.offload_coordinator.release_leases(scope, lease_id, group, holder)

    def flush_cache(self, scope: Scope) -> Future[dict[str, int]]:
        return self.offload_coordinator.flush_cache(scope)

    def retain_for_tool_call(self, sequence_id: int) -> None:
        """Delay the eviction of a sequence that ended in a tool call."""
        self.offload_coordinator.retain_for_tool_call(sequence_id)

    def load_tokenizer(self, tokenizer_json: str, end_tokens: frozenset[int] = frozenset()) -> None:
        """Also stop at `end_tokens`, and create the grammar compiler from `tokenizer_json`."""
        self._end_tokens = frozenset(
            token for token in self._end_tokens | end_tokens if 0 <= token < self.info.vocab_size
        )
        try:
            self._grammar_compiler = GrammarCompiler(tokenizer_json, self._end_tokens)
        except ValueError as error:
            logger.warning("Grammars cannot use this tokenizer, so requests that need one are rejected: %s", error)

    def compile_grammar(self, grammar: str, namespace: Namespace) -> Future[str] | str:
        """Compile `grammar` on a worker thread. The result is the compiler's error message, or empty on success."""
        if self._grammar_compiler is None:
            return "this checkpoint has no tokenizer that grammars can use"
        compilation = self._grammar_compiler.compile_async(grammar, namespace)
        return self.offload_coordinator.resolve_when_done([compilation], compilation.result)

    def _forget_sequence(self, sequence_id: int) -> None:
        self._sampling_states.pop(sequence_id, None)
        self._prompt_logprobs.pop(sequence_id, None)
        self._module_loader.remove_sequence(sequence_id)
        if self.speculator:
            self.speculator.finish_sequence(sequence_id)
        if self._images:
            self._images.remove_sequence(sequence_id)

    def _wait_for_pending_saves(self) -> None:
        scheduler = self.scheduler
        if scheduler.waiting and not scheduler.running and self.offload_coordinator.is_saving:
            required_blocks = sum(
                len(s.tokens) // BLOCK_SIZE + 1 - s.num_cached_blocks for s in scheduler.waiting.values()
            )
            if required_blocks > len(scheduler.cache_manager.pool.free_blocks):
                self.offload_manager.drain_queues(_SAVE_TIMEOUT_SECONDS)

    def _launch_step(self, step: SchedulerOutput) -> AsyncModelOutput | None:
        for source, target in step.block_copies:
            self.runner.cache.copy_block(source, target)
        for source, target in step.hybrid_block_copies:
            self.runner.cache.copy_block(source, target, hybrid=True)
        if step.reuse_work:
            self._run_reuse_work(step.reuse_work)
        for sequence_id in step.restore_sequence_ids:
            self.offload_coordinator.start_restore(self.scheduler.running[sequence_id], self.runner.record_event())
        sampling_states = [self._sampling_states[chunk.sequence_id] for chunk in step.chunks]
        return self.runner.execute_model(step, sampling_states) if sampling_states else None

    def _run_reuse_work(self, work: ReuseWork) -> None:
        assert isinstance(self.scheduler, ReuseScheduler)
        for block_table, runs in work.copies:
            self.runner.reuse_runner.copy_runs(block_table, runs)
        if probe := work.probe:
            self.scheduler.finish_probe(probe.chunk.sequence_id, self.runner.reuse_runner.select_tokens(probe))

    def _commit_step(self, async_output: AsyncModelOutput, start_time: float) -> list[EngineOutput]:
        step, result = async_output.step, async_output.get_output()
        if self.speculator:
            # With overlap, a plain step is comparable only if the host's work on it was hidden.
            is_overlapped = step.chunks[0].input_sample_index != NO_SAMPLE
            is_representative = bool(step.draft_row_count) or is_overlapped == self._overlap
            self.speculator.record_step(step, time.perf_counter(), is_representative=is_representative)
        token_count = 0 if step.is_decode else sum(chunk.num_tokens for chunk in step.chunks)
        if token_count >= BLOCK_SIZE + len(step.chunks):
            self.offload_coordinator.prefill_throughput.record_sample(token_count, time.perf_counter() - start_time)
        if result.prompt_logprobs:
            rows = iter(result.prompt_logprobs)
            for chunk in step.chunks:
                scored_rows = [next(rows) for _ in chunk.scored_positions]
                if chunk.sequence_id in self._prompt_logprobs:
                    top_count = self._sampling_states[chunk.sequence_id].params.prompt_logprobs or 0
                    self._prompt_logprobs[chunk.sequence_id] += [row.trim_top(top_count) for row in scored_rows]
        outputs = []
        self.scheduler.cache_manager.eviction_manager.now = self.clock()
        outcomes = self.scheduler.commit_step(step, result.tokens)
        if self.scheduler.state_replays:
            self.runner.replay_states(self.scheduler.state_replays)
            self.scheduler.state_replays = []
        self.offload_coordinator.process_cache_events()
        for outcome in outcomes:
            sequence, token, finish_reason = outcome.sequence, outcome.token, outcome.finish_reason
            if sequence.id <= FIRST_INTERNAL_ID:
                self._forget_sequence(sequence.id)
                continue
            state, logprobs = self._sampling_states[sequence.id], None
            if token is not None:
                state.output_tokens.append(token)
                if outcome.sample_index in result.logprobs:
                    logprobs = result.logprobs[outcome.sample_index].trim_top(state.params.logprobs or 0)
            prompt_logprobs = self._prompt_logprobs.pop(sequence.id, None)
            if finish_reason == "error" and state.matcher and state.matcher.has_failed:
                finish_reason = "grammar_limit"
            report = sequence.report if len(sequence.tokens) <= sequence.prompt_length + 1 else None
            outputs.append(
                EngineOutput(
                    sequence.id,
                    token,
                    finish_reason,
                    report,
                    logprobs,
                    prompt_logprobs,
                    outcome.is_accepted_draft,
                    outcome.rejected_draft_count,
                )
            )
            if finish_reason:
                self._forget_sequence(sequence.id)
        return outputs
