"""Measures startup time, latency with a long cached or concurrent prompt, resident memory, and KV format speed.

python -m bench.latency [--model NAME]
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.gpu_suite.engine_benchmarks import cancel_all_requests, make_prompts, start_decoding
from bench.race import SMALL_MODEL, TRUNKLINE_COMMAND, run_server
from trunkline.cli.bench.client import RequestBuilder, TargetServer, TimedResponse, send_traffic
from trunkline.cli.bench.corpus import Corpus
from trunkline.cli.bench.workloads import RequestSpec, SimulatedClient, Traffic
from trunkline.config.engine_options import EngineOptions
from trunkline.engine.factory import start_engine
from trunkline.models.config_parser import parse_config
from trunkline.models.loader.checkpoint import fetch_config
from trunkline.models.weights import ModelSpec
from trunkline.worker.backend_selection import select_device

LONG_PROMPT_TOKENS = 7000
_REPEATS = 5
_POOL_BYTES = 1 << 30


def _send_requests(
    target: TargetServer, request_builder: RequestBuilder, clients: list[SimulatedClient]
) -> list[TimedResponse]:
    responses = asyncio.run(send_traffic(target, request_builder, Traffic(clients), lambda: None))[0]
    assert not any(response.error for response in responses), [response.error for response in responses]
    return sorted(responses, key=lambda response: response.start_time)


def _get_inter_token_latencies(response: TimedResponse) -> list[float]:
    return [b - a for a, b in pairwise(response.token_times)]


def _summarize_samples(name: str, samples: list[float]) -> Row:
    return {
        "measure": name.ljust(70),
        "median": statistics.median(samples),
        "least": min(samples),
        "most": max(samples),
    }


def _measure_server(model: str) -> Iterator[Row]:
    corpus, startup_times = Corpus(model), []
    for _ in range(4):
        start = time.perf_counter()
        with run_server(TRUNKLINE_COMMAND, model):
            startup_times.append(time.perf_counter() - start)
    yield _summarize_samples("start to ready, kernels cached (s)", startup_times[1:])

    command = f"{TRUNKLINE_COMMAND} --kv-cache-size {_POOL_BYTES}"
    with run_server(command, model) as (target, served_model_name, process):
        chat = RequestBuilder(served_model_name, decode=corpus.tokenizer.decode)
        requests = [
            RequestSpec(
                corpus.sample_tokens(LONG_PROMPT_TOKENS, f"again {n}"), [corpus.sample_tokens(12, "question")], 24
            )
            for n in range(_REPEATS)
        ]
        warm = [_send_requests(target, chat, [SimulatedClient(0, [request, request])])[1] for request in requests]
        first_token_latencies = [r.token_times[0] - r.start_time for r in warm]
        steps = [statistics.median(_get_inter_token_latencies(r)) for r in warm]
        yield _summarize_samples(
            "7K chat sent again: first token (ms)", [latency * 1e3 for latency in first_token_latencies]
        )
        yield _summarize_samples(
            "7K chat sent again: first token (decode steps)",
            [a / b for a, b in zip(first_token_latencies, steps, strict=True)],
        )

        short_request_latencies, stalls = [], []
        for n in range(_REPEATS):
            streams = [
                SimulatedClient(0, [RequestSpec([], [corpus.sample_tokens(20, f"stream {n} {i}")], 100)])
                for i in range(4)
            ]
            long = SimulatedClient(0.2, [RequestSpec([], [corpus.sample_tokens(LONG_PROMPT_TOKENS, f"long {n}")], 1)])
            short = [
                SimulatedClient(0.7 + 0.8 * i, [RequestSpec([], [corpus.sample_tokens(20, f"short {n} {i}")], 4)])
                for i in range(5)
            ]
            responses = _send_requests(target, RequestBuilder(served_model_name), [*streams, long, *short])
            short_request_latencies += [
                response.token_times[0] - response.start_time for response in responses[5:] if response.token_times
            ]
            stalls.append(max(gap for response in responses[:4] for gap in _get_inter_token_latencies(response)))
        yield _summarize_samples("during a 7K prefill: first token of a 20-token request (s)", short_request_latencies)
        yield _summarize_samples("during a 7K prefill: longest pause in a running stream (s)", stalls)

        # At this point every page of the pool is resident.
        server = psutil.Process(process.pid)
        resident = sum(member.memory_info().rss for member in (server, *server.children(recursive=True)))
        weights = ModelSpec(parse_config(fetch_config(model))).count_weight_bytes(torch.bfloat16.itemsize)
        yield _summarize_samples(
            "resident memory of all processes, less weights and KV (GB)", [(resident - weights - _POOL_BYTES) / 1e9]
        )


def _measure_kv_formats(model: str) -> Iterator[Row]:
    """Measure each KV format's step time. The engines' steps are interleaved, so that drift affects all equally."""
    cores = {
        kv_cache_type: start_engine(
            EngineOptions(model, kv_cache_type=kv_cache_type, kv_cache_size="2GiB", speculative_method="none")
        )
        for kv_cache_type in ("auto", "q8", "q4")
    }
    for sequence_count, prefix_length, suffix_length in (
        (1, 0, 128),
        (16, 0, 256),
        (16, 2048, 32),
        (1, 0, LONG_PROMPT_TOKENS),
        (4, 0, LONG_PROMPT_TOKENS),
    ):
        times: dict[str, list[float]] = {kv_cache_type: [] for kv_cache_type in cores}
        for core in cores.values():
            start_decoding(core, make_prompts(sequence_count, prefix_length, suffix_length, core.info.vocab_size))
        for _ in range(96):
            for kv_cache_type, core in cores.items():
                start = time.perf_counter()
                core.step()
                times[kv_cache_type].append(time.perf_counter() - start)
        for core in cores.values():
            cancel_all_requests(core)
        steps = {
            f"{kv_cache_type}_step_ms": statistics.median(samples) * 1e3 for kv_cache_type, samples in times.items()
        }
        yield {"sequences": sequence_count, "shared_tokens": prefix_length, "own_tokens": suffix_length, **steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "latency.json")
    args = parser.parse_args()
    torch.set_num_threads(1)
    report = Report(args.output, select_device("auto"))
    report.data["model"] = args.model
    report.write_section("served", _measure_server(args.model))
    report.write_section("formats", _measure_kv_formats(args.model))


if __name__ == "__main__":
    main()
