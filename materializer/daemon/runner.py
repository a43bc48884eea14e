"""One run of one view: set it up, let the strategy find what differs, and commit that."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from bson import Timestamp

from materializer.catalog.server import check_syntax
from materializer.daemon.committer import Committer
from materializer.daemon.host import Host
from materializer.daemon.ranges import Pace, group_range, source_range, source_size
from materializer.errors import ViewError
from materializer.feed.snapshots import Snapshot
from materializer.records.leases import Lease
from materializer.records.progress import Build, Progress
from materializer.strategies import ADVANCE
from materializer.strategies.run import Rebuild, Run, Span
from materializer.strategies.staged import has_partial_groups, leading_order, reads_collections
from materializer.strategies.state import GroupStore, discard_older
from materializer.targets.diff import Diff, Drift, Members
from materializer.targets.indexes import create_indexes
from materializer.targets.spool import Spool
from materializer.targets.target import Target
from materializer.tasks import together

_WORTH_COMPARING = 1000
_CHEAPER_SHARE = 4
"""Reading changed documents by id, twice, costs about as much as scanning this many times as many."""


@dataclass(frozen=True)
class Order:
    """What the worker asks for."""

    since: Timestamp | None
    """The view's time, or None to rebuild."""
    cut: Timestamp
    changed: Mapping[str, set[bytes]]
    request: Timestamp | None
    session: Any
    snapshots: bool
    report: Callable[[float], None]


@dataclass(frozen=True)
class _Computed:
    """A run that only has to be committed."""

    run: Run
    spool: Spool
    progress: Progress
    writes_rows: bool


class Runner:
    """Lasts as long as one claim of the lease; after any failure the view is claimed and opened again."""

    def __init__(self, host: Host, lease: Lease, target: Target, pace: Pace, blank: Progress) -> None:
        """`blank` is the progress that a rebuild starts from."""
        self.target = target
        self.lacks_indexes = False
        self._host = host
        self._lease = lease
        self._plan = target.plan
        self._pace = pace
        self._blank = blank
        self._members: Members | None = None
        self._stores_groups = self._plan.strategy in ("delta", "staged")
        self._syntax_checked = False
        self._next: _Computed | None = None

    @property
    def is_ahead(self) -> bool:
        """Whether a build's next step is computed already, for an order that stays at the last cut."""
        return self._next is not None

    def drop_next_step(self) -> None:
        if self._next is not None:
            self._next.spool.close()
            self._next = None

    async def run(self, order: Order) -> None:
        if self._next and (order.changed or not order.since == order.cut == self._next.run.as_of):
            self.drop_next_step()
        computed, self._next = self._next, None
        if computed is None:
            self._pace.moved_on()
            computed = await self._compute(order, self._lease.progress)
        run, spool, progress = computed.run, computed.spool, computed.progress
        with closing(spool):
            if progress.build is None:
                await self._commit(computed, order)
                self._members = None
                await self.target.ran(spool)
            else:
                await self._commit_step(computed, order, fresh=progress.build.fresh)
                if run.diff.members is not None:
                    run.diff.members.take(run.diff)
                self._members = run.diff.members
                return
        if self.lacks_indexes:
            await create_indexes(self.target)
            self.lacks_indexes = False

    async def _commit(self, computed: _Computed, order: Order) -> None:
        old, run = self._lease.progress, computed.run
        committer = Committer(
            self._host, self._lease, self.target, run.store, order.session, computed.writes_rows, order.report
        )
        await committer.commit(computed.spool, computed.progress, run.now.time)
        self._discard_old_groups(old, computed.progress, order.cut)
        self.lacks_indexes |= committer.dropped_indexes

    async def _commit_step(self, step: _Computed, order: Order, *, fresh: bool) -> None:
        fill = step.spool.rows / self._host.settings.max_transaction_rows if fresh else 0
        if fresh and self._plan.strategy == "rows" and order.snapshots and self._pace.may_stay:
            self._pace.stepped(fill)
            _, self._next = await together(self._commit(step, order), self._following(step, order))
        else:
            await self._commit(step, order)
            self._pace.stepped(fill)

    async def _following(self, step: _Computed, order: Order) -> _Computed | None:
        """The step after one that is being committed. In any doubt None: it is then computed in its turn."""
        with suppress(Exception):
            following = await self._compute(replace(order, since=order.cut, changed={}), step.progress)
            # It may have looked for duplicates before the rows of `step` were stored.
            if following.run.diff.given.isdisjoint(step.run.diff.given):
                return following
            following.spool.close()
        return None

    async def _compute(self, order: Order, progress: Progress) -> _Computed:
        view, settings, spool = self.target.view, self._host.settings, Spool()
        timeout = view.timeout or settings.timeout
        diff = Diff(self.target, spool, view.max_rows or settings.max_rows, 0)
        now = Snapshot(self._host.db, order.cut if order.snapshots else None)
        before = Snapshot(self._host.db, order.since)
        run = Run(self._plan, order.cut, before, now, diff, settings.max_pending_ids)
        try:
            async with asyncio.timeout(timeout):
                if order.since is None:
                    return _Computed(run, spool, *await self._rebuild(run, order))
                return _Computed(run, spool, *await self._carry_on(run, order, spool, progress))
        except BaseException as error:
            spool.close()
            if order.since is None and run.store is not None:
                self._host.tidy(run.store.discard)
            if isinstance(error, Drift | ViewError):  # the rows that it met may be a successor's
                await self._lease.confirm()
            if isinstance(error, TimeoutError):
                cause = f"A run took longer than the timeout of {timeout:g} s."
                step = "Raise `timeout`, or see what `explain` suggests."
                raise ViewError(cause, step, code="timeout") from None
            raise

    async def _rebuild(self, run: Run, order: Order) -> tuple[Progress, bool]:
        """As the methods below, gives the progress to commit, and whether the run has to do with rows."""
        db, plan, pace = self._host.db, self._plan, self._pace
        if not self._syntax_checked:
            await check_syntax(db, self.target.view)
            self._syntax_checked = True
        progress = replace(self._blank, request=order.request, rebuilt=order.cut)
        self._members = None
        pace.size = pace.limit
        if plan.strategy == "rows" and await self.target.is_empty():
            # With no old rows to protect, steps of one transaction cost nothing and can be resumed.
            pace.size = min(pace.size, self._host.settings.max_transaction_rows)
        total = 0 if plan.strategy == "rerun" else await source_size(db, plan, pace.size)
        run.adding = Span() if total <= pace.size else await source_range(run.now, plan, (), pace.size)
        pace.caught_up()
        pace.begin(min(total, pace.size))
        if self._stores_groups:
            run.store = await GroupStore.create(db, self._lease.view, leading_order(plan), order.cut)
            progress = replace(progress, state=run.store.prefix, state_collection=run.store.collection)
        return await self._step(run, progress, Build("source", [], 0, total))

    async def _carry_on(
        self, run: Run, order: Order, spool: Spool, progress: Progress
    ) -> tuple[Progress, bool]:
        pace, build = self._pace, progress.build
        run.changed = order.changed
        if progress.state is not None and progress.state_collection is not None:
            run.store = GroupStore(self._host.db, progress.state_collection, progress.state, spool)
        if build is None:
            await self._refuse_if_dearer(len(order.changed.get(self._plan.source, ())))
            if self._plan.strategy == "staged":
                run.diff.members = Members()
            else:
                run.diff.rows = progress.rows
            outcome = await self._finish(run, progress, None, writes_rows=True)
            pace.caught_up()
            return outcome
        if build.boundary and not build.fresh and self._members is None and self._writes_rows(run, build):
            if build.phase == "source":
                raise Rebuild("interrupted")
            build = replace(build, boundary=[], done=0)  # which old rows are stale was only known in memory
        if build.phase == "source":
            run.built = Span(through=build.boundary)
            run.adding = await source_range(run.now, self._plan, build.boundary, pace.size)
        elif self._plan.strategy == "delta" or build.phase == "prepare":
            size = min(pace.size, self._host.settings.max_transaction_rows)
            run.publishing = await group_range(run.groups, build.boundary, size)
        pace.begin(pace.size)
        return await self._step(run, progress, build)

    async def _step(self, run: Run, progress: Progress, build: Build) -> tuple[Progress, bool]:
        span, writes_rows = run.adding or run.publishing or Span(), self._writes_rows(run, build)
        run.adding_size = min(build.total, self._pace.size)
        run.published = Span(through=build.boundary) if build.phase == "publish" and build.boundary else None
        if writes_rows and not build.boundary:
            await self.target.begin_rebuild(in_steps=bool(span.through))
            run.diff.empty = await self.target.is_empty()
            build, progress = replace(build, fresh=run.diff.empty), replace(progress, rows=0)
            self._members = None if build.fresh else Members()
        run.diff.rows, run.diff.members = progress.rows, self._members
        following: Build | None = None
        if span.through:
            following = replace(build, boundary=list(span.through), done=build.done + self._pace.size)
        elif not writes_rows:
            following = Build("prepare" if has_partial_groups(run) else "publish", [], 0, build.total)
        return await self._finish(run, progress, following, writes_rows=writes_rows)

    async def _finish(
        self, run: Run, progress: Progress, build: Build | None, *, writes_rows: bool
    ) -> tuple[Progress, bool]:
        await ADVANCE[self._plan.strategy](run)
        if build is None:
            await run.diff.remove_the_rest()
        run.diff.finish()
        done = replace(progress, epoch=self.target.epoch, time=run.as_of, rows=run.diff.rows, build=build)
        return done, writes_rows

    def _writes_rows(self, run: Run, build: Build) -> bool:
        """Stored groups are partial until the whole source is in them, and must not be published before."""
        in_one_go = run.is_whole and (self._plan.strategy == "delta" or reads_collections(self._plan))
        return not self._stores_groups or build.phase == "publish" or in_one_go

    async def _refuse_if_dearer(self, changed: int) -> None:
        bound = changed * _CHEAPER_SHARE
        if changed >= _WORTH_COMPARING and await source_size(self._host.db, self._plan, bound) < bound:
            raise Rebuild("cheaper")

    def _discard_old_groups(self, old: Progress, new: Progress, cut: Timestamp) -> None:
        if old.state == new.state:
            return

        async def discard() -> None:
            for collection in {old.state_collection, new.state_collection}:
                if collection is not None:
                    await discard_older(self._host.db, collection, self._lease.view, cut)

        self._host.tidy(discard)
