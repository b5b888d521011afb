"""Measures the time and peak memory of loading weights on a CPU, and the KL divergence of `--quantization`.

python -m bench.weight_loading [MODEL] [--quantizations stored,fp8,int8,int4] [--check]
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from trunkline.config.engine_options import EngineOptions
from trunkline.models.config_parser import parse_config
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.source_selection import open_tensor_source
from trunkline.models.loader.weight_loader import load_weights
from trunkline.models.quantization_scheme import QuantizationScheme
from trunkline.models.weights import ModelSpec
from trunkline.worker.backend_selection import select_ops
from trunkline.worker.weight_self_check import load_check_tokens, measure_weight_kl, stream_logprobs


def _read_memory_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _measure_call(function: Callable[[], Any]) -> tuple[Any, float, int]:
    """Return the result, the seconds, and the peak growth of resident memory, which includes mapped files."""
    # This resets the process's peak resident size.
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes, start = _read_memory_bytes("VmRSS"), time.perf_counter()
    return function(), time.perf_counter() - start, _read_memory_bytes("VmHWM") - initial_bytes


def _measure_loading(model: str, quantization: str | None, runs_check: bool) -> Row:
    checkpoint = Checkpoint.from_pretrained(model)
    config, files = parse_config(checkpoint.config, quantization), checkpoint.fetch_weight_files()
    ops = select_ops(EngineOptions(model, device="cpu"), config.checkpoint_dtype)
    weight_bytes = ModelSpec(config).count_weight_bytes(ops.precision.weights.itemsize)
    row: Row = {"model": Path(model).name, "format": config.quantization.name or "16-bit", "MB": weight_bytes / 1e6}
    if runs_check:
        tokens = load_check_tokens(checkpoint, config)
        # The kernels' compilation is not part of the measurement.
        small_config = replace(config, layers=config.layers[:1], vocab_size=64)
        for scheme in (QuantizationScheme(), config.quantization):
            layer_config = replace(small_config, quantization=scheme)
            next(stream_logprobs(open_tensor_source(checkpoint, [], layer_config, ops), layer_config, ops, [0] * 64))
        row["KL"], seconds, peak_bytes = _measure_call(
            lambda: measure_weight_kl(checkpoint, files, config, ops, tokens)
        )
    else:
        # Packing can run a kernel, and Numba's initialization is not part of the measurement.
        ops.pack_weight(torch.zeros(64, 64))
        _, seconds, peak_bytes = _measure_call(
            lambda: load_weights(config, open_tensor_source(checkpoint, files, config, ops), ops)
        )
    return row | {"seconds": seconds, "peak / weights": peak_bytes / weight_bytes}


def _measure_all(model: str, quantizations: list[str], *, runs_check: bool) -> Iterator[Row]:
    # Each measurement has a new process, whose allocator holds no memory from an earlier one.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for name in quantizations:
            if name != "stored" or not runs_check:
                yield executor.submit(_measure_loading, model, None if name == "stored" else name, runs_check).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantizations", default="stored,fp8,int8,int4")
    parser.add_argument("--check", action="store_true", help="Measure the first start's self-check instead.")
    parser.add_argument("--output", default=RESULTS_DIRECTORY / "weight-loading.json")
    arguments = parser.parse_args()
    Report(arguments.output, torch.device("cpu"), append=True).write_section(
        f"{Path(arguments.model).name} {'self-check' if arguments.check else 'loading'}",
        _measure_all(arguments.model, arguments.quantizations.split(","), runs_check=arguments.check),
    )


if __name__ == "__main__":
    main()
