"""What has changed since a view's time."""

from collections import defaultdict
from collections.abc import Set
from datetime import datetime

from materializer.feed.causes import Cause


class Backlog:
    """Past `max_ids` the ids collapse to a rerun, so that memory stays flat."""

    def __init__(self, max_ids: int) -> None:
        self.ids: defaultdict[str, set[bytes]] = defaultdict(set)
        self.rerun: Cause | None = None
        self.first = self.last = 0.0
        """When, on the daemon's clock, the first and the last change came."""
        self.wall: datetime | None = None
        """When, on the server's clock, the first change was made."""
        self._max_ids = max_ids

    def __bool__(self) -> bool:
        return bool(self.ids or self.rerun)

    def stamp(self, now: float, wall: datetime | None) -> None:
        """Call before adding."""
        if not self:
            self.first, self.wall = now, wall
        self.last = now

    def add(self, collection: str, ids: Set[bytes]) -> None:
        if self.rerun is None:
            self.ids[collection] |= ids
            if sum(map(len, self.ids.values())) > self._max_ids:
                self.demand_rerun("too_many_changes")

    def demand_rerun(self, cause: Cause) -> None:
        self.rerun = self.rerun or cause
        self.ids.clear()

    def put_back(self, earlier: "Backlog") -> None:
        """Of a run that did not commit."""
        if not earlier:
            return
        self.first, self.wall, self.last = earlier.first, earlier.wall, max(self.last, earlier.last)
        if earlier.rerun:
            self.demand_rerun(earlier.rerun)
        for collection, ids in earlier.ids.items():
            self.add(collection, ids)
