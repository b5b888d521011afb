"""The host and disk tiers: a restored prefix gives the result of a cold run, and any fault causes only a miss."""

import errno
import json
import random
import shutil
import sqlite3
import stat
import threading
import time

import pytest

from testing.random_models import make_greedy_params, make_random_prompt, save_tiny_model
from tests.engine_helpers import (
    assert_engine_idle,
    assert_matches_oracle,
    assert_results_match,
    make_poisoned_engine,
    make_tiny_engine,
)
from tests.worker.test_kv_quantization import rewrite_checkpoint
from trunkline.offload.disk_backend import DiskBackend
from trunkline.offload.manager import ThroughputEstimator
from trunkline.offload.tier import OffloadTier
from trunkline.protocol.cache_control import Namespace, TenantQuota
from trunkline.protocol.request import Request
from trunkline.worker.memory_plan import get_min_pool_bytes

PROMPT = make_random_prompt(330)
BLOCK_BYTES = 32 * 1024


@pytest.fixture(autouse=True)
def disable_throughput_estimates(monkeypatch):
    """Restore at any speed, since a tiny model computes a block about as fast as a tier reads it."""
    monkeypatch.setattr(ThroughputEstimator, "record_sample", lambda *_: None)


def generate_and_drain(engine, prompt=PROMPT, **options):
    [result] = engine.generate(prompt, make_greedy_params(6), **options)
    engine.core.offload_manager.drain_queues()
    return result


def make_small_engine(model_directory, block_count, kv_type="auto", **options):
    size = get_min_pool_bytes(
        block_count * 32, make_tiny_engine(model_directory, kv_cache_type=kv_type).core.runner.cache.layout
    )
    return make_poisoned_engine(model_directory, kv_cache_size=size, kv_cache_type=kv_type, **options)


def list_block_files(directory):
    return sorted(directory.rglob("*.kv"))


def make_tier_options(tier, tmp_path):
    return {"host_cache_size": "16MiB"} if tier == "host" else {"cache_dir": tmp_path}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kv_type", ["auto", "q8", "q4"])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_conversations_that_exceed_the_pool_restore_only_their_own_kv(tiny_model, tmp_path, tier, kv_type, overlap):
    engine = make_small_engine(tiny_model[0], 40, kv_type, overlap=overlap, **make_tier_options(tier, tmp_path))
    reference, system = make_tiny_engine(tiny_model[0], kv_cache_type=kv_type), make_random_prompt(70, seed=99)
    conversations, tiers = [system + make_random_prompt(60, seed) for seed in range(30)], []
    for turn in range(5):
        results = engine.generate(conversations, make_greedy_params(8))
        cold = [
            reference.generate(conversation, make_greedy_params(8), cache_salt=f"{turn} {n}")[0]
            for n, conversation in enumerate(conversations)
        ]
        assert_results_match(results, cold, kv_type)
        engine.core.offload_manager.drain_queues()
        tiers += [result.cache.tier for result in results if result.cached_tokens > 96]
        conversations = [
            conversation + result.token_ids + make_random_prompt(9, turn)
            for conversation, result in zip(conversations, results, strict=True)
        ]
    assert tiers.count(tier) > 40
    assert_engine_idle(engine)


@pytest.mark.parametrize("kernels", ["cpu", "triton"])
@pytest.mark.parametrize("length", [1, 31, 32, 33, 64, 65])
def test_restart_preserves_every_reusable_full_block(tiny_model, tmp_path, length, kernels):
    options = {"cache_dir": tmp_path, "kernels": kernels, "max_num_batched_tokens": 65, "max_num_seqs": 1}
    generate_and_drain(
        make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
        if kernels == "cpu"
        else make_tiny_engine(tiny_model[0], **options),
        PROMPT[:length],
    )
    warm = generate_and_drain(make_poisoned_engine(tiny_model[0], **options), PROMPT[:length])
    assert (warm.cached_tokens, warm.cache.tier) == ((length - 1) // 32 * 32, "disk" if length > 32 else None)
    assert_matches_oracle(tiny_model[1], warm)


@pytest.mark.parametrize("change", ["weights", "rope", "format", "precision", "kernels"])
def test_blocks_with_another_fingerprint_are_never_used(tmp_path, change):
    model_directory, options = tmp_path / "model", {"cache_dir": tmp_path / "cache"}
    save_tiny_model(model_directory)
    generate_and_drain(make_tiny_engine(model_directory, **options))
    assert generate_and_drain(make_tiny_engine(model_directory, **options)).cached_tokens == 320
    if change == "weights":
        rewrite_checkpoint(
            model_directory, model_directory, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].neg_()
        )
    elif change == "rope":
        config = json.loads((model_directory / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] /= 10
        (model_directory / "config.json").write_text(json.dumps(config))
    changed_options = {
        "format": {"kv_cache_type": "q8"},
        "precision": {"dtype": "float16"},
        "kernels": {"kernels": "reference"},
    }.get(change, {})
    result = generate_and_drain(make_tiny_engine(model_directory, **options, **changed_options))
    assert (result.cached_tokens, result.cache.loss) == (0, "model_changed")
    assert result.choices == generate_and_drain(make_tiny_engine(model_directory, **changed_options)).choices


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


BLOCK_CORRUPTIONS = {
    "deleted": lambda paths: paths[3].unlink(),
    "truncated": lambda paths: paths[3].write_bytes(paths[3].read_bytes()[:-1]),
    "emptied": lambda paths: paths[3].write_bytes(b""),
    "flipped": lambda paths: flip_bit(paths[3]),
    "swapped": lambda paths: shutil.copy(paths[2], paths[3]),
}


@pytest.mark.parametrize("corruption", BLOCK_CORRUPTIONS)
def test_corrupted_block_file_is_a_counted_miss_and_is_replaced(tiny_model, tmp_path, corruption):
    generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path))
    BLOCK_CORRUPTIONS[corruption](list_block_files(tmp_path))
    engine = make_poisoned_engine(tiny_model[0], cache_dir=tmp_path)
    result = generate_and_drain(engine)
    assert (result.cache.loss, result.cached_tokens + result.cache.lost_tokens) == ("damaged", 320)
    assert engine.cache_stats()["tiers"]["disk"]["damaged"] == 1
    assert_matches_oracle(tiny_model[1], result)
    assert generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)).cached_tokens == 320


@pytest.mark.parametrize("seed", range(12))
def test_random_index_corruption_does_not_change_the_result(tiny_model, tmp_path, seed):
    rng, engine = random.Random(seed), make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    generate_and_drain(engine)
    [index] = tmp_path.rglob("index.sqlite")
    data = bytearray(index.read_bytes())
    nonzero_offsets = [offset for offset, byte in enumerate(data) if byte]
    for offset in rng.sample(nonzero_offsets, 1 << seed % 8):
        data[offset] ^= 1 << rng.randrange(8)
    index.write_bytes(data[: rng.randrange(len(data))] if seed > 8 else data)
    engine.core.reset()
    for current_engine in (engine, make_poisoned_engine(tiny_model[0], cache_dir=tmp_path)):
        assert_matches_oracle(tiny_model[1], generate_and_drain(current_engine))
    assert_matches_oracle(tiny_model[1], generate_and_drain(make_poisoned_engine(tiny_model[0], cache_dir=tmp_path)))


def test_cache_directory_deleted_at_runtime_is_recreated(tiny_model, tmp_path):
    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    generate_and_drain(engine)
    assert generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path / "cache")).cached_tokens == 320
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_failed_disk_writes_are_counted_and_leave_no_partial_files(tiny_model, tmp_path, monkeypatch, code):
    def fail_after_partial_write(self, key, data, write_block=DiskBackend.write_block):
        write_block(self, key, data[:100])
        raise OSError(code, "no")

    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(DiskBackend, "write_block", fail_after_partial_write)
        assert_matches_oracle(tiny_model[1], generate_and_drain(engine))
    disk = engine.cache_stats()["tiers"]["disk"]
    assert disk["failing"] and disk["errors"] and not disk["used_bytes"] and not list_block_files(tmp_path)
    assert generate_and_drain(engine).cached_tokens == 329 and len(list_block_files(tmp_path)) == 10
    assert not engine.cache_stats()["tiers"]["disk"]["failing"]


def test_cache_directory_that_cannot_be_created_does_not_stop_the_engine(tiny_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path / "file" / "cache")
    assert_matches_oracle(tiny_model[1], generate_and_drain(engine))
    assert engine.cache_stats()["tiers"]["disk"]["errors"] and caplog.text.count("disk cache is failing") == 1


def test_orphan_block_files_are_deleted_at_startup(tiny_model, tmp_path):
    generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path))
    expected_files = list_block_files(tmp_path)
    (expected_files[0].parent / "half-written.kv").write_bytes(b"x")
    assert (
        generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)).cached_tokens == 320
        and list_block_files(tmp_path) == expected_files
    )


def test_two_engines_share_one_directory_within_its_capacity(tiny_model, tmp_path):
    capacity_bytes = 40 * BLOCK_BYTES
    engines = [make_tiny_engine(tiny_model[0], cache_dir=tmp_path, disk_cache_size=capacity_bytes) for _ in range(2)]
    prompts, results = [make_random_prompt(200, seed) for seed in range(12)], []
    threads = [
        threading.Thread(target=lambda e=e: results.extend(generate_and_drain(e, p) for p in prompts)) for e in engines
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 24
    for result in results:
        assert_matches_oracle(tiny_model[1], result)
    assert (
        capacity_bytes / 2
        < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        <= capacity_bytes
    )
    assert [generate_and_drain(engine).cache.tier for engine in engines][1] == "disk"
    assert not any(engine.cache_stats()["tiers"]["disk"]["errors"] for engine in engines)
    make_tiny_engine(tiny_model[0], cache_dir=tmp_path, disk_cache_size=capacity_bytes // 4)
    assert len(list_block_files(tmp_path)) < 10


def test_tier_slower_than_recomputation_is_skipped(tiny_model, tmp_path):
    generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path))
    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    engine.core.offload_coordinator.prefill_throughput = ThroughputEstimator(1, 1e-9)
    result = generate_and_drain(engine)
    assert (result.cached_tokens, result.cache.loss, result.cache.lost_tokens) == (0, "recomputed", 320)


def test_stalled_tier_delays_only_the_request_that_reads_it(tiny_model, monkeypatch):
    engine, unblocked = make_small_engine(tiny_model[0], 24, host_cache_size="4MiB"), threading.Event()
    for prompt in (PROMPT, make_random_prompt(760, seed=1)):
        generate_and_drain(engine, prompt)
    monkeypatch.setattr(
        OffloadTier,
        "load_prefix",
        lambda *args, load_prefix=OffloadTier.load_prefix: unblocked.wait() and load_prefix(*args),
    )
    core, outputs = engine.core, []
    for index, prompt in enumerate((PROMPT, make_random_prompt(9, seed=2))):
        core.add_request(
            Request(-1 - index, prompt, core.info.resolve_params(prompt, make_greedy_params(20), "prompt"))
        )
    while len(outputs) < 20:
        outputs += core.step()
    assert {output.sequence_id for output in outputs} == {-2}
    unblocked.set()
    while core.has_work:
        outputs += core.step()
    assert outputs[20].cache_report.tier == "host"


def cancel_all_sequences(core):
    for sequence_id in [*core.scheduler.running, *core.scheduler.waiting]:
        core.cancel_sequence(sequence_id)


@pytest.mark.parametrize("kv_type", ["auto", "q4"])
def test_a_thousand_requests_cancelled_at_random_leak_nothing(tiny_model, tmp_path, kv_type):
    engine = make_small_engine(
        tiny_model[0], 16, kv_type, cache_dir=tmp_path, host_cache_size="1MiB", max_num_batched_tokens=48, overlap=True
    )
    core, rng, states = engine.core, random.Random(0), set()
    prompts = [make_random_prompt(rng.randint(40, 150), seed) for seed in range(25)]

    def add_request(index, prompt, tokens):
        core.add_request(Request(index, prompt, core.info.resolve_params(prompt, make_greedy_params(tokens), "prompt")))

    for index in range(-1000, 0):
        if index % 250 == 0:
            # Progress depends on the timing of the tiers' threads, so random traffic alone may cause no preemption.
            cancel_all_sequences(core)
            preemptions = core.scheduler.preemption_count
            for competitor_id in (index - 1000, index - 2000):
                add_request(competitor_id, make_random_prompt(150, seed=-competitor_id), 200)
            while core.has_work and core.scheduler.preemption_count == preemptions:
                core.step()
            assert core.scheduler.preemption_count > preemptions
        add_request(index, rng.choice(prompts), rng.choice([2, 200]))
        for _ in range(rng.choice([0, 1, 1, 2, 12])):
            core.step()
        active_sequences = [*core.scheduler.running.values(), *core.scheduler.waiting.values()]
        for target in rng.sample(
            active_sequences, max(len(active_sequences) - 5, bool(active_sequences) * rng.randrange(2))
        ):
            states.add(
                "restoring"
                if target.is_restoring
                else "queued"
                if not target.block_table
                else target.num_computed_tokens < target.prompt_length
            )
            core.cancel_sequence(target.id)
        core.scheduler.check_invariants()
    assert len(states) == 4
    cancel_all_sequences(core)
    results = engine.generate(
        [*prompts, make_random_prompt(core.info.max_model_len - 6, seed=77)], make_greedy_params(6)
    )
    assert sum(bool(result.cached_tokens) for result in results) > 20
    assert_results_match(
        results,
        make_tiny_engine(tiny_model[0], kv_cache_type=kv_type).generate(
            [r.prompt_token_ids for r in results], make_greedy_params(6)
        ),
        kv_type,
    )
    assert_engine_idle(engine)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_max_age_applies_to_every_tier(tiny_model, tmp_path, tier):
    engine = make_tiny_engine(tiny_model[0], cache_max_age="1h", **make_tier_options(tier, tmp_path))
    for minutes, expected_cached_tokens in ((0, 0), (50, 329), (100, 329), (161, 0)):
        engine.core.clock = lambda minutes=minutes: time.time() + 60 * minutes
        engine.core.expire_cache_entries()
        engine.core.offload_manager.drain_queues()
        stats = engine.cache_stats()
        assert (
            bool(stats["tiers"][tier]["used_bytes"]) == bool(stats["blocks"]["cached"]) == bool(expected_cached_tokens)
        )
        assert len(list_block_files(tmp_path)) == 10 * (tier == "disk" and expected_cached_tokens > 0)
        result = generate_and_drain(engine)
        assert result.cached_tokens == expected_cached_tokens
    assert result.cache.loss == "expired"


def test_max_age_set_at_restart_applies_to_stored_blocks(tiny_model, tmp_path):
    generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path))
    make_tiny_engine(tiny_model[0], cache_dir=tmp_path, cache_max_age="0.001s")
    assert not list_block_files(tmp_path)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_reserved_share_applies_to_offload_tiers(tiny_model, tmp_path, tier):
    sizes = (
        {"host_cache_size": 40 * BLOCK_BYTES}
        if tier == "host"
        else {"cache_dir": tmp_path, "disk_cache_size": 50 * BLOCK_BYTES}
    )
    engine = make_tiny_engine(tiny_model[0], tenants={"": TenantQuota(reserved_share=0.3)}, **sizes)
    core = engine.core
    generate_and_drain(engine)
    for seed in range(1, 20):
        prompt = make_random_prompt(300, seed)
        core.add_request(
            Request(
                -seed, prompt, core.info.resolve_params(prompt, make_greedy_params(1), "prompt"), Namespace("flood")
            )
        )
        while core.has_work:
            core.step()
    core.reset()
    assert engine.cache_stats()["tiers"][tier]["evictions"]["evicted"] > 100
    assert (generate_and_drain(engine).cache.tier, generate_and_drain(engine).cached_tokens) == (tier, 329)


def test_cache_directory_stores_its_format_version_and_no_salt(tiny_model, tmp_path):
    generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path), cache_salt="a private salt")
    index = tmp_path / "kv-v1" / "index.sqlite"
    assert sqlite3.connect(index).execute("PRAGMA user_version").fetchone() == (1,)
    assert b"private" not in index.read_bytes()
