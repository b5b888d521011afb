"""Measures, over HTTP, restores from the host and disk tiers, timing leaks between tenants, and grammar overhead.

python -m bench.prompt_cache [--model NAME] [--parts tiers,tenants,grammars]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.latency import LONG_PROMPT_TOKENS
from bench.race import SMALL_MODEL, TRUNKLINE_COMMAND, run_server
from trunkline.cli.audit.timing_statistics import compute_p_value
from trunkline.cli.bench.client import TargetServer
from trunkline.cli.bench.corpus import Corpus
from trunkline.worker.backend_selection import select_device

_ROUNDS, _TRIALS, _CLIENT_COUNT = 3, 40, 16
_PERSON = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}, "role": {"enum": ["cook", "pilot"]}}
_RECORD = {"type": "object", "properties": _PERSON, "required": [*_PERSON], "additionalProperties": False}
_FORMATS: dict[str, dict[str, Any]] = {
    "free": {},
    "JSON schema": {"guided_json": {"type": "array", "items": _RECORD, "minItems": 50}},
    "regex": {"guided_regex": r"([A-Z][a-z ,]+\. ){60,}"},
}
_http = httpx.Client(timeout=600)


def _time_completion(target: TargetServer, key: str = "", **body: Any) -> tuple[float, dict[str, Any]]:
    headers, start = {"x-api-key": key}, time.perf_counter()
    response = _http.post(target.build_url("completions"), json={"max_tokens": 1} | body, headers=headers)
    return time.perf_counter() - start, response.raise_for_status().json()


def _drop_from_page_cache(directory: str) -> None:
    os.sync()
    for path in Path(directory).rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure_tiers(model: str, corpus: Corpus) -> Iterator[Row]:
    seconds: dict[str, list[float]] = {}

    def record_latency(name: str, target: TargetServer, prompt: list[int], tier: str | None) -> None:
        elapsed, response = _time_completion(target, prompt=prompt)
        assert response["prompt_cache"]["tier"] == tier, response["prompt_cache"]
        seconds.setdefault(name, []).append(elapsed)

    for index in range(_ROUNDS):
        prompt, other = (corpus.sample_tokens(LONG_PROMPT_TOKENS, f"{name} {index}") for name in ("prompt", "other"))
        with run_server(f"{TRUNKLINE_COMMAND} --kv-cache-size 190MiB --host-cache-size 1GiB", model) as (target, _, _):
            record_latency("cold", target, prompt, None)
            record_latency("from the pool", target, prompt, "device")
            _time_completion(target, prompt=other)
            record_latency("from host memory", target, prompt, "host")
        with tempfile.TemporaryDirectory(dir=".") as directory:
            # Each server is terminated with SIGKILL.
            with run_server(f"{TRUNKLINE_COMMAND} --cache-dir {directory}", model) as (target, _, _):
                record_latency("cold, with --cache-dir", target, prompt, None)
                time.sleep(1)
            for name in ("from disk after a restart", "the same, files not in the page cache"):
                with run_server(f"{TRUNKLINE_COMMAND} --cache-dir {directory}", model) as (target, _, _):
                    record_latency(name, target, prompt, "disk")
                _drop_from_page_cache(directory)
    for name, samples in seconds.items():
        median = statistics.median(samples)
        spread = {"least_ms": min(samples) * 1e3, "most_ms": max(samples) * 1e3}
        yield {
            "7K prompt": name.ljust(40),
            "ms": median * 1e3,
            **spread,
            "vs_cold": statistics.median(seconds["cold"]) / median,
        }


def _measure_tenant_isolation(model: str, corpus: Corpus) -> Iterator[Row]:
    """Time tenant B after tenant A sends the same or a different prompt. In the control, B sends it first."""
    with tempfile.TemporaryDirectory(dir=".") as directory:
        for tier, flags in (("device", ""), ("host", "--host-cache-size 1GiB"), ("disk", f"--cache-dir {directory}")):
            # For the host and disk tiers, the device pool is too small to retain the prompt.
            pool = "" if tier == "device" else "--kv-cache-size 6MiB"
            command = f"{TRUNKLINE_COMMAND} --api-key a --api-key b {pool} {flags}"
            with run_server(command, model, "a") as (target, _, _):
                times: dict[str, list[float]] = {"same": [], "other": [], "own": []}
                for trial, arm in enumerate(random.Random(0).sample([*times] * _TRIALS, 3 * _TRIALS)):
                    prompt, other, filler = (
                        corpus.sample_tokens(130 if n < 2 else 255, f"{tier} {trial} {n}") for n in range(3)
                    )
                    _time_completion(target, "b" if arm == "own" else "a", prompt=other if arm == "other" else prompt)
                    if pool:
                        _time_completion(target, "a", prompt=filler)
                    times[arm].append(_time_completion(target, "b", prompt=prompt)[0])
            yield {
                "tier": tier,
                **{f"{arm}_ms": statistics.median(samples) * 1e3 for arm, samples in times.items()},
                "p_same_is_shorter": float(compute_p_value(times["same"], times["other"])),
                "p_own_is_shorter": float(compute_p_value(times["own"], times["other"])),
            }


def _measure_grammars(model: str, corpus: Corpus) -> Iterator[Row]:
    rates: dict[str, list[float]] = {name: [] for name in _FORMATS}
    with run_server(TRUNKLINE_COMMAND, model) as (target, _, _), ThreadPoolExecutor(_CLIENT_COUNT) as clients:
        for index in range(3 * _ROUNDS):
            for name, format_fields in _FORMATS.items():
                prompts = [corpus.sample_tokens(32, f"{index} {name} {client}") for client in range(_CLIENT_COUNT)]
                fields = {"max_tokens": 128, "temperature": 0.8, "ignore_eos": True, **format_fields}
                start = time.perf_counter()
                futures = [clients.submit(_time_completion, target, prompt=prompt, **fields) for prompt in prompts]
                tokens = sum(future.result()[1]["usage"]["completion_tokens"] for future in futures)
                rates[name].append(tokens / (time.perf_counter() - start))
    for name, samples in rates.items():
        ratios = [rate / unconstrained_rate for rate, unconstrained_rate in zip(samples, rates["free"], strict=True)]
        yield {
            "format": name.ljust(12),
            "tokens_per_s": statistics.median(samples),
            "of_free": statistics.median(ratios),
        }


def main() -> None:
    parts = {"tiers": _measure_tiers, "tenants": _measure_tenant_isolation, "grammars": _measure_grammars}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--parts", default=",".join(parts))
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "prompt-cache.json")
    args = parser.parse_args()
    report, corpus = Report(args.output, select_device("auto"), append=True), Corpus(args.model)
    report.data["model"] = args.model
    for name in args.parts.split(","):
        report.write_section(name, parts[name](args.model, corpus))


if __name__ == "__main__":
    main()
