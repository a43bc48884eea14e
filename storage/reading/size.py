"""Keeping a page within a number of rows and of bytes."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from storage.log import IDENTITY
from storage.server.driver import Document, resolved

MAX_BYTES = 8_000_000

WITH_SIZE = {"$set": {"_ord": {"$bsonSize": "$$ROOT"}}}
"""Puts a row's size in place of its `_ord`, which no page needs. Measuring it in Python is slower."""

_TOMBSTONE_WITHOUT_KEY = 30
_BOOKKEEPING = 100
_AT_ONCE = 64


@dataclass(frozen=True)
class PageSize:
    limit: int
    max_bytes: int = MAX_BYTES

    def __post_init__(self) -> None:
        for name, highest in (("limit", 2**31 - 1), ("max_bytes", 2**63 - 1)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= highest:
                raise ValueError(f"`{name}` must be a whole number from 1, not {value!r}.")

    async def fetch(self, logs: Any, pipeline: list[Document], **options: Any) -> list[Document]:
        """Run a pipeline whose rows come last and `WITH_SIZE`, and stop at more than the page can take.

        A reply has at most 16 MB, which bounds what is read and decoded in vain.
        """
        everything = min(2 * self.limit + _BOOKKEEPING, 2**31 - 1)
        cursor = await resolved(logs.aggregate(pipeline, batchSize=everything, **options))
        found: list[Document] = []
        rows, size, wanted = 0, 0, 4
        try:
            while cursor.alive and (size <= self.max_bytes or rows < 2):
                found += (batch := await resolved(cursor.to_list(wanted)))
                sizes = [document["_ord"] for document in batch if "_ord" in document]
                rows, size = rows + len(sizes), size + sum(sizes)
                wanted = min(_AT_ONCE, 1 + max(0, self.max_bytes - size) // max(sizes, default=1))
        finally:
            await resolved(cursor.close())
        return found

    def take(self, entries: list[Document]) -> list[Document]:
        """Give as many of the rows and tombstones as fit, in the order of their numbers."""
        sizes = [entry.get("_ord") or _size_of_tombstone(entry) for entry in entries[: self.limit]]
        return entries[: max(1, bisect_right(list(accumulate(sizes)), self.max_bytes))]


def _size_of_tombstone(tombstone: Document) -> int:
    key, identity = str(tombstone.get("_key", "")).encode(), tombstone.get(IDENTITY, b"")
    return _TOMBSTONE_WITHOUT_KEY + len(key) + len(identity)
