"""Reference counts for KV blocks.

Invariant: every block is exactly one of *free*, *active* (its reference count is positive) or *cached* (its reference
count is zero, but its contents are reusable).
"""


class BlockPool:
    def __init__(self, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        self.ref_counts = [0] * total_blocks
        # This is a stack, so that a CPU pool reuses resident pages before it touches new ones.
        self.free_blocks = list(reversed(range(total_blocks)))
        self.cached_blocks: set[int] = set()

    @property
    def available_count(self) -> int:
        return len(self.free_blocks) + len(self.cached_blocks)

    @property
    def active_count(self) -> int:
        return self.total_blocks - self.available_count

    def allocate_block(self) -> int:
        block = self.free_blocks.pop()
        self.ref_counts[block] = 1
        return block

    def increment_ref_count(self, block: int) -> bool:
        """Add a reference to an active or cached `block`, and return whether it was cached."""
        self.ref_counts[block] += 1
        if self.ref_counts[block] > 1:
            return False
        self.cached_blocks.remove(block)
        return True

    def decrement_ref_count(self, block: int) -> bool:
        """Remove a reference to `block`, and return whether it became cached."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return False
        self.cached_blocks.add(block)
        return True

    def free_block(self, block: int) -> None:
        """Move a cached `block` to the free list."""
        self.cached_blocks.remove(block)
        self.free_blocks.append(block)

    def check_invariants(self) -> None:
        active_blocks = [block for block, ref_count in enumerate(self.ref_counts) if ref_count > 0]
        assert sorted([*self.free_blocks, *self.cached_blocks, *active_blocks]) == list(range(self.total_blocks))
