"""Measures the answers and the time to first token of reuse beyond the prefix, on six reordered documents.

    python -m bench.cache_reuse quality --sets 0-5 --methods full,none,query:0.15
    python -m bench.cache_reuse divergence --methods none,query:0.15,total:0.15,phrases:0.15,first:0.15,random:0.15
    python -m bench.cache_reuse latency --methods full,none,query:0.15

A method is `full` (exact prefix caching), `none` (shifting without recomputation) or SELECTION:SHARE. With --modules,
each document is cached by itself, and otherwise all are cached in one prompt. `quality` resumes from --output.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor
from transformers import AutoTokenizer

from bench.common.document_questions import DocumentSet, Question, QuestionKind, build_messages, generate_document_set
from bench.common.report import RESULTS_DIRECTORY, Report, Row
from trunkline import Engine, SamplingParams
from trunkline.api.results import Result
from trunkline.scheduler.reuse.scheduler import ReuseScheduler
from trunkline.worker.reuse.relevance import count_unmeasured_layers, select_relevant_tokens

_TOKENS_PER_ANSWER = 3
_LATENCY_REPEATS = 2
_KINDS = get_args(QuestionKind)


def _select_by_total_attention(attention_by_run: Sequence[Tensor], count: int) -> Tensor:
    """Select by the attention of all layers, without normalizing it for each run."""
    return torch.cat([*attention_by_run]).topk(count).indices


def _select_phrases(attention_by_run: Sequence[Tensor], count: int) -> Tensor:
    """Select by the mean attention of seven neighboring tokens."""
    return select_relevant_tokens([torch.avg_pool1d(run[None], 7, 1, 3)[0] for run in attention_by_run], count)


def _select_first_tokens(attention_by_run: Sequence[Tensor], count: int) -> Tensor:
    return torch.cat([torch.arange(len(run)) for run in attention_by_run]).topk(count, largest=False).indices


def _select_random_tokens(attention_by_run: Sequence[Tensor], count: int) -> Tensor:
    return torch.randperm(sum(map(len, attention_by_run)), generator=torch.Generator().manual_seed(0))[:count]


_SELECTIONS: dict[str, Callable[[Sequence[Tensor], int], Tensor]] = {
    "query": select_relevant_tokens,
    "total": _select_by_total_attention,
    "phrases": _select_phrases,
    "first": _select_first_tokens,
    "random": _select_random_tokens,
}


def _configure_method(engine: Engine, method: str) -> None:
    selection, _, share = method.partition(":")
    scheduler = engine.core.scheduler
    assert isinstance(scheduler, ReuseScheduler)
    # A repeated prompt would otherwise hit the blocks that another method computed for it.
    scheduler.marker_registry.clear()
    scheduler.recompute_share = float(share or 0)
    runner = engine.core.runner
    runner.reuse_runner.select_indices = _SELECTIONS[selection if share else "query"]
    runner.reuse_runner.first_measured_layer = (
        0 if selection == "total" else count_unmeasured_layers(len(runner.cache.layers))
    )


def _cache_documents(engine: Engine, document_set: DocumentSet, as_modules: bool) -> None:
    if as_modules:
        for index, text in enumerate(document_set.documents):
            engine.prewarm(text, module=f"profile-{index}")
    else:
        engine.prewarm(build_messages(document_set.documents, document_set.questions[0])[:2])


def _ask_questions(
    engine: Engine, documents: list[str], questions: list[Question], method: str, *, is_answered: bool = True
) -> list[Result]:
    """Run `questions` in one batch. Unless `is_answered`, only the first token is generated."""
    lengths = [_TOKENS_PER_ANSWER * len(question.answers) if is_answered else 1 for question in questions]
    results = engine.chat(
        [build_messages(documents, question) for question in questions],
        [SamplingParams(max_tokens=length, temperature=0, stop=".") for length in lengths],
        add_generation_prompt=False,
        continue_final_message=True,
        cache_salt="full" if method == "full" else "",
        progress=False,
    )
    assert all(bool(result.cache.approximate_tokens) == (method != "full") for result in results)
    assert all(bool(result.cache.recomputed_tokens) == (":" in method) for result in results)
    return results


def _measure_quality(
    engine: Engine, document_sets: dict[int, DocumentSet], args: argparse.Namespace, report: Report
) -> None:
    """Extend the rows of `answers`, which have a 1 or a 0 for each right or wrong answer, and save each at once."""
    rows = report.data.setdefault("answers", [])
    for seed, document_set in document_sets.items():
        engine.flush_cache()
        for method in args.methods:
            key: Row = {"model": args.model, "modules": args.modules, "method": method, "set": seed}
            if (row := next((row for row in rows if key.items() <= row.items()), None)) is None:
                rows.append(row := key | dict.fromkeys(_KINDS, ""))
            questions = document_set.questions[sum(len(row[kind]) for kind in _KINDS) :]
            if questions and method != "full":
                _cache_documents(engine, document_set, args.modules)
            _configure_method(engine, method)
            # With reuse, each question needs its own copy of the documents' KV.
            for batch in batched(questions, len(document_set.questions) if method == "full" else 1):
                results = _ask_questions(engine, document_set.reordered_documents, [*batch], method)
                for question, result in zip(batch, results, strict=True):
                    row[question.kind] += str(int(question.is_answered_by(result.text)))
                report.write_file()


def summarize_quality(rows: list[Row]) -> Iterator[Row]:
    """Count each method's right answers, and those of full prefill on the same questions."""
    baselines = {(row["model"], row["set"]): row for row in rows if row["method"] == "full"}
    groups: dict[tuple[str, bool, str], list[Row]] = defaultdict(list)
    for row in rows:
        if (row["model"], row["set"]) in baselines:
            groups[row["model"], row["modules"], row["method"]].append(row)
    for (model, as_modules, method), group in groups.items():
        one, two = ("".join(row[kind] for row in group) for kind in _KINDS)
        expected = "".join(baselines[model, row["set"]][kind][: len(row[kind])] for kind in _KINDS for row in group)
        pairs = list(zip(expected, one + two, strict=True))
        yield {
            "model": model,
            "modules": as_modules,
            "method": method,
            "questions": len(pairs),
            "one document": one.count("1"),
            "two documents": two.count("1"),
            "full prefill": expected.count("1"),
            "share of full prefill": (one + two).count("1") / max(1, expected.count("1")),
            "lost": pairs.count(("1", "0")),
            "gained": pairs.count(("0", "1")),
        }


def _measure_divergence(engine: Engine, document_set: DocumentSet, args: argparse.Namespace) -> Iterator[Row]:
    """Compare the distribution of each answer's first token with full prefill's, which takes few questions."""
    step_logits: list[Tensor] = []
    engine.core.runner.output_hook = lambda chunks, hidden_states, logits: step_logits.append(logits[0].clone())

    def compute_logprobs(method: str) -> Tensor:
        _configure_method(engine, method)
        rows = []
        for question in document_set.questions:
            _ask_questions(engine, document_set.reordered_documents, [question], method, is_answered=False)
            rows.append(step_logits[-1].log_softmax(0))
            step_logits.clear()
        return torch.stack(rows)

    _cache_documents(engine, document_set, args.modules)
    expected = compute_logprobs("full")
    for method in args.methods:
        logprobs = compute_logprobs(method)
        yield {
            "model": args.model,
            "modules": args.modules,
            "method": method,
            "document_tokens": args.document_tokens,
            "questions": len(logprobs),
            "mean_kl": float((expected.exp() * (expected - logprobs)).sum(1).mean()),
            "same_top_token": int((expected.argmax(1) == logprobs.argmax(1)).sum()),
        }


def _measure_latency(engine: Engine, document_set: DocumentSet, args: argparse.Namespace) -> Iterator[Row]:
    if args.methods != ["full"]:
        _cache_documents(engine, document_set, args.modules)
    documents, questions = document_set.reordered_documents, iter(document_set.questions)
    for method in args.methods:
        _configure_method(engine, method)
        durations = []
        # After its first question, exact prefix caching would hit.
        for _ in range(1 if method == "full" else _LATENCY_REPEATS):
            start_time = time.perf_counter()
            [result] = _ask_questions(engine, documents, [next(questions)], method, is_answered=False)
            durations.append(time.perf_counter() - start_time)
        yield {
            "model": args.model,
            "modules": args.modules,
            "method": method,
            "prompt_tokens": len(result.prompt_token_ids),
            "approximate_tokens": result.cache.approximate_tokens,
            "first_token_seconds": statistics.mean(durations),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=("quality", "divergence", "latency"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="int8", help="or none")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--sets", default="0-5", help="the range of seeds, each of which gives 36 questions")
    parser.add_argument("--document-tokens", type=int, default=600)
    parser.add_argument("--methods", type=lambda text: text.split(","), default="full,none,query:0.15")
    parser.add_argument("--modules", action="store_true")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "cache-reuse.json")
    args = parser.parse_args()
    # A server's engine process has the same setting.
    torch.set_num_threads(1)
    first_seed, last_seed = map(int, args.sets.split("-"))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    document_sets = {
        seed: generate_document_set(seed, tokenizer, args.document_tokens) for seed in range(first_seed, last_seed + 1)
    }
    engine = Engine(
        args.model,
        quantization=None if args.quantization == "none" else args.quantization,
        load_format=args.load_format,
        threads=args.threads,
        cache_reuse=64,
        max_model_len=4096,
        kv_cache_size="1536MiB",
        speculative_method="none",
    )
    report = Report(args.output, engine.core.runner.cache.device, append=True)
    if measure := {"latency": _measure_latency, "divergence": _measure_divergence}.get(args.measurement):
        kept_rows = [
            row
            for row in report.data.get(args.measurement, ())
            if row["method"] not in args.methods or (row["model"], row["modules"]) != (args.model, args.modules)
        ]
        report.write_section(args.measurement, chain(kept_rows, measure(engine, document_sets[first_seed], args)))
        return
    _measure_quality(engine, document_sets, args, report)
    report.write_section("quality", summarize_quality(report.data["answers"]))


if __name__ == "__main__":
    main()
