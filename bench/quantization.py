"""Compares Trunkline with llama.cpp on the same GGUF files: speed over HTTP, and divergence from the 16-bit model.

    python -m bench.quantization --model NAME --llama-directory build/bin --f16 model-f16.gguf model-Q4_K_M.gguf ...

`--model` is the checkpoint that the files were converted from. Each server's divergence is from its own 16-bit logits.
"""

import argparse
import asyncio
import gc
import secrets
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from bench.common.evaluation_texts import load_written_texts
from bench.common.llama_perplexity import compare_with_base
from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.race import TRUNKLINE_COMMAND, run_server
from trunkline import Engine
from trunkline.cli.bench.client import RequestBuilder, TimedResponse, send_traffic
from trunkline.cli.bench.corpus import Corpus
from trunkline.cli.bench.workloads import Workload
from trunkline.system.resource_limits import count_usable_cores
from trunkline.worker.backend_selection import select_device
from trunkline.worker.kv_quantization.sample_text import prefill_tokens
from trunkline.worker.kv_quantization.self_check import compute_kl_divergences, compute_logprobs

_WORKLOADS = {
    "prefill": Workload(client_count=1, input_len=256, output_len=1),
    "decode": Workload(client_count=1, input_len=16, output_len=32),
    "8 streams": Workload(client_count=8, input_len=8, output_len=24),
}
_WINDOW_TOKENS = 256
_MAX_MODEL_LEN = 512


def _compute_token_rate(workload: Workload, responses: list[TimedResponse], wall_seconds: float) -> float:
    """Return prompt tokens a second, or else the tokens generated a second once every stream has started."""
    assert all(response.usage.get("completion_tokens") == workload.output_len for response in responses), responses
    if workload.output_len == 1:
        return workload.input_len / wall_seconds
    start_time = max(response.token_times[0] for response in responses)
    streams = [[time for time in response.token_times if time >= start_time] for response in responses]
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in streams)


def _measure_speed(args: argparse.Namespace) -> Iterator[Row]:
    corpus, seed, thread_count = Corpus(args.model), secrets.token_hex(4), count_usable_cores()
    llama_server = f"{args.llama_directory}/llama-server -m {{model}} --port {{port}} -t {thread_count} -np 8 -fa on"
    commands = {
        "Trunkline": f"{TRUNKLINE_COMMAND} --max-model-len {_MAX_MODEL_LEN} --kv-cache-size 1GiB",
        "llama.cpp": f"{llama_server} -no-kvu -c {8 * _MAX_MODEL_LEN}",
    }
    for path in args.files:
        rates: dict[str, dict[str, list[float]]] = {name: {server: [] for server in commands} for name in _WORKLOADS}
        # Both servers stay up and take turns, so a drift in the machine's speed affects them alike.
        with ExitStack() as stack:
            servers = {name: stack.enter_context(run_server(command, path)) for name, command in commands.items()}
            for round_index, (name, workload), server in product(range(args.rounds), _WORKLOADS.items(), servers):
                target, model_name, _ = servers[server]
                traffic = workload.generate_traffic(corpus, f"{seed} {round_index} {name}")
                result = asyncio.run(send_traffic(target, RequestBuilder(model_name), traffic, lambda: None))
                rates[name][server].append(_compute_token_rate(workload, *result))
        for name, by_server in rates.items():
            medians = {server: statistics.median(values) for server, values in by_server.items()}
            speedup = medians["Trunkline"] / medians["llama.cpp"]
            yield {"file": Path(path).name, "case": name.ljust(9), **medians, "speedup": speedup, "rounds": by_server}


def _compute_window_logprobs(model: str, windows: list[list[int]]) -> Tensor:
    gc.collect()
    runner = Engine(model, max_model_len=_MAX_MODEL_LEN, kv_cache_size="256MiB").core.runner
    scored = slice(_WINDOW_TOKENS // 2, _WINDOW_TOKENS - 1)
    states = [prefill_tokens(runner.decoder, runner.cache.layout, runner._limits, tokens)[1] for tokens in windows]
    return compute_logprobs(runner.decoder, torch.cat([hidden_states[scored] for hidden_states in states]))


def _measure_divergence(args: argparse.Namespace) -> Iterator[Row]:
    text = load_written_texts()["prose"]
    tokens = Corpus(args.model).tokenizer.encode(text, None, add_special_tokens=False)
    windows = torch.tensor(tokens[: args.windows * _WINDOW_TOKENS]).view(args.windows, -1).tolist()
    expected = _compute_window_logprobs(args.model, windows)
    command = f"{args.llama_directory}/llama-perplexity -t {count_usable_cores()} -m {args.f16}"
    peer_rows = compare_with_base(command, text, _WINDOW_TOKENS, args.windows, [["-m", path] for path in args.files])
    for path, peer_row in zip(args.files, peer_rows, strict=True):
        kl = float(compute_kl_divergences(expected, _compute_window_logprobs(path, windows)).mean())
        yield {"file": Path(path).name, "Trunkline": kl, "llama.cpp": peer_row["kl"], "ratio": kl / peer_row["kl"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", help="quantized GGUF files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--llama-directory", required=True, help="holds llama-server and llama-perplexity")
    parser.add_argument("--f16", help="the 16-bit GGUF file; without it, divergence is not measured")
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the speed comparison")
    parser.add_argument("--windows", type=int, default=6, help=f"windows of {_WINDOW_TOKENS} tokens to score")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "quantization.json")
    args = parser.parse_args()
    report = Report(args.output, select_device("cpu"), append=True)
    report.data["model"] = args.model
    if args.rounds:
        report.write_section("tokens_per_second", _measure_speed(args))
    if args.f16:
        report.write_section("kl_divergence", _measure_divergence(args))


if __name__ == "__main__":
    main()
