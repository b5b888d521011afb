import random
from collections import Counter

from trunkline.client.pooling_queue import PoolingQueue, QueuedRequest
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.protocol.pooling import PoolingInput, PoolingItem

MAX_TOKENS = 200


def add_request(queue, lengths, *owner, is_background=False):
    items = [PoolingItem(PoolingInput([0] * length, length), Namespace(*owner), True) for length in lengths]
    queue.add_request(request := QueuedRequest(items, is_background))
    return request


def test_every_input_is_batched_once_within_the_budget():
    queue, expected, actual = PoolingQueue(), [], []
    for _ in range(100):
        lengths = [random.randint(1, 250) for _ in range(random.randint(1, 9))]
        request = add_request(queue, lengths, random.choice("ab"), random.choice("xy"), is_background=len(lengths) > 7)
        expected += [(request, index) for index in range(len(lengths))]
        actual += queue.pop_batch(MAX_TOKENS)
    while batch := queue.pop_batch(MAX_TOKENS):
        assert len(batch) == 1 or sum(len(request.items[index].input.tokens) for request, index in batch) <= MAX_TOKENS
        actual += batch
    assert Counter(actual) == Counter(expected)


def test_tenants_and_their_subtenants_get_equal_tokens():
    queue, served = PoolingQueue(), Counter()
    add_request(queue, [50] * 999, "a", "x")
    add_request(queue, [50] * 999, "c", "", is_background=True)
    for _ in range(20):
        queue.pop_batch(MAX_TOKENS)
    for _ in range(400):
        add_request(queue, [10], "a", "y")
    for _ in range(50):
        add_request(queue, [20] * 20, "b", "")
    for _ in range(40):
        for request, index in queue.pop_batch(MAX_TOKENS):
            served[request.items[0].namespace[:2]] += len(request.items[index].input.tokens)
    assert served == {("a", "x"): 2000, ("a", "y"): 2000, ("b", ""): 4000}


def test_short_request_overtakes_its_owners_bulk_request():
    queue = PoolingQueue()
    add_request(queue, [50] * 99, "a")
    query = add_request(queue, [5], "a")
    assert (query, 0) in queue.pop_batch(MAX_TOKENS) + queue.pop_batch(MAX_TOKENS)


def test_removed_request_is_skipped_and_flushed_request_is_not_cached():
    queue = PoolingQueue()
    removed, flushed, other = (add_request(queue, [5], tenant) for tenant in "abc")
    queue.remove_request(removed)
    queue.disable_caching(Scope("b"))
    assert {request: request.items[0].is_cacheable for request, _ in queue.pop_batch(99)} == {
        flushed: False,
        other: True,
    }
