"""The Python API, which runs the server's front end and engine in the calling process."""

from trunkline.api.async_engine import AsyncEngine
from trunkline.api.engine import Engine
from trunkline.api.results import Delta, Result

__all__ = ["AsyncEngine", "Delta", "Engine", "Result"]
