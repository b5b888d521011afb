"""Lists, downloads and partially reads the files of a Hugging Face Hub repository."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_url, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx

from trunkline.errors import StartupError

# A snapshot without files is the only way to resolve a revision and cache its listing in one call.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


@contextmanager
def _convert_download_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise StartupError(
            f"The download of {repository} was interrupted ({type(error).__name__}: {error}). Check the connection "
            "and start again. Completed files are not downloaded again."
        ) from error
    except (OSError, HFValidationError) as error:
        raise StartupError(
            f"{repository} is not a local path, and downloading it from the Hub failed: {error}"
        ) from error


def download_snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the files that match `patterns`. Return their directory, whose name is the commit hash."""
    with _convert_download_errors(repository):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))


def list_local_files(directory: Path, pattern: str = "**/*") -> dict[str, int]:
    """Return the size of each file in `directory` that matches `pattern`, by relative path."""
    paths = filter(Path.is_file, directory.glob(pattern))
    return {path.relative_to(directory).as_posix(): path.stat().st_size for path in paths}


def list_repository_files(repository: str, snapshot: Path) -> dict[str, int]:
    """Return the size of each file in the commit of `snapshot`, by path, whether or not it is downloaded."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(repository, revision=snapshot.name)}
    except CachedRepoTreeNotFoundError:
        # The Hub is unreachable, and the client that filled the cache stored no listing.
        return list_local_files(snapshot)


def read_remote_range(repository: str, commit: str, file_name: str, start: int, size: int) -> bytes:
    """Return `size` bytes of a file from offset `start`, without downloading the rest."""
    url = hf_hub_url(repository, file_name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    with (
        _convert_download_errors(repository),
        http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response,
    ):
        hf_raise_for_status(response)
        # A mirror may ignore the Range header and send the whole file.
        position, content = start if response.status_code == 206 else 0, bytearray()
        for chunk in response.iter_bytes():
            content += chunk[max(start - position, 0) :]
            position += len(chunk)
            if len(content) >= size:
                break
        return bytes(content[:size])
