"""A model in one GGUF file or several shards, on disk or on the Hub. Describing it reads only the headers."""

from __future__ import annotations

from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline.errors import StartupError
from trunkline.models.loader.gguf.config import Config, build_config, check_architecture
from trunkline.models.loader.gguf.file_selection import list_shards
from trunkline.models.loader.gguf.header import GgufFile, TensorInfo, read_header
from trunkline.models.loader.gguf.tensor_types import FLOAT_DTYPES
from trunkline.models.loader.gguf.tokenizer import list_end_tokens
from trunkline.models.loader.hub import read_remote_range

if TYPE_CHECKING:
    from trunkline.models.loader.gguf.tensor_map import TensorView

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_FLOAT32_DIGITS = 6


def _read_local_range(path: Path, start: int, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)
    except OSError as error:
        raise StartupError(f"Failed to read {path}: {error.strerror}.") from error


class GgufModel:
    def __init__(
        self, directory: Path, file_name: str, repository: str | None = None, remote_sizes: dict[str, int] | None = None
    ) -> None:
        """Read the headers of `file_name` and its other shards from `directory`, or else from `repository`."""
        self.files: list[GgufFile] = []
        for name in list_shards(file_name):
            if (path := directory / name).is_file():
                self.files.append(GgufFile(name, path.stat().st_size, partial(_read_local_range, path)))
            elif repository and remote_sizes and name in remote_sizes:
                read_range = partial(read_remote_range, repository, directory.name, name)
                self.files.append(GgufFile(name, remote_sizes[name], read_range))
            else:
                raise StartupError(f"{repository or directory} is missing the shard {name}.")
        self.name = self.files[0].name
        self.metadata, tensors = read_header(self.files[0])
        check_architecture(self.name, self.metadata)
        if (shard_count := self.metadata.get("split.count") or 1) != len(self.files):
            raise StartupError(
                f"{self.name} sets split.count={shard_count}, but its name implies {len(self.files)}. The names of "
                "shards must end in the form -00001-of-00003.gguf."
            )
        tensors += [tensor for file in self.files[1:] for tensor in read_header(file)[1]]
        self.tensors: dict[str, TensorInfo] = {tensor.name: tensor for tensor in tensors}

    @cached_property
    def _architecture_config(self) -> Config:
        return build_config(self.name, self.metadata, self.tensors)

    @cached_property
    def tensor_views(self) -> dict[str, TensorView]:
        # The HTTP process needs only the tokenizer, so it does not import the model's layers.
        from trunkline.models.config_parser import parse_config
        from trunkline.models.loader.gguf.tensor_map import map_tensors

        config = parse_config(self._architecture_config)
        return map_tensors(self.name, self.metadata["general.architecture"], self.tensors, config)

    @cached_property
    def config(self) -> Config:
        """The equivalent config.json, with the format of each quantized tensor."""
        type_sizes: Counter[str] = Counter()
        for view in self.tensor_views.values():
            type_sizes[view.stored.type.name] += view.stored.size
        formats = {name: view.format for name, view in self.tensor_views.items() if view.format}
        if not formats:
            return self._architecture_config | {"dtype": FLOAT_DTYPES[type_sizes.most_common()[0][0]]}
        label = "+".join(name for name, _ in type_sizes.most_common() if name not in FLOAT_DTYPES)
        quantization = {"quant_method": "gguf", "name": label, "formats": formats}
        return self._architecture_config | {"dtype": "bfloat16", "quantization_config": quantization}

    @property
    def generation_config(self) -> dict[str, Any]:
        """The equivalent generation_config.json."""
        stored = {name: self.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
        sampling = {
            name: round(value, _FLOAT32_DIGITS) if type(value) is float else value for name, value in stored.items()
        }
        return sampling | {"eos_token_id": list_end_tokens(self.metadata)}
