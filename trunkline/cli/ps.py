"""`trunkline ps`."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.live import Live

from trunkline.cli.common import DEFAULT_URL, ApiKeyOption, JsonOption, UrlArgument, declare_option, exit_on_error
from trunkline.cli.output import build_table, create_console, format_number, group_renderables, print_result
from trunkline.config.units import format_size
from trunkline.errors import TrunklineError

if TYPE_CHECKING:
    from trunkline.cli.bench.client import TargetServer

_HIT_RATE_LABELS = {
    "requests": "of requests",
    "input_tokens": "of input tokens",
    "reusable_tokens": "of reusable tokens",
}
_BLOCK_STATES = ("active", "cached", "leased", "free")


def _build_summary_rows(stats: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Model", f"{stats['model']}, context {stats['context']:,}"
    device_notes = [f"{stats['replicas']} replicas"] if "replicas" in stats else []
    if (rank_count := stats.get("tensor_parallel_size", 1)) > 1:
        device_notes.append(f"tensor-parallel size {rank_count}")
    yield "Device", ", ".join([stats["device"], *device_notes])
    yield "Memory", f"{format_size(stats['weight_bytes'])} of weights, {format_size(stats['kv_bytes_total'])} of KV"
    yield (
        "KV format",
        f"{stats['kv_cache_type']}, {stats['kv_bytes_per_token']:,} bytes per token, "
        f"capacity {stats['capacity_tokens']:,} tokens",
    )
    if requests := stats.get("requests"):
        yield (
            "Requests",
            f"{requests['running']} running, {requests['waiting']} waiting, {sum(stats['reasons'].values()):,} total",
        )
    else:
        yield (
            "Requests",
            f"{stats['own']['open_requests']} active, {sum(stats['reasons'].values()):,} total (this tenant only)",
        )
    yield "Hit rates", "\n".join(f"{stats['hit_rates'][name]:6.1%} {label}" for name, label in _HIT_RATE_LABELS.items())
    misses = [f"{count:,} {reason}" for reason, count in stats["reasons"].items() if reason != "hit"]
    yield "Misses", ", ".join(misses) or "none"


def _render_stats(stats: dict[str, Any]) -> Iterator[RenderableType]:
    yield build_table(("", ""), _build_summary_rows(stats), left_aligned_columns=(0, 1))
    if ranks := stats.get("ranks"):
        rank_rows = (
            [
                *(str(rank[name]) for name in ("replica", "rank", "device", "pid")),
                *(format_size(rank[name]) for name in ("weight_bytes", "kv_bytes")),
            ]
            for rank in ranks
        )
        yield build_table(("Replica", "Rank", "Device", "PID", "Weights", "KV"), rank_rows)
    if "occupancy" not in stats:
        yield build_table(
            ("Tier", "Tenant usage"), ((tier, format_size(size)) for tier, size in stats["own"]["stored_bytes"].items())
        )
        return
    rows = (
        [
            tier,
            *(format_size(sizes.get(name, 0)) for name in _BLOCK_STATES),
            format_number(1 - sizes["free"] / max(1, sum(sizes.values())), ".0%"),
        ]
        for tier, sizes in stats["occupancy"].items()
    )
    yield build_table(("Tier", *map(str.title, _BLOCK_STATES), "Used"), rows)


def _fetch_stats(target: "TargetServer") -> dict[str, Any]:
    stats = asyncio.run(target.get_json("cache"))
    if "kv_bytes_total" not in stats:
        raise TrunklineError(f"{target.redacted_url} is not a Trunkline server.")
    return stats


def _watch_stats(target: "TargetServer", interval: float, *, as_json: bool) -> None:
    """Print the statistics every `interval` seconds. After the first fetch, an error is shown and polling continues."""
    stats = _fetch_stats(target)
    with Live(console=create_console(), auto_refresh=False, redirect_stdout=False) as live, suppress(KeyboardInterrupt):
        while True:
            renderable = group_renderables([stats["error"]] if "error" in stats else _render_stats(stats))
            if as_json:
                typer.echo(json.dumps(stats))
            elif live.console.is_terminal:
                live.update(renderable, refresh=True)
            else:
                live.console.print(renderable)
            time.sleep(interval)
            try:
                stats = _fetch_stats(target)
            except TrunklineError as error:
                stats = {"error": str(error)}


def show_status(
    url: UrlArgument = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    watch: Annotated[
        bool, declare_option("watch", "Refresh continuously. With --json, print one line per update.")
    ] = False,
    interval: Annotated[float, declare_option("interval", "Seconds between updates.", min=0.1, max=86_400)] = 2,
    as_json: JsonOption = False,
) -> None:
    """Show a running server's model, memory, requests and hit rates."""
    from trunkline.cli.bench.client import TargetServer

    with exit_on_error():
        if watch:
            _watch_stats(TargetServer(url, api_key), interval, as_json=as_json)
        else:
            stats = _fetch_stats(TargetServer(url, api_key))
            print_result(stats, _render_stats(stats), as_json=as_json)
