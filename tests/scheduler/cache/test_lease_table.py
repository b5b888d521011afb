import random

import pytest

from trunkline.protocol.cache_control import Namespace, TenantQuota
from trunkline.scheduler.cache.lease_table import Lease, LeaseTable


@pytest.mark.parametrize("seed", range(20))
def test_lease_table_counts_each_block_once_and_never_exceeds_a_quota(seed):
    rng, lease_table = (
        random.Random(seed),
        LeaseTable({"a": TenantQuota(12), "b": TenantQuota()}, lambda index: 1 if index else 3),
    )
    expected_terms = {}
    for now in range(200):
        tenant = rng.choice("ab")
        prefix = tenant + "".join(rng.choices("xy", k=rng.randint(1, 6)))
        path = [prefix[:end].encode() for end in range(2, len(prefix) + 1)]
        for lease in lease_table.renew_leases(path, now):
            expected_terms[lease.block_hash] = (
                now + expected_terms[lease.block_hash][1],
                expected_terms[lease.block_hash][1],
            )
        if rng.random() < 0.5 and not lease_table.get_rejection_status(tenant, path, 30, 30):
            ttl_seconds = rng.randint(1, 30)
            lease_table.add_lease(Lease(Namespace(tenant), path[-1], len(path), ttl_seconds, now + ttl_seconds), path)
            ttl_seconds = max(ttl_seconds, expected_terms.get(path[-1], (0, 0))[1])
            expected_terms[path[-1]] = (now + ttl_seconds, ttl_seconds)
        for lease in lease_table.pop_expired_leases(now):
            lease_table.remove_lease(lease)
        expected_terms = {end: terms for end, terms in expected_terms.items() if terms[0] > now}
        assert {lease.block_hash: lease.expires_at for lease in lease_table.leases.values()} == {
            e: t[0] for e, t in expected_terms.items()
        }
        for name, quota in (("a", 12), ("b", 18)):
            blocks = {
                end[:n] for end in expected_terms if end.startswith(name.encode()) for n in range(2, len(end) + 1)
            }
            assert lease_table.leased_bytes[name] == sum(3 if len(block) == 2 else 1 for block in blocks) <= quota
