"""Tests engine crashes and hangs, shutdown and TLS against a real server process."""

import asyncio
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
import trustme

from tests.server.harness import make_random_text, wait_until
from tests.server.processes import (
    SERVE_COMMAND,
    get_child_processes,
    get_engine_processes,
    has_exited,
    run_server_process,
)
from trunkline.client.local_client import LocalEngineClient
from trunkline.client.supervisor import EngineSupervisor
from trunkline.config.engine_options import EngineOptions
from trunkline.errors import EngineStoppedError
from trunkline.protocol.request import Request, SamplingParams

LONG_REQUEST = {"model": "", "prompt": "hi", "max_tokens": 16_000, "extra_body": {"ignore_eos": True}}


def create_completions_client(url):
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0).completions


def get_health_status(url):
    return httpx.get(url.removesuffix("v1") + "health", timeout=30).status_code


@pytest.fixture(scope="module")
def supervised_server(model_directory, tmp_path_factory):
    with run_server_process(
        model_directory, "--stall-timeout", 3, "--cache-dir", tmp_path_factory.mktemp("kv"), "--threads", 1
    ) as process_and_url:
        yield process_and_url


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_crashed_or_hung_engine_fails_its_requests_and_restarts_with_its_disk_cache(supervised_server, fault):
    process, url = supervised_server
    lease_request = {"prompt": make_random_text(900), "max_tokens": 5, "temperature": 0, "prompt_cache": {"ttl": "1h"}}
    before = httpx.post(f"{url}/completions", json=lease_request).json()
    wait_until(lambda: httpx.get(f"{url}/cache").json()["blocks"]["active"] == 0)
    stream, [engine] = create_completions_client(url).create(**LONG_REQUEST, stream=True), get_engine_processes(process)
    getattr(engine, fault)()
    with ThreadPoolExecutor(1) as pool:
        # This request is large enough that writing it to a hung engine blocks the server's event loop.
        large_request = pool.submit(
            create_completions_client(url).create, model="", prompt=[[300] * 16_000] * 30, max_tokens=1
        )
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert get_health_status(url) == 503 and large_request.exception().status_code == 503
    assert "Retry-After" in large_request.exception().response.headers
    wait_until(lambda: get_health_status(url) == 200, 60)
    after = httpx.post(f"{url}/completions", json=lease_request).json()
    assert has_exited(engine) and after["prompt_cache"]["tier"] == "disk" and after["choices"] == before["choices"]
    assert (
        create_completions_client(url)
        .create(model="", prompt="hi", extra_body={"guided_choice": ["yes"]})
        .choices[0]
        .text
        == "yes"
    )


def test_an_exception_in_a_step_fails_active_requests_and_restarts_the_engine(model_directory):
    async def trigger_step_failure(engine):
        restarted, engine.on_restart = asyncio.Event(), lambda: asyncio.sleep(0, restarted.set())
        engine.attach_to_loop()
        # The token id is added after validation, so the sampler raises an exception in the middle of a step.
        params = replace(engine.engine_info.resolve_params([1], SamplingParams(), "prompt"), logit_bias={10**9: 1})
        with pytest.raises(EngineStoppedError):
            await engine.submit_requests([Request(engine.reserve_ids(1), [1], params)]).get_outputs()
        await asyncio.wait_for(restarted.wait(), 60)
        assert (await engine.get_stats()).server.computed_tokens == 0
        engine.detach_from_loop()

    supervisor = EngineSupervisor(EngineOptions(model_directory, device="cpu", kv_cache_size="16MiB"), 60)
    try:
        asyncio.run(trigger_step_failure(LocalEngineClient(supervisor.start_engine(), supervisor.start_engine)))
    finally:
        supervisor.stop_engine()


def test_work_longer_than_the_stall_timeout_does_not_restart_the_engine(supervised_server):
    process, url = supervised_server
    engines, start = get_engine_processes(process), time.monotonic()
    while time.monotonic() < start + 4:
        create_completions_client(url).create(
            model="", prompt=[make_random_text(15_000) for _ in range(3)], max_tokens=1
        )
    assert get_health_status(url) == 200 and get_engine_processes(process) == engines


def test_no_process_outlives_a_server_that_is_killed_even_if_its_engine_hangs(model_directory):
    with run_server_process(model_directory) as (process, _):
        descendants = get_child_processes(process)
        get_engine_processes(process)[0].suspend()
    wait_until(lambda: all(map(has_exited, descendants)))


def test_sigterm_lets_active_requests_finish(model_directory):
    with run_server_process(model_directory, "--threads", 1) as (process, url):
        stream, descendants = (
            create_completions_client(url).create(**LONG_REQUEST | {"max_tokens": 1500}, stream=True),
            get_child_processes(process),
        )
        process.terminate()
        assert [*stream][-1].choices[0].finish_reason == "length" and process.wait(30) == 0
    wait_until(lambda: all(map(has_exited, descendants)))


def test_tls_with_client_certificates(model_directory, tmp_path):
    authority, ssl_context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.configure_trust(ssl_context)
    with run_server_process(
        model_directory, "--ssl-certfile", tmp_path / "server.pem", "--ssl-ca-certs", tmp_path / "ca.pem"
    ) as (_, url):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/models", verify=ssl_context)
        authority.issue_cert("client").configure_cert(ssl_context)
        assert url.startswith("https://") and httpx.get(f"{url}/models", verify=ssl_context).status_code == 200
    result = subprocess.run(
        [*SERVE_COMMAND, model_directory, "--ssl-certfile", tmp_path / "ca.pem"], capture_output=True, text=True
    )
    assert result.returncode == 1 and "a certificate and its key" in result.stderr
