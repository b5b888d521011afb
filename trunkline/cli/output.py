"""Prints tables and JSON. Text from a server or a file is never interpreted as markup or control sequences."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def create_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def sanitize_text(value: object) -> str:
    return "-" if value is None else _CONTROL_CHARACTERS.sub("?", str(value))


def build_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, left_aligned_columns: Sequence[int] = (0,)
) -> Table:
    """Build a table of sanitized cells. Columns that are not in `left_aligned_columns` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_header=any(headings))
    for index, heading in enumerate(headings):
        table.add_column(
            sanitize_text(heading), justify="left" if index in left_aligned_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    return table


def group_renderables(renderables: Iterable[RenderableType]) -> Group:
    return Group(
        *(sanitize_text(renderable) if isinstance(renderable, str) else renderable for renderable in renderables)
    )


def print_result(result: dict[str, Any], renderables: Iterable[RenderableType], *, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        create_console().print(group_renderables(renderables))


def format_number(value: float | None, format_spec: str) -> str | None:
    return None if value is None else format(value, format_spec)


def format_percentiles(row: dict[str, Any], metric_name: str) -> str | None:
    p50, p95 = row[f"{metric_name}_p50_ms"], row[f"{metric_name}_p95_ms"]
    return None if p50 is None else f"{p50:,.0f} / {p95:,.0f}"
