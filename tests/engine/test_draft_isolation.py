"""A request's step count, which its timing reveals, depends only on what its own namespace has stored."""

from itertools import count

import pytest

from testing.random_models import make_greedy_params, make_random_prompt
from testing.speculation import fix_step_costs
from tests.engine_helpers import make_tiny_engine
from trunkline.protocol.cache_control import CacheControl, Namespace, Scope
from trunkline.protocol.request import Request

PROMPT, TOKEN_COUNT = make_random_prompt(20), 60
OWNER = Namespace("acme", "alice", "salt")
request_ids = count()


@pytest.fixture(scope="module")
def shared_engine(tiny_model):
    return make_tiny_engine(tiny_model[0], cache_max_age="1h")


@pytest.fixture
def core(shared_engine):
    shared_engine.core.reset()
    shared_engine.core.clock = lambda: 0
    return fix_step_costs(shared_engine).core


def submit_request(core, namespace, prompt=PROMPT, **cache_fields):
    params = core.info.resolve_params(prompt, make_greedy_params(TOKEN_COUNT), "prompt")
    core.add_request(request := Request(next(request_ids), prompt, params, namespace, CacheControl(**cache_fields)))
    return request.id


def list_step_sizes(core, sequence_id):
    """Run until the engine is idle, and return the number of tokens that each step gave `sequence_id`."""
    sizes = []
    while core.has_work:
        sizes.append(sum(output.sequence_id == sequence_id for output in core.step()))
    return [size for size in sizes if size]


def probe_step_sizes(core, namespace=OWNER):
    return list_step_sizes(core, submit_request(core, namespace, store_tokens=0))


@pytest.mark.parametrize("field", Namespace._fields)
def test_step_count_does_not_depend_on_another_namespace(core, field):
    expected, other = probe_step_sizes(core), OWNER._replace(**{field: "other"})
    list_step_sizes(core, submit_request(core, other))
    assert len(probe_step_sizes(core, other)) < len(expected) / 4
    assert probe_step_sizes(core) == expected

    # The other namespace now generates the same response at the same time, and is ahead.
    submit_request(core, other)
    assert probe_step_sizes(core) == expected


@pytest.mark.parametrize("store_tokens", [0, len(PROMPT)])
def test_a_response_that_may_not_be_cached_is_not_drafted_from(core, store_tokens):
    expected = list_step_sizes(core, submit_request(core, OWNER, store_tokens=store_tokens))
    assert probe_step_sizes(core) == expected and len(expected) > TOKEN_COUNT / 2


@pytest.mark.parametrize("is_from_peer", [False, True])
def test_a_flush_removes_the_responses_of_its_scope_including_running_ones(core, is_from_peer):
    other = OWNER._replace(subtenant="bob")
    expected = list_step_sizes(core, submit_request(core, OWNER))
    list_step_sizes(core, submit_request(core, other))
    running_id = submit_request(core, OWNER)
    assert sum(len(core.step()) for _ in range(3)) > 3
    scope = Scope(OWNER.tenant, OWNER.subtenant)
    if is_from_peer:
        core.offload_coordinator._apply_peer_flushes([scope])
    else:
        core.flush_cache(scope)
    remaining_sizes = list_step_sizes(core, running_id)
    assert len(remaining_sizes) > sum(remaining_sizes) / 2
    assert probe_step_sizes(core) == expected
    assert len(probe_step_sizes(core, other)) < len(expected) / 4


@pytest.mark.parametrize(("cache_fields", "max_age"), [({}, 3600), ({"max_age": 60}, 60)])
def test_responses_expire_with_the_cache(core, cache_fields, max_age):
    expected = list_step_sizes(core, submit_request(core, OWNER, **cache_fields))
    core.clock = lambda: max_age - 1
    assert len(probe_step_sizes(core)) < len(expected) / 4
    core.clock = lambda: max_age
    core.expire_cache_entries()
    assert core.speculator.corpus.get_index(OWNER) is None
    assert probe_step_sizes(core) == expected
