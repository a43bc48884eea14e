"""Leases: which daemon may commit for a view.

A lease names its holder, and lasts as long as that daemon's heartbeat. Each claim and release
raises its *term*; each commit raises its *run* number, in the commit's own transaction and on
condition of the term, the definition and the run number. So safety never rests on a clock: a daemon
that wrongly thinks that it holds a view commits nothing, and a commit cannot be applied twice.

Most commits change nothing in the checkpoint but its time, which they also write to the change log's *mark*
as `as_of`. Those only check the lease. So a claim also writes the mark, which ends or outlasts any such
commit that is still open, and takes the later of the two times.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import bson
from bson import Int64, Timestamp
from pymongo.errors import DuplicateKeyError

from materializer.records import DAEMONS, LEASES
from materializer.records.heartbeats import ALIVE, end_sessions, end_sessions_of_the_dead, time_by_heartbeat
from materializer.records.migrations import LEASE_FORMAT, current_lease, delete_shared_groups
from materializer.tasks import first_of
from storage.errors import Overtaken
from storage.log import LOGS
from storage.server.driver import CODEC, Database, Document, aggregate, bookkeeping
from storage.server.statements import Write

_BLOCKED_AFTER = 2.0
_TIMES = frozenset(["time", "noted", "before", "right_at"])
"""The fields of a checkpoint with nothing dirty that follow from its time."""

T = TypeVar("T")


class LeaseLost(Overtaken):
    """Another claim, or a commit whose reply was lost, came first."""


@dataclass
class Lease:
    db: Database
    view: str
    term: int
    definition: str
    run: int
    checkpoint: Document
    """The engine's checkpoint, as the last commit left it. It is empty before the first."""
    stored: Document
    """The checkpoint in the lease's document, which may have earlier times."""
    revoked: bool = False
    """Set by the lease's own holder, to keep a step in progress from committing."""

    @property
    def tables(self) -> str | None:
        """What the names of the view's tables start with."""
        return self.checkpoint.get("tables")

    @property
    def time(self) -> Timestamp | None:
        """The checkpoint's cut."""
        return self.checkpoint.get("time")

    @property
    def rows(self) -> int:
        return int(self.checkpoint.get("rows", 0))

    @property
    def request(self) -> Timestamp | None:
        """The refresh request that the last rebuild answered."""
        return self.checkpoint.get("request")

    @property
    def is_torn(self) -> bool:
        """Whether keys are dirty, so that the rows are not yet right at the checkpoint's cut."""
        return bool(self.checkpoint.get("torn"))

    @property
    def right_at(self) -> Timestamp | None:
        """The last cut at which the rows were a whole result, or None while they are being built."""
        return self.checkpoint.get("right_at") if self.is_torn else self.time

    def fence(self, checkpoint: Document) -> Write:
        """The write that a commit must contain. Call `committed` once it has.

        It sets only the fields that differ, as all that it sets goes into the oplog.
        """
        if self.revoked:
            raise self._lost
        old, fields = self.stored, {"checkpoint": checkpoint}
        if old.keys() == checkpoint.keys():
            fields = {f"checkpoint.{name}": value for name, value in checkpoint.items() if value != old[name]}
        change = {"$set": {"run": self.run + 1, **fields}}
        return Write.update(LEASES, [(self._held, change)], or_else=self._lost)

    def is_told_by_the_mark(self, checkpoint: Document) -> bool:
        """Whether a checkpoint differs from the last only by a later time, which its mark will have."""
        last = self.stored
        if not checkpoint["mark_id"] or checkpoint["torn"]:
            return False
        is_same = last == checkpoint | {name: last.get(name) for name in _TIMES}
        return is_same and checkpoint["time"] > self.checkpoint["time"]

    def check(self) -> Write:
        """In place of `fence`, for a checkpoint that the mark tells. It changes nothing."""
        if self.revoked:
            raise self._lost
        return Write.update(LEASES, [(self._held, {"$set": {"term": self.term}})], or_else=self._lost)

    def signature(self) -> Write:
        """The write that marks a transaction as the holder's own, if it stores no checkpoint."""
        return Write.update(LEASES, [(self._held, {"$inc": {"signed": 1}})], or_else=self._lost)

    def committed(self, checkpoint: Document, *, is_stored: bool = True) -> None:
        self.checkpoint = checkpoint
        if is_stored:
            self.run, self.stored = self.run + 1, _copy_of(checkpoint)

    async def confirm(self) -> None:
        if await self._leases.find_one(self._held, {"_id": 1}) is None:
            raise self._lost

    async def forget(self) -> None:
        """Void the checkpoint, before what it points to is deleted."""
        result = await self._leases.update_one(self._held, {"$set": {"checkpoint": {}}})
        if not result.matched_count:
            raise self._lost

    async def delete(self) -> None:
        await self._leases.delete_one({"_id": self.view, "term": self.term})

    @property
    def _lost(self) -> LeaseLost:
        return LeaseLost(f"Lost the lease of {self.view!r}.")

    @property
    def _held(self) -> Document:
        return {"_id": self.view, "term": self.term, "definition": self.definition, "run": self.run}

    @property
    def _leases(self) -> Any:
        return bookkeeping(self.db, LEASES)


async def release(db: Database, view: str, daemon: str, lease: Lease | None, time: Timestamp | None) -> None:
    """`time` is a cut at which the rows were still right. With no `lease`, undoes an unanswered claim."""
    held: Document = {"_id": view, "holder": daemon}
    change: Document = {"$set": {"holder": None}, "$inc": {"term": 1}}
    if lease is not None:  # a successor could not tell whose open transaction is in its way
        await _write_mark(db, lease.checkpoint, daemon)
    if lease is not None and time is not None:
        later = {**change, "$max": {"checkpoint.time": time}}
        if await _update(db, {**held, "term": lease.term}, later):
            return
    await _update(db, held, change)


async def claim(
    db: Database, view: str, definition: str, daemon: str, number: int, now: Timestamp
) -> Lease | None:
    """Take the lease, or give None while another live daemon holds it. `number` counts a daemon's claims."""
    leases = bookkeeping(db, LEASES)
    heartbeat = {
        "from": DAEMONS,
        "localField": "holder",
        "foreignField": "_id",
        "pipeline": [ALIVE],
        "as": "by",
    }
    pipeline: list[Document] = [{"$match": {"_id": view}}, {"$lookup": heartbeat}]
    found = await aggregate(leases, pipeline, readConcern={"level": "snapshot"})
    old: Document = current_lease(found[0]) if found else {"term": 0, "run": 0, "checkpoint": {}, "by": []}
    checkpoint, shared_groups = old["checkpoint"], old.get("shared_groups")
    holder = next(iter(old["by"]), None)
    if holder is not None and holder["_id"] != daemon:
        if holder["alive"]:
            return None
        await end_sessions(db, holder)
        if checkpoint.get("time") and (known := time_by_heartbeat(old, holder)):
            checkpoint["time"] = max(checkpoint["time"], known)
    # From the cluster time, so that terms still rise after a lease was deleted.
    term = Int64(max(old["term"] + 1, now.time << 30 | now.inc))
    held = {"format": LEASE_FORMAT, "holder": daemon, "term": term, "claim": number, "definition": definition}
    kept = {"checkpoint": checkpoint, "shared_groups": shared_groups}
    unchanged = {"_id": view, "term": old["term"], "run": old["run"]}
    try:
        await _update(db, unchanged, {"$set": held | kept, "$unset": {"progress": ""}}, upsert=True)
    except DuplicateKeyError:
        return None
    if shared_groups:
        await delete_shared_groups(db, view, shared_groups)
    latest = with_time_of(await _write_mark(db, checkpoint, daemon), checkpoint)
    return Lease(db, view, term, definition, old["run"], latest, _copy_of(checkpoint))


def with_time_of(mark: Document | None, checkpoint: Document) -> Document:
    """A stored checkpoint with the time of its last commit, given the mark that it names."""
    if mark is None or checkpoint["torn"] or mark["epoch"] != checkpoint["epoch"] or not mark["as_of"]:
        return checkpoint
    return {**checkpoint, "time": max(checkpoint["time"], mark["as_of"])}


def _copy_of(checkpoint: Document) -> Document:
    """The engine changes the lists and counts of its state in place."""
    return bson.decode(bson.encode(checkpoint), CODEC)


async def _write_mark(db: Database, checkpoint: Document, daemon: str) -> Document | None:
    """Give the mark that may have a later time than the checkpoint, once no open commit can change it."""
    if not checkpoint.get("mark_id"):
        return None

    async def unblock() -> None:
        await _end_sessions_of(db, daemon)
        await end_sessions_of_the_dead(db)

    which, change = {"_id": checkpoint["mark_id"]}, {"$inc": {"claims": 1}}
    mark: Document | None = await _despite_open_transactions(
        bookkeeping(db, LOGS).find_one_and_update(which, change), unblock
    )
    return mark


async def _update(db: Database, which: Document, change: Document, *, upsert: bool = False) -> bool:
    """Whether a lease matched."""
    leases = bookkeeping(db, LEASES)

    async def unblock() -> None:
        if lease := await leases.find_one(which):
            await _end_sessions_of(db, lease["holder"])

    result = await _despite_open_transactions(leases.update_one(which, change, upsert=upsert), unblock)
    return bool(result.matched_count)


async def _despite_open_transactions(write: Awaitable[T], unblock: Callable[[], Awaitable[None]]) -> T:
    """A write that stays unapplied is waiting for a transaction that its daemon could not abort.

    There is no time limit, because a slow server might never meet one.
    """

    async def keep_unblocking() -> None:
        while True:
            await asyncio.sleep(_BLOCKED_AFTER)
            await unblock()

    started = asyncio.ensure_future(write)
    await first_of(started, keep_unblocking())
    return started.result()


async def _end_sessions_of(db: Database, daemon: str) -> None:
    if heartbeat := await bookkeeping(db, DAEMONS).find_one({"_id": daemon}):
        await end_sessions(db, heartbeat)
