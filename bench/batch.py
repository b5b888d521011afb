"""Runs shuffled questions on many documents, in a pool that holds five, as a batch job and as requests in file order.

python -m bench.batch [--model NAME|tiny] [--document-tokens N] [--file-order-requests N]
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from bench.common.report import RESULTS_DIRECTORY, Report, Row
from bench.race import SMALL_MODEL, TRUNKLINE_COMMAND, run_server
from testing.random_models import save_tiny_model
from trunkline.cli.batch.client import BatchClient, Json
from trunkline.cli.bench.client import TargetServer
from trunkline.cli.bench.corpus import Corpus
from trunkline.worker.backend_selection import select_device

_DOCUMENT_COUNT, _QUESTIONS_PER_DOCUMENT, _DOCUMENTS_IN_POOL = 50, 40, 5
_QUESTION_TOKENS, _OUTPUT_TOKENS = 8, 2
# A batch keeps twice --max-num-seqs requests in the engine, so the baseline sends as many at once.
_MAX_NUM_SEQS = 64


def _make_prompts(corpus: Corpus, document_tokens: int) -> list[list[int]]:
    documents = [corpus.sample_tokens(document_tokens, f"document {index}") for index in range(_DOCUMENT_COUNT)]
    prompts = [
        document + corpus.sample_tokens(_QUESTION_TOKENS, f"question {index} {question}")
        for index, document in enumerate(documents)
        for question in range(_QUESTIONS_PER_DOCUMENT)
    ]
    random.Random(0).shuffle(prompts)
    return prompts


def _count_distinct_tokens(prompts: list[list[int]]) -> int:
    """Return the number of nodes in the trie of `prompts`."""
    shared_counts = (sum(takewhile(bool, map(eq, *pair))) for pair in pairwise(sorted(prompts)))
    return sum(map(len, prompts)) - sum(shared_counts)


async def _run_as_batch(target: TargetServer, bodies: list[Json]) -> None:
    client = BatchClient(target)
    lines = (
        json.dumps({"custom_id": index, "url": "/v1/completions", "body": body}) for index, body in enumerate(bodies)
    )
    batch, _ = await client.start_batch("\n".join(lines).encode())
    successes, _ = await client.download_results(await client.wait_for_batch(batch["id"], lambda _: None))
    assert len(successes) == len(bodies)


async def _run_in_file_order(target: TargetServer, bodies: list[Json]) -> None:
    remaining_bodies = iter(bodies)
    async with target.create_session() as session:

        async def send_requests() -> None:
            for body in remaining_bodies:
                async with session.post(target.build_url("completions"), json=body, raise_for_status=True) as response:
                    await response.read()

        await asyncio.gather(*(send_requests() for _ in range(2 * _MAX_NUM_SEQS)))


def _measure_orders(model: str, document_tokens: int, file_order_requests: int) -> Iterator[Row]:
    config, prompts = AutoConfig.from_pretrained(model), _make_prompts(Corpus(model), document_tokens)
    bytes_per_token = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * 2
    pool_bytes = _DOCUMENTS_IN_POOL * document_tokens * bytes_per_token
    flags = f"--kv-cache-size {pool_bytes} --max-num-seqs {_MAX_NUM_SEQS} --speculative-method none --dtype bfloat16"
    for name, run_requests, selected in (
        ("batch job", _run_as_batch, prompts),
        ("file order", _run_in_file_order, prompts[:file_order_requests]),
    ):
        bodies = [
            {"prompt": prompt, "max_tokens": _OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
            for prompt in selected
        ]
        with run_server(f"{TRUNKLINE_COMMAND} {flags}", model) as (target, _, _):
            start_time = time.perf_counter()
            asyncio.run(run_requests(target, bodies))
            seconds, stats = time.perf_counter() - start_time, asyncio.run(target.get_json("cache"))
        # The engine's count includes recomputation after preemption, and every output token but the last.
        computed_tokens = stats["computed_tokens"] - len(bodies) * (_OUTPUT_TOKENS - 1)
        yield {
            "order": name,
            "requests": len(bodies),
            "document_tokens": document_tokens,
            "pool_tokens": stats["capacity_tokens"],
            "computed_prompt_tokens": computed_tokens,
            "computed_per_distinct_token": computed_tokens / _count_distinct_tokens(selected),
            "seconds": seconds,
            "requests_per_second": len(bodies) / seconds,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL, help="tiny is a random model with 4 layers of width 256.")
    parser.add_argument("--document-tokens", type=int, default=256)
    parser.add_argument("--file-order-requests", type=int, default=_DOCUMENT_COUNT * _QUESTIONS_PER_DOCUMENT)
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "batch.json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if args.model == "tiny":
            (tokenizer := AutoTokenizer.from_pretrained(SMALL_MODEL)).save_pretrained(directory)
            shape: Json = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
            save_tiny_model(directory, vocab_size=len(tokenizer), max_position_embeddings=8192, **shape)
        model = directory if args.model == "tiny" else args.model
        report = Report(args.output, select_device("auto"), append=True)
        job, baseline = report.write_section(
            args.model, _measure_orders(model, args.document_tokens, args.file_order_requests)
        )
    print(f"Speedup: {job['requests_per_second'] / baseline['requests_per_second']:.1f}x")


if __name__ == "__main__":
    main()
