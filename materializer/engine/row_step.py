"""The end of a step: choosing the keys whose rows to compare, and the state that their changes lead to.

Usually those are the last node's dirty keys. If all are dirty, a *pass* compares the rows range by range,
over several steps, and then looks through the target for old rows that no range gave.
"""

from collections.abc import Sequence, Set

import structlog

from materializer.engine.context import StepContext
from materializer.engine.dirty import Dirty
from materializer.engine.failures.skips import Skips, failure_of
from materializer.engine.freezer import once_whole, with_kept, with_partial
from materializer.engine.late import with_outgrown
from materializer.engine.limits import StepLimits
from materializer.engine.rows import RowComparison, key_of_row, stored_page
from materializer.engine.selecting import Attempt, next_range, some_keys
from materializer.engine.signals import BadData
from materializer.engine.state import AMONG_OLD_ROWS, PASS_OVER_ROWS, Phase, ViewState
from materializer.engine.write_set import RowWrites, WriteSet
from materializer.errors import ViewError
from materializer.operators.base.keys import EVERY_KEY, Keys, Selection
from materializer.operators.base.operator import Subject
from materializer.targets.changes import Changes
from materializer.targets.naming import prefix_in
from materializer.targets.pairs import Policy
from materializer.targets.policies import without_stopped
from materializer.targets.target import Target
from storage.values import raw
from storage.values.raw import Encoded
from storage.writing.change import Change

log = structlog.get_logger()


class RowStep:
    """Finds one step's changes to the rows."""

    def __init__(
        self,
        context: StepContext,
        state: ViewState,
        target: Target,
        limits: StepLimits,
        policies: Sequence[Policy],
        skips: Skips,
    ) -> None:
        self._context, self._state, self._target, self._limits = context, state, target, limits
        self._policies, self._skips, self._node = policies, skips, context.plan.nodes[-1]
        self._attempt: Attempt | None = None
        self._dirty: Dirty | None = None
        """Where the keys at hand are dirty. None if they are those of `_old_rows`."""
        self._old_rows: list[Encoded] = []
        self._is_empty = False
        self._comparison: RowComparison | None = None
        self._freezing = state.freezing
        """That of the write set before it was whole, as a refused row can still stop a partition."""
        self._released: Set[str] = frozenset()
        """Partitions that the last node had stopped. The next step compares all their rows at once."""

    @property
    def takes_a_range(self) -> bool:
        dirty = self._state.dirty[-1]
        is_too_much_at_once = self._target.is_atomic and len(dirty.keys) > self._limits.largest
        return is_too_much_at_once or (not dirty.keys and bool(dirty or self._state.may_compare))

    @property
    def begins_a_pass(self) -> bool:
        return self._dirty is not None and self._dirty.is_all

    async def select(self) -> Attempt | None:
        """The keys to evaluate, if any are left."""
        context, limits, state, node = self._context, self._limits, self._state, self._node
        dirty = state.dirty[-1]
        if dirty.keys and self.takes_a_range and state.phase not in PASS_OVER_ROWS:
            dirty.add_everything()  # so that the rows are written aside
        self._dirty = dirty if dirty else state.uncompared if state.may_compare else None
        if dirty.keys:
            # Any key may stop or mend its partition, which has to be known before the others are written.
            count = len(dirty.keys) if context.plan.partitioning else limits.largest
            self._attempt = await some_keys(context, limits, node, dirty, count)
        elif self._dirty is not None:
            # A pass over old rows goes in one piece if it can, as it then sees at once which are gone.
            size = limits.largest if self._dirty.is_all and self._target.row_count else limits.size
            stores = self._dirty is dirty and bool(node.edges)
            self._attempt = await next_range(context, limits, node, self._dirty, size, stores=stores)
        elif state.phase is Phase.REMOVING:
            size = min(limits.rows, limits.largest)
            self._old_rows, keys = await stored_page(context, self._target, state.looked_through, size)
            self._attempt = Attempt(node, keys, size)
        return self._attempt

    async def begin_pass(self) -> None:
        """Enter the phase that suits the target, once that is ready for a pass."""
        state, self._is_empty = self._state, await self._target.is_empty()
        if self._is_empty:
            state.phase = Phase.WRITING
        elif self._target.needs_new_numbers or state.phase is Phase.RENUMBERING:
            state.phase = Phase.RENUMBERING
        else:
            state.phase = Phase.COMPARING
        state.looked_through = None

    @property
    def stores_entries(self) -> bool:
        """Whether the node's own tables have to follow the keys at hand."""
        return self._dirty is self._state.dirty[-1]

    def release(self, prefixes: Set[str], attempt: Attempt) -> None:
        """Note that the failures which stopped these partitions are being tried again."""
        is_of_some_rows = attempt.node is self._node and isinstance(attempt.selection, Keys)
        self._released = prefixes if is_of_some_rows else frozenset()

    async def compare(self, pieces: Sequence[Selection]) -> None:
        """Compare the rows of the keys at hand. Keys that are in none of the `pieces` have no rows."""
        assert self._attempt is not None
        self.close()
        phase, is_dirty = self._state.phase, self._dirty is not None
        self._comparison = comparison = RowComparison(
            self._context,
            self._target,
            self._attempt.selection,
            self._policies,
            renumber=is_dirty and phase is Phase.RENUMBERING,
        )
        comparison.diff.show(self._old_rows)
        await comparison.run(
            pieces, is_empty=self._is_empty, among_old_rows=is_dirty and phase in AMONG_OLD_ROWS
        )
        for row, error in comparison.diff.findings.unfit:  # which only a plan with a table of rows can have
            key = self._context.naming.table_key(row)
            await self._skips.add(self._node, key, Subject("row", self._target.view.target, key), error)

    def write_set(self) -> WriteSet:
        """The step's last write set."""
        state, pending = self._state, self._context.pending
        if self._comparison is None and state.uncompared:
            return WriteSet(state, pending)
        changes = self._comparison.diff.changes if self._comparison else Changes()
        write_set = WriteSet(self._state_after(), pending, RowWrites(changes, state))
        self._freezing = write_set.state.freezing
        self._settle(write_set)
        is_range = self._attempt is not None and not isinstance(self._attempt.selection, Keys)
        if self._attempt and (write_set.state.is_whole or (is_range and state.phase is Phase.WRITING)):
            self._check_size(write_set)
        return write_set

    async def leave_out(self, write_set: WriteSet, change: Change, error: Exception) -> None:
        """Record that the target has refused a row. Raises unless the view goes on without it."""
        context, target = self._context, self._target
        named = context.naming.table_key(f"{change.prefix}{change.key}")
        subject = Subject("row", target.placement.collection, named)
        key = key_of_row(context, target, Encoded(change.body or b""))
        if context.plan.failures is None or key is None:
            raise BadData(failure_of(subject, error), error)
        await self._skips.add(self._node, key, subject, error)
        self._settle(write_set)

    def close(self) -> None:
        if self._comparison is not None:
            self._comparison.diff.close()

    def _state_after(self) -> ViewState:
        if self._attempt is None or self._comparison is None:
            return self._state
        findings = self._comparison.diff.findings
        # Also in the state for part of the rows, since one that is stored is frozen and not found again.
        self._state.freezing = with_partial(self._state.freezing, findings)
        after, (_, selection, size) = self._state.copy(), self._attempt
        held = {*after.stopped, *self._released}
        if kept := [date for prefix, date in findings.kept if prefix not in held]:
            log.warning("frozen_rows_kept", view=self._target.view.name, rows=len(kept))
            after.freezing = with_kept(after.freezing, kept)
        if findings.outgrown or findings.in_the_way:
            after.freezing = with_outgrown(after.freezing, findings, self._context)
        if self._dirty is None:
            after.looked_through = raw.key_of(raw.stored_id(self._old_rows[-1])) if self._old_rows else None
            after.phase = Phase.REMOVING if self._old_rows else Phase.WRITING
            if self._state.phase is not Phase.REMOVING:  # releasing a partition has begun a new pass
                after.phase, after.looked_through = self._state.phase, None
        elif isinstance(selection, Keys):
            done = [
                key for key in selection.keys if not self._released or prefix_in(key) not in self._released
            ]
            after.dirty[-1].retire(Keys(done), size)
        else:
            dirty = after.dirty[-1] if self.stores_entries else after.uncompared
            dirty.retire(selection, size)
            if not dirty.ranges and after.phase in AMONG_OLD_ROWS:
                after.phase = Phase.WRITING if selection == EVERY_KEY else Phase.REMOVING
        return after

    def _settle(self, write_set: WriteSet) -> None:
        """Hold the stopped partitions back, and note it if the rows are then a whole result."""
        assert write_set.rows is not None
        state, dirty = write_set.state, write_set.state.dirty[-1]
        write_set.rows.stopped = {*state.stopped, *self._released}
        if state.stopped:  # their dirty rows can be forgotten, as all are compared when one is released
            dirty.keys = {key: None for key in dirty.keys if prefix_in(key) not in state.stopped}
        self._skips.check(is_whole=state.is_whole)
        if state.is_whole:
            state.phase, state.right_at = Phase.STEPPING, self._context.as_of
            rule, horizon = self._target.view.freeze, self._context.horizon
            state.freezing = once_whole(self._freezing, rule, horizon, state.stopped)

    def _check_size(self, write_set: WriteSet) -> None:
        assert write_set.rows is not None
        target, most = self._target, self._target.view.max_rows or self._limits.settings.max_rows
        taken = without_stopped(write_set.rows.changes, write_set.rows.stopped)
        if most is not None and target.row_count + target.growth(taken) > most:
            raise ViewError(
                f"The result has more than {most} rows.",
                "Narrow the pipeline, or raise max_rows.",
                code="too_many_rows",
            )
