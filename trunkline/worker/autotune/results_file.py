"""The tuner's results for one combination of GPU, driver, libraries and kernel source, kept between starts."""

import hashlib
import json
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton

import trunkline.kernels
from trunkline.kernels.triton.ops import TritonOps

logger = logging.getLogger(__name__)


class Selection(NamedTuple):
    candidate: str
    """The `repr` of the candidate that passed its check and was fastest."""
    timing: list[float]
    """Empty if it was not timed."""
    is_fallback: bool


def describe_environment(ops: TritonOps) -> dict[str, str]:
    sources = hashlib.sha256()
    for directory in (Path(trunkline.kernels.__file__).parent, Path(__file__).parent):
        for path in sorted(directory.rglob("*.py")):
            sources.update(path.read_bytes())
    device, driver = "interpreter", ""
    if ops.device.type == "cuda":
        device = torch.cuda.get_device_name(ops.device)
        # The loaded library's file name has the driver's full version, which CUDA's API does not report.
        driver = " ".join(sorted(set(re.findall(r"\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text()))))
    return {
        "device": f"{device}, {ops.gpu.multiprocessors} multiprocessors",
        "driver": driver,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "dtype": str(ops.precision.weights),
        "sources": sources.hexdigest(),
    }


class ResultsFile:
    """Variants are keyed by name, so models share the results of the shapes that they have in common."""

    def __init__(self, ops: TritonOps) -> None:
        self._environment = describe_environment(ops)
        name = hashlib.sha256(json.dumps(self._environment).encode()).hexdigest()[:32]
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
        self.path = Path(cache_home, "trunkline", "kernels", f"{name}.json")

    def _read(self) -> tuple[dict[str, Selection], list[str]]:
        """Return nothing for a missing or unreadable file: the results are measured again."""
        try:
            stored = json.loads(self.path.read_bytes())
            return {name: Selection(**fields) for name, fields in stored["selections"].items()}, [*stored["crashes"]]
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}, []

    def load(self) -> dict[str, Selection]:
        return self._read()[0]

    def load_crashes(self) -> list[str]:
        """Return the candidates that have hung or faulted the device."""
        return self._read()[1]

    def update(self, selections: dict[str, Selection]) -> None:
        stored, crashes = self._read()
        self._write(stored | selections, crashes)

    def record_crash(self, candidate: str) -> None:
        stored, crashes = self._read()
        self._write(stored, [*crashes, candidate])

    def _write(self, selections: dict[str, Selection], crashes: list[str]) -> None:
        fields = {name: selection._asdict() for name, selection in selections.items()}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Replicas on one host may write at the same time.
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, suffix=".tmp", delete=False) as file:
                json.dump({"environment": self._environment, "selections": fields, "crashes": crashes}, file, indent=1)
            Path(file.name).replace(self.path)
        except OSError as error:
            logger.warning("Cannot write %s, so the kernel self-test will run at every start: %s", self.path, error)
