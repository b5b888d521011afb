"""The token index, the corpus and the drafter, without a model."""

import math
import random
from array import array
from itertools import takewhile

import pytest

from trunkline.engine.speculation.corpus import ResponseCorpus
from trunkline.engine.speculation.drafter import SequenceDrafter
from trunkline.engine.speculation.token_index import MAX_INDEXED_TOKENS, TokenIndex
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.scheduler.sequence import Sequence

VOCAB_SIZE = 50_000


def make_tokens(length, vocab_size=VOCAB_SIZE):
    return array("i", random.choices(range(vocab_size), k=length))


def make_drafter(prompt, prediction=(), **fields):
    sequence = Sequence(0, array("i", prompt), 10_000, **fields)
    return SequenceDrafter(sequence, None, array("i", prediction), ResponseCorpus(), VOCAB_SIZE)


def count_steps(drafter, response):
    tokens, step_count = drafter.sequence.tokens, 0
    while response:
        draft = drafter.propose_draft(15, 0.3)
        pairs = zip(draft.tokens[: len(draft.probabilities)], response, strict=False)
        accepted_count = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        tokens += response[: accepted_count + 1]
        response, step_count = response[accepted_count + 1 :], step_count + 1
    return step_count


def contains_response(corpus, namespace, response):
    index = corpus.get_index(namespace)
    return index is not None and response.tobytes() in index.tokens.tobytes()


def test_the_index_finds_a_repeated_suffix_however_its_tokens_were_appended():
    tokens, found_count = array("i"), 0
    index = TokenIndex(tokens)
    for _ in range(200):
        tokens += make_tokens(random.choice([12, 13, 200]), vocab_size=6)
        position = random.randrange(10, len(tokens))
        length, match = index.find_longest_match(tokens[position - 10 : position])
        assert tokens[match - length : match] == tokens[position - length : position]
        found_count += length >= 8
    # The rest are hash collisions.
    assert found_count > 170


def test_the_index_has_bounded_memory_and_covers_the_latest_tokens():
    small, large = (TokenIndex(make_tokens(factor * MAX_INDEXED_TOKENS)) for factor in (1, 4))
    for index in (small, large):
        assert index.find_longest_match(index.tokens[-40:-20]) == (20, len(index.tokens) - 20)
    assert len(large._table) == len(small._table)


@pytest.mark.parametrize("source", ["prompt", "prediction"])
def test_drafts_resume_after_each_edit(source):
    # With few distinct tokens, the token after an edit has many occurrences, and only its position tells them apart.
    original = make_tokens(400, vocab_size=40)
    edited = original[:100] + array("i", [90]) + original[101:200] + array("i", [91, 92]) + original[200:300]
    edited += original[303:]
    drafter = make_drafter([99, *original, 99]) if source == "prompt" else make_drafter([99], original)
    assert count_steps(drafter, edited) < len(edited) / 16 + 16


def test_drafts_stop_when_they_are_rejected_and_return_when_they_would_be_accepted():
    drafter = make_drafter(make_tokens(300, vocab_size=20))
    assert drafter.propose_draft(15, 0.3).probabilities
    count_steps(drafter, make_tokens(300, vocab_size=20))
    lengths = []
    for token in make_tokens(100, vocab_size=20):
        lengths.append(len(drafter.propose_draft(15, 0.3).probabilities))
        drafter.sequence.tokens.append(token)
    assert sum(lengths) < 20
    assert count_steps(drafter, drafter.sequence.tokens[:200]) < 40


@pytest.mark.parametrize("token", [7, VOCAB_SIZE])
def test_a_draft_ends_before_a_stop_token_or_a_token_that_the_model_lacks(token):
    drafter = make_drafter([1, 2, 3, 4], [5, 6, token, 8], stop_tokens=frozenset([7]))
    assert drafter.propose_draft(15, 0.05).tokens == [5, 6]


def test_the_corpus_is_bounded_and_a_tenant_cannot_displace_a_smaller_one():
    corpus, quiet_response = ResponseCorpus(max_tokens=5000, max_namespace_tokens=2000), make_tokens(300)
    corpus.add_response(Namespace("quiet"), quiet_response, math.inf)
    for _ in range(300):
        namespace = Namespace(random.choice("ab"), salt=random.choice(["", "", str(random.random())]))
        corpus.add_response(namespace, response := make_tokens(random.randint(1, 400)), math.inf)
        assert contains_response(corpus, namespace, response)
        sizes = [len(history.index.tokens) for _, history in corpus._list_histories()]
        assert max(sizes) <= 2000 and sum(sizes) < corpus.token_counts.total() <= 5000
    assert contains_response(corpus, Namespace("quiet"), quiet_response)
    corpus.flush_responses(Scope())
    assert not corpus.token_counts


def test_an_expired_response_is_erased_from_among_live_ones():
    corpus, responses = ResponseCorpus(), {deadline: make_tokens(50) for deadline in (30, 10, 20)}
    for deadline, response in responses.items():
        corpus.add_response(Namespace(), response, deadline)
    for now in (5, 10, 25, 30):
        corpus.expire_responses(now)
        for deadline, response in responses.items():
            assert contains_response(corpus, Namespace(), response) == (deadline > now)
