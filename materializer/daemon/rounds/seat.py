"""What the views of one daemon know of each other."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from bson import Timestamp

from materializer.daemon.budget import Budget
from materializer.daemon.registry import Spec
from materializer.engine import Engine
from materializer.engine.state import Phase
from materializer.records.leases import Lease
from materializer.views.ties import Ties
from storage.errors import Overtaken
from storage.log import LOGS, log_id
from storage.server.statements import Write
from storage.server.transaction import Transact

if TYPE_CHECKING:
    from materializer.daemon.rounds.turn import Turn

_LAGS_FOR = 10.0


class MemberUnclaimed(Overtaken):
    """A view's rows cannot commit without the `as_of` being taken from a view that is not at hand."""


class Seats(Protocol):
    """All seats of a daemon."""

    @property
    def seats(self) -> Mapping[str, "Seat"]: ...

    @property
    def ties(self) -> Ties: ...


@dataclass(eq=False)
class Seat:
    """One view, as its worker shows it to the rounds."""

    spec: Spec
    all: Seats
    budget: Budget
    """Of its own steps, so that a slow view pauses without making the others pause."""
    rouse: Callable[[], None]
    """Makes a current view count as behind, and wakes its worker."""
    wake: asyncio.Event
    lease: Lease | None = None
    engine: Engine | None = None
    """None while the view cannot step: it is unclaimed, failed, paused or stopping."""
    is_resting: bool = False
    """Whether its worker has nothing to do."""
    expiry: float = math.inf
    """While it rests: the cluster's second from which time alone may make it, or a view above it, wrong."""
    due: Callable[[], float] = lambda: math.inf
    """When, on the daemon's clock, it wants its next step."""
    times_due: int = 0
    is_slow: Callable[[], bool] = lambda: False
    """Whether its next step is likely to take long."""
    lags_until: float = -math.inf
    """Until when rounds do not wait for it."""
    _late_at: float = -math.inf
    has_failed: bool = False
    """Whether its last step ended in an error."""
    is_withheld: bool = False
    """Whether a view that it is `together` with has taken its `as_of` away."""
    trusts_overlays: bool = True
    """False after it has read uncommitted rows that the target then refused."""
    written_at: Timestamp | None = None
    """The time of the last commit that may have changed its rows, under this claim."""
    commits: int = 0
    """How many commits it has begun that may change its rows."""
    whole_tables: str | None = ""
    """Those of the last build that it has seen end, if only to wait for its group."""
    turns: list["Turn"] = field(default_factory=list)
    """Those that it has not finished, the earliest first."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def mark_id(self) -> str:
        """The `_id` of the document that gives its readers their `as_of`."""
        assert self.spec.declared is not None
        placement = self.engine.target.placement if self.engine else self.spec.placement
        log = placement.id if placement else log_id(self.spec.declared.target, self.spec.declared.partition)
        return f"{log}/mark"

    @property
    def inputs(self) -> list["Seat | None"]:
        """The views that it follows. One that this daemon does not hold yet is None."""
        return list(map(self.all.seats.get, self.spec.followed))

    @property
    def followers(self) -> Iterator["Seat"]:
        names = self.all.ties.followers.get(self.name, ())
        return filter(None, map(self.all.seats.get, names))

    @property
    def group(self) -> list["Seat | None"]:
        """The views that commit together with it, itself among them. It is empty until it has joined them.

        A view that this daemon has not claimed yet may have joined, and is None.
        """
        if not self.has_joined:
            return []
        members = map(self.all.seats.get, self.all.ties.group_of(self.name))
        claimed = (each if each and each.lease else None for each in members)
        return [each for each in claimed if each is None or each.has_joined]

    @property
    def is_tied(self) -> bool:
        return len(self.all.ties.families.get(self.name, ())) > 1 or bool(
            self.spec.declared and self.spec.declared.together
        )

    @property
    def has_joined(self) -> bool:
        name = self.spec.declared and self.spec.declared.together
        return bool(name and self.lease and self.lease.checkpoint.get("together") == name)

    @property
    def is_building(self) -> bool:
        """Whether a build has taken more than one step, and has not ended."""
        lease = self.lease
        if lease is None or not lease.is_torn or lease.right_at is not None:
            return False
        return lease.checkpoint.get("phase") != Phase.WAITING and lease.tables != self.whole_tables

    def come_to_rest(self) -> None:
        """Note that its worker has nothing to do, which is only so while the views above it rest too."""
        own = self.engine.next_change if self.engine else None
        self.expiry = min([math.inf if own is None else own, *(each.expiry for each in self.inputs if each)])
        self.is_resting = True

    def is_current(self, cut: Timestamp) -> bool:
        """Whether its committed rows are right at the feed's cut."""
        return self.is_resting and cut.time < self.expiry

    async def withhold(self, transact: Transact) -> bool:
        """Take the `as_of` from the views that it is `together` with. Gives whether there are any."""
        if None in self.group:
            raise MemberUnclaimed("A view that it is together with has not been claimed yet.")
        members = list(filter(None, self.group))
        if len(members) < 2:
            return False
        assert self.lease is not None
        unfinished = {"$set": {"as_of": None, "unfinished": True}}
        marks = [({"_id": each.mark_id, "owner": each.name}, unfinished) for each in members]
        for each in members:
            each.is_withheld = True
            each.rouse()
        await transact([self.lease.signature(), Write.update(LOGS, marks)])
        return True

    def was_late(self, now: float) -> None:
        """Note that a round has gone on without it. Once may be a hiccup of the server or of the daemon."""
        if now - self._late_at < 2 * _LAGS_FOR:
            self.lags_until = now + _LAGS_FOR
        self._late_at = now

    def give_up_turns(self, before: Timestamp | None = None) -> None:
        """Give up all its turns, or those that it has not begun and whose cut is earlier than a time."""
        for turn in list(self.turns):
            if before is None or (turn.cut < before and not turn.has_begun):
                turn.lose()
