"""Running the steps of one view, under one claim of its lease."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing, closing
from typing import TypeVar

from bson import Timestamp

from materializer.catalog.server import check_syntax
from materializer.causes import Cause
from materializer.engine.build import Builder, nodes_to_build, resume_fill
from materializer.engine.cleanup import drop_partials, drop_tables
from materializer.engine.committer import Committer
from materializer.engine.context import StepContext
from materializer.engine.dirty import Dirty
from materializer.engine.failures.diagnosis import Diagnosis, unless_in_doubt
from materializer.engine.fan_out import is_cheaper_to_build
from materializer.engine.freezer import Freezer
from materializer.engine.inheritance import check_inheritable, inherit, needs_inheriting
from materializer.engine.inputs import InputRows
from materializer.engine.late import LateSearch
from materializer.engine.limits import StepLimits
from materializer.engine.lookback import LookbackGuard
from materializer.engine.pending import PendingWrites
from materializer.engine.progress import progress_of
from materializer.engine.request import StepRequest
from materializer.engine.signals import Rebuild, Refused, Replan
from materializer.engine.state import PASS_OVER_ROWS, Phase, ViewState
from materializer.engine.step import Step
from materializer.engine.tables import Tables
from materializer.engine.write_set import WriteSet, WriteSets
from materializer.errors import Drift, ViewError
from materializer.operators.base.keys import EVERY_KEY
from materializer.operators.base.operator import Everything
from materializer.records.leases import Lease
from materializer.records.table_names import new_prefix
from materializer.targets.indexes import create_indexes
from materializer.targets.naming import Naming
from materializer.targets.occupancy import refuse_strangers
from materializer.targets.policies import policies_of
from materializer.targets.target import Target
from storage.server.driver import Database
from storage.server.faults import is_refusal

T = TypeVar("T")


class Engine:
    """Has steps compute one view's writes, and commits them.

    After any failure its state is in doubt: the lease must be claimed again, and a new engine made.
    """

    def __init__(
        self,
        lease: Lease,
        target: Target,
        limits: StepLimits,
        diagnosis: Diagnosis,
        freezer: Freezer,
        fingerprint: str,
    ) -> None:
        self.lease, self.target, self.plan = lease, target, target.plan
        self.lacks_indexes = False
        self.state: ViewState | None = None
        self.next_change: int | None = 0 if self.plan.uses_clock else None
        """The second of the cluster's clock from which the rows may be wrong though nothing was written."""
        self.cut: Timestamp | None = None
        """Of the latest step."""
        self._limits, self._diagnosis, self._freezer, self._fingerprint = (
            limits,
            diagnosis,
            freezer,
            fingerprint,
        )
        self._timeout = target.view.timeout or limits.settings.timeout
        self._naming = Naming(
            self.plan.identity, target.placement.row_key, self.plan.partitioning is not None
        )
        self._lookback = LookbackGuard(target, lease)
        self._late: set[int] = set()
        """The late documents that `state` has counted last."""
        self._build_db = target.db.with_options(read_preference=limits.settings.build_reads)
        target.reader = self._reader

    async def resume(self) -> Cause | None:
        """Carry on from the lease's checkpoint, which is of this definition, or give why not."""
        if needs_inheriting(self.lease.checkpoint):
            is_same = self.lease.checkpoint["epoch"] == self.target.epoch
            return None if self.lease.right_at and is_same else "replanned"
        state = ViewState.of(self.lease.checkpoint)
        if state.epoch != self.target.epoch and len(state.dirty) - 1 not in state.unbuilt:
            return "target_changed"  # else every row is still to be compared
        if state.fallbacks != self.plan.fallbacks or len(state.dirty) != len(self.plan.nodes):
            return "replanned"
        if state.is_whole and not self.target.finished:
            if state.together is None:
                return "interrupted"
            state.phase = Phase.WAITING  # another view of its group has taken its `as_of` away
        if not await Tables(self.target.db, self.plan, state.tables).exist():
            return "drift"
        if self.target.is_writing_aside and state.phase not in PASS_OVER_ROWS:
            state.mark(len(state.dirty) - 1, Everything("interrupted"), 0)
        if not await resume_fill(self.lease, self.plan, state):
            return "drift"
        if self.plan.reads_the_past and state.time == state.noted and state.time:
            if not await state.inputs.find_commits(self.target.db, state.time):
                return "history_lost"
        elif self.plan.reads_the_past:  # the view's time has only moved past those commits
            state.inputs.overlaid.clear()
        self.state = state
        return None

    @property
    def has_work(self) -> bool:
        """Whether the rows are not yet right at the view's cut."""
        return not self.state.is_whole if self.state else needs_inheriting(self.lease.checkpoint)

    @property
    def is_heavy(self) -> bool:
        """Whether its work is a build, a pass or a rerun, which read where `build_read_preference` says."""
        return self.state is None or self.state.is_in_a_pass or self.plan.strategy == "rerun"

    @property
    def is_waiting(self) -> bool:
        """Whether its only work is to commit with the views that it is `together` with."""
        return self.state is not None and self.state.phase is Phase.WAITING

    @property
    def can_go_on(self) -> bool:
        """Whether it has work that needs no further changes."""
        return self.state is not None and self.state.next_to_run is not None

    @property
    def taken_in_parts(self) -> list[str]:
        """The collections whose changes can be noted a part at a time, in the order of their nodes."""
        if self.plan.reads_the_past or self.target.is_atomic:
            return []
        return [name for name in self.plan.first_readers if not self.plan.inputs[name].reruns]

    @property
    def is_bound_to_its_cut(self) -> bool:
        """Whether it is part of the way from one snapshot to another, and would have to rebuild to leave."""
        return self.state is not None and self.plan.reads_the_past and bool(self.state.dirty[0].keys)

    def stays(self, *, must_move_on: bool, has_many_changes: bool) -> bool:
        """Whether the next step should go on at the view's cut, and leave the newer changes for later.

        Unfinished work stays for as long as it can, or changes could outrun it.
        """
        if self.state is None or (index := self.state.next_to_run) is None:
            return False
        if self.state.fill is not None or self.is_bound_to_its_cut:
            return True
        reads_sources = any(operator.watches for operator in self.plan.nodes[index].operators)
        needs_snapshot = reads_sources or self.plan.reads_the_past
        return not (must_move_on or (needs_snapshot and (self._limits.is_cut_old or has_many_changes)))

    async def step(self, request: StepRequest) -> None:
        """Do one piece of the view's work: a step, or a part of a build on the server."""
        old_tables, seen = self.lease.tables, self._seen_until(request)
        await self._lookback.before_step(request.cut, rebuilds=request.since is None)
        state = await self._state_for(request)
        context = await self._context(request, state)
        step = Step(
            context,
            state,
            self.target,
            self._limits,
            policies_of(self.target.view, context.horizon, request.cut),
        )
        seconds = self._timeout
        deadline = asyncio.get_running_loop().time() + seconds if seconds else None
        builder = Builder(context, state, self.lease, self.target, self._limits, request)
        with closing(step.rows):
            await self._computed(self._begin(step, request, state, seen), step, deadline)
            if await builder.takes_over():
                await self._commit_all(builder.write_sets(), step, request, None)
            else:
                last = await self._commit_all(step.write_sets(), step, request, deadline)
                await self._after(last, step, request)
        await self._lookback.after_step(is_whole=not self.has_work)
        if old_tables not in (None, state.tables):
            await drop_tables(self.target.db, self.lease.view, self.lease.term, state.tables)
        if self.lacks_indexes and not self.has_work:
            await create_indexes(self.target)
            self.lacks_indexes = False

    def _seen_until(self, request: StepRequest) -> Timestamp | None:
        """The cut up to which steps have been told of all changes."""
        if request.since is None:
            return max(filter(None, [request.right_at, self.lease.time]), default=None)
        is_in_parts = self.state is not None and self.state.first_waiting_node is not None
        return self.lease.time if is_in_parts else request.since

    async def _state_for(self, request: StepRequest) -> ViewState:
        """The state at the request's cut, before any change is noted."""
        self.cut = request.cut
        if request.cut != request.since:
            self._limits.moved_on()
        if request.since is None or self.state is None:
            self.state, self._late = await self._begin_build(request), set()
        state = self.state
        if state.together != self.target.view.together:
            state.together = None
        if self.plan.periodic:
            state.rebuilt = request.cut
        if state.is_whole:
            state.right_at, state.noted, self._limits.size = request.since, None, self._limits.rows
        if request.moves_on and request.collections_with_more is not None:
            readers = self.plan.first_readers
            state.first_waiting_node = min(
                (readers[name] for name in request.collections_with_more & readers.keys()), default=None
            )
        if state.first_waiting_node is None:
            state.time = request.cut
        return state

    async def _begin_build(self, request: StepRequest) -> ViewState:
        db, lease, plan, last = self.target.db, self.lease, self.plan, self.lease.checkpoint
        if request.since is not None:
            check_inheritable(plan, last)
        await check_syntax(db, self.target.view)
        await refuse_strangers(self._build_db, self.target.view, plan, self.target.placement)
        if last.get("fill"):
            await drop_partials(db, lease.view, lease.term)
        prefix, dirty = (
            new_prefix(lease.view, lease.term, lease.tables),
            [Dirty(ranges=[EVERY_KEY]) for _ in plan.nodes],
        )
        state = ViewState(
            prefix, plan.fallbacks, self._fingerprint, request.refresh, request.cut, dirty, noted=request.cut
        )
        state.together = last.get("together")
        is_edit = (last.get("fingerprint") or "").partition(".")[0] != self._fingerprint.partition(".")[0]
        state.freezing = await self._freezer.for_build(
            last, request.right_at or lease.right_at, is_edit=is_edit
        )
        self._limits.size = self._limits.rows
        await Tables(db, plan, prefix).create()
        context = await self._context(request, state)
        if request.since is None:
            state.unbuilt = await nodes_to_build(context, self._limits)
        else:
            state.right_at = lease.right_at
            async with aclosing(inherit(context, state, lease.checkpoint, self._limits)) as write_sets:
                async for write_set in write_sets:
                    await self._committer(write_set, request).commit()
        return state

    async def _context(self, request: StepRequest, state: ViewState) -> StepContext:
        plan, settings, tables = (
            self.plan,
            self._limits.settings,
            Tables(self.target.db, self.plan, state.tables),
        )
        return StepContext(
            plan,
            request.cut,
            tables,
            PendingWrites(tables, state.sizes),
            self._naming,
            await self._freezer.horizon(state.freezing, state.right_at, request.cut),
            settings.max_ids_in_a_pass
            if self.lease.is_torn or not state.is_whole
            else settings.max_pending_ids,
            request.costs,
            as_written=plan.fallbacks.refusal is not None,
            inputs=request.inputs or InputRows(dict(state.inputs.at)),
            share=request.turn.share,
            reader=self._reader,
        )

    def _reader(self) -> Database:
        return self._build_db if self.is_heavy else self.target.db

    async def _begin(
        self, step: Step, request: StepRequest, state: ViewState, seen: Timestamp | None
    ) -> None:
        await self._diagnosis.check_culprit(step.diagnosing)
        if request.moves_on or request.since is None:
            await self._move_on(step, request, state, seen)
        elif state.phase is Phase.WAITING:
            state.phase = Phase.STEPPING

    async def _move_on(
        self, step: Step, request: StepRequest, state: ViewState, seen: Timestamp | None
    ) -> None:
        """Note the request's changes, and give up a plan that cannot keep up with them."""
        changed = state.inputs.move_on(
            step.context.inputs, request.changed, keeps_times=self.plan.reads_the_past
        )
        await step.hold(request.held)
        if horizon := step.context.horizon:
            behind = (each.right_at for each in (horizon.behind or {}).values())
            left_at = horizon.right_at or min(filter(None, behind), default=request.cut)
            search = LateSearch(step.context, self.target.view, state.freezing, seen or left_at, self._late)
            await search.through(changed, request.oplog, is_all=request.since is not None)
            state.freezing, self._late = search.freezing, search.counted or self._late
        if request.since is None:
            return
        index = state.next_to_run
        unfinished = state.dirty[index] if index is not None and self.plan.nodes[index].joins else Dirty()
        had_keys, was_whole, state.before = bool(unfinished.keys), index is None, request.since
        if state.phase in (Phase.CATCHING_UP, Phase.WAITING):
            state.phase = Phase.STEPPING
        fully_dirty = await step.note(changed, state.noted or self.lease.time or request.cut)
        state.noted = request.cut
        is_overtaken = bool(changed) and (had_keys or unfinished.is_overtaken)
        if is_overtaken and self._limits.overtaken() and not self.plan.fallbacks.copies_sources:
            raise Replan(copies_sources=True)
        cause: Cause = next((each.cause for each in fully_dirty.values()), "cheaper")
        if self.plan.reads_the_past and fully_dirty.keys() & set(self.plan.nodes[0].operators):
            raise Rebuild(cause)
        # Under steady writes, builds must keep neither this view nor those that move with it from an `as_of`.
        may_build = was_whole and self.lease.right_at and not request.turn.is_tied
        if may_build and await is_cheaper_to_build(step.context, state, self._limits):
            raise Rebuild(cause)
        if fully_dirty:
            request.fell_back(cause)

    async def _commit_all(
        self, write_sets: WriteSets, step: Step, request: StepRequest, deadline: float | None
    ) -> WriteSet:
        """Commit each write set before the next is computed. Gives the last."""
        async with aclosing(write_sets):
            last = None
            while True:
                write_set = await self._computed(anext(write_sets, None), step, deadline)
                if write_set is None:
                    assert last is not None
                    return last
                with request.costs.waiting():
                    await self._commit(last := write_set, step, request)
                deadline = None if write_set.ends_step else deadline

    async def _commit(self, write_set: WriteSet, step: Step, request: StepRequest) -> None:
        if write_set.prepares_target:
            in_steps = write_set.prepares_target == "for several steps"
            return await self.target.begin_rebuild(request.turn.commit, in_steps=in_steps)
        committer = self._committer(write_set, request)
        while refusals := await committer.commit():
            for change, error in refusals:
                await step.rows.leave_out(write_set, change, error)
        self.state = write_set.state
        self.lacks_indexes |= committer.dropped_indexes
        return None

    def _committer(self, write_set: WriteSet, request: StepRequest) -> Committer:
        def report(share: float) -> None:
            request.report(
                progress_of(write_set.rows.partly_committed if write_set.rows else write_set.state, share)
            )

        return Committer(write_set, self.lease, self.target, self._limits, request.turn, report)

    async def _after(self, last: WriteSet, step: Step, request: StepRequest) -> None:
        step.ended(last)
        if last.rows is None or self.has_work:
            return
        self._limits.caught_up()
        self._diagnosis.succeeded()
        await self.target.stepped(last.rows.changes)
        if self.plan.timers and not request.moves_on and self._limits.is_cut_old:
            self.next_change = request.cut.time + 1  # the snapshot may be gone, so the next step finds out
        elif self.plan.timers:
            committed = await request.turn.inputs_committed()
            context = step.context.but(inputs=InputRows({**step.context.inputs.times, **committed}))
            times = [
                await each.next_change(context, is_idle=not request.changed) for each in self.plan.timers
            ]
            self.next_change = min(filter(None, times), default=None)

    async def _computed(self, reading: Awaitable[T], step: Step, deadline: float | None) -> T:
        """The outcome of a step's reads. What stops them becomes the error that says whose fault it is."""
        try:
            if deadline is None:
                return await reading
            async with asyncio.timeout_at(deadline):
                return await reading
        except TimeoutError:
            cause = f"A run took longer than the timeout of {self._timeout:g} s."
            raise ViewError(
                cause, "Raise `timeout`, or see what `explain` suggests.", code="timeout"
            ) from None
        except Exception as raised:
            error = raised.error if isinstance(raised, Refused) else raised
            if is_refusal(error) or isinstance(error, Drift | ViewError):
                await self.lease.confirm()  # what it met may be a successor's work
            if is_refusal(error):
                attempt = step.attempt if isinstance(raised, Refused) else None
                error = await self._diagnosis.explained(step.diagnosing, attempt, error)
            elif not isinstance(error, Replan):
                raise
            raise unless_in_doubt(error, step.context) from None
