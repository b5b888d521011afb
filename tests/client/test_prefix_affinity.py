import random
from collections import Counter

import pytest

from trunkline.client.replicas.prefix_affinity import PrefixAffinityPolicy, compute_block_hashes
from trunkline.protocol.cache_control import Namespace
from trunkline.protocol.request import Request, SamplingParams

IDLE_REPLICAS = dict.fromkeys("abc", 0)


def hash_prompt(tokens, tenant=""):
    return compute_block_hashes(Request(0, tokens, SamplingParams(), Namespace(tenant)), b"secret")


@pytest.mark.parametrize("seed", range(5))
def test_conversations_with_one_system_prompt_are_balanced_and_rarely_migrate(seed):
    rng, policy, first_replicas, migration_count = random.Random(seed), PrefixAffinityPolicy(), {}, 0
    chats = [[0] * 512 + [index] * rng.randrange(200, 900) for index in range(1, 91)]
    for index in rng.choices(range(len(chats)), k=700):
        chats[index] += [0] * rng.randrange(100)
        selected_id = policy.select_replica(
            hash_prompt(chats[index]), {replica_id: rng.randrange(4) for replica_id in IDLE_REPLICAS}
        )
        migration_count += first_replicas.setdefault(index, selected_id) != selected_id
    assert (
        migration_count < 15
        and min(Counter(first_replicas.values()).get(replica_id, 0) for replica_id in IDLE_REPLICAS) >= 22
    )


def test_a_replica_with_the_prefix_is_skipped_when_overloaded_or_removed():
    policy, prompt = PrefixAffinityPolicy(), hash_prompt([1] * 999)
    caching_replica = policy.select_replica(prompt, IDLE_REPLICAS)
    assert (
        policy.select_replica(prompt, IDLE_REPLICAS | {caching_replica: 8})
        == caching_replica
        != policy.select_replica(prompt, IDLE_REPLICAS | {caching_replica: 9})
    )
    assert policy.select_replica(prompt, {"d": 0}) == "d"


def test_tenants_share_no_hash():
    assert not set(hash_prompt([1] * 99, "a")) & set(hash_prompt([1] * 99, "b"))
