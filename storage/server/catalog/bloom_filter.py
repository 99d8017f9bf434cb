"""Tells which keys a table certainly lacks. Most lookups in a cold build miss, and this spares them a query."""

from collections.abc import Iterable


class BloomFilter:
    """It rules nothing out until `is_complete` is set.

    With four bytes for each key, one absent key in 300 gets through.
    A fuller filter lets more through, but is never wrong.
    """

    def __init__(self, size_bytes: int) -> None:
        self.is_complete, self.size_bytes = False, size_bytes
        self._bits = bytearray(size_bytes)

    def add(self, keys: Iterable[bytes | str]) -> None:
        bits, size = self._bits, self.size_bytes
        for mixed in map(hash, keys):
            bits[(mixed >> 6) % size] |= 1 << (mixed & 7)
            bits[(mixed >> 35) % size] |= 1 << (mixed >> 3 & 7)

    def rules_out(self, key: bytes | str) -> bool:
        bits, size, mixed = self._bits, self.size_bytes, hash(key)
        return self.is_complete and not (
            bits[(mixed >> 6) % size] & 1 << (mixed & 7) and bits[(mixed >> 35) % size] & 1 << (mixed >> 3 & 7)
        )
