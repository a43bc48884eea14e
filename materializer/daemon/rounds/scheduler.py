"""Starting rounds for the views that are due."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import chain

from bson import Timestamp
from more_itertools import constrained_batches, map_reduce

from materializer.daemon.host import Host
from materializer.daemon.rounds.round import Round
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.rounds.turn import Pact, Turn
from materializer.engine.shared_reads import SharedReads
from materializer.tasks import first_of, until_quiet

_IN_A_ROUND = 49
"""Views, unless one family has more. One command has room for the reads of so many."""
_HURRY = 0.25


@dataclass
class _Wish:
    latest: float
    """When the round has to start, whatever the budget."""
    awaited: dict[Seat, int] | None = None
    """The views that it needs and that were busy or not due yet, each with its `times_due` then."""


class Scheduler:
    """Books the turns of the views that take their cuts from one feed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._wishes: dict[Seat, _Wish] = {}
        self._poked = asyncio.Event()
        self._hurries_until = -math.inf

    def ask(self, seat: Seat, latest: float) -> None:
        """Ask for a turn. The seat is woken when it has one."""
        wish = self._wishes.get(seat)
        if wish is None or latest < wish.latest:
            self._wishes[seat] = _Wish(latest, wish.awaited if wish else None)
            self._poked.set()

    def forget(self, seat: Seat) -> None:
        self._wishes.pop(seat, None)

    def poke(self) -> None:
        """Look at the wishes again, because something that held one back may have changed."""
        if self._wishes:
            self._poked.set()

    def hurry(self) -> None:
        """Let the next rounds start whatever the budgets, because a client is waiting for them."""
        self._hurries_until = self._host.clock.now() + _HURRY
        self.poke()

    def alone(self, seat: Seat, cut: Timestamp) -> Turn:
        """Begin a turn at once, in a round that no other view takes part in."""
        seat.turns.insert(0, Turn(seat, Round(self._host), cut, has_begun=True))
        return seat.turns[0]

    def meeting_after(self, turn: Turn) -> Turn | None:
        """The turn in which a view of a split pact gets its `as_of`. The first to ask books it for all."""
        pact = turn.pact
        if pact is None or pact.is_meeting or not (pact.is_split and turn.is_done):
            return None
        if pact.meeting is None:
            if any(each.is_lost for each in pact.turns):
                return None
            pact.meeting = _book_meeting(pact, Round(self._host))
        return pact.meeting.turns[pact.turns.index(turn)]

    async def serve(self) -> None:
        clock = self._host.clock
        while True:
            await self._poked.wait()
            await until_quiet(self._wishes.__len__)  # for the other views that the same cut has woken
            self._poked.clear()
            ready = {seat: needed for seat in self._wishes if (needed := self._once_ready(seat))}
            now = clock.now()
            first = min(
                (self._start_of(seat, ready[seat], now, self._host.budget.next_start) for seat in ready),
                default=None,
            )
            if first is None:
                continue
            if first > now:
                await first_of(self._poked.wait(), clock.sleep(first - now))
            else:  # every view that can afford it comes along, as that costs little
                self._start_rounds(
                    {seat: ready[seat] for seat in ready if self._start_of(seat, ready[seat], now) <= now}
                )
            self.poke()

    def _start_of(
        self, seat: Seat, needed: Sequence[Seat], now: float, not_before: float = -math.inf
    ) -> float:
        """When the budgets of a view, and of those that it needs, let it have its turn."""
        if now <= self._hurries_until:
            return now
        return min(max(not_before, *(each.budget.next_start for each in needed)), self._wishes[seat].latest)

    def _once_ready(self, seat: Seat) -> list[Seat] | None:
        """The views that need a turn if this one is to have one, or None if the round cannot start yet.

        It waits until each of them has been due, so that it rarely makes one stop at a cut just for it.
        """
        needed, wish, now = self._needed_by(seat), self._wishes[seat], self._host.clock.now()
        if needed is None:
            return None
        not_due = [each for each in needed if each.turns or self._is_pausing(each, now)]
        if wish.awaited is None:
            wish.awaited = {each: each.times_due for each in not_due}
        return None if any(wish.awaited.get(each) == each.times_due for each in not_due) else needed

    def _needed_by(self, seat: Seat) -> list[Seat] | None:
        """The view, those above it that are not current, and the groups of all. None if one cannot step."""
        needed, cut = {seat: None}, self._host.feed.cut
        unseen, in_groups = [seat], set[Seat | None]()
        while unseen:
            each = unseen.pop()
            group = [] if each in in_groups else each.group
            in_groups.update(group)
            inputs = [one for one in each.inputs if not (one and one.is_current(cut))]
            if not all(one and one.engine for one in (each, *group, *inputs)):
                return None
            if any(one and one.is_building for one in inputs):
                return None
            if any(one and one.is_building for one in group):
                if not (seat.is_building and seat in group):
                    return None
                group = []  # the group waits for the build, which goes on alone
            more = [one for one in (*inputs, *group) if one and one not in needed]
            needed |= dict.fromkeys(more)
            unseen += more
        return list(needed)

    def _is_pausing(self, seat: Seat, now: float) -> bool:
        return not (seat in self._wishes or seat.is_resting) and now < seat.due() < math.inf

    def _start_rounds(self, needed: Mapping[Seat, list[Seat]]) -> None:
        by_family = map_reduce(
            needed, lambda seat: seat.all.ties.families.get(seat.name, seat), needed.__getitem__
        )
        families = (dict.fromkeys(chain(*lists)) for lists in by_family.values())
        for some in constrained_batches(families, _IN_A_ROUND, strict=False):
            self._start_round(list(dict.fromkeys(chain(*some))))

    def _start_round(self, seats: Sequence[Seat]) -> None:
        one, cut, now = Round(self._host), self._host.feed.cut, self._host.clock.now()
        turns = {seat: Turn(seat, one, cut, may_pause=self._is_pausing(seat, now)) for seat in seats}
        for seat, turn in list(turns.items()):
            for collection, names in seat.spec.follows.items():
                turn.inputs[collection] = [_turn_of(seat.all.seats[name], turns, turn) for name in names]
                for above in turn.inputs[collection]:
                    above.followers.append(turn)
            if turn.pact is None:
                _make_pact(seat, turns)
        graph = {
            turns[seat]: [each for all_ in turns[seat].inputs.values() for each in all_] for seat in seats
        }
        for turn in TopologicalSorter(graph).static_order():
            if not turn.is_done:
                self._book(turn, graph[turn])
        for turn in graph:
            if turn.pact and not all(map(one.is_expected, turn.pact.turns)):
                one.go_on_without(turn)

    def _book(self, turn: Turn, inputs: Sequence[Turn]) -> None:
        seat, one = turn.seat, turn.round
        is_slow = one.began < seat.lags_until or seat.is_slow()
        is_held_up = is_slow or turn.may_pause or turn.after or seat.turns
        if not is_held_up and all(each.is_done or one.is_expected(each) for each in inputs):
            one.expect(turn)
        self._wishes.pop(seat, None)
        seat.turns.append(turn)
        seat.rouse()


def _turn_of(seat: Seat, turns: dict[Seat, Turn], follower: Turn) -> Turn:
    """A followed view's turn. That of a view which is current, and has none, is done from the start."""
    if seat not in turns:
        turns[seat] = Turn(seat, follower.round, follower.cut)
        turns[seat].finish()
    return turns[seat]


def _make_pact(seat: Seat, turns: dict[Seat, Turn]) -> None:
    group = list(filter(None, seat.group))
    if not group or any(each.is_building for each in group):
        return
    host = turns[seat].round.host
    pact = Pact(SharedReads(host.db_for, host.spawn), [turns[each] for each in group])
    doubtful = [turn for turn in pact.turns if turn.seat.has_failed]
    first = _with_all_above([each.seat for each in doubtful])
    for turn in pact.turns:
        turn.pact, turn.may_pause = pact, False
        turn.after = () if turn.seat in first else doubtful


def _book_meeting(split: Pact, one: Round) -> Pact:
    """Its turns count as begun, since they take no changes. They are lost with any turn of the split pact."""
    meeting = Pact(split.reads, is_meeting=True)
    for first in split.turns:
        turn = Turn(first.seat, one, first.cut, first.inputs, pact=meeting, after=split.turns, has_begun=True)
        meeting.turns.append(turn)
        first.seat.turns.insert(0 if first.is_done else first.seat.turns.index(first) + 1, turn)
    for first in split.turns:
        first.followers += meeting.turns
    return meeting


def _with_all_above(seats: list[Seat]) -> set[Seat]:
    found: set[Seat] = set()
    while seats:
        found.add(seat := seats.pop())
        seats += [each for each in seat.inputs if each and each not in found]
    return found
