"""Compares /v1/embeddings and /v1/rerank over HTTP with sentence-transformers in this process, on speed and results.

python -m bench.embeddings [--embedding-model NAME] [--reranker-model NAME]
"""

import argparse
import base64
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from bench.common.evaluation_texts import load_written_texts
from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.race import SMALL_MODEL, TRUNKLINE_COMMAND, run_server
from trunkline.worker.backend_selection import select_device

_QUERY = "How does a class define which attributes its instances have?"
_CLIENT_COUNT = 16
# The default of sentence-transformers, and a size that pads less.
_BATCH_SIZES = (32, 8)


def _make_texts(count: int, min_words: int, max_words: int) -> list[str]:
    words, rng = load_written_texts()["prose"].split(), random.Random(count)
    starts = (rng.randrange(len(words) - max_words) for _ in range(count))
    return [" ".join(words[start : start + rng.randint(min_words, max_words)]) for start in starts]


def _request_embeddings(http: httpx.Client, texts: list[str]) -> np.ndarray:
    body = {"input": texts, "encoding_format": "base64", "truncate": True}
    entries = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in entries])


def _request_scores(http: httpx.Client, documents: list[str]) -> np.ndarray:
    body = {"query": _QUERY, "documents": documents, "truncate": True, "return_documents": False}
    results = http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])])


def _compare_runs(
    name: str, run_server_side: Callable[[], Any], library_runs: list[Callable[[], Any]], repeats: int
) -> Row:
    """Alternate the runs, and report the fastest repeat of the server and of any of `library_runs`."""
    runs, outputs = [run_server_side, *library_runs], []
    seconds = np.empty((repeats, len(runs)))
    for repeat, index in np.ndindex(seconds.shape):
        start_time = time.perf_counter()
        outputs.append(np.asarray(runs[index]()))
        seconds[repeat, index] = time.perf_counter() - start_time
    server_rate, *library_rates = (len(outputs[0]) / seconds.min(0)).tolist()
    return {
        "workload": name,
        "trunkline": server_rate,
        "sentence_transformers": library_rates[0],
        "at_best_batch_size": max(library_rates),
        "speedup": server_rate / max(library_rates),
        "max_difference": float(np.abs(outputs[0] - outputs[1]).max()),
    }


def _measure_workloads(http: httpx.Client, args: argparse.Namespace) -> Iterator[Row]:
    embedder, reranker = SentenceTransformer(args.embedding_model), CrossEncoder(args.reranker_model)
    sentences, passages, queries = _make_texts(160, 5, 25), _make_texts(48, 30, 100), _make_texts(48, 4, 10)
    for name, texts in (("sentences", sentences), ("passages", passages)):
        library_runs: list[Callable[[], Any]] = [partial(embedder.encode, texts, batch_size=n) for n in _BATCH_SIZES]
        yield _compare_runs(name, partial(_request_embeddings, http, texts), library_runs, args.repeats)

    def send_queries(client_count: int) -> list[np.ndarray]:
        with ThreadPoolExecutor(client_count) as executor:
            return list(executor.map(lambda query: _request_embeddings(http, [query])[0], queries))

    for client_count in (1, _CLIENT_COUNT):
        name = f"single queries, {client_count} at a time"
        library_runs = [lambda: [embedder.encode(query) for query in queries]]
        yield _compare_runs(name, partial(send_queries, client_count), library_runs, args.repeats)
    pairs = [(_QUERY, passage) for passage in passages]
    library_runs = [partial(reranker.predict, pairs, batch_size=size) for size in _BATCH_SIZES]
    yield _compare_runs("reranking", partial(_request_scores, http, passages), library_runs, args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker-model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "embeddings.json")
    args = parser.parse_args()
    report = Report(args.output, select_device("auto"))
    report.data |= {"embedding_model": args.embedding_model, "reranker_model": args.reranker_model}
    command = f"{TRUNKLINE_COMMAND} --embedding-model {args.embedding_model} --reranker-model {args.reranker_model}"
    with run_server(command, SMALL_MODEL) as (target, *_), httpx.Client(base_url=target.url, timeout=600) as http:
        report.write_section("inputs_per_second", _measure_workloads(http, args))


if __name__ == "__main__":
    main()
