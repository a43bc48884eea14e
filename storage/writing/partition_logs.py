"""The logs of all partitions of a collection, when one owner writes them all.

Each partition has the usual head and mark, and readers see no difference.
The head and mark that the collection would have
with no partitions are the *shared* ones. They fence every commit, and say whether all the rows are whole.
"""

import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import bson
from bson import Int64, Timestamp
from more_itertools import chunked

from storage.errors import OwnershipLost
from storage.log import FORMAT, LOGS, Log, LogState, log_id
from storage.server.driver import Database, Document, aggregate, bookkeeping, find, resolved
from storage.server.logger import logging_failure
from storage.server.statements import Write
from storage.server.transaction import Transact
from storage.writing.change import Change
from storage.writing.commit import TALLY, Numbered, moving, tally_of
from storage.writing.numbers import expire
from storage.writing.prune import prune

AT_ONCE = 2000

FindShared: TypeAlias = Callable[[str, Document, int], Awaitable[Sequence[bytes] | None]]
"""Finds at most so many documents of a collection in one command with other reads, or gives None."""


class Census(NamedTuple):
    """Differs from what the commits left once a raw write has removed, added or renumbered a row."""

    rows: int
    tally: int


class PartitionLogs:
    def __init__(
        self,
        db: Database,
        collection: str,
        field: str,
        owner: str,
        order: Document | None,
        max_tombstones: int,
    ) -> None:
        self._db, self._collection, self._field, self._owner = db, collection, field, owner
        self._order, self._max_tombstones = order, max_tombstones
        self._shared, self._logs = Log(db, collection), bookkeeping(db, LOGS)
        self._writer = secrets.token_hex(8)
        self._lost = OwnershipLost(
            f"The change logs of {collection!r} were reset or taken over during a run."
        )
        self.head: Document = {}
        self.mark: Document = {}

    def log(self, partition: Any) -> Log:
        options: Document = {"partition_field": self._field, "max_tombstones": self._max_tombstones}
        return Log(self._db, self._collection, partition, **options)

    async def open(self) -> None:
        """Become the owner of every log. No earlier writer of them all can commit afterwards."""
        logs, shared, some = self._logs, self._shared, self.log("")
        state = await shared.state()
        if state.head is None or state.head["uuids"] != await some.uuids():
            await some.prepare()
            uuids = await some.uuids()
            await begin_epochs(self._db, self._collection, {"uuids": {"$ne": uuids}}, uuids)
            if state.head is None:
                await self._delete_tombstones_of_no_log()
            fresh = self._new_head(shared, uuids)
            await logs.update_one({"_id": fresh.pop("_id")}, {"$setOnInsert": fresh}, upsert=True)
        else:
            await some.locate()  # raises if the rows are partitioned in another way
        owned = {"owner": self._owner, "order": self._order, "derived": True}
        head = self.head = await logs.find_one({"_id": shared.head_id})
        if state.mark is None or (state.mark["owner"], state.mark["epoch"]) != (self._owner, head["epoch"]):
            unknown = {
                "as_of": None,
                "unfinished": True,
                "rows": 0,
                "last": 0,
                "built": None,
                "is_rebuilt": True,
            }
            change = {"$set": {"owner": self._owner, "epoch": head["epoch"], **unknown}}
            await logs.update_one({"_id": shared.mark_id}, change, upsert=True)
            head["owner"] = None
        if any(head.get(name) != value for name, value in owned.items()):
            await self._own_partitions(owned)
            await logs.update_one(
                {"_id": shared.head_id}, {"$set": {**owned, "partition_field": self._field}}
            )
        self.mark = await logs.find_one_and_update(
            {"_id": shared.mark_id}, {"$set": {"writer": self._writer}}, return_document=True
        )

    async def _own_partitions(self, owned: Document) -> None:
        """The marks go first, so that an application's rows are never shown with an old `as_of`."""
        of_partitions = {"collection": self._collection, "partition": {"$ne": None}}
        written = await find(self._logs, {**of_partitions, "derived": False}, projection=["partition"])
        theirs = {log.id: log for log in (self.log(head["partition"]) for head in written)}
        for some in chunked(theirs.values(), AT_ONCE):
            marks = {"_id": {"$in": [log.mark_id for log in some]}}
            await self._logs.update_many(marks, {"$set": {"as_of": None, "unfinished": True}})
        await self._logs.update_many(of_partitions, {"$set": owned})
        for held in await find(self._logs, {"expires": {"$exists": True}}) if theirs else ():
            if log := theirs.get(held["_id"].partition("/")[0]):
                await expire(log, [held])

    async def _delete_tombstones_of_no_log(self) -> None:
        """A new log counts from 1, so its readers would take those of a lost one for new deletions."""
        tombstones, field = bookkeeping(self._db, self._shared.tombstones), self._field
        by_partition = await aggregate(tombstones, [{"$group": {"_id": f"${field}"}}])
        partitions = {log_id(self._collection, each["_id"]): each["_id"] for each in by_partition}
        for some in chunked(partitions, AT_ONCE):
            logs = {id_ for id_, state in (await self.states(some)).items() if state.head}
            await tombstones.delete_many(
                {field: {"$in": [partitions[id_] for id_ in some if id_ not in logs]}}
            )

    async def is_reset(self) -> bool:
        head = await self._logs.find_one({"_id": self._shared.head_id})
        return head is None or head["epoch"] != self.head["epoch"]

    async def unfinished(self) -> set[str]:
        """The ids of the logs whose readers are owed a new `as_of` once the rows are whole."""
        if self.mark["is_rebuilt"]:
            which: Document = {"collection": self._collection}
        else:
            which = {"owner": self._owner, "unfinished": True}
        found = {each["_id"].partition("/")[0] async for each in self._logs.find(which, {"_id": 1})}
        return found - {self._shared.id}

    async def begin_rebuild(self) -> None:
        """Even a row that stays may be of another pipeline now, so every `as_of` has to be renewed."""
        mine = {"_id": self._shared.mark_id, "writer": self._writer}
        if not (await self._logs.update_one(mine, {"$set": {"is_rebuilt": True}})).matched_count:
            raise self._lost
        self.mark["is_rebuilt"] = True

    def heads(self) -> Any:
        return self._logs.find(
            {"collection": self._collection, "partition": {"$ne": None}}, batch_size=AT_ONCE
        )

    async def states(self, log_ids: Iterable[str], shared: FindShared | None = None) -> dict[str, LogState]:
        found: dict[str, list[Document]] = {}
        for some in chunked(log_ids, AT_ONCE):
            query = {"_id": {"$in": [f"{log_id}/{kind}" for log_id in some for kind in ("head", "mark")]}}
            if shared and (given := await shared(LOGS, query, 2 * len(some))) is not None:
                documents = [bson.decode(each, self._logs.codec_options) for each in given]
            else:
                documents = await find(self._logs, query, batch_size=2 * len(some) + 1)
            for document in documents:
                found.setdefault(document["_id"].partition("/")[0], []).append(document)
        return {log_id: LogState.of(documents) for log_id, documents in found.items()}

    async def correct(self, found: Sequence[tuple[LogState, Census]], transact: Transact) -> None:
        """Record what logs really have. Where their commits left something else, readers start over."""
        heads, marks = [], []
        for state, census in found:
            assert state.head is not None
            head, mark = state.head, state.mark
            if mark and mark["epoch"] == head["epoch"] and mark["rows"] is not None:
                head = {**head, "epoch": secrets.token_hex(8)}
                heads.append(({"_id": head["_id"]}, {"$set": {"epoch": head["epoch"]}}))
            marks.append(self._marking(head, None, census))
        writes = [self._fence({}), Write.update(LOGS, heads), Write.update(LOGS, marks, upsert=True)]
        await transact(writes)

    async def adopt(self, found: Sequence[tuple[Log, int, Census]], transact: Transact) -> None:
        """Begin the logs of rows that were numbered elsewhere. Each comes with its highest number."""
        heads = [self._new_head(log, self.head["uuids"]) | {"counter": Int64(last)} for log, last, _ in found]
        marks = [self._marking(head, None, census) for head, (_, _, census) in zip(heads, found, strict=True)]
        writes = [self._fence({}), Write.insert(LOGS, heads), Write.update(LOGS, marks, upsert=True)]
        await transact(writes)

    async def finish(self, log_ids: Collection[str], as_of: Timestamp, transact: Transact) -> None:
        """Tell the readers of these logs that their rows are right."""
        for some in chunked(log_ids, AT_ONCE):
            heads = [state.head for state in (await self.states(some)).values() if state.head]
            marks = Write.update(LOGS, [self._marking(head, as_of, None) for head in heads])
            await transact([self._fence({}), marks])

    async def commit(
        self,
        changes: Sequence[tuple[Log, Sequence[Change]]],
        shared: Document,
        along: Sequence[Write],
        transact: Transact,
        *,
        replace: bool,
        withheld: Collection[str],
        unlogged: Sequence[Write],
        find_shared: FindShared | None = None,
    ) -> None:
        """`shared` has the fields of the shared mark, with the `as_of` for all logs but the `withheld`."""
        states = await self.states((log.id for log, _ in changes), find_shared)
        numbered, new, moves, marks, overfull = Numbered(), [], [], [], []
        for log, own in changes:
            state = states.get(log.id, LogState())
            old, buried = (
                state.head or self._new_head(log, self.head["uuids"]),
                sum(not each.body for each in own),
            )
            (head, move), mark = moving(old, len(own), buried), state.mark or {}
            numbered.add(log, head, own)
            gone = [change.number for change in own if change.number is not None]
            census = Census(
                (mark.get("rows") or 0) + len(own) - buried - len(gone),
                mark.get("tally", 0) + tally_of(own, head["counter"]) - sum(n % TALLY for n in gone),
            )
            marks.append(self._marking(head, None if log.id in withheld else shared["as_of"], census))
            if state.head is None:
                new.append(head)
            else:
                moves.append(move)
            overfull += [log] * (head["buried"] > log.max_tombstones)
        writes = [
            *along,
            self._fence(shared),  # before the rows: it tells a change stream that they are not raw writes
            Write.insert(LOGS, new),
            Write.update(LOGS, moves, or_else=self._lost),
            Write.update(LOGS, marks, upsert=True),
            *unlogged,
            *numbered.writes(self._shared, replace=replace),
        ]
        await transact(writes)
        self.mark |= shared
        for log in overfull:
            with logging_failure(
                f"Pruning the tombstones of {log.collection!r}"
            ):  # the next write tries again
                await prune(log)

    def _fence(self, fields: Document) -> Write:
        mine = {
            "_id": self._shared.mark_id,
            "owner": self._owner,
            "epoch": self.head["epoch"],
            "writer": self._writer,
        }
        change = {"$inc": {"commits": 1}, **({"$set": fields} if fields else {})}
        return Write.update(LOGS, [(mine, change)], or_else=self._lost)

    def _marking(
        self, head: Document, as_of: Timestamp | None, census: Census | None
    ) -> tuple[Document, Document]:
        fields = {"owner": self._owner, "epoch": head["epoch"], "last": Int64(head["counter"])}
        fields |= {"as_of": as_of, "unfinished": as_of is None, **(census._asdict() if census else {})}
        return {"_id": head["_id"].replace("/head", "/mark")}, {"$set": fields}

    def _new_head(self, log: Log, uuids: list[str | None]) -> Document:
        return {
            "_id": log.head_id,
            "format": FORMAT,
            "collection": self._collection,
            "partition": log.form.partition,
            "partition_field": self._field,
            "epoch": secrets.token_hex(8),
            "uuids": uuids,
            "began": Timestamp(0, 0),  # which the server replaces with the time of the insert
            "counter": Int64(0),
            "floor": Int64(0),
            "buried": 0,
            "ever_buried": False,
            "owner": self._owner,
            "order": self._order,
            "derived": True,
        }


async def begin_epochs(
    db: Database, collection: str, which: Document, uuids: list[str | None] | None = None
) -> None:
    """Make the readers of these logs start over. The shared one goes last, as it tells that this is done."""
    logs = bookkeeping(db, LOGS)
    epoch = {"$concat": [secrets.token_hex(4), {"$substrBytes": ["$_id", 0, 8]}]}
    change = [{"$set": {"epoch": epoch, **({"uuids": {"$literal": uuids}} if uuids else {})}}]
    for partition in ({"$ne": None}, None):
        await resolved(logs.update_many({"collection": collection, "partition": partition, **which}, change))


async def disown_all(db: Database, collection: str, owner: str) -> None:
    """As `disown`, for every partition."""
    logs, owned = bookkeeping(db, LOGS), {"collection": collection, "owner": owner}
    released = {"$set": {"owner": None}}
    for heads in chunked(await find(logs, owned, projection=["_id"]), AT_ONCE):
        marks = [head["_id"].replace("/head", "/mark") for head in heads]
        await resolved(logs.update_many({"_id": {"$in": marks}, "owner": owner}, released))
    await resolved(logs.update_many(owned, released))
