"""Stores self-check reports. A report's statistics are part of the fingerprint, so stored blocks depend on them."""

import json
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from trunkline.kernels.kv_layout import LayerFormat
from trunkline.worker.fingerprint import compute_hash
from trunkline.worker.kv_quantization.self_check import QuantizationReport

logger = logging.getLogger(__name__)

_HEADER_OFFSET = 8


def get_state_directory() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (never raises)
    return Path(state, "trunkline")


def get_report_path(key: str) -> Path:
    return get_state_directory() / "kv-checks" / f"{key}.safetensors"


def load_report(path: Path) -> tuple[Tensor, QuantizationReport] | None:
    """Return `None` if the file is missing or corrupted. Any other I/O error is raised."""
    try:
        # `safe_open` does not distinguish a missing file from an unreadable one.
        data = path.read_bytes()
        statistics = load(data).get("statistics")
    except (FileNotFoundError, NotADirectoryError, SafetensorError):
        return None
    header_size = int.from_bytes(data[:_HEADER_OFFSET], "little")
    metadata = json.loads(data[_HEADER_OFFSET : _HEADER_OFFSET + header_size]).get("__metadata__") or {}
    if metadata.get("checksum") != compute_hash(statistics, metadata.get("verdict")) or statistics is None:
        return None
    fields = json.loads(metadata["verdict"])
    return statistics, QuantizationReport(
        formats=tuple(LayerFormat(key_bits=keys, value_bits=values) for keys, values in fields["formats"]),
        kl=fields["kl"],
        requested_kl=fields["requested_kl"],
        budget=fields["budget"],
        rounding_kl=fields["rounding_kl"],
    )


def _serialize_metrics(report: QuantizationReport) -> dict[str, float | None]:
    """Return the metrics of `report`. The keys are a stored format."""
    return {
        "kl": report.kl,
        "requested_kl": report.requested_kl,
        "budget": report.budget,
        "rounding_kl": report.rounding_kl,
    }


def save_report(path: Path, statistics: Tensor, report: QuantizationReport) -> None:
    formats = [[layer.key_bits, layer.value_bits] for layer in report.formats]
    text = json.dumps({"formats": formats, **_serialize_metrics(report)})
    metadata = {"verdict": text, "checksum": compute_hash(statistics, text)}
    write_report_file(path, save({"statistics": statistics}, metadata))


def write_report_file(path: Path, data: bytes) -> None:
    """Replace the file at `path` atomically, so that another engine never reads a partial report."""
    temporary_path = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    except OSError as error:
        logger.warning("The self-check will run at every startup because its report cannot be saved: %s", error)
        with suppress(OSError):
            temporary_path.unlink()
