"""Committing a write set: tables, rows, tombstones and the view's state."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pymongo.errors import DuplicateKeyError, OperationFailure

from materializer.engine.limits import StepLimits
from materializer.engine.request import Turn
from materializer.engine.shared_reads import Place
from materializer.engine.signals import StepTooLarge, Withheld
from materializer.engine.state import Phase, ViewState
from materializer.engine.write_set import RowWrites, Size, WriteSet
from materializer.errors import ViewError
from materializer.feed.snapshots import MANY
from materializer.records.leases import Lease
from materializer.records.table_names import SCRATCH, partial_name
from materializer.targets.duplicates import unique_index_error
from materializer.targets.indexes import can_drop_unique_indexes, drop_unique_indexes
from materializer.targets.policies import without_stopped
from materializer.targets.refusals import is_too_large, refused_rows
from materializer.targets.target import Commit, Target
from storage.server.driver import Document
from storage.server.faults import Fault, calls_for_less, fault_of, message_of
from storage.server.transaction import Transact
from storage.values.raw import Encoded
from storage.writing.change import Change


class Refusal(NamedTuple):
    """A row that the target will not store."""

    change: Change
    error: Exception


class _Batch(NamedTuple):
    """The changes to rows that go in one transaction, with the state that it stores."""

    changes: Sequence[Change]
    state: ViewState

    def without(self, refusals: Sequence[Refusal]) -> "_Batch":
        """A refused row must not stay as it was either, so its change becomes a removal."""
        refused = {refusal.change for refusal in refusals}
        kept = [each for each in self.changes if each.old or each not in refused]
        return self._replace(changes=[each._replace(body=None) if each in refused else each for each in kept])


@dataclass
class Committer:
    """Writes one write set in one fenced transaction, or in several if it is too large."""

    write_set: WriteSet
    lease: Lease
    target: Target
    limits: StepLimits
    turn: Turn
    report: Callable[[float], None]
    """Is told what share of the rows is written, if they take several transactions."""
    dropped_indexes: bool = False
    _batches: AsyncIterator[_Batch] | None = None
    _again: list[_Batch] = field(default_factory=list)
    """Batches to try before the next of `_batches`, from the last."""

    async def commit(self) -> list[Refusal]:
        """Commit all, or stop at the first rows that the target refuses and give those.

        Once the caller has recorded them in the write set, another call goes on without them.
        """
        write_set, rows = self.write_set, self.write_set.rows
        if rows is None:
            await self._commit_tables(write_set.state)
            return []
        if self._batches is None:
            if self.target.lacks_unique_index:
                await self._refuse_duplicates(rows, "index_failed")
            self._batches = self._in_batches(rows)
        while batch := self._again.pop() if self._again else await anext(self._batches, None):
            try:
                if refusals := await self._write(batch, rows):
                    self._again.append(batch.without(refusals))
                    return refusals
            except OperationFailure as error:
                if not self._send_less(batch, rows, error):
                    raise
        return []

    async def _in_batches(self, rows: RowWrites) -> AsyncIterator[_Batch]:
        """All but the last leave the keys of the rows dirty."""
        limits, tables, changes = self.limits, self.write_set.tables, rows.changes
        if tables.count and not limits.hold(max(changes.count, tables.count), changes.size + tables.bytes):
            await self._commit_tables(rows.partly_committed)
        if limits.hold(changes.count, changes.size):
            yield _Batch(list(changes), self.write_set.state)
            return
        batch: list[Change] = []
        size = written = 0
        async for change in self.target.in_batches(changes):
            if batch and not limits.hold(len(batch) + 1, size + change.size):
                yield _Batch(batch, rows.partly_committed)
                written += len(batch)
                self.report(min(written / changes.count, 1))
                batch, size = [], 0
            batch.append(change)
            size += change.size
        yield _Batch(batch, rows.partly_committed)
        yield _Batch([], self.write_set.state)

    def _send_less(self, batch: _Batch, rows: RowWrites, error: OperationFailure) -> bool:
        """Split a batch that was too much for the server. False if that is not what the error means."""
        tables, changes = self.write_set.tables, batch.changes
        size = sum(change.size for change in changes) + tables.bytes
        if not (calls_for_less(error, size) and self.limits.shrink(len(changes) + tables.count, size)):
            return False
        if len(changes) < 2 and not tables.count:
            return False
        if batch.state is self.write_set.state:
            self._batches = self._in_batches(rows)
        else:
            middle = len(changes) // 2
            self._again += [
                batch._replace(changes=changes[middle:]),
                batch._replace(changes=changes[:middle]),
            ]
        return bool(changes) or batch.state is self.write_set.state

    async def _commit_tables(self, state: ViewState) -> None:
        """A new build's tables are recorded only when its first step ends, so a failure leaves the old."""
        tables, lease = self.write_set.tables, self.lease
        is_recorded = self.write_set.ends_step or lease.tables == state.tables
        if self.target.plan.reads_the_past:  # its next step takes what it has read from a snapshot
            await self._after_inputs(state)
        stored = self._to_store(state, lease.rows) if is_recorded else None
        fence = lease.signature() if stored is None else lease.fence(stored)
        try:
            await self.turn.commit([fence, *tables.writes()])
        except OperationFailure as error:
            if calls_for_less(error, tables.bytes) and self.limits.shrink(tables.count, tables.bytes):
                raise StepTooLarge from error
            raise
        self._committed(stored)

    async def _write(self, batch: _Batch, rows: RowWrites) -> list[Refusal]:
        target, changes = self.target, list(without_stopped(batch.changes, rows.stopped))
        if any(map(is_too_large, changes)):
            return await self._refusals(changes)
        try:
            await self._transact(changes, batch.state, rows)
        except DuplicateKeyError as error:
            if (clashing := target.clashing(changes, error)) is not None:
                return [Refusal(clashing, error)]
            # Part of a change can break a unique index that the whole of it keeps.
            is_part = not batch.state.is_whole and target.holds_old_rows
            if self.dropped_indexes or not is_part or not await can_drop_unique_indexes(target):
                raise
            await self._refuse_duplicates(rows, "not_unique")
            await drop_unique_indexes(target)
            self.dropped_indexes = True
            self._again.append(batch)
        except OperationFailure as error:
            if fault_of(error) is Fault.OF_THE_VIEW and (refusals := await self._refusals(changes)):
                return refusals
            raise
        return []

    async def _refusals(self, changes: Sequence[Change]) -> list[Refusal]:
        """The first few, since one may be enough to stop the view."""
        refusals: list[Refusal] = []
        async with aclosing(refused_rows(self.target, self.turn.transactions.try_out, changes)) as found:
            async for change, error in found:
                refusals.append(Refusal(change, error))
                if self.target.plan.failures is None or len(refusals) > self.target.view.max_skipped:
                    break
        return refusals

    async def _refuse_duplicates(self, rows: RowWrites, code: str) -> None:
        """Check, in place of the unique indexes, the result that this write set would give an `as_of`."""
        if not self.write_set.state.is_whole:
            return
        scratch = partial_name(self.lease.view, self.lease.term, SCRATCH)
        if error := await unique_index_error(
            self.target, without_stopped(rows.changes, rows.stopped), scratch
        ):
            value = (error.details or {}).get("keyValue")
            raise ViewError(
                "The rows would break a unique index: "
                + (f"two of them have {value!r:.300}." if value else f"{message_of(error)}."),
                "Change `indexes`, or the documents that give those rows.",
                code=code,
            )

    async def _transact(self, changes: Sequence[Change], state: ViewState, rows: RowWrites) -> None:
        if state.is_whole:
            try:
                return await self._publish(changes, state, rows)
            except Withheld:
                state.phase, state.right_at = Phase.WAITING, self.lease.right_at
                state.together = self.target.view.together
        await self._after_inputs(state)
        await self.turn.withhold()
        return await self._send(changes, state, rows, self.turn.commit)

    async def _publish(self, changes: Sequence[Change], state: ViewState, rows: RowWrites) -> None:
        """Commit a whole result, in the same transaction as the followed views' or a later one."""
        tables = self.write_set.tables
        size = Size(max(len(changes), tables.count), sum(change.size for change in changes) + tables.bytes)
        await self._send(changes, state, rows, partial(self.turn.publish, size=size, stopped=rows.stopped))
        await self._after_inputs(state)

    async def _after_inputs(self, state: ViewState) -> None:
        times = await self.turn.inputs_committed()
        state.inputs.committed(times, keeps_times=self.target.plan.reads_the_past)

    async def _send(
        self, changes: Sequence[Change], state: ViewState, rows: RowWrites, transact: Transact
    ) -> None:
        stored = self._to_store(state, self.target.row_count + self.target.growth(changes))
        by_mark = self.lease.is_told_by_the_mark(stored)
        along = [self.lease.check() if by_mark else self.lease.fence(stored), *self.write_set.tables.writes()]
        as_of = state.time if state.is_whole else None
        one = Commit(
            changes,
            along,
            as_of,
            as_of is None,
            transact,
            self.turn.commit,
            rows.stopped,
            by_mark,
            self._find_shared,
        )
        await self.target.write(one)
        self._committed(stored, is_stored=not by_mark)

    async def _find_shared(self, collection: str, query: Document, most: int) -> list[Encoded] | None:
        share = self.turn.share if most <= MANY else None
        return await share(collection, [{"$match": query}], Place(None, None)) if share else None

    def _to_store(self, state: ViewState, rows: int) -> Document:
        state.epoch, state.rows = self.target.epoch, rows
        # `verify` finds when a followed view was right by its lease, and a group can clear a mark's time.
        state.mark_id = None if self.turn.is_tied else self.target.mark_id
        return state.document()

    def _committed(self, stored: Document | None, *, is_stored: bool = True) -> None:
        if stored is not None:
            self.lease.committed(stored, is_stored=is_stored)
        self.write_set.tables.clear()
        self.limits.committed()
