"""What has changed since a view's time."""

import os
import tempfile
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

import structlog
from more_itertools import chunked

from materializer.causes import Cause
from storage.values import raw
from storage.values.raw import Wrapped

log = structlog.get_logger()

_MOST_ON_DISK = 2**30
_IN_A_PART = 10_000
"""So few that a step compares their rows in memory."""
_BURST = 100
"""A cut with this many changes to one collection is taken to be part of a bulk write."""


class Spilled:
    """Ids of one collection in a temporary file, in parts that one step can take."""

    def __init__(self) -> None:
        self.count = 0
        """An id counts once for each time that it was spilled."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._parts: list[int] = []

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def add(self, ids: Iterable[Wrapped], at_once: int) -> None:
        for part in chunked(ids, at_once):
            self._parts.append(self.size)
            self._file.write(b"".join(part))
            self.count += len(part)
        self._file.flush()

    def pop(self) -> dict[Wrapped, None]:
        self._file.seek(start := self._parts.pop())
        ids = raw.split(self._file.read())
        self._file.truncate(start)
        self.count -= len(ids)
        return dict.fromkeys(map(raw.as_wrapped, ids))

    def close(self) -> None:
        self._file.close()


class Backlog:
    def __init__(self, may_spill: Sequence[str] = ()) -> None:
        """`may_spill` names the collections whose ids can be taken in parts, in the order to take them in."""
        self.may_spill = may_spill
        self.changed: dict[str, dict[Wrapped, None] | None] = {}
        """The distinct ids by collection; None where there were too many, so that memory stays flat.

        They keep the order of their cuts, so that a part of a bulk write has neighbouring documents.
        """
        self.spilled: dict[str, Spilled] = {}
        self.rebuild: Cause | None = None
        self.first = self.last = self.last_burst = 0.0
        """When, on the daemon's clock, the first and the last change came, and the last of a bulk write."""
        self.wall: datetime | None = None
        """When, on the server's clock, the first change was made."""

    def __bool__(self) -> bool:
        return bool(self.changed or self.spilled or self.rebuild)

    @property
    def size(self) -> int:
        return sum(map(len, filter(None, self.changed.values())))

    @property
    def has_overflowed(self) -> bool:
        return None in self.changed.values() or self.rebuild == "too_many_changes"

    def stamp(self, now: float, wall: datetime | None, changes: int = 0) -> None:
        """Note when a change arrived. Call this before `add`."""
        if not self:
            self.first, self.wall = now, wall
        self.last, self.last_burst = now, now if changes >= _BURST else self.last_burst

    def add(self, collection: str, ids: Collection[Wrapped] | None, limit: int) -> None:
        known = self.changed.get(collection, {})
        if self.rebuild is not None or known is None:
            return
        if ids is None:
            self.give_up_on(collection)
            return
        known.update(dict.fromkeys(ids))
        self.changed[collection] = known
        if self.size > limit:
            self._make_room(max(self.changed, key=lambda name: len(self.changed[name] or ())), limit)

    def discard(self, collection: str, ids: Iterable[Wrapped]) -> None:
        """Forget ids whose changes the view already has."""
        if known := self.changed.get(collection):
            for id_ in ids:
                known.pop(id_, None)
            if not known:
                del self.changed[collection]

    def give_up_on(self, collection: str) -> None:
        """Forget the collection's ids, and treat all of its documents as changed."""
        self.changed[collection] = None
        if collection in self.spilled:
            self.spilled.pop(collection).close()

    def demand_rebuild(self, cause: Cause) -> None:
        self.rebuild = self.rebuild or cause
        self.close()

    def take(self) -> "Backlog":
        """Remove and return all the changes, or only one part if some are on disk."""
        taken = Backlog()
        taken.first, taken.last, taken.wall = self.first, self.last, self.wall
        if not self.spilled:
            taken.changed, taken.rebuild, self.changed, self.rebuild = self.changed, self.rebuild, {}, None
            return taken
        collection = next((name for name in self.may_spill if name in self.spilled), None) or min(
            self.spilled
        )
        taken.changed[collection] = self.spilled[collection].pop()
        if not self.spilled[collection].count:
            self.spilled.pop(collection).close()
        return taken

    def put_back(self, earlier: "Backlog", limit: int) -> None:
        """Take back the changes of a step that may not have committed."""
        if not earlier:
            return
        self.first, self.wall, self.last = earlier.first, earlier.wall, max(self.last, earlier.last)
        if earlier.rebuild:
            self.demand_rebuild(earlier.rebuild)
        for collection, ids in earlier.changed.items():
            self.add(collection, ids, limit)

    def close(self) -> None:
        self.changed.clear()
        while self.spilled:
            self.spilled.popitem()[1].close()

    def _make_room(self, collection: str, limit: int) -> None:
        if collection not in self.may_spill:
            return self.give_up_on(collection)
        try:
            spilled = self.spilled[collection] = self.spilled.get(collection) or Spilled()
            spilled.add(self.changed.pop(collection) or (), max(1, min(limit // 2, _IN_A_PART)))
        except OSError as error:
            log.warning("changes_not_held_on_disk", collection=collection, error=str(error))
            return self.give_up_on(collection)
        return self.give_up_on(collection) if spilled.size > _MOST_ON_DISK else None
