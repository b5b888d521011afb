"""Starts or joins a Ray cluster, and deploys the replicas on it."""

import logging
import math
import os
import platform
import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trunkline.client.engine_client import EngineClient
from trunkline.client.replicas.reaper import start_reaper
from trunkline.config.engine_options import EngineOptions
from trunkline.errors import StartupError
from trunkline.models.sharding import list_tensor_parallel_sizes
from trunkline.system.resource_limits import count_usable_cores

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 256 << 20


def check_ray_is_installed() -> None:
    if find_spec("ray") is None:
        raise StartupError(
            "--replicas and --ray-address require Ray Serve, which is not installed. Ray needs Python 3.14, because it "
            f"has no build for Python 3.15, and this is Python {platform.python_version()}. "
            "In a clone, with Python 3.14, run: pip install '.[replicas]'"
        )


def _connect_to_ray(address: str | None, rank_count: int) -> Any:
    """Return the initialized `ray` module. It reads its environment variables on import, so they are set first."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is None:
        # Access to Ray's ports allows code execution, so a private cluster binds to loopback and requires a token.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    private_cluster_options = {
        "num_cpus": rank_count,
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
    }
    try:
        ray.init(address or "local", logging_level=logging.ERROR, **({} if address else private_cluster_options))
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"Cannot use the Ray cluster at {address or 'this machine'}: {error}") from None
    signal.signal(signal.SIGTERM, sigterm_handler)
    return ray


def _check_capacity(options: EngineOptions, replica_count: int, resource_name: str, node_counts: list[int]) -> None:
    """Raise `StartupError` unless nodes with `node_counts` GPUs or CPUs have one for each rank of each replica."""

    def can_place(rank_count: int) -> bool:
        return sum(count // rank_count for count in node_counts) >= replica_count

    if not can_place(1):
        raise StartupError(
            f"--replicas {replica_count} requires one {resource_name} per replica, "
            f"but the cluster has {sum(node_counts)}."
        )
    if not can_place(size := options.tensor_parallel_size):
        # The launcher imports this module before it imports transformers without PyTorch.
        from trunkline.models.config_parser import parse_config
        from trunkline.models.loader.checkpoint import fetch_config

        config = parse_config(fetch_config(options.model, options.revision))
        raise StartupError(
            f"--replicas {replica_count} with --tensor-parallel-size {size} requires {size} {resource_name}s on one "
            f"node for each replica, but the nodes have {', '.join(map(str, node_counts))}. "
            f"Sizes that work: {', '.join(map(str, filter(can_place, list_tensor_parallel_sizes(config))))}."
        )


def _plan_replica_resources(
    options: EngineOptions, replica_count: int, node_resources: list[dict[str, float]], *, is_local: bool
) -> tuple[EngineOptions, dict[str, int]]:
    """Return the engine options and the Ray actor options of each replica."""
    if ":" in options.device:
        raise StartupError(
            f"--device {options.device} cannot be used with replicas, because Ray assigns each replica's GPU. "
            "Select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    uses_gpu = options.device == "cuda" or (
        options.device == "auto" and options.kernels != "cpu" and any("GPU" in node for node in node_resources)
    )
    resource_name, rank_count = "GPU" if uses_gpu else "CPU", options.tensor_parallel_size
    _check_capacity(options, replica_count, resource_name, [int(node.get(resource_name, 0)) for node in node_resources])
    model_directory = Path(options.model).expanduser()
    options = replace(
        options,
        model=str(model_directory.resolve()) if model_directory.exists() else options.model,
        cache_dir=options.cache_dir and str(Path(options.cache_dir).expanduser().resolve()),
        engines_on_host=math.ceil(replica_count / len(node_resources)),
        device="cuda" if uses_gpu else "cpu",
        threads=options.threads or (max(1, count_usable_cores() // replica_count) if is_local else None),
    )
    # A replica is one actor, so Ray takes all of its GPUs from one node, and makes only those visible to it.
    return options, {"num_cpus": 0 if uses_gpu else rank_count, "num_gpus": rank_count if uses_gpu else 0}


@contextmanager
def deploy_replicas(
    options: EngineOptions,
    replica_count: int,
    address: str | None,
    application_name: str,
    stall_timeout: float,
    tokenizer_json: str | None,
    end_tokens: frozenset[int],
) -> Iterator[EngineClient]:
    """Deploy the replicas and yield their client. An existing application named `application_name` is replaced."""
    ray = _connect_to_ray(address, replica_count * options.tensor_parallel_size)
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from trunkline.client.replicas.deployment import Replica
    from trunkline.client.replicas.replica_client import ReplicaEngineClient
    from trunkline.client.replicas.router import PrefixRouter

    logging_config = {"log_level": "ERROR", "enable_access_log": False}
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(start_reaper())
        stack.callback(ray.shutdown)
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        options, actor_options = _plan_replica_resources(
            options, replica_count, node_resources, is_local=address is None
        )
        serve.start(proxy_location="Disabled", logging_config=logging_config)
        stack.callback(serve.delete, application_name)
        deployment = serve.deployment(
            Replica,
            num_replicas=replica_count,
            ray_actor_options=actor_options,
            # The HTTP server already limits the number of queued requests.
            max_ongoing_requests=1 << 20,
            health_check_period_s=1,
            max_constructor_retry_count=2,
            request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        )
        logger.info("Starting %d replicas.", replica_count)
        try:
            handle = serve.run(
                deployment.bind(options, stall_timeout, tokenizer_json, end_tokens),
                name=application_name,
                route_prefix=None,
                logging_config=logging_config,
            )
        except RuntimeError as error:
            startup_errors = re.findall(
                r"StartupError: (.*)", serve.status().applications[application_name].deployments["Replica"].message
            )
            raise StartupError(
                f"A replica failed to start: {startup_errors[-1] if startup_errors else error}"
            ) from None
        yield ReplicaEngineClient(handle, options, replica_count=replica_count, is_disk_shared=len(node_resources) == 1)
