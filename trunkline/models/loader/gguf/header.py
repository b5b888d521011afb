"""Parses the metadata and tensor table of one GGUF file.

`gguf.GGUFReader` needs the whole file, and creates NumPy arrays for each token, which takes many seconds for a large
vocabulary. This parser reads only the header's byte range, and decodes an array of strings only when it is used.
"""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.errors import StartupError
from trunkline.models.loader.gguf.tensor_types import TensorType, find_tensor_type

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DEFAULT_ALIGNMENT = 32
_MIN_READ_BYTES, _MAX_HEADER_BYTES = 1 << 20, 256 << 20
_LENGTH = struct.Struct("<Q")

Metadata = dict[str, Any]


class GgufFile(NamedTuple):
    name: str
    size: int
    read_range: Callable[[int, int], bytes]
    """Returns the bytes at an offset and size."""


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """In PyTorch's order, which is the reverse of the file's."""
    type: TensorType
    file: GgufFile
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_size * self.type.block_bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class StringArray:
    encoded: bytes

    def __iter__(self) -> Iterator[str]:
        encoded, position = self.encoded, 0
        while position < len(encoded):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(encoded, position)[0]
            yield encoded[start:position].decode(errors="replace")


def is_gguf_file(path: Path) -> bool:
    # The files in Ollama's store have no extension.
    if path.suffix == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _make_truncation_error(file: GgufFile, min_size: int) -> StartupError:
    return StartupError(
        f"{file.name} is truncated or corrupted: it has {file.size:,} bytes, but its header implies at least "
        f"{min_size:,}. Download it again."
    )


class _HeaderReader:
    def __init__(self, file: GgufFile) -> None:
        self._file, self._buffer, self.position = file, b"", 0

    def _extend_buffer(self, end: int) -> None:
        if end > self._file.size:
            raise _make_truncation_error(self._file, end)
        if end > _MAX_HEADER_BYTES:
            raise StartupError(f"{self._file.name} is corrupted: its header exceeds {_MAX_HEADER_BYTES >> 20} MiB.")
        start = len(self._buffer)
        self._buffer += self._file.read_range(start, min(max(2 * end, _MIN_READ_BYTES), self._file.size) - start)
        if len(self._buffer) < end:
            raise _make_truncation_error(self._file._replace(size=len(self._buffer)), end)

    def read_bytes(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._buffer):
            self._extend_buffer(self.position)
        return self._buffer[start : self.position]

    def read_scalars(self, code: str, count: int = 1) -> tuple[Any, ...]:
        content = self.read_bytes(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", content)

    def read_string(self) -> str:
        return self.read_bytes(*self.read_scalars("Q")).decode(errors="replace")

    def _read_string_array(self, count: int) -> StringArray:
        # A vocabulary and its merges have up to a million strings, so this loop makes no method calls.
        position, buffer, unpack_length = self.position, self._buffer, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(buffer):
                self._extend_buffer(position + 8)
                buffer = self._buffer
            position += 8 + unpack_length(buffer, position)[0]
        return StringArray(self.read_bytes(position - self.position))

    def read_value(self, key: str) -> Any:
        (value_type,) = self.read_scalars("I")
        if value_type == _STRING:
            return self.read_string()
        if value_type in _SCALAR_CODES:
            return self.read_scalars(_SCALAR_CODES[value_type])[0]
        if value_type == _ARRAY:
            value_type, count = *self.read_scalars("I"), *self.read_scalars("Q")
            if value_type == _STRING:
                return self._read_string_array(count)
            if value_type in _SCALAR_CODES:
                return self.read_scalars(_SCALAR_CODES[value_type], count)
        raise StartupError(f"{self._file.name} is corrupted: the key {key!r:.80} has the value type {value_type}.")

    def read_tensor_info(self) -> TensorInfo:
        name, shape = self.read_string(), self.read_scalars("Q", *self.read_scalars("I"))[::-1]
        type_id, offset = *self.read_scalars("I"), *self.read_scalars("Q")
        if (tensor_type := find_tensor_type(type_id)) is None:
            raise StartupError(
                f"{self._file.name} stores {name} in the tensor type with ID {type_id}, which is not supported. "
                "Choose another quantization, such as Q4_K_M or Q8_0."
            )
        if not shape or 0 in shape or shape[-1] % tensor_type.block_size:
            raise StartupError(f"{self._file.name} is corrupted: {name} has type {tensor_type.name} and shape {shape}.")
        return TensorInfo(name, shape, tensor_type, self._file, offset)


def read_header(file: GgufFile) -> tuple[Metadata, list[TensorInfo]]:
    """Return the metadata and tensors of `file`, after checking that it is long enough for every tensor."""
    reader = _HeaderReader(file)
    if reader.read_bytes(len(MAGIC)) != MAGIC:
        raise StartupError(f"{file.name} is not a GGUF file: it does not start with {MAGIC.decode()}.")
    (version,) = reader.read_scalars("I")
    if version not in _VERSIONS:
        raise StartupError(f"{file.name} has GGUF version {version}, but only little-endian versions 2 and 3 load.")
    tensor_count, key_count = reader.read_scalars("Q", 2)
    metadata = {(key := reader.read_string()): reader.read_value(key) for _ in range(key_count)}
    tensors = [reader.read_tensor_info() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise StartupError(f"{file.name} sets general.alignment={alignment!r}, but it must be a positive integer.")
    data_start = reader.position + -reader.position % alignment
    tensors = [tensor._replace(offset=data_start + tensor.offset) for tensor in tensors]
    if (end := max((tensor.offset + tensor.size for tensor in tensors), default=0)) > file.size:
        raise _make_truncation_error(file, end)
    return metadata, tensors
