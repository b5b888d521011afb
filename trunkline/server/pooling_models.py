"""Starts the models of `--embedding-model` and `--reranker-model`."""

import logging
from contextlib import ExitStack

from trunkline.client.pooling_client import PoolingClient
from trunkline.config.engine_options import EngineOptions
from trunkline.engine.pooling.process import get_pooling_model_names
from trunkline.frontend.pooling_inputs import PoolingTokenizer
from trunkline.protocol.pooling import PoolingTask

logger = logging.getLogger(__name__)


class PoolingModel:
    def __init__(self, client: PoolingClient) -> None:
        client.wait_until_ready()
        self.client, self.name, self.info = client, client.name, client.info
        self.tokenizer = PoolingTokenizer(client.task, client.info)


def start_pooling_models(
    options: EngineOptions, stall_timeout: float, stack: ExitStack
) -> dict[PoolingTask, PoolingModel]:
    """Block until the models are loaded. `stack` stops them.

    Call this before starting the engine, whose memory plan then divides only the memory that they leave free.
    """
    clients = []
    for task, name in get_pooling_model_names(options).items():
        clients.append(PoolingClient(task, name, options, stall_timeout))
        stack.callback(clients[-1].stop_process)
    models = {client.task: PoolingModel(client) for client in clients}
    for task, model in models.items():
        backend = "the engine" if model.info.is_decoder else "sentence-transformers"
        logger.info("Loaded %s in %s, to %s up to %d tokens.", model.name, backend, task, model.info.max_model_len)
    return models
