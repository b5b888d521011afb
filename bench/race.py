"""Benchmarks Trunkline and other servers on this machine, one at a time, with the same newly generated prompts.

    python -m bench.race --peer 'llama.cpp=llama-server -m model.gguf --port {port} -np 16' --peer 'vLLM=...'

A peer's command must listen on 127.0.0.1:{port}. {model} is replaced by the model name. To compare a peer's settings,
repeat it as NAME/VARIANT=COMMAND. The summary reports its fastest variant for each workload. A peer named
NAME:CASE,CASE runs only those cases.
"""

import argparse
import asyncio
import os
import re
import secrets
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.plots import draw_report
from trunkline.cli.bench.client import RequestBuilder, TargetServer
from trunkline.cli.bench.corpus import Corpus
from trunkline.cli.bench.measurement import measure_workload
from trunkline.cli.bench.workloads import WORKLOADS, Workload
from trunkline.errors import TrunklineError
from trunkline.worker.backend_selection import select_device

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRUNKLINE_NAME = "Trunkline"
# The workloads force a model past its end token, where it loops, and any drafter predicts a loop.
TRUNKLINE_COMMAND = "trunkline serve {model} --port {port} --speculative-method none"
_STARTUP_TIMEOUT = 900


@dataclass(frozen=True)
class Case:
    workload: Workload
    sampled_chat: bool = False


CASES = {name: Case(workload) for name, workload in WORKLOADS.items()} | {
    "odd lengths": Case(
        WORKLOADS["documents"].with_sizes(client_count=11, prefix_len=777, input_len=53, output_len=41)
    ),
    "3 clients": Case(WORKLOADS["agents"].with_sizes(client_count=3)),
    "48 clients": Case(WORKLOADS["shared"].with_sizes(client_count=48, prefix_len=1000, output_len=32)),
    "7K prefix": Case(WORKLOADS["shared"].with_sizes(client_count=8, prefix_len=7000, output_len=32)),
    "12 documents": Case(
        Workload(client_count=12, turn_count=6, prefix_count=12, prefix_len=1900, input_len=32, output_len=16)
    ),
    "sampled chat": Case(WORKLOADS["shared"].with_sizes(prefix_len=1000), sampled_chat=True),
}


@contextmanager
def run_server(
    command: str, model: str, key: str | None = None
) -> Iterator[tuple[TargetServer, str, subprocess.Popen[bytes]]]:
    """Start a server and wait until it lists a model. On exit, kill its process group."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = shlex.split(command.replace("{port}", str(port)).replace("{model}", model))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    target, deadline = TargetServer(f"http://127.0.0.1:{port}", key), time.monotonic() + _STARTUP_TIMEOUT
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log, env=environment, start_new_session=True) as process,
    ):
        try:
            served_model_name = None
            while served_model_name is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command} did not start:\n{log.read().decode(errors='replace')[-3000:]}")
                time.sleep(0.05)
                with suppress(TrunklineError):
                    served_model_name = asyncio.run(target.fetch_default_model())
            yield target, served_model_name, process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _benchmark_servers(servers: dict[str, str], args: argparse.Namespace) -> Iterator[Row]:
    corpus, seed = Corpus(args.model), secrets.token_hex(4)
    for label, command in servers.items():
        server, _, cases = label.partition(":")
        with run_server(command, args.model) as (target, served_model_name, _):
            measure_workload(
                "warm-up", target, RequestBuilder(served_model_name), Workload(4, 64, 8).generate_traffic(corpus, seed)
            )
            for round_index in range(args.rounds):
                for name in (cases or args.cases).split(","):
                    case = CASES[name]
                    request_builder = (
                        RequestBuilder(served_model_name, 0.8, 0.95, corpus.tokenizer.decode)
                        if case.sampled_chat
                        else RequestBuilder(served_model_name)
                    )
                    traffic = case.workload.with_sizes(args.scale).generate_traffic(
                        corpus, f"{seed} {round_index} {name}"
                    )
                    row = measure_workload(name.ljust(12), target, request_builder, traffic)
                    expected_tokens = sum(
                        request.output_tokens for client in traffic.clients for request in client.requests
                    )
                    yield {"server": server.ljust(20), "complete": row["output_tokens"] == expected_tokens, **row}


def summarize_runs(runs: list[Row]) -> Iterator[Row]:
    """Yield each workload's median wall times. Runs that returned fewer tokens than requested are excluded."""
    times: dict[str, dict[str, list[float]]] = {}
    for run in runs:
        if run["complete"]:
            times.setdefault(run["workload"], {}).setdefault(run["server"], []).append(run["wall_s"])
    for workload, by_variant in times.items():
        best: dict[str, list[float]] = {}
        for variant, wall_times in sorted(by_variant.items(), key=lambda item: statistics.median(item[1])):
            best.setdefault(variant.split("/")[0], wall_times)
        medians = {server: statistics.median(wall_times) for server, wall_times in sorted(best.items())}
        peers = [median for server, median in medians.items() if server != TRUNKLINE_NAME]
        yield {
            "workload": workload.ljust(12),
            **medians,
            "speedup": min(peers) / medians[TRUNKLINE_NAME] if peers and TRUNKLINE_NAME in medians else None,
            "widest_range": max(
                (max(wall_times) - min(wall_times)) / medians[server] for server, wall_times in best.items()
            ),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument(
        "--note", action="append", default=[], help="text to store with the results, such as a peer's version"
    )
    parser.add_argument("--options", default="", help="further options of trunkline serve, such as a quantization")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--cases", default=",".join(WORKLOADS), help=f"comma-separated list of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="factor applied to every token length")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "race.json")
    args = parser.parse_args()
    if not set(args.cases.split(",")) <= set(CASES) or not all("=" in peer for peer in args.peer):
        parser.error(f"--peer must be NAME=COMMAND, and --cases must be among: {', '.join(CASES)}")
    servers = {TRUNKLINE_NAME: f"{TRUNKLINE_COMMAND} {args.options}".strip()} | dict(
        peer.split("=", 1) for peer in args.peer
    )
    report = Report(args.output, select_device("auto"))
    report.data |= {"model": args.model, "scale": args.scale, "commands": servers, "notes": args.note}
    report.data["servers"] = list(dict.fromkeys(re.split("[/:]", name)[0] for name in servers))
    runs = report.write_section("runs", _benchmark_servers(servers, args))
    report.write_section("summary", summarize_runs(runs))
    print(f"\nWrote {args.output} and {draw_report(args.output)}")
    sys.exit(not all(run["complete"] for run in runs))


if __name__ == "__main__":
    main()
