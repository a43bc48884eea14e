"""The `generations` form: no change log, but a large run is written aside and switched to at once."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from more_itertools import peekable
from pymongo import IndexModel, ReturnDocument

from materializer.clock import Clock
from materializer.feed.snapshots import BATCH, collect
from materializer.plan import Plan
from materializer.records import TARGETS
from materializer.targets.changes import Changes
from materializer.targets.hints import Hints
from materializer.targets.placement import Placement, hook_failed
from materializer.targets.spool import Spool
from materializer.targets.swaps import allowing_swaps
from materializer.targets.target import Commit, Target
from materializer.views.definition import Definition
from storage.errors import OwnershipLost
from storage.log import Log, collection_uuid
from storage.reading.query import stored_path
from storage.server.driver import Database, Document, bookkeeping, list_collections
from storage.server.indexes import build_indexes
from storage.server.statements import Write
from storage.server.transaction import Transact
from storage.values import raw
from storage.values.decoded import pack_id
from storage.values.form import GENERATION
from storage.values.keys import plain_key
from storage.values.raw import Encoded, Wrapped
from storage.writing.change import Change, put, removal, row_writes
from storage.writing.ownership import reserve

_PLAUSIBLE = range(1, 2**48)


@dataclass(frozen=True)
class GenerationOptions:
    clock: Clock
    grace: float
    hints: Hints
    target_id: Callable[[str, Any, int], Any] | None = None
    """From a row's key, its partition and its generation to the stored `_id`."""
    retired: dict[str, dict[int, float]] = field(default_factory=dict)
    """When each target's old generations are due. It outlasts the reopening that follows a failed run."""


class GenerationsTarget(Target):
    """Its record in `materializer.targets` names the `current` generation, and one that is `building`.

    Both change only in a run's commit, so they always agree with the progress in the view's lease.
    """

    is_atomic = True

    def __init__(
        self, db: Database, view: Definition, plan: Plan, placement: Placement, options: GenerationOptions
    ) -> None:
        super().__init__(db, view, plan, placement)
        self._options = options
        self._records = bookkeeping(db, TARGETS)
        self._mine = {"_id": placement.id, "owner": view.name}
        self._retired = options.retired.setdefault(placement.id, {})
        self._switched = False
        self._before: dict[str | None, Encoded] = {}

    async def open(self) -> None:
        name = self.placement.collection
        await self.restore_own_indexes()
        uuid = collection_uuid((await list_collections(self.db, [name])).get(name))
        await reserve(self._log, self.view.name)
        found = await self.db[name].distinct(GENERATION, self.form.scope)
        stored = [int(number) for number in found if isinstance(number, int) and int(number) in _PLAUSIBLE]
        anew = {"uuid": uuid, "epoch": secrets.token_hex(8), "current": 0, "building": None}
        await self._records.update_one({**self._mine, "uuid": {"$ne": uuid}}, {"$set": anew})
        record = await self._change({"$max": {"last": max(stored, default=0)}})
        self.epoch, self._current, self._building = record["epoch"], record["current"], record["building"]
        self.finished, self._begun, self._renews = bool(self._current), self._building, "renew" in record
        old = set(stored) - {self._current, self._building}
        for generation in self._retired.keys() - old:
            del self._retired[generation]
        for generation in old:
            self._retire(generation)
        self.row_count = await self.count(self.rows)

    async def restore_own_indexes(self) -> None:
        by_key = IndexModel(self.form.index((GENERATION, 1), ("_key", 1)))
        await build_indexes(self.db, self.placement.collection, [by_key])

    def stored_id(self, key: str, identity: Wrapped | None = None) -> Wrapped:
        if self._options.target_id is None:
            return pack_id({**self.form.id_of_key(key), GENERATION: self._writing})
        try:
            return pack_id(self._options.target_id(key, self.form.partition, self._writing))
        except Exception as error:
            raise hook_failed(f"`target_id` failed for the key {key!r:.200}: {error!r}.") from error

    def document(self, key: str, stored_id: Wrapped, value: Encoded) -> Encoded:
        stored = self.form.store_raw(key, stored_id, value)
        return raw.with_last(stored, GENERATION.encode(), raw.tagged(self._writing))

    def change(self, key: str, document: Encoded, stored: Encoded | None, *, renumber: bool) -> Change | None:
        return None if document == stored else put(key, document, stored)

    def growth(self, changes: Iterable[Change]) -> int:
        return sum(
            (change.body is not None) - bool(change.old and change.key is not None) for change in changes
        )

    @allowing_swaps
    async def write(self, one: Commit) -> None:
        # A view that is never idle, or keeps failing, must still delete faster than it writes.
        for _ in range(len(one.changes) // BATCH + 1):
            if (due := self.next_chore()) is not None and due <= self._options.clock.now():
                await self.do_chore(one.prepare)
        switches = self._building is not None and not one.unfinished
        fields: Document = {"building": self._building} if one.unfinished else {"building": None}
        if not one.unfinished:
            fields["current"] = self._writing
        if self._options.hints.publish and self._building is None:
            keys = (plain_key(change.key) for change in one.changes if change.old and change.key is not None)
            self._before = {removal(row).key: row for row in await collect(self.by_key(keys))}
        rows = row_writes(self.placement.collection, one.changes, replace=self.replaces_in_place)
        await one.transact([*one.along, self._fence(fields, switches), *rows])
        self._begun = fields["building"]
        self.row_count += self.growth(one.changes)
        if switches:
            self._retire(self._current)
            self._current, self._building = self._writing, None
            self._switched, self.finished, self._renews = True, True, False

    async def begin_rebuild(self, transact: Transact, *, in_steps: bool) -> None:
        if self._building is not None:
            self._retire(self._building)
            self._building = None
        if in_steps or self._renews or not self._current:
            await self._begin_generation()
        self.row_count = await self.count(self.rows)

    @property
    def is_writing_aside(self) -> bool:
        return self._building is not None

    async def in_batches(self, changes: Changes) -> AsyncIterator[Change]:
        """A change to the current generation becomes a new one, with a copy of each row that stays."""
        if self._building is not None or not changes.count:
            for change in changes:
                yield change
            return
        unchanged, replaced = self.scan(self.rows, {"$sort": {"_key": 1}}), Spool()
        await self._begin_generation()
        with closing(replaced):
            for change in changes:
                if change.key is None:
                    yield change
                    continue
                replaced.add(change.key, len(change.key))
                if change.body is not None:
                    yield self._moved(change.key, change.body)
            keys = peekable(replaced)
            async for batch in unchanged:
                for stored in batch:
                    if (key := removal(stored).key) is None:
                        continue
                    while keys and keys.peek() < key:
                        next(keys)
                    if keys.peek(None) != key:
                        yield self._moved(key, stored)

    async def stepped(self, changes: Changes) -> None:
        switched, self._switched = self._switched, False
        if switched or changes.count:
            await self._options.hints.send(self.view, None if switched else lambda: self._ids(changes))

    def next_chore(self) -> float | None:
        return min((due for old, due in self._retired.items() if old != self._begun), default=None)

    async def do_chore(self, transact: Transact) -> None:
        """Delete one batch of a retired generation, in a transaction so that it is no raw write."""
        generation = min(self._retired.keys() - {self._begun}, key=self._retired.__getitem__)
        if not await self._delete_some(generation, transact):
            del self._retired[generation]

    async def purge(self, transact: Transact) -> None:
        await self._change({"$unset": {"uuid": "", "current": "", "building": ""}})
        while await self._delete_some(None, transact):
            pass

    async def is_empty(self) -> bool:
        """Never of the current generation, whose `_id`s a raw write can carry out of it."""
        return (self._building is not None or not self._current) and await super().is_empty()

    @property
    def documents(self) -> Document:
        others = {*self._retired, self._current} - {self._writing, 0}
        return {**self.form.scope, GENERATION: {"$nin": list(others)}}

    @property
    def displaceable(self) -> Document:
        """An `_id` from `target_id` may be that of another partition's row, which has to stay."""
        if self._options.target_id is None:
            return {}
        return {**self.documents, **{name: {"$in": [value, None]} for name, value in self.form.scope.items()}}

    @property
    def rows(self) -> Document:
        return {**self.form.scope, GENERATION: self._writing}

    def is_row(self, stored: Document) -> bool:
        keyed = isinstance(stored.get("_key"), str)
        return keyed and stored.get(GENERATION) == self._writing and self.form.matches(stored)

    def path(self, path: str) -> str:
        return stored_path(path)

    @property
    def _writing(self) -> int:
        return int(self._building or self._current)

    @property
    def _log(self) -> Log:
        return Log(
            self.db, self.placement.collection, self.form.partition, partition_field=self.form.partition_field
        )

    def _moved(self, key: str, stored: Encoded) -> Change:
        return Change(key, self.document(key, self.stored_id(key), self.form.load_raw(stored)))

    def _ids(self, changes: Changes) -> Iterator[tuple[Any, bool]]:
        for change in changes:
            if change.key is not None and (old := self._before.get(change.key)):
                yield self._row_id(old), False
            if change.body:
                yield self._row_id(change.body), True

    def _row_id(self, stored: Encoded) -> Any:
        row, row_id_of = self.form.load_raw(stored), self._options.hints.row_id_of
        if row_id_of is not None:
            return row_id_of(raw.loosely(row))
        identity = None if self.plan.identity.kind == "former" else self.plan.identity.of(row)[0]
        return identity and raw.loosely(identity)["k"]

    async def _begin_generation(self) -> None:
        self._building = (await self._change({"$inc": {"last": 1}}))["last"]
        self.row_count = 0

    def _retire(self, generation: int) -> None:
        if generation:
            self._retired.setdefault(generation, self._options.clock.now() + self._options.grace)

    async def _delete_some(self, generation: int | None, transact: Transact) -> bool:
        """Of any generation if None. A daemon that has lost the view may be wrong about which are old."""
        query = {**self.form.scope, GENERATION: generation or {"$exists": True}}
        unused = {**self._mine, "current": {"$ne": generation or 0}, "building": {"$ne": generation or 0}}
        ids = await collect(self.scan(query, {"$limit": BATCH}, {"$project": {"_id": 1}}))
        if ids:
            marker = Write.update(TARGETS, [(unused, {"$inc": {"commits": 1}})], or_else=self._lost)
            await transact(
                [marker, Write.delete(self.placement.collection, list(map(raw.sendable, ids)))],
            )
        return bool(ids)

    def _fence(self, fields: Document, switches: bool) -> Write:
        unchanged = {**self._mine, "epoch": self.epoch, "current": self._current, "building": self._begun}
        change = {"$set": fields, "$inc": {"commits": 1}, **({"$unset": {"renew": ""}} if switches else {})}
        return Write.update(TARGETS, [(unchanged, change)], or_else=self._lost)

    async def _change(self, change: Any) -> Document:
        record: Document | None = await self._records.find_one_and_update(
            self._mine, change, return_document=ReturnDocument.AFTER
        )
        if record is None:
            raise self._lost
        return record

    @property
    def _lost(self) -> OwnershipLost:
        return OwnershipLost(f"The target {self.placement.collection!r} was taken over.")
