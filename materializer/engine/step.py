"""One step: note what has changed, take each dirty node as far as one selection goes, and commit."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial

import structlog
from bson import Timestamp

from materializer.engine.checkpoint import Checkpoint, Dirty
from materializer.engine.context import StepContext
from materializer.engine.diagnosis import Attempt
from materializer.engine.edges import Passing
from materializer.engine.pace import Pace
from materializer.engine.rows import RowComparison, key_of_row, stored_page
from materializer.engine.signals import BadData, Refused
from materializer.engine.skips import Sifted, Skips, failure_of
from materializer.engine.stopping import prefix_in, rows_of
from materializer.errors import ViewError
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Dirtied, Everything, Operator, Subject
from materializer.operators.base.queries import EVERY_KEY, ONLY_KEY, KeyRange, Keys, Selection
from materializer.targets.changes import Changes
from materializer.targets.target import Target
from storage.values import raw
from storage.writing.change import Change

log = structlog.get_logger()

_STORED_RANGE = 10
"""Times a transaction's rows. A range that goes to a table holds a count for each of its keys in memory."""


class Step:
    """After `run`, `after` is the checkpoint to commit and `changes` what goes to the rows with it."""

    def __init__(
        self,
        context: StepContext,
        checkpoint: Checkpoint,
        target: Target,
        pace: Pace,
        max_rows: int | None,
        is_loading: Callable[[], bool],
    ) -> None:
        self.after = checkpoint
        self.changes: Changes | None = None
        self.attempt: Attempt | None = None
        self.context, self._checkpoint, self._target, self._pace = context, checkpoint, target, pace
        self._max_rows, self._is_loading = max_rows, is_loading
        self._nodes = target.plan.nodes
        self._places = {
            operator: index for index, node in enumerate(self._nodes) for operator in node.operators
        }
        self._comparison: RowComparison | None = None
        self._range: int | None = None
        self._skips = Skips(context, target, checkpoint.skipped, checkpoint.stopped)
        self._released: set[str] = set()
        """Partitions that the last node had stopped. The next step compares all their rows at once."""

    async def note(
        self, changed: Mapping[str, Collection[bytes] | None], before: Timestamp
    ) -> list[tuple[Operator, Everything]]:
        """None stands for too many to name. Gives the operators that had to make all keys dirty."""
        sweeping = []
        for operator, index in self._places.items():
            self.context.costs.node = index
            for collection in (*(operator.watches & changed.keys()), None):
                if self._checkpoint.dirty[index].is_all:
                    break
                if collection is None:
                    dirtied = await operator.time_passed(self.context, before)
                elif (ids := changed[collection]) is None:
                    dirtied = Everything("too_many_changes")
                else:
                    dirtied = await operator.changed(self.context, collection, ids)
                if everything := self._mark(operator, dirtied):
                    sweeping.append((operator, everything))
        for node, key in await self._skips.untraced() if changed else ():
            self._mark(node.head, [key])
        return sweeping

    async def next_change(self, *, is_idle: bool) -> int | None:
        """After the last commit at a cut: the second from which time alone may make keys dirty."""
        times = [
            await each.next_change(self.context, is_idle=is_idle) for each in self._places if each.uses_clock
        ]
        return min(filter(None, times), default=None)

    async def run(self) -> None:
        """A node waits until those before it are clean, so that it never sees half of a change."""
        checkpoint = self._checkpoint
        for index, (node, dirty) in enumerate(zip(self._nodes, checkpoint.dirty, strict=True)):
            self.context.costs.node = index
            if node is self._nodes[-1]:
                await self._publish(node, dirty)
            elif dirty:
                size = self._pace.largest if self._is_loading() else self._pace.size
                selection, size = await self._select(node, dirty, self._pace.rows, self._capped(node, size))
                attempt = Attempt(node, selection, size)
                await self._evaluate(attempt, partial(self._pass_on, attempt, dirty))
                dirty.retire(selection, size)
            if dirty or not checkpoint.may_run(index + 1):
                break
        self._skips.check(is_whole=self.after.first_dirty is None)

    async def skip_row(self, change: Change, error: Exception) -> None:
        target = self._target
        subject = Subject(
            "row", target.placement.collection, raw.wrap(raw.tagged(f"{change.prefix}{change.key}"))
        )
        key = key_of_row(self.context, target, change.body or b"")
        if target.plan.failures is None or key is None:
            raise BadData(failure_of(subject, error), error)
        await self._skips.add(self._nodes[-1], key, subject, error)
        self._hold_stopped()
        self._skips.check(is_whole=self.after.first_dirty is None)

    def ended(self) -> None:
        """After the commit."""
        if self._range is not None:
            writes = self._range + (self.changes.count if self.changes else 0)
            self._pace.ended_range(writes / self._pace.rows)

    def close(self) -> None:
        if self._comparison is not None:
            self._comparison.diff.close()

    def _mark(self, operator: Operator, dirtied: Dirtied) -> Everything | None:
        index = self._places[operator]
        if self._nodes[index].head.key_expression is None and isinstance(dirtied, Everything):
            dirtied = [ONLY_KEY]
        return self._checkpoint.mark(index, dirtied, self.context.max_keys)

    async def _select(self, node: Node, dirty: Dirty, keys: int, documents: int) -> tuple[Selection, int]:
        if dirty.keys:
            chosen = dirty.some_keys(min(keys, self._pace.largest))
            self._pace.begin(len(chosen.keys))
            return chosen, len(chosen.keys)
        size, span = min(documents, self._pace.largest), dirty.ranges[0]
        if not dirty.done:
            dirty.total = await node.head.size(self.context, size)
        if span != EVERY_KEY or dirty.total > size:
            span = KeyRange(
                span.after, await node.head.end_of_range(self.context, span, size) or span.through
            )
        size = min(size, dirty.total) if span == EVERY_KEY else size
        self._pace.begin(size)
        self._range = None if span == EVERY_KEY else 0
        return span, size

    def _capped(self, node: Node, size: int) -> int:
        return (
            min(size, _STORED_RANGE * self._pace.rows)
            if any(edge.inlet.table for edge in node.edges)
            else size
        )

    async def _evaluate(self, attempt: Attempt, work: Callable[[Sifted], Awaitable[None]]) -> None:
        """Do the work for all of the keys or, in a view that skips what fails, for those that do not."""
        node, selection, size = self.attempt = attempt
        if released := await self._skips.forget(node, selection):
            self._mark(self._nodes[-1].head, await rows_of(self.context, self._target, released))
            self._released = released if node is self._nodes[-1] and isinstance(selection, Keys) else set()
        try:
            await work(Sifted([selection]))
        except Refused:
            if self._target.plan.failures is None or node.head.key_expression is None:
                raise
            await self.context.flush()  # so that what was passed on is the last output now
            await work(await self._skips.sift(node, selection, size))
        self.attempt = None

    async def _pass_on(self, attempt: Attempt, dirty: Dirty, sifted: Sifted) -> None:
        (node, selection, size), written = attempt, self.context.tables.written
        for place, edge in enumerate(node.edges):
            passing = Passing(self.context, self._pace, node.head, edge, partial(self._mark, edge.reader))
            if edge.inlet.table is not None:
                await passing.through_table(edge.inlet.table, selection, sifted.of_edge(place))
            elif isinstance(selection, Keys):
                built = KeyRange(None, dirty.ranges[0].after) if dirty.ranges else EVERY_KEY
                await passing.through_past(selection, self._checkpoint.before or self.context.as_of, built)
            else:
                await passing.add_range(selection, size, is_loading=self._is_loading())
        if self._range is not None:
            self._range += self.context.tables.written - written

    async def _publish(self, node: Node, dirty: Dirty) -> None:
        checkpoint, target, pace = self._checkpoint, self._target, self._pace
        if target.is_atomic and not checkpoint.is_publishing and len(dirty.keys) > pace.largest:
            dirty.add_everything()
        if not (dirty or checkpoint.has_old_rows):
            self.changes = Changes()
            self._hold_stopped()
            return
        selection: Selection
        suspects: list[bytes] = []
        is_empty = False
        if dirty.keys and target.plan.partitioning:
            # Any of them may stop or mend its partition, which has to be known before the others are written.
            selection, size = Keys(list(dirty.keys)), len(dirty.keys)
            pace.begin(size)
        elif dirty:
            # A pass over old rows goes in one piece if it can, as it then sees at once which are gone.
            size = pace.largest if dirty.is_all and target.row_count else pace.size
            selection, size = await self._select(node, dirty, pace.largest, self._capped(node, size))
            if dirty.is_all:
                is_empty = await self._begin_pass(in_steps=selection != EVERY_KEY)
        else:
            size = min(pace.rows, pace.largest)
            suspects, selection = await stored_page(self.context, target, checkpoint.looked_through, size)
        is_fresh = (
            checkpoint.is_publishing and not checkpoint.has_old_rows and isinstance(selection, KeyRange)
        )
        # Evaluating a page of old rows can release a partition, and so make keys dirty.
        attempt, was_dirty = Attempt(node, selection, size), bool(dirty)
        await self._evaluate(attempt, partial(self._compare, attempt, dirty, is_empty, suspects))
        assert self.changes is not None
        after = checkpoint.copy()
        kept = [
            key
            for prefix, key in (self._comparison.diff.kept if self._comparison else ())
            if prefix not in checkpoint.stopped and prefix not in self._released
        ]
        if kept:
            log.warning("frozen_rows_kept", view=target.view.name, rows=len(kept), keys=kept[:10])
            after.freezing = {**after.freezing, "kept": after.freezing.get("kept", 0) + len(kept)}
        if was_dirty:
            done = selection
            if self._released and isinstance(selection, Keys):
                done = Keys([key for key in selection.keys if prefix_in(key) not in self._released])
            after.dirty[-1].retire(done, size)
        elif suspects:
            after.looked_through = raw.wrap(raw.id_of(suspects[-1]) or b"")
        if selection == EVERY_KEY or not (was_dirty or suspects):
            after.has_old_rows, after.looked_through = False, None
        if after.first_dirty is None:
            after.is_publishing = after.renumbers = False
        if after.first_dirty is None or is_fresh:
            self._check_size(self.changes)
        self.after = after
        self._hold_stopped()

    def _hold_stopped(self) -> None:
        """The dirty rows of a stopped partition can be forgotten, as all are compared when it is released."""
        stopped, dirty = self._checkpoint.stopped, self.after.dirty[-1]
        self._target.stopped = {*stopped, *self._released}
        if stopped:
            dirty.keys = {key: None for key in dirty.keys if prefix_in(key) not in stopped}

    async def _compare(
        self, attempt: Attempt, dirty: Dirty, is_empty: bool, suspects: Sequence[bytes], sifted: Sifted
    ) -> None:
        checkpoint = self._checkpoint
        if dirty:
            await self._pass_on(attempt, dirty, sifted)
        self.close()
        self._comparison = RowComparison(
            self.context,
            self._target,
            attempt.selection,
            sifted.pieces,
            renumber=checkpoint.renumbers and bool(dirty),
        )
        await self._comparison.run(
            among_old_rows=bool(dirty) and (checkpoint.has_old_rows or dirty.is_all),
            is_empty=is_empty,
            suspects=suspects,
        )
        self.changes = self._comparison.diff.changes
        for row, error in self._comparison.diff.unfit:
            key = raw.wrap(raw.tagged(row))
            await self._skips.add(attempt.node, key, Subject("row", self._target.view.target, key), error)

    async def _begin_pass(self, *, in_steps: bool) -> bool:
        """Gives whether the target is empty."""
        checkpoint = self._checkpoint
        checkpoint.renumbers |= await self._target.begin_rebuild(
            self.context.session, self.context.backoff, in_steps=in_steps
        )
        is_empty = await self._target.is_empty()
        checkpoint.is_publishing, checkpoint.has_old_rows, checkpoint.looked_through = (
            True,
            not is_empty,
            None,
        )
        return is_empty

    def _check_size(self, changes: Changes) -> None:
        if (
            self._max_rows is not None
            and self._target.row_count + self._target.growth(changes) > self._max_rows
        ):
            raise ViewError(
                f"The result has more than {self._max_rows} rows.",
                "Narrow the pipeline, or raise max_rows.",
                code="too_many_rows",
            )
