"""The batch and cache sizes of pooling models, and estimates of their memory. It does not import PyTorch."""

from dataclasses import replace

from trunkline.config.engine_options import EngineOptions
from trunkline.config.units import parse_size
from trunkline.engine.pooling.checkpoint import load_pooling_checkpoint, runs_in_engine
from trunkline.engine.pooling.process import get_pooling_model_names
from trunkline.models.config_parser import parse_config
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.hub import list_local_files, list_repository_files
from trunkline.worker.layout_selection import select_kv_layout, select_weight_dtype
from trunkline.worker.memory_plan import estimate_fixed_bytes, get_min_pool_bytes

# A batch cannot be interrupted, so its size bounds how long one tenant's query waits for another's documents.
ENCODER_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
DECODER_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_MAX_DECODER_LEN = 8192
_MAX_SEQUENCES = 64
# The libraries in RAM, or the CUDA context in a GPU's memory.
_ENCODER_RUNTIME_BYTES = 768 << 20
# The activations that are alive at once in an encoder layer, as a multiple of the hidden size.
_ACTIVATIONS_PER_CHANNEL = 16


def select_decoder_options(checkpoint: Checkpoint, options: EngineOptions, device_type: str) -> EngineOptions:
    config = parse_config(checkpoint.config)
    length_limit = checkpoint.read_json("sentence_bert_config.json").get("max_seq_length") or _MAX_DECODER_LEN
    # The engine requires space for one generated token.
    max_model_len = min(config.max_model_len, _MAX_DECODER_LEN + 1, length_limit + 1)
    selected = EngineOptions(
        checkpoint.name,
        device=options.device,
        kernels=options.kernels,
        threads=options.threads,
        cache_max_age=options.cache_max_age,
        kernel_tuning_seconds=options.kernel_tuning_seconds,
        max_model_len=max_model_len,
        max_num_seqs=_MAX_SEQUENCES,
        speculative_method="none",
        host_cache_size=0,
        overlap=False,
    )
    layout = select_kv_layout(selected, config, device_type, "float32" if device_type == "cpu" else "bfloat16")
    return replace(
        selected, kv_cache_size=get_min_pool_bytes(max_model_len + DECODER_BATCH_TOKENS[device_type], layout)
    )


def _estimate_decoder_bytes(checkpoint: Checkpoint, options: EngineOptions) -> int:
    checkpoint = replace(checkpoint, config_overrides={"architectures": ["Qwen3ForCausalLM"]})
    config, device_type = parse_config(checkpoint.config), options.device
    selected = select_decoder_options(checkpoint, options, device_type)
    dtype = select_weight_dtype(selected, config.checkpoint_dtype, device_type)
    layout = select_kv_layout(selected, config, device_type, dtype)
    fixed_bytes = estimate_fixed_bytes(selected, config, layout, device_type, selected.max_model_len or 0)
    return sum(fixed_bytes) + parse_size(selected.kv_cache_size or 0)


def _estimate_encoder_bytes(checkpoint: Checkpoint, device_type: str) -> int:
    config, directory, repository = checkpoint.config, checkpoint.directory, checkpoint.repository
    file_sizes = list_repository_files(repository, directory) if repository else list_local_files(directory)
    file_bytes = sum(size for name, size in file_sizes.items() if name.endswith(".safetensors"))
    stored_item_size = 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
    item_size = 4 if device_type == "cpu" else stored_item_size
    activation_count = ENCODER_BATCH_TOKENS[device_type] * config.get("hidden_size", 0) * _ACTIVATIONS_PER_CHANNEL
    return (file_bytes // stored_item_size + activation_count) * item_size + _ENCODER_RUNTIME_BYTES


def estimate_pooling_bytes(options: EngineOptions) -> int:
    """Estimate the memory of the embedding model and the reranker on `options.device`, which is `cpu` or `cuda`."""
    total_bytes = 0
    for task, name in get_pooling_model_names(options).items():
        checkpoint = load_pooling_checkpoint(name)
        if runs_in_engine(task, checkpoint):
            total_bytes += _estimate_decoder_bytes(checkpoint, options)
        else:
            total_bytes += _estimate_encoder_bytes(checkpoint, options.device)
    return total_bytes
