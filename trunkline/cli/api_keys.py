"""API keys from environment variables: which ones `serve` accepts, and where the client commands may send them."""

import logging
import os
import string
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import typer

from trunkline.errors import StartupError

if TYPE_CHECKING:
    from trunkline.server.tenants import Tenants

logger = logging.getLogger(__name__)

_MAX_WORD_LENGTH = 15
_LOCAL_HOSTS = {"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}


def _check_variable(name: str, keys: list[str]) -> None:
    """Reject a passphrase in the variable `name`, if `keys` came from it. Each of its words would be a valid key."""
    value = os.environ.get(name, "")
    if not value or value.split() != keys:
        return
    if not keys:
        raise StartupError(f"{name} contains only whitespace. Set it to a key, or unset it.")
    stripped_keys = [key.strip(string.punctuation) for key in keys]
    if len(keys) == 1 or not any(len(key) <= _MAX_WORD_LENGTH and (key.isalpha() or not key) for key in stripped_keys):
        return
    message = (
        f"Whitespace separates keys in {name}, so it defines {len(keys)} keys, and some are plain words. "
        "Remove the whitespace, or run `trunkline key` to generate each key."
    )
    # Two words are more often two short keys, which is documented usage, than a passphrase.
    if len(keys) > 2 or keys[0].lower() == "bearer":
        raise StartupError(message)
    logger.warning("%s", message)


def _read_other_servers_keys() -> list[str]:
    """Return the keys that vLLM or llama.cpp would require in this environment."""
    for name, separator in (("VLLM_API_KEY", "\0"), ("LLAMA_API_KEY", ",")):
        if value := os.environ.get(name):
            logger.info("Requests need the API key in %s, because no other key is configured.", name)
            return [key.strip() for key in value.split(separator)]
    return []


def load_tenants(api_keys: list[str] | None, admin_keys: list[str] | None, keys_file: Path | None) -> "Tenants":
    from trunkline.server.tenants import Tenants

    api_keys, admin_keys = api_keys or [], admin_keys or []
    if not (api_keys or admin_keys or keys_file) and (other_keys := _read_other_servers_keys()):
        return Tenants.load(other_keys)
    _check_variable("TRUNKLINE_API_KEY", api_keys)
    _check_variable("TRUNKLINE_ADMIN_KEY", admin_keys)
    return Tenants.load(api_keys, admin_keys, keys_file)


def _parse_origin(url: str) -> tuple[str, str | None, int] | None:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    return parts.scheme, "localhost" if parts.hostname in _LOCAL_HOSTS else parts.hostname, port


def _is_own_server(url: str) -> bool:
    """Return whether `url` is `TRUNKLINE_URL`, or the address at which `serve` listens in this environment."""
    host, port = os.environ.get("TRUNKLINE_HOST") or "localhost", os.environ.get("TRUNKLINE_PORT") or 8000
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    own_urls = [f"http://{address}", f"https://{address}", *filter(None, [os.environ.get("TRUNKLINE_URL")])]
    return (origin := _parse_origin(url)) is not None and origin in map(_parse_origin, own_urls)


def select_client_key(context: typer.Context, parameter: typer.CallbackParam, key: str | None) -> str | None:
    """Return the key to send to the command's `url`, which must be an eager parameter.

    A key from the environment is sent only to the environment's own server. Of several keys, the first is sent.
    """
    source = context.get_parameter_source(parameter.name or "")
    if not key or source is None or source.name != "ENVIRONMENT":
        return key
    if (url := context.params.get("url")) and not _is_own_server(url):
        typer.echo(
            f"{parameter.envvar} is not sent, because this server is not TRUNKLINE_URL or the local default. "
            f"Set TRUNKLINE_URL to this server, or pass {parameter.opts[0]}.",
            err=True,
        )
        return None
    return next(iter(key.split()), None)
