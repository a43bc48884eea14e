"""Committing changes to a log: those of a view, and those of an application."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import bson
from bson import Int64, Timestamp
from tenacity import stop_after_attempt

from storage.errors import OwnershipLost, ReservationExpired
from storage.log import IDENTITY, LOGS, NOTICE, Log
from storage.server.driver import Document, pause
from storage.server.logger import logging_failure
from storage.server.retries import retried
from storage.server.statements import Write
from storage.server.transaction import Backoff, Transact, transact
from storage.values.numbered import numbered
from storage.values.raw import Wrapped
from storage.writing.change import Change, row_writes
from storage.writing.numbers import Reservation, release, take
from storage.writing.prune import prune

TALLY = 2**31
"""Keeps the sum of any number of rows within a long."""

_NEW_NUMBERS = 3
_CHANGES_IN_A_NOTICE, _BYTES_IN_A_NOTICE = 20, 8000


class Mark(NamedTuple):
    """What an owner's commit tells readers."""

    owner: str
    as_of: Timestamp | None
    unfinished: bool
    rows: int
    tally: int = 0
    """The sum of the rows' numbers, each modulo `TALLY`. The commit adds those that it gives out."""


def tally_of(changes: Sequence[Change], last: int) -> int:
    """Of the rows that these changes write, when the last change gets this number."""
    numbers = enumerate(changes, last - len(changes) + 1)
    return sum(number % TALLY for number, change in numbers if change.body is not None)


async def commit(
    log: Log,
    head: Document,
    changes: Sequence[Change],
    *,
    session: Any,
    backoff: Backoff,
    along: Sequence[Write],
    taken: Callable[[Document], None],
    purges: bool,
) -> Document:
    """Write an application's changes, with `along`, in one transaction. Gives the head as they left it.

    The changes get consecutive numbers, of which the last is that head's `counter`. `head` may be old, but
    must be of the log's present epoch. `taken` gets each such head before readers can see its numbers.
    """

    def writes(moved: Document) -> list[Write]:
        taken(moved)
        return _numbered_writes(log, moved, changes, replace=True)

    options: Document = {"session": session, "backoff": backoff, "along": along, "purges": purges}
    return await commit_numbered(log, head, writes, count=len(changes), buried=_buried(changes), **options)


async def commit_as_owner(
    log: Log,
    head: Document,
    changes: Sequence[Change],
    mark: Mark,
    transact: Transact,
    *,
    along: Sequence[Write] = (),
    replace: bool = True,
    once: bool = False,
) -> Document:
    """As `commit`, for a view. `head` is as the view's last commit left it.

    With `once`, it fails if the log already has the mark's `as_of`.
    """
    # The mark comes first: it tells a change stream that the other writes are not raw ones.
    if not changes:
        await transact([_mark_write(log, head, mark, once=once), *along])
        return head
    moved, move = moving(head, len(changes), _buried(changes))
    left = mark._replace(tally=mark.tally + tally_of(changes, moved["counter"]))
    marking = _mark_write(log, moved, left, moved["counter"], _notice(head, left, changes), once=once)
    counting = Write.update(LOGS, [move], or_else=_lost(log))
    await transact([marking, *along, counting, *_numbered_writes(log, moved, changes, replace=replace)])
    return await _pruned(log, moved)


def _buried(changes: Sequence[Change]) -> int:
    return sum(change.body is None for change in changes)


def _numbered_writes(log: Log, head: Document, changes: Sequence[Change], *, replace: bool) -> list[Write]:
    rows = Numbered()
    rows.add(log, head, changes)
    return rows.writes(log, replace=replace)


def moving(head: Document, count: int, buried: int) -> tuple[Document, tuple[Document, Document]]:
    """The head after an owner has taken numbers, and the update that makes it so.

    An owner writes alone, so it knows the counter, and moves it inside its transaction with no reservation.
    """
    moved = {
        "counter": Int64(head["counter"] + count),
        "buried": head["buried"] + buried,
        "ever_buried": head["ever_buried"] or buried > 0,
        "derived": True,
    }
    unmoved = {name: head[name] for name in ("_id", "epoch", "owner", "counter")}
    return {**head, **moved}, (unmoved, {"$set": moved})


async def commit_numbered(
    log: Log,
    head: Document,
    writes: Callable[[Document], Sequence[Write]],
    *,
    count: int,
    buried: int,
    session: Any,
    backoff: Backoff,
    along: Sequence[Write] = (),
    purges: bool = False,
) -> Document:
    """Take `count` numbers, and commit the `writes` for the head whose `counter` is the last of them."""

    async def attempt() -> Document:
        reservation = Reservation.new(log, session)
        try:
            # A failed try must not raise the lower bound of the next: its move may have been rolled back.
            moved = await take(log, reservation, head, count=count, buried=buried, purges=purges)
            # The fence comes before the rows: it tells a change stream that they are not raw writes.
            await transact(log.db, session, [*along, reservation.fence, *writes(moved)], backoff)
        except ReservationExpired:
            raise
        except BaseException:
            with logging_failure(f"Giving back numbers of {log.collection!r}"):  # else they expire
                await release(log, [reservation.id])
            raise
        return moved

    moved = await retried(
        attempt,
        lambda error: isinstance(error, ReservationExpired),
        stop=stop_after_attempt(_NEW_NUMBERS),
        sleep=partial(pause, log.db),
    )
    return await _pruned(log, moved)


async def _pruned(log: Log, moved: Document) -> Document:
    if moved["buried"] > log.max_tombstones:
        with logging_failure(f"Pruning the tombstones of {log.collection!r}"):  # the next write tries again
            return {**moved, "buried": await prune(log)}
    return moved


def _mark_write(
    log: Log,
    head: Document,
    mark: Mark,
    last: int | None = None,
    notice: Document | None = None,
    *,
    once: bool,
) -> Write:
    """A notice is removed as soon as it is set, so that only the oplog has a second copy of the rows."""
    fields = mark._asdict() if last is None else {**mark._asdict(), "last": Int64(last)}
    mine: Document = {"_id": log.mark_id, "owner": mark.owner, "epoch": head["epoch"]}
    mine |= {"as_of": {"$ne": mark.as_of}} if once else {}
    plain = Write.update(LOGS, [(mine, {"$set": fields})], or_else=_lost(log))
    if notice is None:
        return plain
    updates = [(mine, {"$set": {**fields, NOTICE: notice}}), ({"_id": log.mark_id}, {"$unset": {NOTICE: ""}})]
    return Write.update(LOGS, updates, or_else=plain.or_else)._replace(lean=plain)


def _notice(head: Document, mark: Mark, changes: Sequence[Change]) -> Document | None:
    """What a read of the next page would find after this commit, if that is little and sure."""
    if len(changes) > _CHANGES_IN_A_NOTICE or len({change.key for change in changes}) < len(changes):
        return None
    if (
        sum(len(each.body or each.key or "") + len(each.identity or b"") for each in changes)
        > _BYTES_IN_A_NOTICE
    ):
        return None
    entries = [
        numbered(each.body, number, each.place)
        if each.body
        else bson.encode(_as_read(each.key, number, each.identity))
        for number, each in enumerate(changes, head["counter"] + 1)
    ]
    as_of = None if mark.unfinished else mark.as_of
    return {"epoch": head["epoch"], "after": head["counter"], "as_of": as_of, "entries": entries}


def _lost(log: Log) -> OwnershipLost:
    return OwnershipLost(f"The change log of {log.collection!r} was reset or taken over during a run.")


class Numbered:
    """Changes with their numbers, of one log or of several in one collection."""

    def __init__(self) -> None:
        self._rows: list[Change] = []
        self._tombstones: list[Document] = []
        self._revived: list[Document] = []

    def add(self, log: Log, head: Document, changes: Sequence[Change]) -> None:
        """The last of the changes gets the head's `counter`."""
        # Only an owner can trust `ever_buried`: no other writer can leave a tombstone after it was read.
        may_be_buried = head["ever_buried"] or head["owner"] is None
        for number, change in enumerate(changes, head["counter"] - len(changes) + 1):
            key, body, old, place, in_place = change[:5]
            if body is None:
                self._rows.append(change)
                self._tombstones.append(tombstone(log, key, number, change.identity))
                continue
            self._rows.append(Change(key, numbered(body, number, place), old, place, in_place))
            if may_be_buried and place is None and key is not None:
                self._revived.append({"_id": log.form.id_of_key(key)})

    def writes(self, log: Log, *, replace: bool) -> list[Write]:
        writes = list(row_writes(log.collection, self._rows, replace=replace))
        if self._tombstones:
            buried = [({"_id": each["_id"]}, each) for each in self._tombstones]
            writes.append(Write.update(log.tombstones, buried, upsert=True))
        return [*writes, Write.delete(log.tombstones, self._revived)] if self._revived else writes


def tombstone(log: Log, key: str | None, number: int, identity: Wrapped | None = None) -> Document:
    common = {**log.form.scope, "_at": datetime.now(UTC)}
    if key is None:
        return {"_id": f"{log.id}/{number}", **common, "_seq": Int64(number)}
    return {"_id": log.form.id_of_key(key), **common, **_as_read(key, number, identity)}


def _as_read(key: str | None, number: int, identity: Wrapped | None) -> Document:
    """The fields of a tombstone that a page needs."""
    return {"_key": key, "_seq": Int64(number), **({IDENTITY: bytes(identity)} if identity else {})}
