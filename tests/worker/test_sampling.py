import gc
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from testing.random_models import (
    VOCAB_SIZE,
    compute_reference_logprobs,
    get_logprobs,
    make_greedy_params,
    make_random_prompt,
)
from tests.engine_helpers import make_tiny_engine
from trunkline import SamplingParams

PROMPT = make_random_prompt(30)


@pytest.fixture(scope="module", params=[False, True], ids=["sequential", "overlapped"])
def engine(tiny_model, request):
    return make_tiny_engine(tiny_model[0], overlap=request.param, graphs=request.param)


@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ({"temperature": 0.6}, []),
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"top_p": 0.4}, [TopPLogitsWarper(0.4)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"temperature": 2.0, "top_k": 12, "top_p": 0.6}, [TopKLogitsWarper(12), TopPLogitsWarper(0.6)]),
    ],
    ids=["temperature", "top_k", "top_p", "min_p", "combined"],
)
def test_samples_follow_the_transformers_distribution(tiny_model, engine, settings, filters):
    scores = compute_reference_logprobs(tiny_model[1], PROMPT)[-1:] / settings.get("temperature", 1)
    for warper in filters:
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    params = [SamplingParams(1, n=128, seed=seed, **settings) for seed in range(20)]
    samples = [choice.token_ids[0] for result in engine.generate([PROMPT] * 20, params) for choice in result.choices]
    counts = torch.bincount(torch.tensor(samples), minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    deviations = (len(samples) * expected * (1 - expected)).sqrt()
    assert ((counts - len(samples) * expected).abs() <= 4.5 * deviations + 2).all()


def test_seeded_output_is_independent_of_the_batch(engine):
    def make_params(seed):
        return SamplingParams(40, seed=seed, top_p=0.9)

    [unbatched] = engine.generate(PROMPT, make_params(7))
    batched = engine.generate([PROMPT] * 5, [make_params(seed) for seed in (None, 8, 7, None, -7)])
    assert batched[2].token_ids == unbatched.token_ids and batched[2].cached_tokens > 0
    assert len({tuple(result.token_ids) for result in batched}) == 5


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 0.9, "logit_bias": {5: 6.0, 9: -100}},
        {"repetition_penalty": 0.7, "presence_penalty": 0.8, "frequency_penalty": 0.3},
    ],
    ids=str,
)
def test_penalties_and_logit_bias_match_the_reference(tiny_model, engine, settings):
    params = make_greedy_params(60, **settings)
    baseline, result = engine.generate([PROMPT] * 2, [make_greedy_params(60), params])
    tokens = PROMPT + result.token_ids
    with torch.no_grad():
        all_logits = tiny_model[1](torch.tensor([tokens])).logits[0, len(PROMPT) - 1 : -1]
    for index, logits in enumerate(all_logits.clone()):
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        repetition = RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)
        logits = repetition(torch.tensor([tokens[: len(PROMPT) + index]]), logits[None])[0]
        for token, count in Counter(result.token_ids[:index]).items():
            logits[token] -= params.presence_penalty + params.frequency_penalty * count
        assert logits.argmax() == result.token_ids[index]
    assert result.token_ids != baseline.token_ids
    raw = all_logits.log_softmax(-1)[range(60), result.token_ids]
    torch.testing.assert_close(get_logprobs(result), raw, atol=2e-4, rtol=0)


def test_each_request_gets_its_requested_top_logprob_count(engine):
    results = engine.generate([PROMPT] * 3, [SamplingParams(2, temperature=0, logprobs=n) for n in (3, None, 1)])
    assert [[len(entry.top) for entry in result.choices[0].logprobs] for result in results] == [
        [3, 3],
        [],
        [1, 1],
    ]
    first = results[0].choices[0].logprobs[0]
    assert first.top[0] == (first.token, first.logprob)
    assert f"top={first.top}" in repr(first)


def test_top_logprobs_add_no_objects_for_the_garbage_collector(engine):
    [result] = engine.generate([PROMPT], SamplingParams(1, temperature=0, logprobs=20))
    [entry] = result.choices[0].logprobs
    assert len(entry.top) == 20 and entry.top == sorted(entry.top, key=lambda pair: -pair[1])
    assert not any(map(gc.is_tracked, entry))
