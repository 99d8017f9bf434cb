"""The small pieces that the server, the bot and the client share: the LRU cache, batching and tree measuring."""

import pytest

from matchyard.common.errors import BadRequest
from matchyard.common.limits import TREE_DEPTH_MAX
from matchyard.common.lru import LruCache
from matchyard.storage.trees import TreeSize, measure_tree


def test_the_cache_drops_what_was_used_least_recently():
    cache = LruCache(3)
    for key in "abc":
        cache.put(key, key.upper())
    assert (cache.get("a"), cache.peek("b")) == ("A", "B")
    cache.put("d", "D")
    assert [cache.peek(key) for key in "abcd"] == ["A", None, "C", "D"]


def test_the_cache_counts_weights_through_replacing_and_discarding():
    cache = LruCache(10)
    cache.put("a", 0, 6)
    cache.put("a", 0, 4)
    cache.put("b", 1, 6)
    cache.put("too heavy", 2, 11)
    assert (cache.get("a"), cache.get("b"), len(cache)) == (0, 1, 2)
    cache.discard("b")
    cache.put("c", 3, 6)
    assert len(cache) == 2
    cache.put("d", 4, 5)
    assert len(cache) == 1


def chain(width):
    """Directory N holds one file of 10 bytes, and directory N - 1 under `width` names."""
    return lambda number: (1 + width, 10, [number - 1] * width) if number else (1, 10, [])


def test_a_shared_directory_counts_each_time_it_appears():
    assert measure_tree(2, chain(2)) == TreeSize(entries=13, bytes=70, depth=2)
    with pytest.raises(BadRequest, match="expands to more than"):
        measure_tree(100, chain(2))


def test_the_depth_limit_covers_directories_that_were_measured_before():
    sizes = {}
    assert measure_tree(TREE_DEPTH_MAX, chain(1), sizes=sizes).depth == TREE_DEPTH_MAX
    for known in (sizes, {}):
        with pytest.raises(BadRequest, match="directories deep"):
            measure_tree(TREE_DEPTH_MAX + 1, chain(1), sizes=known)
