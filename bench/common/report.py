"""Writes results incrementally to a table on the terminal and to a JSON file that records the device."""

import json
import platform
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]
RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
_LIBRARIES = ("torch", "triton", "numba", "transformers", "flashinfer-python")


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    from trunkline.kernels.cpu.target import HAS_BF16_DOT, LANES
    from trunkline.system.resource_limits import count_usable_cores

    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    vectors = f"{32 * LANES}-bit vectors" + (" with bf16 products" if HAS_BF16_DOT else "")
    return f"{models[0] if models else platform.machine()}, {count_usable_cores()} cores, {vectors}"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "-" if value is None else str(value)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return value.strip() if isinstance(value, str) else value


def _serialize_report(data: dict[str, Any]) -> str:
    def serialize_value(value: Any) -> str:
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if isinstance(value, list) else json.dumps(value)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {serialize_value(value)}" for key, value in data.items()) + "\n}"


class Report:
    def __init__(self, path: Path | str | None, device: torch.device, *, append: bool = False) -> None:
        self._path = Path(path) if path else None
        self.data: dict[str, Any] = {
            "device": get_device_name(device),
            "date": datetime.now(UTC).date().isoformat(),
            "versions": {d.name: d.version for name in _LIBRARIES for d in distributions(name=name)},
        }
        if append and self._path and self._path.exists():
            self.data = json.loads(self._path.read_text()) | self.data

    def write_section(self, name: str, rows: Iterable[Row]) -> list[Row]:
        print(f"\n== {name}", flush=True)
        stored_rows: list[Row] = []
        self.data[name] = stored_rows
        widths: dict[str, int] = {}
        for row in rows:
            cells = {key: _format_cell(value) for key, value in row.items() if not isinstance(value, list | dict)}
            if list(cells) != list(widths):
                widths = {key: max(len(key), len(cell) + 3) for key, cell in cells.items()}
                print("  ".join(key.ljust(width) for key, width in widths.items()))
            print("  ".join(cell.ljust(widths[key]) for key, cell in cells.items()), flush=True)
            stored_rows.append({key: _normalize_value(value) for key, value in row.items()})
            self.write_file()
        return stored_rows

    def write_file(self) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(_serialize_report(self.data) + "\n")
