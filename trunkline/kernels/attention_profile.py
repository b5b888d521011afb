"""The device cost model that a kernel backend provides to the attention metadata builder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionProfile:
    """The unit of cost is the time to read one cached token."""

    tile_sizes: tuple[int, ...]
    """The available tile sizes in query vectors, in ascending order."""
    task_counts: tuple[int, ...]
    """For each tile size, the number of (item, KV head) tasks that saturates the device."""
    min_split_keys: int
    vectors_per_read: float
    """The number of query vectors whose arithmetic takes as long as reading one key and its value."""
    item_cost: float
    min_saving: float
    """The minimum saving, summed over a layer's heads, for which a step uses shared-prefix attention."""
    runs_in_waves: bool = False
    """If true, `task_counts` tasks run concurrently and one more costs a full wave. Otherwise threads share a queue."""
