"""The `versioned` form: rows in a storage, with its change log."""

from typing import Any

from materializer.feed.snapshots import BATCH, collect
from materializer.targets.target import Commit, Target
from storage.change import removal
from storage.commit import Mark, commit
from storage.driver import Document
from storage.form import is_row
from storage.log import NUMBERED, Log
from storage.ownership import disown, own
from storage.query import stored_path
from storage.transaction import Backoff


class VersionedTarget(Target):
    _head: Document
    _stored: int
    """How many rows the commits so far have left."""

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
        await self._own()

    def document(self, key: str, identity: Any, value: Document) -> Document:
        return self.form.store(key, self.form.stored_id(key, identity), value)

    async def write(self, one: Commit) -> None:
        added = sum(change.body is not None and change.place is None for change in one.changes)
        removed = sum(change.body is None and change.key is not None for change in one.changes)
        stored = self._stored + added - removed
        self._head = await commit(
            self._log,
            self._head,
            one.changes,
            session=one.session,
            backoff=one.backoff,
            mark=Mark(self.view.name, one.as_of, one.unfinished, stored),
            along=one.along,
            replace=self.replaces_in_place,
        )
        self._stored, self.finished = stored, not one.unfinished
        self.holds_old_rows |= self.finished

    async def begin_rebuild(self, *, in_steps: bool) -> None:
        stored = await self.count(self.form.rows())
        if stored < self._stored:
            # Rows were deleted behind the log's back. No tombstone can name them, so readers start over.
            await self._log.begin_epoch(self._head)
            await self._own()
        self._stored, self.holds_old_rows = stored, stored > 0

    async def purge(self, session: Any, backoff: Backoff) -> None:
        await self.open()
        while rows := await collect(
            self.scan(self.rows, {"$limit": BATCH}, {"$project": {"_key": 1, "_seq": 1}})
        ):
            await self.write(Commit([removal(row) for row in rows], (), None, True, session, backoff))
        await disown(self._log, self.view.name, derived=False)

    @property
    def documents(self) -> Document:
        return self.form.scope

    @property
    def rows(self) -> Document:
        return {**self.form.scope, **NUMBERED}

    def is_row(self, stored: Document) -> bool:
        return is_row(stored)

    def path(self, path: str) -> str:
        ids_are_own = self.plan.identity.kind != "fields" or self.plan.identity.fields == ("_id",)
        return path if self.form.partition is None and ids_are_own else stored_path(path)

    async def _own(self) -> None:
        order = {"sort": self.order, "collation": self.plan.collation} if self.order else None
        state = await own(self._log, await self._log.state(), self.view.name, order)
        assert state.head is not None and state.mark is not None
        self._head, self.epoch, self.finished = state.head, state.head["epoch"], state.finished
        self._stored = state.mark["rows"] or 0
        self.holds_old_rows = self._stored > 0
