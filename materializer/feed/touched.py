"""Which documents of one collection changed, and in which top-level fields."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import TypeAlias

from bson import Timestamp

from materializer.causes import Cause
from storage.values.raw import Wrapped

Fields: TypeAlias = frozenset[str] | None
"""Top-level names, or None for any."""

Deliver: TypeAlias = Callable[[str, Collection[Wrapped]], Awaitable[None]]
"""Takes some of the changed ids of a collection."""

MAX_IDS = 100_000
"""A cut has room for at least this many ids of a collection, whatever a view's own backlog allows."""


class Touched:
    """The ids of a collection's changed documents, as the server sent them, by the fields that changed.

    Past `max_ids` distinct ids, it forgets those of the most common changes and keeps only their fields.
    Views that read none of those fields still get all their ids.
    """

    def __init__(self, max_ids: int = MAX_IDS) -> None:
        self.in_sharded_transaction = False
        self.latest = Timestamp(0, 0)
        """The time of the last event."""
        self.max_ids = max_ids
        self.repeated: set[Wrapped] = set()
        """The documents that had more than one event."""
        self._fields: dict[Wrapped, Fields] = {}
        self._ids: defaultdict[Fields, set[Wrapped]] = defaultdict(set)
        self._forgotten: Fields = frozenset()
        self._has_overflowed = False

    def __len__(self) -> int:
        return len(self._fields)

    @property
    def is_complete(self) -> bool:
        """Whether every view can learn all that changed from the ids and the snapshots around them."""
        return not (self._has_overflowed or self.in_sharded_transaction)

    def add(self, document: Wrapped, fields: Fields) -> None:
        if self._has_overflowed and _covers(self._forgotten, fields):
            return
        if document in self._fields:
            self.repeated.add(document)
            known = self._fields[document]
            if _covers(known, fields):
                return
            self._ids[known].remove(document)
            if not self._ids[known]:
                del self._ids[known]
            fields = _union(known, fields)
        self._fields[document] = fields
        self._ids[fields].add(document)
        if len(self._fields) > self.max_ids:
            self._make_room()

    def absorb(self, later: "Touched") -> None:
        self.in_sharded_transaction |= later.in_sharded_transaction
        self.latest = max(self.latest, later.latest)
        self.repeated |= later.repeated
        if later._has_overflowed:
            self._forget(later._forgotten)
        for document, fields in later._fields.items():
            self.add(document, fields)

    def ids(self, read: Fields = None) -> set[Wrapped]:
        """Give the ids of documents in which a field of `read` changed.

        Some are missing if `rerun` says so.
        """
        return set().union(*(ids for fields, ids in self._ids.items() if _meet(fields, read)))

    def rerun(self, read: Fields = None) -> Cause | None:
        """Give the reason why a view that reads these fields cannot rely on the ids, if there is one."""
        if self._has_overflowed and _meet(self._forgotten, read):
            return "too_many_changes"
        return None

    def _make_room(self) -> None:
        common: list[Fields] = []
        for fields in sorted(self._ids, key=lambda fields: len(self._ids[fields]), reverse=True):
            common.append(fields)
            for document in self._ids.pop(fields):
                del self._fields[document]
                self.repeated.discard(document)
            if len(self._fields) <= self.max_ids // 2:
                break
        self._forget(None if None in common else frozenset().union(*filter(None, common)))

    def _forget(self, fields: Fields) -> None:
        forgotten = _union(self._forgotten, fields)
        self._forgotten = None if forgotten is None or len(forgotten) > self.max_ids else forgotten
        self._has_overflowed = True


def _meet(one: Fields, other: Fields) -> bool:
    return one is None or other is None or not one.isdisjoint(other)


def _covers(whole: Fields, part: Fields) -> bool:
    return whole is None or (part is not None and part <= whole)


def _union(one: Fields, other: Fields) -> Fields:
    return None if one is None or other is None else one | other
