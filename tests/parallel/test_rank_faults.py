"""Tests a real server with two ranks: its sockets, its reports, and ranks that die or hang."""

import ipaddress
import re
from contextlib import suppress

import httpx
import openai
import psutil
import pytest

from testing.random_models import make_greedy_params
from tests.cli.helpers import run_cli
from tests.engine_helpers import make_tiny_engine
from tests.server.conftest import model_directory, tokenizer  # noqa: F401 (fixtures)
from tests.server.harness import make_random_text, wait_until
from tests.server.processes import get_child_processes, has_exited, run_server_process
from tests.server.test_faults import LONG_REQUEST, create_completions_client, get_health_status
from trunkline.errors import EngineStoppedError


@pytest.fixture(scope="module")
def server(model_directory, tmp_path_factory):  # noqa: F811
    flags = ("-tp", 2, "--stall-timeout", 10, "--cache-dir", tmp_path_factory.mktemp("kv"))
    with run_server_process(model_directory, *flags) as (process, url):
        yield process, url
        descendants = get_child_processes(process)
        # Not even a follower that hangs may outlive a killed server.
        get_rank_processes(url)[1].suspend()
    wait_until(lambda: all(map(has_exited, descendants)))


def get_rank_processes(url):
    return [psutil.Process(rank["pid"]) for rank in httpx.get(f"{url}/cache").json()["ranks"]]


def test_ranks_listen_only_on_loopback(server):
    sockets = [entry for process in get_rank_processes(server[1]) for entry in process.net_connections()]
    addresses = [ipaddress.ip_address(entry.laddr.ip) for entry in sockets if entry.status == psutil.CONN_LISTEN]
    # The rendezvous store and each rank's gloo device.
    assert len(addresses) == 3 and all(address.is_loopback for address in addresses)


def test_ps_and_the_metrics_show_each_rank(server):
    url = server[1]
    stats, table = httpx.get(f"{url}/cache").json(), run_cli("ps", url).stdout
    metrics = httpx.get(url.removesuffix("v1") + "metrics").text
    assert stats["kv_bytes_total"] == sum(rank["kv_bytes"] for rank in stats["ranks"])
    for index, rank in enumerate(stats["ranks"]):
        assert re.search(rf"{index} +cpu +{rank['pid']}", table)
        sample = re.search(rf'rank_memory_bytes{{.*kind="weight".*rank="{index}".*}} (\S+)', metrics)
        assert float(sample[1]) == rank["weight_bytes"] < 0.51 * stats["weight_bytes"]


def test_a_grammar_constrains_the_output(server):
    completion = create_completions_client(server[1]).create(
        model="", prompt="hi", extra_body={"guided_choice": ["the first choice"]}
    )
    assert completion.choices[0].text == "the first choice"


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_hung_follower_fails_the_requests_and_restarts_the_group(server, fault):
    url = server[1]
    lease_request = {"prompt": make_random_text(300), "max_tokens": 5, "temperature": 0, "prompt_cache": {"ttl": "1h"}}
    before, ranks = httpx.post(f"{url}/completions", json=lease_request, timeout=60).json(), get_rank_processes(url)
    stream = create_completions_client(url).create(**LONG_REQUEST, stream=True)
    getattr(ranks[1], fault)()
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert httpx.post(f"{url}/completions", json=lease_request).status_code == 503
    wait_until(lambda: get_health_status(url) == 200, 300)
    after = httpx.post(f"{url}/completions", json=lease_request, timeout=60).json()
    assert all(map(has_exited, ranks))
    assert after["prompt_cache"]["tier"] == "disk" and after["choices"] == before["choices"]


def test_an_interrupted_step_stops_the_ranks_of_the_python_api(tiny_model, monkeypatch):
    """The ranks may be in different collectives afterwards, so another step could give wrong results."""

    def interrupt_collective(x):
        raise KeyboardInterrupt

    engine = make_tiny_engine(tiny_model[0], tensor_parallel_size=2)
    follower = psutil.Process(engine.cache_stats()["ranks"][1]["pid"])
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(engine.core.runner.decoder.collectives, "_sum_over_ranks", interrupt_collective)
        engine.generate([1, 2, 3], make_greedy_params(2))
    with pytest.raises(EngineStoppedError, match="KeyboardInterrupt"):
        engine.generate([1, 2, 3], make_greedy_params(2))
    assert not follower.is_running()
