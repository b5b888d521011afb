"""Overloads a server through every API, with disconnects, invalid requests and corrupted files, and checks responses.

The model has FP8 weights and decodes speculatively, and each tenant runs batch jobs throughout. Half of the time, one
more tenant sends hostile requests. The other tenants' latency is reported for both halves.

python -m bench.soak [--minutes 20] [--requests 10000]
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import httpx
import numpy as np
import psutil
from transformers import AutoTokenizer

from bench.common import hostile_requests
from bench.common.api_requests import API_ADAPTERS, MODEL, Json
from bench.common.batch_client import run_batch
from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.race import SMALL_MODEL, TRUNKLINE_COMMAND, run_server
from testing.random_models import save_tiny_model
from trunkline.cli.bench.corpus import Corpus
from trunkline.server.http.protocol import raise_descriptor_limit
from trunkline.worker.backend_selection import select_device

_KEYS = ("admin", "first", "second", "third")
_DOCUMENT_COUNT, _SHARED_DOCUMENT_COUNT, _QUESTION_COUNT, _DOCUMENT_TOKENS, _QUESTION_TOKENS = 9, 3, 3, 400, 24
_OVERLOAD_FACTOR, _MIN_REQUEST_RATE, _WINDOW_SECONDS = 3, 15, 10
# Batches use only the capacity that interactive requests leave, so each period ends with some seconds of light load.
_PERIOD_SECONDS, _LIGHT_LOAD_SECONDS, _LIGHT_REQUEST_RATE = 60, 12, 4
_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "num_key_value_heads": 1,
}
_BYTES_PER_TOKEN = 2 * 4 * 32 * 4
# Rounding could change the order of two tokens whose logprobs differ by less than this.
_MIN_LOGPROB_MARGIN = 1e-3
_MAX_MEMORY_GROWTH = 1.05
# This exceeds the timeouts of grammar compilation and of request heads.
_HOSTILE_TIMEOUT_SECONDS = 25
_BATCH_APIS, _BATCH_LINE_COUNT, _BATCH_CANCEL_PROBABILITY = ("chat", "completions", "responses", "messages"), 16, 0.2


class Question(NamedTuple):
    api_key: str
    system: str
    text: str
    expected_answers: dict[bool, str]
    """Keyed by whether the question is sent as a raw prompt (`True`) or as a chat (`False`)."""


def _fetch_uncached_answer(client: httpx.Client, system: str, text: str, *, is_raw: bool) -> str | None:
    api = API_ADAPTERS["completions" if is_raw else "chat"]
    path, body = api.build_request(system, text, False)
    body |= {"prompt_cache": {"store": False}} | ({"logprobs": 2} if is_raw else {"logprobs": True, "top_logprobs": 2})
    response = client.post(path, json=body).raise_for_status().json()
    assert response["prompt_cache"]["cached_tokens"] == 0
    logprobs = response["choices"][0]["logprobs"]
    rows = (
        [[*row.values()] for row in logprobs["top_logprobs"]]
        if is_raw
        else [[top["logprob"] for top in row["top_logprobs"]] for row in logprobs["content"]]
    )
    return api.get_response_text(response) if all(max(row) - min(row) > _MIN_LOGPROB_MARGIN for row in rows) else None


def _build_questions(url: str, document_count: int) -> list[Question]:
    """Build the questions. The first `_SHARED_DOCUMENT_COUNT` documents are identical for all tenants."""
    corpus, questions = Corpus(SMALL_MODEL), []
    with httpx.Client(base_url=url, timeout=60) as client:
        for key, document, rank in (
            (k, d, r) for k in _KEYS for d in range(document_count) for r in range(_QUESTION_COUNT)
        ):
            owner = "" if document < _SHARED_DOCUMENT_COUNT else key
            system = corpus.tokenizer.decode(corpus.sample_tokens(_DOCUMENT_TOKENS, f"{owner} {document}"))
            text = corpus.tokenizer.decode(corpus.sample_tokens(_QUESTION_TOKENS, f"{key} {document} {rank}"))
            answers: Any = {
                is_raw: _fetch_uncached_answer(client, system, text, is_raw=is_raw) for is_raw in (True, False)
            }
            questions += [Question(key, system, text, answers)] * (None not in answers.values())
    return questions


def _get_anonymous_bytes(process: psutil.Process) -> int:
    """File-backed pages are excluded, because their eviction would hide a leak."""
    memory = process.memory_info()
    return memory.rss - memory.shared


class SoakTest:
    def __init__(self, url: str, questions: list[Question], cache_directory: Path, server: psutil.Process) -> None:
        self.outcomes, self.failures = Counter[tuple[str, str]](), Counter[str]()
        self.rss_samples: list[tuple[int, int]] = []
        """The anonymous resident bytes of the HTTP process and of all its descendants, once a second."""
        self.batch_counts = Counter[str]()
        self.corrupted_file_count, self.seconds = 0, 0.0
        self._url, self._questions, self._cache_directory, self._server = url, questions, cache_directory, server
        self._rng, self._completion_times = random.Random(0), deque[float]()
        self._send_counts = Counter[tuple[str, str]]()
        self.hostile_statuses: dict[str, Counter[int]] = defaultdict(Counter)
        self.latencies: dict[tuple[str, str], list[float]] = defaultdict(list)
        """In seconds, by what was requested and by the phase in which it was sent."""
        self._phase = "calm"

    @property
    def answered_count(self) -> int:
        return sum(count for (_, outcome), count in self.outcomes.items() if outcome == "answered")

    async def run(self, seconds: float, min_answer_count: int) -> None:
        """Send requests at `_OVERLOAD_FACTOR` times the recent completion rate, except during light load."""
        async with (
            aiohttp.ClientSession(
                self._url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(120)
            ) as session,
            asyncio.TaskGroup() as tasks,
        ):
            start = next_arrival = time.monotonic()
            served_rate = 0.0
            background_tasks = [
                tasks.create_task(self._sample_memory_and_corrupt_files()),
                tasks.create_task(self._probe_health(session)),
                tasks.create_task(self._run_hostile_tenant(session)),
            ]
            batch_task = tasks.create_task(self._run_batches(session))
            while (now := time.monotonic()) < start + seconds or (
                self.answered_count < min_answer_count and now < start + 3 * seconds
            ):
                while self._completion_times and self._completion_times[0] < now - _WINDOW_SECONDS:
                    self._completion_times.popleft()
                period_index, period_seconds = divmod(now - start, _PERIOD_SECONDS)
                is_light = period_seconds >= _PERIOD_SECONDS - _LIGHT_LOAD_SECONDS
                # A window that includes light load would underestimate the server's capacity.
                if not is_light and (not period_index or period_seconds >= _WINDOW_SECONDS):
                    served_rate = len(self._completion_times) / min(_WINDOW_SECONDS, max(1, now - start))
                overload_rate = max(_MIN_REQUEST_RATE, _OVERLOAD_FACTOR * served_rate)
                next_arrival += self._rng.expovariate(_LIGHT_REQUEST_RATE if is_light else overload_rate)
                await asyncio.sleep(next_arrival - now)
                tasks.create_task(self._send_request(session))
            for task in background_tasks:
                task.cancel()
            self.seconds = now - start
            await batch_task

    async def _probe_health(self, session: aiohttp.ClientSession) -> None:
        while True:
            start, phase = time.monotonic(), self._phase
            async with session.get("/health", raise_for_status=True) as response:
                await response.read()
            self.latencies["/health", phase].append(time.monotonic() - start)
            await asyncio.sleep(0.02)

    async def _run_hostile_tenant(self, session: aiohttp.ClientSession) -> None:
        """Send each hostile input in turn, and then pause for as long as it took."""
        loads = hostile_requests.list_hostile_loads(self._url, _HOSTILE_TIMEOUT_SECONDS)
        # A short run reaches only the first inputs, so those that wait for a timeout are sent last.
        loads.sort(key=lambda load: load.name.endswith(("regex", "heads")))
        for load in cycle(loads):
            start, self._phase = time.monotonic(), "hostile"
            statuses = await load.send(session)
            self.hostile_statuses[load.name] += statuses
            if not statuses.keys() <= {load.expected_status, 429, hostile_requests.DISCONNECTED}:
                self.failures[f"{load.name}: HTTP {dict(statuses)}"] += 1
            self._phase = "calm"
            await asyncio.sleep(time.monotonic() - start)

    async def _run_batches(self, session: aiohttp.ClientSession) -> None:
        """Run one batch after another, of each tenant in turn, until the load has ended. Some are cancelled."""
        rng = random.Random(1)
        for api_key in cycle(_KEYS):
            if self.seconds:
                return
            questions = [question for question in self._questions if question.api_key == api_key]
            lines = [(rng.choice(_BATCH_APIS), rng.choice(questions)) for _ in range(_BATCH_LINE_COUNT)]
            self._send_counts.update((api_key, question.system) for _, question in lines)
            requests = [API_ADAPTERS[name].build_request(line.system, line.text, False) for name, line in lines]
            is_cancelled = bool(self.batch_counts) and rng.random() < _BATCH_CANCEL_PROBABILITY
            try:
                results = await run_batch(session, api_key, requests, is_cancelled=is_cancelled)
            except (TimeoutError, aiohttp.ClientError) as error:
                self.failures[f"batch: {type(error).__name__} {error}"] += 1
                continue
            self.batch_counts["cancelled" if is_cancelled else "completed"] += 1
            if sorted(int(result["custom_id"]) for result in results) != [*range(len(lines))]:
                self.failures["batch: missing or repeated result"] += 1
            for result in results:
                name, question = lines[int(result["custom_id"])]
                if line_error := result["error"]:
                    if not (is_cancelled and line_error["code"] == "batch_cancelled"):
                        self.failures[f"batch: {line_error['code']}"] += 1
                elif (
                    API_ADAPTERS[name].get_response_text(result["response"]["body"])
                    == question.expected_answers[name == "completions"]
                ):
                    self.batch_counts["answers"] += 1
                else:
                    self.failures["batch: incorrect response text"] += 1

    async def _sample_memory_and_corrupt_files(self) -> None:
        while True:
            await asyncio.sleep(1)
            child_rss = 0
            for process in self._server.children(recursive=True):
                # A process that compiles a grammar may have exited.
                with suppress(psutil.NoSuchProcess):
                    child_rss += _get_anonymous_bytes(process)
            self.rss_samples.append((_get_anonymous_bytes(self._server), child_rss))
            for path in self._rng.sample(files := [*self._cache_directory.rglob("*.kv")], min(2, len(files))):
                with suppress(FileNotFoundError):
                    data, offset = path.read_bytes(), self._rng.randrange(1000)
                    path.unlink()
                    if corrupted := self._rng.choice(
                        [b"", data[:offset], data[:offset] + b"\xff\x7f" + data[offset + 2 :]]
                    ):
                        path.write_bytes(corrupted)
                    self.corrupted_file_count += 1

    async def _send_request(self, session: aiohttp.ClientSession) -> None:
        rng = self._rng
        name = rng.choice([*API_ADAPTERS])
        question = rng.choice(self._questions)
        is_streamed = rng.random() < 0.5
        fault_sample = rng.random()
        path, body = API_ADAPTERS[name].build_request(question.system, question.text, is_streamed)
        body |= {"prompt_cache": {"ttl": rng.choice([1, 5, 30])}} if rng.random() < 0.05 else {}
        data = json.dumps(body)
        if is_invalid := fault_sample < 0.04:
            data = rng.choice(
                [data[: rng.randrange(len(data))], data.replace('"temperature": 0', '"temperature": -1'), "[]"]
            )
        start, phase = time.monotonic(), self._phase
        try:
            async with asyncio.timeout(rng.uniform(0, 0.3) if fault_sample > 0.94 else None) as timeout:
                self._send_counts[question.api_key, question.system] += 1
                async with session.post(path, data=data, headers={"x-api-key": question.api_key}) as response:
                    text = await response.text()
            outcome = self._classify_response(
                name, question, response.status, text, is_streamed=is_streamed, is_invalid=is_invalid
            )
        except (TimeoutError, aiohttp.ClientError, LookupError, ValueError) as error:
            outcome = "disconnected" if timeout.expired() else f"! {type(error).__name__}"
        self.outcomes[name, "failed" if outcome.startswith("!") else outcome] += 1
        if outcome == "answered":
            self.latencies["answer", phase].append(time.monotonic() - start)
        if outcome.startswith("!"):
            self.failures[f"{name}: {outcome[2:]}"] += 1

    def _classify_response(
        self, name: str, question: Question, status: int, text: str, *, is_streamed: bool, is_invalid: bool
    ) -> str:
        api = API_ADAPTERS[name]
        if status != 200:
            if set(json.loads(text)["error"]) != api.error_fields or status not in (429, 400 * is_invalid):
                return f"! HTTP {status} {text[:80]}"
            return "overloaded" if status == 429 else "refused"
        self._completion_times.append(time.monotonic())
        events = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]
        answer = (
            "".join(map(api.get_event_text, events))
            if is_streamed
            else api.get_response_text(response := json.loads(text))
        )
        if (
            not is_streamed
            and self._send_counts[question.api_key, question.system] == 1
            and response["prompt_cache"]["cached_tokens"] > 32
        ):
            return "! cache hit on a prefix that only another tenant sent"
        return (
            "answered"
            if answer == question.expected_answers[name == "completions"] and not is_invalid
            else "! incorrect response text"
        )


def _summarize_latencies(soak: SoakTest) -> Iterator[Row]:
    for (name, phase), seconds in sorted(soak.latencies.items()):
        median, p99, maximum = (1e3 * float(value) for value in np.quantile(seconds, [0.5, 0.99, 1]))
        labels = {"request": name.ljust(8), "phase": phase.ljust(8), "count": len(seconds)}
        yield labels | {"p50_ms": median, "p99_ms": p99, "max_ms": maximum}


def _summarize_memory(soak: SoakTest) -> Iterator[Row]:
    for minute, samples in enumerate(
        (soak.rss_samples[start : start + 60] for start in range(0, len(soak.rss_samples), 60)), 1
    ):
        http_megabytes, child_megabytes = map(float, np.median(samples, axis=0) / 1e6)
        peak_megabytes = max(map(sum, samples)) / 1e6
        yield {"minute": minute, "http_mb": http_megabytes, "children_mb": child_megabytes, "peak_mb": peak_megabytes}


def _check_memory_growth(name: str, samples: list[int]) -> tuple[str, bool]:
    """Large requests and stored responses raise memory for minutes at a time. Only a leak raises its minimum."""
    quarter = max(1, len(samples) // 4)
    early_bytes, late_bytes = min(samples[quarter : 2 * quarter] or samples), min(samples[-quarter:])
    text = f"least {name}: {early_bytes / 1e6:.0f} MB in quarter 2, {late_bytes / 1e6:.0f} MB in quarter 4"
    return text, late_bytes < _MAX_MEMORY_GROWTH * early_bytes


def _evaluate_checks(
    soak: SoakTest, heap_samples: list[int], idle_stats: Json, flushed_stats: Json, args: argparse.Namespace
) -> list[Row]:
    blocks, sent_count, disk = flushed_stats["blocks"], soak.outcomes.total(), idle_stats["tiers"]["disk"]
    drafts, batches = idle_stats["speculation"], soak.batch_counts
    checks = [
        (
            f"{soak.answered_count:,} of {sent_count:,} requests answered in {soak.seconds / 60:.1f} minutes",
            soak.answered_count >= args.requests,
        ),
        (f"incorrect, cross-tenant or malformed responses: {dict(soak.failures)}", not soak.failures),
        (
            f"{batches['completed']:,} batches completed and {batches['cancelled']:,} cancelled, "
            f"with {batches['answers']:,} correct answers",
            batches["answers"] > 0,
        ),
        (
            f"{drafts['accepted_tokens']:,} of {drafts['draft_tokens']:,} draft tokens accepted",
            drafts["accepted_tokens"] > 0,
        ),
        (
            f"when idle: {idle_stats['requests']}, {idle_stats['blocks']['active']} active blocks",
            not any(idle_stats["requests"].values()) and not idle_stats["blocks"]["active"],
        ),
        (f"after a flush: {blocks['free']} of {blocks['total']} blocks free", blocks["free"] == blocks["total"]),
        (
            f"{soak.corrupted_file_count:,} files corrupted, {disk['damaged']:,} detected, "
            f"{disk['restored_blocks']:,} blocks restored",
            disk["restored_blocks"] > 0,
        ),
        _check_memory_growth("allocated memory of the HTTP process", heap_samples),
        _check_memory_growth("anonymous memory of its children", [child_rss for _, child_rss in soak.rss_samples]),
    ]
    return [{"check": text.ljust(90), "passed": passed} for text, passed in checks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "--requests",
        type=int,
        default=10_000,
        help="minimum number of answered requests; extends the run up to 3 times --minutes",
    )
    parser.add_argument("--documents", type=int, default=_DOCUMENT_COUNT, help="number of documents per tenant")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "soak.json")
    args = parser.parse_args()
    raise_descriptor_limit()
    with tempfile.TemporaryDirectory() as temporary_directory:
        model = f"{temporary_directory}/model"
        cache = Path(temporary_directory, "cache")
        tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
        save_tiny_model(model, vocab_size=len(tokenizer), **_SHAPE)  # type: ignore[arg-type]
        tokenizer.save_pretrained(model)
        # The integer formats also quantize activations, which amplifies rounding until responses cannot be compared.
        command = f"{TRUNKLINE_COMMAND} --device cpu --threads 1 --served-model-name {MODEL} --quantization fp8"
        with run_server(f"{command} --speculative-method none", model) as (target, _, _):
            questions = _build_questions(target.url, args.documents)
        # Each document is sent both as a chat and as a raw prompt.
        working_set = (
            2 * len(_KEYS) * args.documents * (_DOCUMENT_TOKENS + _QUESTION_COUNT * _QUESTION_TOKENS) * _BYTES_PER_TOKEN
        )
        command += f" --kv-cache-size {working_set // 3} --cache-dir {cache} --disk-cache-size {working_set * 3 // 4}"
        command += (
            f" --max-num-seqs 8 --max-queued-requests 8 --admin-key {' --api-key '.join(_KEYS)} --cache-max-age 2m"
        )
        command += f" --api-key {hostile_requests.HOSTILE_KEY} --speculative-method suffix"
        heap_path = Path(temporary_directory, "heap.txt")
        command = command.replace("trunkline", f"{sys.executable} -m bench.common.heap_recorder {heap_path}", 1)
        with (
            run_server(command, model, _KEYS[0]) as (target, _, process),
            httpx.Client(headers={"x-api-key": _KEYS[0]}, timeout=60) as admin,
        ):
            soak = SoakTest(target.url, questions, cache, psutil.Process(process.pid))
            asyncio.run(soak.run(60 * args.minutes, args.requests))
            heap_samples = [*map(int, heap_path.read_text().split())][-len(soak.rss_samples) :]
            time.sleep(2)
            idle_stats = admin.get(target.build_url("cache")).json()
            admin.delete(target.build_url("cache"), params={"tenant": "*"}).raise_for_status()
            flushed_stats = admin.get(target.build_url("cache")).json()
    report = Report(args.output, select_device("cpu"))
    outcomes = ("answered", "overloaded", "refused", "disconnected", "failed")
    report.data["hit_rates"] = idle_stats["hit_rates"]
    report.write_section(
        "outcomes",
        (
            {"dialect": name.ljust(12), **{outcome: soak.outcomes[name, outcome] for outcome in outcomes}}
            for name in API_ADAPTERS
        ),
    )
    report.write_section(
        "hostile",
        ({"input": name.ljust(25), "statuses": str(dict(counts))} for name, counts in soak.hostile_statuses.items()),
    )
    report.write_section("latency", _summarize_latencies(soak))
    report.write_section("memory", _summarize_memory(soak))
    checks = report.write_section("checks", _evaluate_checks(soak, heap_samples, idle_stats, flushed_stats, args))
    sys.exit(not all(row["passed"] for row in checks))


if __name__ == "__main__":
    main()
