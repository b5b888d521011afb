from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from trunkline.protocol.cache_control import Namespace
from trunkline.scheduler.cache.radix_tree import RadixTree

NAMESPACE, BLOCK_SIZE = Namespace("a"), 3
# These token ids share bytes, which exposes a match that is not aligned to tokens.
token_lists = st.lists(st.sampled_from([0, 1, 256, 257, 1 << 24]), max_size=10)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(token_lists, max_size=12), token_lists)
def test_match_is_the_longest_common_prefix_with_any_inserted_sequence(inserted_sequences, query):
    tree, blocks = RadixTree(BLOCK_SIZE), iter(range(1000))
    for sequence in inserted_sequences:
        parent = None
        for start in range(0, len(sequence), BLOCK_SIZE):
            parent, redundant_node = tree.insert_block(
                NAMESPACE, parent, array("i", sequence[start : start + BLOCK_SIZE]), next(blocks)
            )
            if redundant_node:
                tree.remove_leaf(redundant_node)
        tree.check_invariants()
    match = tree.match_prefix(NAMESPACE, array("i", query), len(query))
    expected_length = max(
        (n for sequence in inserted_sequences for n in range(len(query) + 1) if sequence[:n] == query[:n]), default=0
    )
    assert match.block_count * BLOCK_SIZE + match.partial_tokens == expected_length
    assert tree.match_prefix(Namespace("b"), array("i", query), len(query)).block_count == 0
    block_hashes = list(tree.iter_block_hashes(NAMESPACE, array("i", query), len(query), None))
    assert [node.block_hash for node in (match.last_node.get_path() if match.last_node else ())] == block_hashes[
        : match.block_count
    ]
