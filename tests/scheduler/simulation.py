"""Runs the real scheduler and attention metadata builder against a simulated model that computes hashes.

A token's key is the hash of the prefix that ends with it. Through the attention metadata, each row must attend to
exactly the keys of its prefix, so a wrong block, slot, copy or count fails in the step where it occurs.
"""

from array import array
from collections import deque

from trunkline.kernels.attention_profile import AttentionProfile
from trunkline.protocol.cache_control import Namespace
from trunkline.scheduler.cache.eviction_manager import EvictionManager
from trunkline.scheduler.cache.kv_cache_manager import KVCacheManager
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import NO_SAMPLE, Sequence
from trunkline.worker.attention.metadata_builder import AttentionMetadataBuilder
from trunkline.worker.attention.partitioner import SplitKVPartitioner

EAGER_PROFILE = AttentionProfile(
    tile_sizes=(2, 6), task_counts=(12, 12), min_split_keys=4, vectors_per_read=4, item_cost=0, min_saving=0
)
VOCAB_SIZE = 3


def compute_prefix_keys(namespace, tokens):
    keys, key = [], int(namespace.tenant)
    for token in tokens:
        keys.append(key := hash((key, token)))
    return keys


def compute_expected_output(namespace, prompt, token_count, stop_tokens=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + token_count and (len(tokens) == len(prompt) or tokens[-1] not in stop_tokens):
        tokens.append(compute_prefix_keys(namespace, tokens)[-1] % VOCAB_SIZE)
    return tokens[len(prompt) :]


class Simulation:
    def __init__(
        self,
        total_blocks,
        block_size=4,
        token_budget=16,
        max_running=8,
        num_unquantized_slots=0,
        overlap=False,
        has_offload_tier=False,
        hybrid_manager=None,
        window=None,
        draft_rng=None,
        **eviction_options,
    ):
        self.cache_manager = KVCacheManager(
            total_blocks,
            block_size,
            num_unquantized_slots,
            EvictionManager(total_blocks, **eviction_options),
            hybrid_manager=hybrid_manager,
        )
        self.scheduler = Scheduler(self.cache_manager, token_budget, max_running, lambda block_hash: has_offload_tier)
        self.restoring = []
        self.max_entries = 3 * token_budget + 4 * max_running
        partitioner = SplitKVPartitioner(EAGER_PROFILE, block_size, 1, 1, self.max_entries)
        self.metadata_builders = {
            window_size: AttentionMetadataBuilder(
                partitioner, has_unquantized_pool=bool(num_unquantized_slots), share_prefixes=True, window=window_size
            )
            for window_size in {None, window}
        }
        self.window, self.states, self.windows = window, {}, {}
        self.block_size, self.token_budget, self.overlap = block_size, token_budget, overlap
        self.pools = {False: [None] * (total_blocks * block_size), True: [None] * (num_unquantized_slots * block_size)}
        self.in_flight = deque()
        self.last_samples = []
        self.sequences, self.finished, self.poisoned = [], {}, set()
        self.draft_rng = draft_rng
        self.kept_keys, self.replay_count = [], 0
        self.step_count = self.shared_item_count = 0

    def add_sequence(self, prompt, max_new_tokens=1, namespace=0, subtenant="", **fields):
        sequence = Sequence(
            len(self.sequences), array("i", prompt), max_new_tokens, Namespace(str(namespace), subtenant), **fields
        )
        self.sequences.append(sequence)
        self.scheduler.add_sequence(sequence)
        return sequence

    @property
    def is_busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight or self.restoring)

    def step(self):
        self.step_count += 1
        if has_drafts := bool(self.draft_rng and self.draft_rng.random() < 0.7):
            self._commit_steps(0)
        step = self.scheduler.schedule()
        if has_drafts and step and step.is_decode:
            self.scheduler.add_drafts(step, dict(enumerate(map(self._make_draft, step.chunks))))
        self.scheduler.check_invariants()
        if self.restoring and self.step_count % 3 == 0:
            self._restore_blocks(self.restoring.pop(0))
        if step:
            for source, target in step.block_copies:
                self.pools[False][self._get_block_slice(target)] = self.pools[False][self._get_block_slice(source)]
            for source, target in step.hybrid_block_copies:
                self.states[target] = self.states[source]
            self.restoring += [self.sequences[sequence_id] for sequence_id in step.restore_sequence_ids]
        if has_chunks := bool(step and step.chunks):
            self.in_flight.append((step, self._run_step(step)))
        self._commit_steps(self.overlap and has_chunks and not step.draft_row_count)
        return step

    def run_until_idle(self, max_steps=20_000):
        while self.is_busy:
            self.step()
            assert self.step_count < max_steps, "no progress"
        assert self.cache_manager.pool.active_count == 0 and not (
            self.cache_manager.hybrid_manager and self.cache_manager.hybrid_manager.pool.active_count
        )

    def _commit_steps(self, remaining_count):
        while len(self.in_flight) > remaining_count:
            for outcome in self.scheduler.commit_step(*self.in_flight.popleft()):
                if outcome.finish_reason:
                    self.finished[outcome.sequence.id] = outcome.finish_reason
            while self.scheduler.state_replays:
                first_row, row_count, slot, start = self.scheduler.state_replays.pop()
                keys = self.kept_keys[first_row + row_count - 1]
                assert len(keys) == start + row_count and self.states[slot] == keys[start - 1]
                self.states[slot] = keys[-1]
                self.replay_count += 1
            self.scheduler.check_invariants()

    def _make_draft(self, chunk):
        """Return the true continuation, in which one token may be wrong."""
        sequence, rng = self.sequences[chunk.sequence_id], self.draft_rng
        draft = compute_expected_output(sequence.namespace, sequence.tokens, rng.randint(0, 2 * self.block_size + 1))
        if draft and rng.random() < 0.6:
            index = rng.choice([0, rng.randrange(len(draft))])
            draft[index] = (draft[index] + 1) % VOCAB_SIZE
        return draft

    def _get_block_slice(self, block):
        return slice(block * self.block_size, (block + 1) * self.block_size)

    def _restore_blocks(self, sequence):
        """Simulate an offload tier that holds some of the requested blocks."""
        keys, first_index = compute_prefix_keys(sequence.namespace, sequence.tokens), sequence.num_cached_blocks
        found_count = self.step_count % (1 + len(list(self.cache_manager.iter_uncached_hashes(sequence))))
        for index in range(first_index, first_index + found_count):
            self.pools[False][self._get_block_slice(sequence.block_table[index])] = keys[self._get_block_slice(index)]
            if self.cache_manager.num_unquantized_slots and not index:
                self.pools[True][self._get_block_slice(self.cache_manager.get_first_block_slot(sequence))] = keys[
                    : self.block_size
                ]
        if hybrid_manager := self.cache_manager.hybrid_manager:
            checkpoint_indices = range(first_index, first_index + found_count)[-hybrid_manager.checkpoint_span :]
            for target, index in zip(
                hybrid_manager.get_restore_targets(sequence)[: len(checkpoint_indices)], checkpoint_indices, strict=True
            ):
                self.states[target] = keys[self._get_block_slice(index)][-1]
                self.windows.update(enumerate(keys[self._get_block_slice(index)], target * self.block_size))
        self.scheduler.finish_restore(sequence, found_count)

    def _run_step(self, step):
        assert sum(chunk.num_tokens for chunk in step.chunks) <= self.token_budget
        expected_keys, owners, samples = [], [], []
        for chunk in step.chunks:
            sequence = self.sequences[chunk.sequence_id]
            pending = [] if chunk.input_sample_index == NO_SAMPLE else [self.last_samples[chunk.input_sample_index]]
            inputs = pending or chunk.tokens[: chunk.num_tokens]
            keys = compute_prefix_keys(sequence.namespace, [*sequence.tokens[: chunk.start], *inputs])
            assert len(keys) == chunk.start + chunk.num_tokens
            expected_keys += [keys[: position + 1] for position in range(chunk.start, len(keys))]
            owners += [sequence.id] * chunk.num_tokens
            sampled_keys = keys[chunk.start if step.draft_row_count else -1 :]
            samples += [-1 if sequence.id in self.poisoned else key % VOCAB_SIZE for key in sampled_keys]
            if chunk.state_slot is not None:
                assert (
                    not chunk.start
                    or sequence.id in self.poisoned
                    or self.states[chunk.state_slot] == keys[chunk.start - 1]
                )
                self.states[chunk.state_slot] = self.states[chunk.checkpoint_block] = (
                    "NaN" if sequence.id in self.poisoned else keys[-1]
                )
        for window, builder in self.metadata_builders.items():
            self._check_attention(builder.build_metadata(step.chunks), window, expected_keys, owners)
        self.last_samples, self.kept_keys = samples, expected_keys
        return samples

    def _check_attention(self, metadata, window, expected_keys, owners):
        block_size, pools = self.block_size, self.pools | ({False: self.windows} if window else {})
        assert metadata.positions.tolist() == [len(keys) - 1 for keys in expected_keys]
        for is_unquantized, slots in ((False, metadata.slots), (True, metadata.unquantized_slots)):
            for slot, keys, owner in zip(slots, expected_keys, owners, strict=not is_unquantized):
                pools[is_unquantized][slot] = "NaN" if owner in self.poisoned else keys[-1]
        for attended, keys, owner in zip(
            self._iter_attended_keys(metadata, pools, owners), expected_keys, owners, strict=True
        ):
            current_block = (len(keys) - 1) // block_size
            unquantized_blocks = (0, current_block) if self.cache_manager.num_unquantized_slots else ()
            positions = [
                None if position // block_size in unquantized_blocks else position for position in range(len(keys))
            ]
            assert owner in self.poisoned or sorted(attended) == sorted(
                [*zip(keys, positions, strict=True)][-(window or 0) :]
            )

    def _iter_attended_keys(self, metadata, pools, owners):
        assert len(metadata.entry_rows) <= self.max_entries
        by_entry = {}
        for group_index, (first_item, item_count) in enumerate(metadata.launch_groups.tolist()):
            is_unquantized = group_index == len(EAGER_PROFILE.tile_sizes)
            for offset, max_key_count, first_entry, entry_count, first_block in metadata.items[
                first_item : first_item + item_count
            ].tolist():
                assert 0 < entry_count <= EAGER_PROFILE.tile_sizes[0 if is_unquantized else group_index]
                slots = [
                    metadata.block_table[offset + key // self.block_size] * self.block_size + key % self.block_size
                    for key in range(max_key_count)
                ]
                members = range(first_entry, first_entry + entry_count)
                assert max_key_count == max(metadata.entry_key_counts[members])
                assert min(slots, default=0) >= 0
                self.shared_item_count += len({owners[metadata.entry_rows[entry]] for entry in members}) > 1
                for entry in members:
                    by_entry[entry] = [
                        (pools[is_unquantized][slot], None if is_unquantized else first_block * self.block_size + index)
                        for index, slot in enumerate(slots[: metadata.entry_key_counts[entry]])
                        if metadata.entry_key_starts is None or index >= metadata.entry_key_starts[entry]
                    ]
        for row in range(len(owners)):
            entries = metadata.row_entries[metadata.row_starts[row] : metadata.row_starts[row + 1]]
            assert (metadata.entry_rows[entries] == row).all()
            yield [key for entry in entries for key in by_entry.pop(entry)]
        assert not by_entry
