"""Trunkline: an LLM server that computes, stores and reads a shared prefix once."""

from typing import TYPE_CHECKING, Any

from trunkline.errors import InvalidRequestError, StartupError, TrunklineError
from trunkline.protocol.request import SamplingParams

if TYPE_CHECKING:
    from trunkline.api import AsyncEngine, Engine

__all__ = [
    "AsyncEngine",
    "Engine",
    "InvalidRequestError",
    "SamplingParams",
    "StartupError",
    "TrunklineError",
]


def __getattr__(name: str) -> Any:
    # Importing PyTorch takes seconds, so it is deferred to keep `trunkline --help` fast.
    if name in ("AsyncEngine", "Engine"):
        from trunkline import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
