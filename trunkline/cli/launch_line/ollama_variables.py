"""Ollama's environment variables. They apply only where no flag, variable or file of Trunkline's sets the option."""

import logging
import os

from trunkline.errors import StartupError

logger = logging.getLogger(__name__)

_KV_CACHE_TYPES = ("f16", "q8_0", "q4_0")


def _read_variable(name: str) -> str:
    # Ollama also strips quotes, which remain in a value from a Compose file or from Windows' `set`.
    return os.environ.get(name, "").strip().strip("\"'")


def read_ollama_context_length() -> int | None:
    value = _read_variable("OLLAMA_CONTEXT_LENGTH") or "0"
    if not value.isdecimal() or int(value) == 1:
        raise StartupError(f"OLLAMA_CONTEXT_LENGTH must be an integer of at least 2, or 0, but is {value!r}.")
    return int(value) or None


def read_ollama_kv_cache_type() -> str | None:
    value = _read_variable("OLLAMA_KV_CACHE_TYPE").lower()
    if value and value not in _KV_CACHE_TYPES:
        raise StartupError(f"OLLAMA_KV_CACHE_TYPE must be one of {', '.join(_KV_CACHE_TYPES)}, but is {value!r}.")
    # Ollama's f16 means unquantized, and a model whose activations overflow float16 needs the default format.
    if value in ("", "f16"):
        return None
    logger.info("OLLAMA_KV_CACHE_TYPE selects --kv-cache-type %s.", value)
    return value
