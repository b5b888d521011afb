"""Measures decode speed with and without speculation over HTTP, on chat tasks that end naturally.

    python -m bench.speculation --peer 'llama.cpp=llama-server -m model.gguf --port {port} --spec-type ngram-simple'

Each server starts empty and receives each task once, because a drafter predicts a repeated request from its first
response. Peers run only the tasks in --peer-tasks. Rows of servers that are not run stay in the results file.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from typing import Any

import aiohttp

from bench.common.chat_tasks import CHAT_TASKS, CONCURRENT_TASKS, WARM_UP_TASKS, ChatTask
from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.race import run_server
from trunkline.cli.bench.client import TargetServer, extract_delta_text
from trunkline.worker.backend_selection import select_device

_CONCURRENT_NAME = f"{len(CONCURRENT_TASKS)} streams"
_TASK_NAMES = (*CHAT_TASKS, _CONCURRENT_NAME)
_SERVE_COMMAND = "trunkline serve {model} --port {port} --max-model-len 2048 --kv-cache-size 1536MiB"
_MAX_TOKENS, _WARM_UP_TOKENS = 300, 12


@dataclass
class _Response:
    start_time: float
    first_token_time: float = 0
    """The time of the first event. The first text can be later, because a tool call's markup is not streamed."""
    end_time: float = 0
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)


async def _stream_response(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _Response:
    response = _Response(time.perf_counter())
    async with session.post(url, json=body, raise_for_status=True) as stream:
        async for line in stream.content:
            if line.startswith(b"data: {"):
                event, response.end_time = json.loads(line[6:]), time.perf_counter()
                response.first_token_time = response.first_token_time or response.end_time
                response.text += extract_delta_text(event)
                response.usage = event.get("usage") or response.usage
    return response


async def _send_tasks(target: TargetServer, model: str, tasks: list[ChatTask]) -> list[_Response]:
    """Send `tasks` at the same time."""
    body = {"model": model, "temperature": 0, "max_tokens": _MAX_TOKENS, "stream": True}
    body["stream_options"] = {"include_usage": True}
    async with target.create_session() as session:
        url = target.build_url("chat/completions")
        return await asyncio.gather(*(_stream_response(session, url, body | task) for task in tasks))


def _summarize_responses(responses: list[_Response], *, is_concurrent: bool) -> Row:
    """Decode speed excludes each response's first token, whose time is prefill. Concurrent streams use wall time."""
    token_counts = [response.usage["completion_tokens"] for response in responses]
    details = [response.usage.get("completion_tokens_details") or {} for response in responses]
    if is_concurrent:
        seconds = max(item.end_time for item in responses) - min(item.start_time for item in responses)
        timed_tokens = sum(token_counts)
    else:
        seconds = sum(response.end_time - response.first_token_time for response in responses)
        timed_tokens = sum(token_counts) - len(responses)
    return {
        "tokens": sum(token_counts),
        "truncated": sum(count >= _MAX_TOKENS for count in token_counts),
        "tokens_per_s": timed_tokens / seconds,
        "accepted": sum(item.get("accepted_prediction_tokens") or 0 for item in details),
        "rejected": sum(item.get("rejected_prediction_tokens") or 0 for item in details),
        "texts": [] if is_concurrent else [response.text for response in responses],
    }


def _measure_servers(servers: dict[str, tuple[str, list[str]]], model: str) -> Iterator[Row]:
    """Send each request to the servers in turn, so that a drift in the machine's speed affects all equally."""
    with ExitStack() as stack:
        targets = {name: stack.enter_context(run_server(command, model))[:2] for name, (command, _) in servers.items()}
        for (target, served_name), task in product(targets.values(), WARM_UP_TASKS):
            asyncio.run(_send_tasks(target, served_name, [task | {"max_tokens": _WARM_UP_TOKENS}]))
        for task_name in _TASK_NAMES:
            is_concurrent = task_name == _CONCURRENT_NAME
            batches = [CONCURRENT_TASKS] if is_concurrent else [[task] for task in CHAT_TASKS[task_name]]
            responses = {name: list[_Response]() for name, (_, tasks) in servers.items() if task_name in tasks}
            for batch, name in product(batches, responses):
                responses[name] += asyncio.run(_send_tasks(*targets[name], batch))
            for name, items in responses.items():
                row = _summarize_responses(items, is_concurrent=is_concurrent)
                yield {"server": name.ljust(24), "task": task_name.ljust(10), **row}


def summarize_runs(runs: list[Row]) -> Iterator[Row]:
    for task_name in _TASK_NAMES:
        by_server = {run["server"]: run for run in runs if run["task"] == task_name}
        off, on = by_server.pop("off", None), by_server.pop("on", None)
        if off and on:
            best_peer = max((run["tokens_per_s"] for run in by_server.values()), default=None)
            yield {
                "task": task_name.ljust(10),
                "off": off["tokens_per_s"],
                "on": on["tokens_per_s"],
                "speedup": on["tokens_per_s"] / off["tokens_per_s"],
                "tokens_per_step": on["tokens"] / (on["tokens"] - on["accepted"]),
                "same_text": on["texts"] == off["texts"] if on["texts"] else None,
                "best_peer": best_peer,
                "over_peer": best_peer and on["tokens_per_s"] / best_peer,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--flags", default="", help="more flags for trunkline serve")
    parser.add_argument("--modes", default="off,on", help="off, on, both or neither")
    parser.add_argument("--tasks", default=",".join(_TASK_NAMES), help="default: %(default)s")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--peer-tasks", default="edit code")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "speculation.json")
    args = parser.parse_args()
    tasks, peer_tasks = args.tasks.split(","), args.peer_tasks.split(",")
    if not {*tasks, *peer_tasks} <= set(_TASK_NAMES) or not all("=" in peer for peer in args.peer):
        parser.error(f"--peer must be NAME=COMMAND, and tasks must be among: {', '.join(_TASK_NAMES)}")
    servers = {
        mode: (f"{_SERVE_COMMAND} --speculative-method {method} {args.flags}".strip(), tasks)
        for mode, method in (("off", "none"), ("on", "auto"))
        if mode in args.modes.split(",")
    } | {name: (command, peer_tasks) for name, command in (peer.split("=", 1) for peer in args.peer)}

    report = Report(args.output, select_device("auto"), append=True)
    if report.data.setdefault("model", args.model) != args.model:
        parser.error(f"{args.output} holds results of {report.data['model']}. Choose another --output.")
    report.data["commands"] = report.data.get("commands", {}) | {name: item[0] for name, item in servers.items()}
    repeated = {(name, task) for name, (_, task_names) in servers.items() for task in task_names}
    kept_runs = [run for run in report.data.get("runs", ()) if (run["server"], run["task"]) not in repeated]
    runs = report.write_section("runs", chain(kept_runs, _measure_servers(servers, args.model)))
    report.write_section("summary", summarize_runs(runs))


if __name__ == "__main__":
    main()
