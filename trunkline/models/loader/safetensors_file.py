"""Indexes a safetensors file, and maps its tensors one at a time."""

import json
import math
import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trunkline.errors import StartupError

FLOAT_DTYPES = ("BF16", "F16", "F32")
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}
_HEADER_OFFSET = 8


class StoredTensor(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def select_expert(self, expert: int) -> "StoredTensor":
        return self._replace(shape=self.shape[1:], offset=self.offset + expert * self.byte_count // self.shape[0])

    def map_tensor(self) -> Tensor:
        """Return a view of the file. Only the pages that are read become resident, and only while the view exists."""
        skipped_bytes = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            mapping = mmap.mmap(
                file.fileno(),
                skipped_bytes + self.byte_count,
                access=mmap.ACCESS_COPY,
                offset=self.offset - skipped_bytes,
            )
        return torch.frombuffer(mapping, dtype=_DTYPES[self.dtype], offset=skipped_bytes).view(self.shape)


def list_stored_tensors(path: Path) -> list[StoredTensor]:
    # `safe_open` validates the header against the file's size, but it keeps every page that it reads resident, and
    # reopening it for each tensor would parse the header thousands of times.
    try:
        with safe_open(path, framework="pt"), path.open("rb") as file:
            header_size = int.from_bytes(file.read(_HEADER_OFFSET), "little")
            header = json.loads(file.read(header_size))
    except SafetensorError as error:
        raise StartupError(f"{path} is corrupted or incomplete: {error}") from error
    header.pop("__metadata__", None)
    data_offset = _HEADER_OFFSET + header_size
    return [
        StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), data_offset + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
