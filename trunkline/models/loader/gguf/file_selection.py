"""Selects one model's files among the GGUF files of a directory or repository."""

import re
from collections.abc import Collection

from trunkline.errors import StartupError

DEFAULT_TAG = "Q4_K_M"
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# Vision projectors, importance matrices and draft models are published beside the models.
_AUXILIARY_FILE = re.compile(r"mmproj|imatrix\.gguf$|(?:^|/)mtp-[^/]*$", re.IGNORECASE)


def list_shards(file_name: str) -> list[str]:
    """Return the names of all shards of the model to which `file_name` belongs."""
    if not (match := _SHARD_SUFFIX.search(file_name)) or not (count := int(match[1])):
        return [file_name]
    return [_SHARD_SUFFIX.sub(f"-{index + 1:05}-of-{count:05}", file_name) for index in range(count)]


def list_models(file_names: Collection[str]) -> list[str]:
    """Return the name of the first shard of each GGUF model in `file_names`."""
    names = (name for name in file_names if name.endswith(".gguf") and not _AUXILIARY_FILE.search(name))
    return sorted({list_shards(name)[0] for name in names})


def select_model(location: str, file_names: Collection[str], tag: str | None) -> str:
    """Return a file of the model that `tag`, a quantization or a file name, selects."""
    models = list_models(file_names)
    if not models:
        raise StartupError(f"{location} has no GGUF model.")
    if tag in file_names:
        return str(tag)
    if tag is None and len(models) == 1:
        return models[0]
    # The tag must end the name, so that Q4_K selects neither Q4_K_M nor IQ4_K.
    pattern = re.compile(rf"(?:^|[-._/]){re.escape(tag or DEFAULT_TAG)}(?:\.gguf)?$", re.IGNORECASE)
    matches = [name for name in models if pattern.search(_SHARD_SUFFIX.sub("", name))]
    # Unsloth publishes both NAME-TAG and NAME-UD-TAG for some tags.
    matches = [name for name in matches if "-UD-" not in name] or matches
    if len(matches) != 1:
        raise StartupError(
            f"{location} has {len(matches) or 'no'} GGUF models that match {tag or DEFAULT_TAG}. Pass {location}:TAG "
            f"with the quantization or the name of one of these files: {', '.join(matches or models)}."
        )
    return matches[0]
