"""The radix tree view and the lease listing describe only the requested scope."""

from tests.engine_helpers import make_tiny_engine
from tests.offload.test_lease_durability import request_lease
from tests.offload.test_tiers import PROMPT
from trunkline.engine.cache_views import build_lease_listing, build_prefix_tree_view
from trunkline.protocol.cache_control import Scope


def test_views_show_a_leased_prefix_only_to_its_tenant(tiny_model):
    core = make_tiny_engine(tiny_model[0]).core
    outcome = request_lease(core, PROMPT, max_tokens=1)
    cache_manager, lease_table = core.scheduler.cache_manager, core.lease_manager.lease_table

    [lease] = build_lease_listing(lease_table, Scope(""))
    assert (lease.lease_id, lease.token_count, lease.ttl_seconds) == (outcome.id, 320, 3600)
    view = build_prefix_tree_view(cache_manager, lease_table, Scope(""))
    segments = [(segment.parent_index, segment.token_count, segment.is_leased) for segment in view.segments]
    assert segments == [(None, 320, True), (0, 10, False)]

    assert not build_lease_listing(lease_table, Scope("other"))
    assert not build_prefix_tree_view(cache_manager, lease_table, Scope("other")).segments
