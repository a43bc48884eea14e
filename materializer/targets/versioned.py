"""The `versioned` form: rows in a storage, with its change log."""

from collections.abc import Iterable, Mapping

import structlog

from materializer.feed.snapshots import BATCH, collect
from materializer.targets.swaps import allowing_swaps
from materializer.targets.target import Commit, Target
from materializer.tasks import together
from storage.errors import OwnershipLost
from storage.log import Log
from storage.reading.query import stored_path
from storage.server.driver import Document
from storage.server.transaction import Transact
from storage.values import raw
from storage.values.form import NUMBERED, is_row
from storage.values.keys import first_key, key_of_wrapped
from storage.values.raw import Encoded, Wrapped
from storage.writing.change import Change, put, removal
from storage.writing.commit import TALLY, Mark, commit_as_owner, tally_of
from storage.writing.ownership import disown, own
from storage.writing.partition_logs import Census

log = structlog.get_logger()

TALLY_OF_ROW = {"$mod": [{"$add": [{"$mod": ["$_seq", TALLY]}, TALLY]}, TALLY]}
"""As Python's remainder, it is never negative."""


class VersionedTarget(Target):
    _head: Document
    _left: Census | None
    """None until a rebuild has counted rows of unknown origin."""

    async def open(self) -> None:
        placement = self.placement
        self._log = Log(
            self.db,
            placement.collection,
            self.form.partition,
            partition_field=self.form.partition_field,
            max_tombstones=placement.max_tombstones,
            write_lease=placement.write_lease,
        )
        self.mark_id = self._log.mark_id
        await self._own()

    async def restore_own_indexes(self) -> None:
        await self._log.restore_indexes()

    def stored_id(self, key: str, identity: Wrapped | None) -> Wrapped:
        return (
            self.form.stored_id_raw(key, identity)
            if identity
            else raw.wrap(raw.tagged(self.form.id_of_key(key)))
        )

    def document(self, key: str, stored_id: Wrapped, value: Encoded) -> Encoded:
        return self.form.store_raw(key, stored_id, value)

    def change(self, key: str, document: Encoded, stored: Encoded | None, *, renumber: bool) -> Change | None:
        return put(key, document, stored, renumber=renumber)

    def growth(self, changes: Iterable[Change]) -> int:
        return sum((change.body is not None) - (change.number is not None) for change in changes)

    @allowing_swaps
    async def write(self, one: Commit) -> None:
        rows, tally = self._left or (0, 0)
        rows += self.growth(one.changes)
        tally -= sum((change.number or 0) % TALLY for change in one.changes)
        self._head = await commit_as_owner(
            self._log,
            self._head,
            one.changes,
            Mark(self.view.name, one.as_of, one.unfinished, rows, tally),
            one.transact,
            along=one.along,
            replace=self.replaces_in_place,
            once=one.is_first_at_its_time,
        )
        self._left = Census(rows, tally + tally_of(one.changes, self._head["counter"]))
        self.finished, self.row_count = not one.unfinished, rows
        self.holds_old_rows |= self.finished

    async def begin_rebuild(self, transact: Transact, *, in_steps: bool) -> None:
        state, found = await together(self._log.state(), self._census())
        if state.head is None or state.head["epoch"] != self.epoch:
            # The view was reset. A commit that changes no row takes no numbers, and would not notice.
            await self._own()
        self.needs_new_numbers = False
        if found != self._left:
            if self._left is not None:  # the log cannot tell what readers have missed, so they start over
                await self._refuse_if_overtaken()
                log.warning("readers_reset", view=self.view.name)
                await self._log.begin_epoch(self._head)
                await self._own()
            self.needs_new_numbers = found.rows > 0 and await self._has_unusable_numbers()
        self._left, self.holds_old_rows = found, found.rows > 0
        self.row_count = found.rows

    async def is_unwritten(self) -> bool:
        """Whether its log has never given out a number."""
        return not self._head["counter"]

    async def adopt(self, uuid: str, rows: int, transact: Transact) -> bool:
        """Open the collection that replaced its own. False unless it is this one, with rows 1 to `rows`."""
        await self._own()
        if (self._head["uuids"][0], self._head["counter"]) != (uuid, rows):
            return False
        self._left, self.row_count = Census(rows, rows * (rows + 1) // 2), rows
        self.holds_old_rows = rows > 0
        return True

    async def purge(self, transact: Transact) -> None:
        await self.open()
        await self.begin_rebuild(transact, in_steps=False)
        some: list[Document] = [{"$limit": BATCH}, {"$project": {"_key": 1, "_seq": 1}}]
        while rows := await collect(self.scan(self.form.rows(), *some)):
            await self.write(Commit([removal(row) for row in rows], (), None, True, transact, transact))
        await disown(self._log, self.view.name, derived=False)

    @property
    def documents(self) -> Document:
        if self.form.partition is None:
            return {}
        # A row stays this view's, by its `_id`, when a raw write takes its partition field away.
        lowest = self.form.id_of_key("")
        return {"$or": [self.form.scope, {"_id": {"$gte": lowest, "$lt": {**lowest, "_key": {}}}}]}

    @property
    def rows(self) -> Document:
        return {**self.form.scope, **NUMBERED}

    def is_row(self, stored: Document) -> bool:
        return is_row(stored) and self.form.matches(stored)

    def key_of_id(self, stored: Encoded) -> str | None:
        identity = raw.wrap(raw.stored_id(stored))
        stand_in = raw.loosely(identity)["k"]
        if isinstance(stand_in, Mapping) and "_key" in stand_in:
            return stand_in["_key"] if isinstance(stand_in["_key"], str) else None
        try:
            return first_key(key_of_wrapped(identity, self.placement.row_key), identity)
        except Exception:  # a `row_key` that fails for a value shows that no row ever had that identity
            return None

    def path(self, path: str) -> str:
        ids_are_own = self.plan.identity.kind != "fields" or self.plan.identity.fields == ("_id",)
        return path if self.form.partition is None and ids_are_own else stored_path(path)

    async def _census(self) -> Census:
        count = {"$group": {"_id": None, "rows": {"$sum": 1}, "tally": {"$sum": TALLY_OF_ROW}}}
        found = list(map(raw.loosely, await collect(self.scan(self.form.rows(), count))))
        return Census(found[0]["rows"], found[0]["tally"]) if found else Census(0, 0)

    async def _refuse_if_overtaken(self) -> None:
        """To a daemon that has lost the view unawares, its successor's commits look like raw writes."""
        mark = await self._log.logs.find_one({"_id": self._log.mark_id})
        if mark is None or (mark["rows"], mark.get("tally")) != self._left:
            raise OwnershipLost(f"Another daemon has written to {self.placement.collection!r}.")

    async def _has_unusable_numbers(self) -> bool:
        """A reader would never reach such a row, or would skip it at the end of a page."""
        by_number = {"$group": {"_id": "$_seq", "rows": {"$sum": 1}}}
        unusable = [{"rows": {"$gt": 1}}, {"_id": {"$lt": 1}}, {"_id": {"$gt": self._head["counter"]}}]
        stages: list[Document] = [by_number, {"$match": {"$or": unusable}}, {"$limit": 1}]
        return bool(await collect(self.scan(self.form.rows(), *stages)))

    async def _own(self) -> None:
        order = {"sort": self.order, "collation": self.plan.collation} if self.order else None
        state = await own(self._log, await self._log.state(), self.view.name, order)
        assert state.head is not None and state.mark is not None
        self._head, self.epoch, self.finished = state.head, state.head["epoch"], state.finished
        rows = state.mark["rows"]
        self._left = None if rows is None else Census(rows, state.mark["tally"])
        self.holds_old_rows, self.row_count = bool(rows), rows or 0
