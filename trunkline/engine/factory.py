"""Builds an engine from its options. Options are validated before the weights load wherever possible."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from trunkline.config.engine_options import EngineOptions
from trunkline.config.units import format_size
from trunkline.engine.core import EngineCore
from trunkline.engine.tensor_parallel import Followers, TensorParallelCore, list_rank_options
from trunkline.engine.vision.encoder import ImageEncoder
from trunkline.engine.vision.setup import add_vision_to_config, load_image_encoder
from trunkline.errors import StartupError
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.kernels.ops import Ops, format_dtype
from trunkline.models.arithmetic_cost import compute_balanced_context_length
from trunkline.models.config import ModelConfig
from trunkline.models.config_parser import parse_config
from trunkline.models.decoder import Decoder
from trunkline.models.end_tokens import resolve_end_tokens
from trunkline.models.generation_config import read_generation_config
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.source_selection import apply_source_formats, open_tensor_source
from trunkline.models.loader.weight_loader import load_weights
from trunkline.models.mtp_decoder import MtpDecoder
from trunkline.models.sharding import shard_config
from trunkline.offload.block_copier import GroupCache, OffloadedCache
from trunkline.offload.lease_manager import LeaseManager
from trunkline.offload.manager import OffloadManager
from trunkline.protocol.request import EngineInfo
from trunkline.protocol.stats import RankStats
from trunkline.scheduler.cache.eviction_manager import EvictionManager
from trunkline.scheduler.cache.hybrid_cache_manager import RecurrentStateManager, SlidingWindowManager
from trunkline.scheduler.cache.kv_cache_manager import KVCacheManager
from trunkline.scheduler.reuse.cache_manager import IndexedCacheManager
from trunkline.scheduler.reuse.scheduler import ReuseScheduler
from trunkline.scheduler.scheduler import Scheduler
from trunkline.system.resource_limits import get_available_memory, get_gpu_host_memory_budget
from trunkline.worker.backend_selection import disable_launch_overlap, prepare_kernels, select_ops
from trunkline.worker.device_transfer import IndexBuffer, collect_index_buffers
from trunkline.worker.fingerprint import compute_block_fingerprint, compute_hash, start_model_fingerprint
from trunkline.worker.input_buffers import InputBuffers
from trunkline.worker.kv_quantization.format_selection import CHECK_TOKENS, KVFormat, select_kv_format
from trunkline.worker.layout_selection import select_kv_layout
from trunkline.worker.memory_plan import (
    BatchLimits,
    MemoryPlan,
    count_rank_weight_bytes,
    count_reserved_blocks,
    get_min_hybrid_blocks,
    list_rank_specs,
    plan_memory,
    select_host_cache_bytes,
)
from trunkline.worker.model_runner import ModelRunner
from trunkline.worker.mtp_setup import add_head_to_config, add_head_to_layout, select_format_with_head
from trunkline.worker.parallel.mirroring import CallSender
from trunkline.worker.parallel.rank_group import RankGroup
from trunkline.worker.parallel.sharded_cache import ShardedKVCache, combine_layouts
from trunkline.worker.weight_self_check import report_weight_quantization

logger = logging.getLogger(__name__)

_RESIDENT_BYTES = 1 << 30


@dataclass(frozen=True)
class Worker:
    """One rank's part of the model, ready to run steps."""

    runner: ModelRunner
    index_buffers: list[IndexBuffer]
    memory_plan: MemoryPlan
    kv_format: KVFormat
    model_fingerprint: str
    host_cache_bytes: int
    ranks: list[RankStats]
    image_encoder: ImageEncoder | None


def _get_available_bytes(options: EngineOptions, device: torch.device) -> int:
    if device.type == "cpu":
        return get_available_memory() // options.tensor_parallel_size
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0] * options.gpu_memory_utilization)


def _select_model_ops(options: EngineOptions, config: ModelConfig) -> Ops:
    ops = select_ops(options, config.checkpoint_dtype)
    if not config.overflows_float16 or torch.float16 not in (ops.precision.activations, ops.precision.linear_inputs):
        return ops
    if options.dtype != "auto":
        raise StartupError(
            f"--dtype float16 is not supported for {options.model} on {ops.device}, because its activations overflow "
            "float16. Use --dtype bfloat16."
        )
    return select_ops(options, "bfloat16")


def _get_group_fingerprint(get_fingerprint: Callable[[], str], group: RankGroup) -> str:
    fingerprint = group.run_on_first_rank(get_fingerprint)
    # A stored block holds each rank's part in turn, so its bytes depend on the number of ranks.
    return fingerprint if group.size == 1 else compute_hash(fingerprint, "tensor_parallel_size", group.size)


def _build_worker(options: EngineOptions, checkpoint: Checkpoint, group: RankGroup) -> Worker:
    """Load and warm up one rank. Every rank of `group` calls this at the same time."""
    config = shard_config(parse_config(checkpoint.config, options.quantization), group.rank, group.size)
    if options.speculative_method == "mtp":
        config = add_head_to_config(config, checkpoint)
    ops = _select_model_ops(options, config)
    device, on_gpu = ops.device, ops.device.type == "cuda"
    if group.size > 1:
        group.connect(device)
    requested_layout = select_kv_layout(
        options, config, device.type, format_dtype(ops.precision.kv), ops.tokens_innermost
    )
    requested_layout = add_head_to_layout(requested_layout, config)
    available_bytes = min(group.gather_objects(_get_available_bytes(options, device)))
    plan_config = partial(
        plan_memory, options, layout=requested_layout, device_type=device.type, available_bytes=available_bytes
    )
    config = add_vision_to_config(config, options, checkpoint, plan_config)
    batch_limits, memory_plan = BatchLimits.from_options(options, device.type, config.vision), plan_config(config)
    devices = ", ".join(group.gather_objects(str(device)))
    logger.info("Running %s on %s in %s.", options.model, devices, format_dtype(ops.precision.weights))

    total_pool_bytes = memory_plan.pool_bytes * group.size
    host_bytes = select_host_cache_bytes(
        options, total_pool_bytes, get_gpu_host_memory_budget() if on_gpu else memory_plan.free_bytes * group.size
    )
    if options.host_cache_size and host_bytes <= total_pool_bytes:
        logger.warning(
            "The host cache (%s) duplicates the KV pool (%s), so it helps little unless it is larger than the pool.",
            format_size(host_bytes),
            format_size(total_pool_bytes),
        )

    files = [] if options.load_format == "dummy" else group.run_on_first_rank(checkpoint.fetch_weight_files)
    source = open_tensor_source(checkpoint, files, config, ops)
    if (stored_config := apply_source_formats(config, source)) is not config:
        config, memory_plan = stored_config, plan_config(stored_config)

    # Before the weights load, the device has free memory for the tensors of the kernel self-test. Ranks take
    # turns, so that the later ones reuse the stored results of the first.
    group.run_in_rank_order(partial(prepare_kernels, ops, options, config, requested_layout))
    group.run_on_first_rank(partial(report_weight_quantization, options, checkpoint, files, ops))
    needs_fingerprint = bool(requested_layout.quantized_bits or options.cache_dir) and not group.rank
    get_model_fingerprint = (
        start_model_fingerprint(checkpoint, files, ops, config.quantization) if needs_fingerprint else str
    )
    get_fingerprint = cache(partial(_get_group_fingerprint, get_model_fingerprint, group))
    weights = load_weights(config, source, ops)
    image_encoder = load_image_encoder(options, checkpoint, files, config, ops) if not group.rank else None
    # Collectives have a timeout, so none may start until every rank has loaded.
    group.wait_for_all_ranks()
    logger.info("Preparing kernels. The first start on a machine compiles them.")
    # A row can be both sampled and scored.
    decoder = (Decoder if config.mtp_layer_index is None else MtpDecoder)(
        config,
        weights,
        ops,
        batch_limits.max_rows + batch_limits.max_sequences,
        max(memory_plan.max_model_len, CHECK_TOKENS),
        group.backend,
    )
    kv_format = select_format_with_head(
        lambda requested: select_kv_format(
            options, checkpoint, get_fingerprint, decoder, requested, memory_plan.max_model_len, group
        ),
        requested_layout,
        config,
    )
    layout = kv_format.layout
    if layout != requested_layout:
        memory_plan = plan_memory(options, config, layout, device.type, available_bytes)
        group.run_in_rank_order(partial(prepare_kernels, ops, options, config, layout))
    logger.info(memory_plan.summary)
    total_blocks, unquantized_blocks, hybrid_blocks = memory_plan.pool_sizes
    kv_cache = ShardedKVCache(layout, total_blocks, unquantized_blocks, device, kv_format.transforms, hybrid_blocks)
    with collect_index_buffers() as index_buffers:
        input_buffers = InputBuffers(
            ops, layout, config, batch_limits, memory_plan.max_model_len, share_prefixes=options.shared_attention
        )
        runner = ModelRunner(decoder, kv_cache, input_buffers, batch_limits)
    supports_graphs = all(group.gather_objects(on_gpu and ops.supports_cuda_graphs))
    use_graphs = supports_graphs if options.graphs is None else options.graphs
    runner.warm_up(graphs=use_graphs)
    if use_graphs and not runner.check_graphs():
        logger.warning("A CUDA graph's logits differ from eager execution's, so graphs and dependent launch are off.")
        disable_launch_overlap(ops)
        runner.warm_up(graphs=False)
    rank_stats = RankStats(
        replica=options.replica,
        rank=group.rank,
        device=str(device),
        pid=os.getpid(),
        weight_bytes=count_rank_weight_bytes(options, config, list_rank_specs(config), device.type)[group.rank],
        kv_bytes=memory_plan.pool_bytes,
    )
    ranks = group.gather_objects(rank_stats)
    return Worker(runner, index_buffers, memory_plan, kv_format, get_fingerprint(), host_bytes, ranks, image_encoder)


def start_engine(
    options: EngineOptions, checkpoint: Checkpoint | None = None, *, load_tokenizer: bool = True
) -> EngineCore:
    """Without `load_tokenizer`, only the configs' end tokens apply until `EngineCore.load_tokenizer` adds the rest."""
    checkpoint = checkpoint or Checkpoint.from_pretrained(options.model, options.revision)
    if options.hf_overrides:
        checkpoint = replace(checkpoint, config_overrides=options.hf_overrides)
    if options.tensor_parallel_size == 1:
        return _build_core(options, checkpoint, None, load_tokenizer=load_tokenizer)
    rank_options = list_rank_options(options, checkpoint)
    followers = Followers(rank_options, checkpoint, _build_worker)
    with followers.stop_on_error(StartupError):
        return _build_core(rank_options[0], checkpoint, followers, load_tokenizer=load_tokenizer)


def _build_core(
    options: EngineOptions, checkpoint: Checkpoint, followers: Followers | None, *, load_tokenizer: bool
) -> EngineCore:
    generation_config = read_generation_config(checkpoint)
    end_tokens = resolve_end_tokens(checkpoint) if load_tokenizer else generation_config.eos_token_ids
    worker = _build_worker(options, checkpoint, followers.group if followers else RankGroup())
    runner, memory_plan, kv_format = worker.runner, worker.memory_plan, worker.kv_format
    config, device, on_gpu = runner.decoder.config, runner.cache.device, runner.cache.device.type == "cuda"
    batch_limits = BatchLimits.from_options(options, device.type)
    total_blocks, unquantized_blocks, hybrid_blocks = memory_plan.pool_sizes
    offloaded_cache: OffloadedCache = runner.cache
    if followers:
        # The tiers, the leases and the statistics count the bytes of all ranks.
        kv_format = replace(
            kv_format,
            layout=combine_layouts(kv_format.layout, config.rank_count),
            requested=combine_layouts(kv_format.requested, config.rank_count),
        )
        sender = CallSender(followers.group.connections)
        sender.attach(runner, worker.index_buffers)
        offloaded_cache = GroupCache(kv_format.layout, runner.cache, sender)
    layout = kv_format.layout
    block_fingerprint = compute_block_fingerprint(worker.model_fingerprint, layout, kv_format.statistics)
    offload_manager = OffloadManager(options, offloaded_cache, worker.host_cache_bytes, block_fingerprint)
    if offload_manager.disk_tier and not on_gpu:
        # In a virtual machine, faulting in the pool's pages takes much longer than reading a prefix into them.
        stored_bytes = sum(offload_manager.disk_tier.bytes_by_owner.values())
        runner.cache.prefault_pages(min(_RESIDENT_BYTES, stored_bytes) // config.rank_count)

    def create_scheduler() -> Scheduler:
        reserved = count_reserved_blocks(options, total_blocks)
        eviction_manager = EvictionManager(total_blocks, options.eviction_policy, options.max_age, reserved)
        hybrid_manager = None
        if layout.num_resume_blocks:
            hybrid_reserved = count_reserved_blocks(options, hybrid_blocks - get_min_hybrid_blocks(layout))
            hybrid_manager = (SlidingWindowManager if layout.window else RecurrentStateManager)(
                hybrid_blocks, layout.num_resume_blocks, BLOCK_SIZE, hybrid_reserved
            )
        limits = (batch_limits.max_rows, batch_limits.max_sequences, offload_manager.may_contain_block)
        if options.cache_reuse:
            indexed_cache = IndexedCacheManager(
                total_blocks, BLOCK_SIZE, eviction_manager, offload_manager.secret, options.cache_reuse
            )
            scheduler: Scheduler = ReuseScheduler(indexed_cache, *limits, options.cache_reuse_recompute)
        else:
            cache_manager = KVCacheManager(
                total_blocks, BLOCK_SIZE, unquantized_blocks, eviction_manager, offload_manager.secret, hybrid_manager
            )
            scheduler = Scheduler(cache_manager, *limits)
        scheduler.balanced_context_length = compute_balanced_context_length(config)
        return scheduler

    create_core = partial(TensorParallelCore, followers) if followers else EngineCore
    return create_core(
        create_scheduler,
        runner,
        offload_manager,
        LeaseManager(offload_manager, options.tenants, options.max_age),
        EngineInfo(
            memory_plan.max_model_len,
            config.vocab_size,
            batch_limits.max_sequences,
            generation_config.sampling_defaults,
            BLOCK_SIZE if layout.has_unquantized_pool or layout.num_resume_blocks else 1,
            needs_state_checkpoints=bool(layout.num_resume_blocks),
            supports_images=worker.image_encoder is not None,
        ),
        end_tokens,
        kv_format,
        {
            "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
            "weight_bytes": sum(rank.weight_bytes for rank in worker.ranks),
            "ranks": worker.ranks,
        },
        overlap=on_gpu if options.overlap is None else options.overlap,
        speculates=options.speculative_method != "none",
        image_encoder=worker.image_encoder,
    )
