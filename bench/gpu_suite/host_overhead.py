"""Times the host's work in a decode step (scheduling, metadata, inputs, commit), with the model stubbed out.

The metadata builder uses an H100's profile and Llama-3.1-8B's heads, and steps overlap, as they do on a GPU.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
from torch import Tensor

from bench.common.report import Row
from bench.gpu_suite.engine_benchmarks import (
    LLAMA_3_1_8B,
    cancel_all_requests,
    make_config_directory,
    make_prompts,
    start_decoding,
    submit_request,
)
from trunkline.config.engine_options import EngineOptions
from trunkline.engine.factory import start_engine
from trunkline.kernels.attention_profile import AttentionProfile
from trunkline.kernels.ops import SamplingMetadata
from trunkline.kernels.reference.ops import ReferenceOps
from trunkline.kernels.triton import configs

_STEP_COUNT = 256
_VOCAB_SIZE = 1024


class _StubOps(ReferenceOps):
    def get_attention_profile(
        self, head_dim: int, num_queries_per_kv: int, quantized_bits: int | None
    ) -> AttentionProfile:
        return configs.get_default_profile(configs.H100, 128, num_queries_per_kv, quantized_bits)

    def record_step(self, step: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def sample_tokens(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        torch.remainder(metadata.seeds, _VOCAB_SIZE, out=out)


def measure_host_work(_device: torch.device, *, small: bool) -> Iterator[Row]:
    context_length, batch_sizes = (256, (4,)) if small else (8192, (64, 256))
    # One narrow layer: the pool is never touched, but must be allocated.
    small_config = {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 2,
        "head_dim": 32,
        "vocab_size": _VOCAB_SIZE,
    }
    stub = _StubOps(torch.device("cpu"), torch.float32)
    with (
        make_config_directory(LLAMA_3_1_8B | small_config) as directory,
        patch("trunkline.engine.factory.select_ops", lambda *_: stub),
    ):
        options = EngineOptions(directory, load_format="dummy", kv_cache_type="f16", graphs=True, overlap=True)
        options.speculative_method = "none"
        options.max_num_seqs, options.max_num_batched_tokens = batch_sizes[-1], 65_536
        options.kv_cache_size = (batch_sizes[-1] + 8) * (context_length + 1024) * 1024
        core = start_engine(options)
    for batch_size in batch_sizes:
        for prefix_length, churn in (
            (0, False),
            (context_length - context_length // 16, False),
            (context_length - context_length // 16, True),
        ):
            prompts = make_prompts(
                batch_size, prefix_length, context_length - prefix_length, _VOCAB_SIZE, prefix_count=4
            )
            ids, samples = start_decoding(core, prompts), []
            for step in range(8 if small else _STEP_COUNT):
                if churn:
                    core.cancel_sequence(ids[step % batch_size])
                    ids[step % batch_size] = submit_request(core, prompts[step % batch_size], context_length)
                start = time.perf_counter()
                core.step()
                samples.append((time.perf_counter() - start) * 1e3)
            cancel_all_requests(core)
            yield {
                "sequences": batch_size,
                "context": context_length,
                "traffic": ("4 prefixes" if prefix_length else "distinct")
                + (", one replaced each step" if churn else "").ljust(24),
                "median_ms": statistics.median(samples),
                "mean_ms": statistics.mean(samples),
                "p99_ms": statistics.quantiles(samples, n=100)[-1],
            }
