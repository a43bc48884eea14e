"""The changes that a view has been told of, from their arrival until a step has committed them.

Exactness rests on one rule: the engine's state holds at the view's time, and the backlog, with the part of it
that is in flight, has every change since. It may have more, which costs a read and alters nothing.
"""

from collections.abc import Set

from bson import Timestamp

from materializer.causes import Cause
from materializer.daemon.backlog import Backlog
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.rounds.turn import Turn
from materializer.engine import InputRows
from materializer.feed.cuts import Cut
from materializer.settings import Settings
from storage.values.raw import Wrapped


class Inbox:
    """Holds one view's backlog, and what a step has taken from it."""

    def __init__(self, seat: Seat, settings: Settings) -> None:
        self.backlog, self.in_flight = Backlog(), Backlog()
        self._seat, self._settings = seat, settings
        self._heard: dict[str, Timestamp] = {}
        """The time of the last event of each followed view's target."""
        self._read_ahead: dict[str, tuple[Timestamp, Set[Wrapped]]] = {}
        """The rows of those targets that the last step read before they had committed, and when they did."""

    @property
    def max_ids(self) -> int:
        """How many ids the backlog holds in memory."""
        lease = self._seat.lease
        is_in_a_pass = lease is None or lease.is_torn or self.in_flight.rebuild
        return self._settings.max_ids_in_a_pass if is_in_a_pass else self._settings.max_pending_ids

    def unread(self, cut: Cut, collection: str, ids: set[Wrapped]) -> set[Wrapped]:
        """Those of a cut's changed ids that no step has read ahead of their events."""
        if collection not in self._seat.spec.follows or collection not in cut.written:
            return ids
        latest = cut.written[collection].latest
        self._heard[collection] = max(latest, self._heard.get(collection, latest))
        time, known = self._read_ahead.get(collection, (None, frozenset()))
        return ids - known if time and latest <= time else ids

    def add(self, now: float, cut: Cut, collection: str, ids: set[Wrapped], rerun: Cause | None) -> None:
        limit, booked = self.max_ids, [turn for turn in self._seat.turns if not turn.has_begun]
        for turn in [turn for turn in booked if turn.later.size + len(ids) > limit]:
            turn.lose()  # only the backlog itself can keep so many ids, on disk
        for backlog in (self.backlog, *(turn.later for turn in booked if not turn.is_lost)):
            backlog.stamp(now, cut.first_wall, len(ids))
            if rerun in (None, "too_many_changes"):
                backlog.add(collection, None if rerun else ids, limit)
            elif rerun:
                backlog.demand_rebuild(rerun)

    def take(self, turn: Turn, inputs: InputRows, *, can_go_on: bool) -> Set[str]:
        """Put changes in flight for a step to the turn's cut. Gives the collections that have more up to it.

        Changes that are on disk come a part at a time, each once the part before is done.
        """
        backlog, turn.has_begun = self.backlog, True
        if not (backlog.spilled and can_go_on):
            self.in_flight = backlog.take()
        turn.round.took(turn, self.in_flight.size)
        with_more = backlog.changed.keys() | backlog.spilled.keys()
        for collection, time in inputs.times.items():
            if self._heard.get(collection, time) <= time:  # the step's snapshot of it has them all
                turn.later.changed.pop(collection, None)
        backlog.put_back(turn.later, self.max_ids)
        return with_more

    def committed(self, turn: Turn, inputs: InputRows | None) -> None:
        """Forget the changes that were in flight, and those that the step has read ahead of their events."""
        self.in_flight = Backlog()
        if inputs is None or not turn.is_done:
            return
        for collection in inputs.overlays:
            writers = turn.inputs.get(collection, [])
            if len(writers) != 1 or (time := writers[0].written_at) is None:
                continue
            ids = frozenset(inputs.ids_in(collection))
            self._read_ahead[collection] = time, ids
            if self._heard.get(collection, time) <= time:
                self.backlog.discard(collection, ids)

    def put_back(self) -> None:
        """Take back the changes of a step that may not have committed."""
        self.backlog.put_back(self.in_flight, self.max_ids)
        self.in_flight, self._read_ahead = Backlog(), {}
