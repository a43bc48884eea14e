"""One view's part in one round."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Set
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

from bson import Timestamp
from pymongo.errors import DuplicateKeyError

from materializer.daemon.backlog import Backlog
from materializer.daemon.rounds.seat import Seat
from materializer.engine.inputs import overlay_of
from materializer.engine.shared_reads import Share, SharedReads
from materializer.engine.signals import Withheld
from materializer.engine.transactions import Transactions
from materializer.engine.write_set import Size
from materializer.operators.base.context import Overlay
from storage.errors import Overtaken
from storage.log import LOGS
from storage.server.faults import is_refusal
from storage.server.statements import Write

if TYPE_CHECKING:
    from materializer.daemon.rounds.round import Round

_HAS_ARRIVED = attrgetter("has_arrived")


class TurnLost(Overtaken):
    """A view that the step depends on will not reach the round's cut."""

    def __init__(self) -> None:
        super().__init__("A view that it has to agree with has not reached the same cut.")


@dataclass(eq=False)
class Offer:
    """The last transaction of a step, which leaves a whole result."""

    turn: "Turn"
    writes: Sequence[Write]
    size: Size
    base: Timestamp | None
    """A snapshot that has all of the view's earlier commits."""

    @cached_property
    def rows(self) -> Overlay:
        return overlay_of(self.writes, self.turn.seat.spec.view.target)


@dataclass(eq=False)
class Pact:
    """The turns of the views that are `together`. Their offers commit in one transaction, or not at all."""

    reads: SharedReads
    """The reads that they share once their round goes on without them."""
    turns: list["Turn"] = field(default_factory=list)
    is_split: bool = False
    """Whether that cannot be. The views then commit their rows with no `as_of`, and meet again."""
    is_meeting: bool = False
    """Whether it is that meeting. It gives only the `as_of`, at the same cut, so no writes can outrun it."""
    meeting: "Pact | None" = None


@dataclass(eq=False)
class Turn:
    """A view's promise to become right at a round's cut, before it goes on to any later one.

    It is *booked*, *begun* when a step takes the view's changes, and then *done* or *lost*. In between, the
    step makes an *offer*, which the views that follow it can already read.
    """

    seat: Seat
    round: "Round"
    cut: Timestamp
    inputs: dict[str, list["Turn"]] = field(default_factory=dict)
    """The turns of the views that it follows, by their targets."""
    followers: list["Turn"] = field(default_factory=list)
    pact: Pact | None = None
    after: Sequence["Turn"] = ()
    """The turns that it waits for: those of its pact that are likely to fail, or those before its meeting."""
    may_pause: bool = False
    """Whether the view was waiting out its `debounce` or a rest, which it may go on with."""
    later: Backlog = field(default_factory=Backlog)
    """The changes after the cut, until it has begun. The step takes them too, but they have to stay."""
    offer: Offer | None = None
    read_offers: list[Offer] = field(default_factory=list)
    """The offers of followed views that its step reads."""
    stopped: Set[str] = frozenset()
    """The view's stopped partitions at the cut, once it has arrived."""
    written_at: Timestamp | None = None
    """That of the seat, when the turn was done."""
    has_begun: bool = False
    is_done: bool = False
    is_lost: bool = False
    _has_withheld: bool = False
    _left: tuple[object, int] | None = None
    """The seat's engine and its number of commits, when the turn was done."""
    _slot: AsyncExitStack = field(default_factory=AsyncExitStack)

    @property
    def is_tied(self) -> bool:
        return self.seat.is_tied

    @property
    def is_meeting(self) -> bool:
        return self.pact is not None and self.pact.is_meeting

    @property
    def has_arrived(self) -> bool:
        """Whether the view's rows for the cut are known, if only as an offer."""
        return self.is_done or self.offer is not None

    @property
    def has_gone_on(self) -> bool:
        """Whether the view's target may have been written again since the turn was done."""
        return self.is_done and self._left != (self.seat.engine, self.seat.commits)

    @property
    def may_begin(self) -> bool:
        return all(map(_HAS_ARRIVED, chain(*self.inputs.values(), self.after)))

    @cached_property
    def transactions(self) -> Transactions:
        return self.round.host.transactions([self.seat.name])

    @property
    def share(self) -> Share | None:
        if self.round.is_sharing(self):
            return partial(self.round.reads.read, self.seat.name)
        return partial(self.pact.reads.read, self.seat.name) if self.pact else None

    @asynccontextmanager
    async def working(self, *, slow: bool, upgrading: bool) -> AsyncIterator[None]:
        """Hold a slot for a step: one of its own if the step is slow, and else the round's."""
        if slow:
            self.round.go_on_without(self)
        slot = self.round.host.slots.take(slow=True, upgrading=upgrading) if slow else self.round.slot()
        async with self._slot:
            await self._slot.enter_async_context(slot)
            if slow and not (self.has_begun or self.seat.is_tied):  # the wait for the slot may have been long
                self.cut, self.later = self.round.host.feed.cut, Backlog()
                for other in [each for each in self.seat.turns if each is not self and each.cut < self.cut]:
                    other.lose()  # a view that has stopped following this one has booked it
            yield

    async def commit(self, writes: Sequence[Write]) -> None:
        self.seat.commits += 1
        try:
            time = await self.transactions.commit(writes)
        except BaseException as error:
            self.withdraw(error)
            raise
        if _has_any(
            writes, self.seat.spec.view.target, LOGS
        ):  # a mark alone adopts what the server has built
            self.seat.written_at = time

    async def publish(self, writes: Sequence[Write], size: Size, stopped: Set[str]) -> None:
        self._raise_if_lost()
        self.offer, self.stopped = Offer(self, writes, size, self.seat.written_at), stopped
        self._wake_others()
        if self.seat.spec.view.together and (self.pact is None or self.pact.is_split):
            self.round.go_on_without(self)
            raise Withheld
        awaited = self.round.gathering.awaited
        if self.pact or self.read_offers or len(awaited) > (self in awaited):
            await self._slot.aclose()  # the views that it waits for may need one
        self.seat.commits += not self.is_meeting
        await self.round.gathering.commit(self.offer)

    def published(self, offer: Offer, time: Timestamp) -> None:
        """Note that the offer has committed."""
        if _has_any(offer.writes, self.seat.spec.view.target):
            self.seat.written_at = time
        self.seat.is_withheld = False
        self.finish()

    async def withhold(self) -> None:
        self._raise_if_lost()
        if not self._has_withheld or None in self.seat.group:
            self._has_withheld = await self.seat.withhold(self.transactions.commit)

    async def inputs_committed(self) -> Mapping[str, Timestamp]:
        await self.wait_for(list(chain(*self.inputs.values())))
        return {
            name: max(self.cut, *(each.written_at or self.cut for each in turns))
            for name, turns in self.inputs.items()
        }

    async def wait_for(self, turns: Sequence["Turn"]) -> None:
        """Wait until these turns of followed views are done."""
        if waited := [each for each in turns if not each.is_done]:
            self.round.go_on_without(self)
            for pact in self._pacts_between(waited):
                self.round.gathering.split(pact)
            await self._slot.aclose()
        while not all(each.is_done for each in waited):
            self._raise_if_lost()
            self.seat.wake.clear()
            await self.seat.wake.wait()
        if waited or not self.is_done:
            self._raise_if_lost()

    def finish(self) -> None:
        """Note that the view's committed rows are right at the cut."""
        if self.is_done or self.is_lost:
            return
        state = self.seat.engine and self.seat.engine.state
        self.is_done, self.written_at = True, self.seat.written_at
        self._left, self.seat.trusts_overlays = (self.seat.engine, self.seat.commits), True
        self.stopped = self.stopped if self.offer or not state else frozenset(state.stopped)
        if not self.followers:
            self.offer = None  # it refers to the turn, so only the garbage collector would free its writes
        self._end()

    def lose(self) -> None:
        """Note that the view will not be right at the cut, and so neither will those that depend on it."""
        lost = self.with_dependents(_is_open)
        for each in lost:
            each.is_lost, each.offer = True, None
        for each in lost:
            each.seat.wake.set()
            each._end()

    def with_dependents(self, counts: Callable[["Turn"], bool]) -> list["Turn"]:
        """This turn and all that wait for it, directly or not, as far as they count."""
        found, unseen = dict[Turn, None](), [self]
        while unseen:
            if (each := unseen.pop()) not in found and counts(each):
                found[each] = None
                unseen += [*each.followers, *(each.pact.turns if each.pact else ())]
        return list(found)

    def withdraw(self, error: BaseException) -> None:
        """Take the offer back, because its writes failed. The view may make another."""
        offer, self.offer = self.offer, None
        for each in self.followers:
            if offer in each.read_offers:
                # The view may go on without a refused row, and would mislead them in the same way again.
                each.seat.trusts_overlays = not (is_refusal(error) or isinstance(error, DuplicateKeyError))
                each.lose()

    def _pacts_between(self, waited: Sequence["Turn"]) -> list[Pact]:
        """Those that wait for this turn, and for which one of these waits. None could commit whole."""
        waiting = {each.pact: each for each in self.with_dependents(_is_open) if each.pact}
        return [pact for pact, one in waiting.items() if set(one.with_dependents(_is_open)) & set(waited)]

    def _end(self) -> None:
        if self in self.seat.turns:
            self.seat.turns.remove(self)
        self.round.ended(self)
        self._wake_others()

    def _wake_others(self) -> None:
        for each in (*self.followers, *(self.pact.turns if self.pact else ())):
            if not each.has_arrived or each.read_offers:
                each.seat.wake.set()

    def _raise_if_lost(self) -> None:
        if self.is_lost:
            raise TurnLost


def _is_open(turn: Turn) -> bool:
    return not (turn.is_done or turn.is_lost)


def _has_any(writes: Sequence[Write], *collections: str) -> bool:
    return not {write.collection for write in writes if write.items}.isdisjoint(collections)
