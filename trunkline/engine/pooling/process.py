"""The functions that the server calls in a pooling model's process. Importing this module does not import PyTorch."""

import gc
import threading
from typing import Protocol

from trunkline.config.engine_options import EngineOptions
from trunkline.protocol.cache_control import Scope
from trunkline.protocol.pooling import PoolingInfo, PoolingItem, PoolingOutput, PoolingTask
from trunkline.system.child_process import bind_to_parent
from trunkline.system.logging_config import configure_logging


class PoolingRunner(Protocol):
    info: PoolingInfo

    def run_batch(self, items: list[PoolingItem]) -> PoolingOutput: ...

    def flush_cache(self, scope: Scope) -> None: ...


_state = threading.local()
"""Holds the `runner` that `load_model` created for the executor's worker."""


def get_pooling_model_names(options: EngineOptions) -> dict[PoolingTask, str]:
    names: dict[PoolingTask, str | None] = {"embed": options.embedding_model, "rerank": options.reranker_model}
    return {task: name for task, name in names.items() if name}


def create_runner(task: PoolingTask, name: str, options: EngineOptions) -> PoolingRunner:
    """Load the model `name`. Only the device, the threads and the cache's maximum age come from `options`."""
    from trunkline.engine.pooling.checkpoint import load_pooling_checkpoint, runs_in_engine

    checkpoint = load_pooling_checkpoint(name)
    if runs_in_engine(task, checkpoint):
        from trunkline.engine.pooling.decoder import DecoderRunner

        return DecoderRunner(task, checkpoint, options)
    from trunkline.engine.pooling.encoder import EncoderRunner

    return EncoderRunner(task, checkpoint, options)


def initialize_process() -> None:
    # The server handles signals sent to the process group, and then stops this process.
    bind_to_parent()
    configure_logging()
    from tqdm import tqdm

    # The default lock of tqdm is a semaphore, which an abrupt exit would leak.
    tqdm.set_lock(threading.RLock())


def load_model(task: PoolingTask, name: str, options: EngineOptions) -> PoolingInfo:
    _state.runner = create_runner(task, name, options)
    gc.freeze()
    return _state.runner.info


def run_batch(items: list[PoolingItem]) -> PoolingOutput:
    return _state.runner.run_batch(items)


def flush_cache(scope: Scope) -> None:
    _state.runner.flush_cache(scope)
