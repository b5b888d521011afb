"""Listings of the cache's contents: the prefix tree that the dashboard draws, and the leases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class PrefixTreeSegment:
    """A chain of blocks without branches that all have the same hit count and state."""

    parent_index: int | None
    token_count: int
    hit_count: int
    is_leased: bool
    is_active: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "parent": self.parent_index,
            "tokens": self.token_count,
            "uses": self.hit_count,
            "leased": self.is_leased,
            "active": self.is_active,
        }


@dataclass(frozen=True, kw_only=True)
class PrefixTreeView:
    """The most used part of the radix tree, without token ids. Each segment comes after its parent."""

    segments: Sequence[PrefixTreeSegment]
    included_blocks: int
    total_blocks: int

    @staticmethod
    def merge(trees: "Sequence[PrefixTreeView]") -> "PrefixTreeView":
        """Concatenate the replicas' trees into one forest."""
        segments: list[PrefixTreeSegment] = []
        for tree in trees:
            offset = len(segments)
            segments += [
                segment
                if segment.parent_index is None
                else replace(segment, parent_index=segment.parent_index + offset)
                for segment in tree.segments
            ]
        return PrefixTreeView(
            segments=segments,
            included_blocks=sum(tree.included_blocks for tree in trees),
            total_blocks=sum(tree.total_blocks for tree in trees),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [segment.to_json() for segment in self.segments],
            "blocks_drawn": self.included_blocks,
            "blocks": self.total_blocks,
        }


@dataclass(frozen=True, kw_only=True)
class LeaseInfo:
    """One entry of `GET /v1/cache/leases`."""

    lease_id: str
    tenant: str
    token_count: int
    ttl_seconds: float
    expires_at: float
    renews_on_hit: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.lease_id,
            "tenant": self.tenant,
            "tokens": self.token_count,
            "ttl_seconds": self.ttl_seconds,
            "expires_at": self.expires_at,
            "renews": self.renews_on_hit,
        }


def merge_lease_listings(listings: Sequence[Sequence[LeaseInfo]]) -> list[LeaseInfo]:
    """List a lease that several replicas hold once, with the latest of its expiry times."""
    leases = sorted((lease for listing in listings for lease in listing), key=lambda lease: lease.expires_at)
    return list({lease.lease_id: lease for lease in leases}.values())
