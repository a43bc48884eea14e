"""The changed ids of one collection that wait to be dealt with, in the order of their cuts."""

from collections import Counter, deque
from collections.abc import Set
from dataclasses import dataclass
from datetime import datetime
from itertools import islice, takewhile

from bson import Timestamp

from storage.values.raw import Wrapped


@dataclass
class Arrival:
    """Ids that changed after the time `previous`, and up to `time`."""

    previous: Timestamp
    time: Timestamp
    wall: datetime | None
    ids: set[Wrapped]
    repeated: Set[Wrapped] | None = None
    """Those that had several events, or None if any may have."""


class Pending:
    """A queue of arrivals. What is taken from it still counts until it is settled."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._waiting: deque[Arrival] = deque()
        self._taken: list[Arrival] = []

    @property
    def oldest(self) -> Arrival | None:
        return next(iter(self._taken or self._waiting), None)

    def add(self, arrival: Arrival) -> bool:
        """Gives False, and forgets all that waits, if there is no room."""
        if not arrival.ids:
            return True
        if self._waiting and arrival.previous < self._waiting[0].previous:
            self._waiting.appendleft(arrival)
        else:
            self._waiting.append(arrival)
        self._size += len(arrival.ids)
        if self._size > self._limit:
            first, latest, ids = self._waiting[0], max(each.time for each in self._waiting), self.ids()
            self.clear()
            return len(ids) <= self._limit * 3 // 4 and self.add(
                Arrival(first.previous, latest, first.wall, ids)
            )
        return True

    def ids(self) -> set[Wrapped]:
        return set().union(*(each.ids for each in self._waiting))

    def has_any(self, through: Timestamp) -> bool:
        return bool(self._waiting) and self._waiting[0].time <= through

    def take(self, through: Timestamp, count: int) -> set[Wrapped]:
        """Give at most so many of the oldest ids, which changed no later than this time."""
        taken: set[Wrapped] = set()
        while self.has_any(through) and len(taken) < count:
            first = self._waiting[0]
            ids = set(islice(first.ids, count - len(taken)))
            self._taken.append(Arrival(first.previous, first.time, first.wall, ids))
            self._remove(first, ids)
            taken |= ids
            if not first.ids:
                self._waiting.popleft()
        return taken

    def settle(self, *, is_done: bool) -> None:
        """Forget what was taken if it is done, and else let it wait again."""
        if not is_done:
            self._size += sum(len(each.ids) for each in self._taken)
            self._waiting.extendleft(reversed(self._taken))
        self._taken.clear()

    def clear(self) -> None:
        self._waiting.clear()
        self._size = 0

    def heard_of(self, ids: Set[Wrapped], after: Timestamp) -> set[Wrapped]:
        """Give those of the ids that have had an event since a cut."""
        return set().union(*(each.ids & ids for each in self._since(after)))

    def forget_single_events(self, ids: Set[Wrapped], after: Timestamp) -> None:
        """Forget the event of each of these ids that has had exactly one since a cut."""
        arrivals, events = self._since(after), Counter[Wrapped]()
        for each in arrivals:
            events.update(own := each.ids & ids)
            events.update(own if each.repeated is None else own & each.repeated)
        single = {id_ for id_, count in events.items() if count == 1}
        for each in arrivals:
            self._remove(each, each.ids & single)
            self._waiting.pop()
        self._waiting.extend(each for each in reversed(arrivals) if each.ids)

    def _since(self, cut: Timestamp) -> list[Arrival]:
        """The latest comes first."""
        return list(takewhile(lambda each: each.time > cut, reversed(self._waiting)))

    def _remove(self, arrival: Arrival, ids: Set[Wrapped]) -> None:
        arrival.ids -= ids
        self._size -= len(ids)
