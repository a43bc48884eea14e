"""Taking one node through the phases of its build, one commit at a time."""

import asyncio
import math
import time
from collections.abc import Awaitable
from dataclasses import replace
from itertools import count

import structlog
from bson import Timestamp
from pymongo.errors import ExecutionTimeout, OperationFailure

from materializer.engine.build.partials import Partials
from materializer.engine.build.pipelines import append, entry_stages, names_in, reason_in, took_too_long
from materializer.engine.build.summaries import SummaryFiller, forecast
from materializer.engine.context import StepContext
from materializer.engine.dirty import Dirty
from materializer.engine.inputs import InputRows
from materializer.engine.limits import StepLimits
from materializer.engine.progress import progress_of
from materializer.engine.request import StepRequest
from materializer.engine.signals import Rebuild, Replan
from materializer.engine.state import Fill, Phase, ViewState
from materializer.engine.tables import SENTINEL_BYTES, add_sentinel, create_indexes
from materializer.engine.write_set import RowWrites, WriteSet, WriteSets
from materializer.operators.base.keys import EVERY_KEY, KeyRange
from materializer.operators.base.node import Edge, Node
from materializer.operators.base.queries import ODD_VALUE, Query
from materializer.operators.base.tables import Table
from materializer.plan.order import without_sorts
from materializer.records.leases import Lease
from materializer.records.table_names import ROWS
from materializer.targets.changes import Changes
from materializer.targets.filling import replacing
from materializer.targets.filling.stages import storing
from materializer.targets.target import Target
from materializer.tasks import first_of
from storage import default_row_key
from storage.server.driver import bookkeeping
from storage.server.faults import message_of
from storage.values import raw

log = structlog.get_logger()

_INDEXED_A_SECOND, _GROUPED_A_SECOND = 200_000, 100_000
"""Documents. These only set how fast the reported progress moves while one command runs."""


async def nodes_to_build(context: StepContext, limits: StepLimits) -> list[int]:
    """The nodes that a new build leaves to the server: none if its sources fit in one transaction."""
    nodes = context.plan.nodes
    sizes = [await node.head.keys.size(context, limits.rows) for node in nodes if node.head.watches]
    is_small = sum(sizes) <= min(limits.rows, limits.largest)
    return [] if is_small or not limits.may_build else list(range(len(nodes)))


class Builder:
    """Does the next part of a build on the server, and gives the state that records it."""

    def __init__(
        self,
        context: StepContext,
        state: ViewState,
        lease: Lease,
        target: Target,
        limits: StepLimits,
        request: StepRequest,
    ) -> None:
        self._context, self._state, self._lease, self._target = context, state, lease, target
        self._limits, self._request, self._plan = limits, request, context.plan
        self._timeout = target.view.timeout or limits.settings.timeout
        self._has_begun = state.fill is not None
        self._reader = context

    async def takes_over(self) -> bool:
        """Whether the view's next work is the server's. For an unbuilt node, this decides who builds it."""
        state, limits, index = self._state, self._limits, self._state.next_to_run
        if state.fill is not None or index not in state.unbuilt:
            return state.fill is not None
        node = self._plan.nodes[index]
        size = await node.head.keys.size(self._context, limits.largest)
        tables = [table.name for table in _entry_tables(node)]
        is_worth_it = size > min(limits.rows, limits.largest) and all(map(self._can_fill, node.edges))
        is_worth_it = is_worth_it and not (
            self._spans_databases(node) or self._mixes_collations(node, EVERY_KEY)
        )
        if (
            is_worth_it
            and node is self._plan.nodes[-1]
            and not state.stopped
            and await replacing.can_replace(self._target)
        ):
            tables.append(ROWS)
        if not (is_worth_it and (tables or node.edges)):
            state.unbuilt.remove(index)
            return False
        state.fill, state.phase = Fill(index, {}, size), Phase.FILLING if tables else Phase.GROUPING
        limits.filled_at_once = limits.rows
        for table in tables:
            await self._partials.create(table)
        # Such a build has to end while the server has its first snapshot, so a second try is left to steps.
        limits.may_build = not self._plan.reads_the_past
        return True

    async def write_sets(self) -> WriteSets:
        """Do the next piece of the present phase. Its one write set has the state that records it."""
        state, rows = self._state, None
        assert state.noted is not None
        self._context.costs.node = self._fill.node
        # The clock stays where the view stands, however long the node takes.
        tables = replace(self._context.tables, elsewhere=self._partials.names)
        inputs = InputRows(self._context.inputs.times)  # what is not yet committed is caught up with later
        self._reader = self._context.but(as_of=state.noted, tables=tables, inputs=inputs)
        if state.phase is Phase.ADOPTING:
            rows = await self._adopt()
        elif self._plan.reads_the_past and self._fill.node > 0 and self._limits.is_cut_old:
            await self._give_up("the view has to move on while the server has its snapshot")
        elif self._has_begun:
            work = {
                Phase.FILLING: self._fill_a_range,
                Phase.INDEXING: self._index,
                Phase.GROUPING: self._group,
            }
            try:
                await work[state.phase]()
            except OperationFailure as error:
                await self._give_up(reason_in(error))
        yield WriteSet(state, self._context.pending, rows)

    @property
    def _fill(self) -> Fill:
        assert self._state.fill is not None
        return self._state.fill

    @property
    def _node(self) -> Node:
        return self._plan.nodes[self._fill.node]

    @property
    def _partials(self) -> Partials:
        return Partials(self._lease, self._fill)

    def _spans_databases(self, node: Node) -> bool:
        """Whether its output takes several commands, between which the documents pass through the daemon."""
        later = [*node.stages, *(stage for edge in node.edges for stage in edge.stages)]
        queries = node.head.queries(EVERY_KEY, self._context.pending) if self._plan.databases else ()
        return any(self._plan.spans_databases(names_in(query.then(later))) for query in queries)

    def _mixes_collations(self, node: Node, span: KeyRange) -> bool:
        """Whether its keys are found under another collation than the one that its stages need."""
        queries = node.head.queries(span, self._context.pending) if node.edges else ()
        return any(map(self._context.needs_two_collations, queries))

    def _can_fill(self, edge: Edge) -> bool:
        is_named_by_python = self._target.placement.row_key is not default_row_key
        return edge.inlet.holds == "entries" or (edge.inlet.holds == "named rows" and not is_named_by_python)

    async def _fill_a_range(self) -> None:
        """Append the output of the next keys to each collection, all from one snapshot."""
        fill, node, limits = self._fill, self._node, self._limits
        # Past the documents that it set out to read the ranges grow, so that inserts cannot keep it going.
        began, size = (
            time.monotonic(),
            max(min(limits.filled_at_once, limits.largest), fill.done - fill.total),
        )
        # Waiting for a cut also keeps the build from outrunning the change stream that all views share.
        cut = await self._request.fresh_cut()
        snapshot = cut if any(each.watches for each in node.operators) else None
        span = await self._next_range(self._reader.but(as_of=snapshot or self._reader.as_of), size)
        queries = node.head.queries(span, self._context.pending)
        outputs = [
            (table.name, entry_stages(self._plan, edge)) for edge in node.edges if (table := edge.inlet.table)
        ]
        try:
            with self._context.costs.waiting():
                for query in queries:
                    for name, stages in outputs:
                        await self._append(query.then(stages), name, snapshot)
                    if ROWS in fill.uuids:
                        await self._append_rows(query, snapshot)
            limits.filled(size, time.monotonic() - began, self._timeout)
        except OperationFailure as error:
            if ODD_VALUE in message_of(error) and self._plan.has_turned_joins:
                limits.may_build = True
                raise Replan(plain_joins=True) from None
            reason = reason_in(error)
            if took_too_long(error):
                limits.fill_overran(size, time.monotonic() - began)
            log.info("building_in_ranges", view=self._lease.view, error=reason)
            is_adjacent = bool(fill.refused) and fill.refused[-1].through == span.after
            fill.refused.append(
                KeyRange(fill.refused.pop().after if is_adjacent else span.after, span.through)
            )
            await self._partials.drop(ROWS)  # they would be older than the tables that trace their changes
        self._context.costs.documents[fill.node] += size if span.through else max(0, fill.total - fill.done)
        fill.through, fill.done = span.through, fill.done + size
        if not fill.uuids or fill.refused == [EVERY_KEY]:
            await self._give_up(None)
        elif span.through is None:
            self._state.phase = Phase.INDEXING

    async def _next_range(self, context: StepContext, size: int) -> KeyRange:
        """One command has one collation, so it cannot end a range at a text that sorts by another."""
        head, rest = self._node.head, KeyRange(self._fill.through)
        span = KeyRange(rest.after, await head.keys.end_of_range(context, rest, size))
        return rest if self._mixes_collations(self._node, span) else span

    async def _append(self, query: Query, table: str, snapshot: Timestamp | None) -> None:
        await append(
            self._reader,
            query,
            self._partials.name_of(table),
            self._request.turn.transactions,
            snapshot,
            self._timeout,
        )

    async def _append_rows(self, query: Query, snapshot: Timestamp | None) -> None:
        fill, most = self._fill, self._target.view.max_rows or self._limits.settings.max_rows
        stages = [
            *without_sorts(self._node.stages),
            *storing(self._target, fill.rows, snapshot or self._reader.as_of),
        ]
        try:
            await self._append(query.then(stages), ROWS, snapshot)
        except OperationFailure as error:
            if took_too_long(error):
                raise
            return await self._leave_rows(reason_in(error))
        filled = bookkeeping(self._lease.db, self._partials.name_of(ROWS))
        last = await filled.find_one({}, {"_id": 0, "_seq": 1}, sort=[("$natural", -1)])
        fill.rows = int(last["_seq"]) if last else 0
        if fill.rows != await self._partials.count(ROWS) or fill.rows > (most or fill.rows):
            await self._leave_rows("there are more or fewer rows than there should be")
        return None

    async def _index(self) -> None:
        async def index() -> None:
            for table in _entry_tables(self._node):
                await create_indexes(self._lease.db, self._partials.name_of(table.name), table)
            if ROWS in self._fill.uuids:
                try:
                    await replacing.copy_indexes(self._target, self._partials.name_of(ROWS))
                except OperationFailure as error:
                    await self._leave_rows(reason_in(error))

        await self._reporting(index(), self._fill.total / _INDEXED_A_SECOND)
        if any(edge.inlet.summary for edge in self._node.edges):
            self._state.phase = Phase.GROUPING
        else:
            await self._seal()

    async def _group(self) -> None:
        for edge in self._node.edges:
            await self._summarise(edge)
        await self._seal()

    async def _seal(self) -> None:
        """The last writes to the collections. From here on no command of this claim can make one anew."""
        partials = self._partials
        tables = [table for table in self._fill.uuids if table != ROWS]
        sizes = {}
        for table in tables:
            await add_sentinel(self._lease.db, partials.name_of(table))
            sizes[table] = await partials.size(table) - SENTINEL_BYTES
        if await partials.missing():
            await self._give_up("a collection was dropped while it was being filled")
        else:
            self._state.sizes.update(sizes)
            self._state.phase = Phase.ADOPTING

    async def _summarise(self, edge: Edge) -> None:
        """Fill the table of an edge's groups from its entries, or else from the source at the view's cut."""
        if edge.inlet.summary is None:
            return None
        context, fill, stored = self._reader, self._fill, edge.inlet.table
        filler = SummaryFiller(context, self._partials, edge.inlet.summary, self._request.turn.transactions)
        if stored is not None:
            size = await self._partials.count(stored.name)
            return await self._reporting(
                filler.fill(Query(stored.alias), size, None, None), size / _GROUPED_A_SECOND
            )
        [entries] = (query.then(edge.stages) for query in self._node.head.queries(EVERY_KEY, context.pending))
        expected = await forecast(context, entries, fill.total)
        try:
            if expected.seconds > self._limits.stay:
                raise ExecutionTimeout("the source cannot be grouped while one snapshot lasts")
            seconds = min(self._timeout or math.inf, 2 * self._limits.stay)
            await self._reporting(
                filler.fill(entries, fill.total, context.time_of(self._plan.source), seconds),
                2 * expected.seconds,
            )
        except OperationFailure as error:
            if took_too_long(error) and expected.has_many_groups:
                self._limits.may_build = True
                raise Replan(stores_old_values=True) from None
            raise
        self._context.costs.documents[fill.node] += fill.total
        return None

    async def _adopt(self) -> RowWrites | None:
        """Rename the collections to the view's tables and target. Gives what tells readers of the rows."""
        state, fill, partials = self._state, self._fill, self._partials
        try:
            for table in (table for table in self._plan.tables if table.name in fill.uuids):
                await replacing.rename(
                    self._lease.db, partials.name_of(table.name), self._context.collection_for(table.alias)
                )
        except OperationFailure as error:  # steps cannot go on from some of the tables, so they begin anew
            reason = reason_in(error)
            await self._lease.confirm()  # or else a successor has taken the collections
            log.info("building_in_ranges", view=self._lease.view, error=reason)
            self._limits.may_build = False
            raise Rebuild("replanned") from error
        dirty, has_rows = (
            Dirty(ranges=fill.refused, total=fill.total),
            ROWS in fill.uuids and await self._adopt_rows(),
        )
        if has_rows and not self._plan.partitioning:  # the one row that the server leaves out
            dirty.keys[raw.key_of(raw.tagged("null" if self._plan.rows_by == "key" else None))] = None
        if not has_rows and self._node is self._plan.nodes[-1]:
            state.uncompared = Dirty(ranges=[EVERY_KEY])
        state.unbuilt.remove(fill.node)
        state.dirty[fill.node], state.fill, state.phase = dirty, None, Phase.CATCHING_UP
        return RowWrites(Changes(), state) if has_rows else None

    async def _adopt_rows(self) -> bool:
        fill, request, filled = self._fill, self._request, self._partials.name_of(ROWS)
        reason = "the target is in use"
        try:
            if await replacing.has_indexes(self._target, filled) and await replacing.can_replace(
                self._target
            ):
                return await replacing.replace(
                    self._target, filled, fill.uuids[ROWS], fill.rows, request.turn.commit
                )
        except OperationFailure as error:
            reason = reason_in(error)
        await self._leave_rows(reason)
        return False

    async def _leave_rows(self, reason: str) -> None:
        """Leave the rows to a pass, which can store any row and tells which of them is at fault."""
        log.info("building_in_ranges", view=self._lease.view, error=reason)
        await self._partials.drop(ROWS)

    async def _give_up(self, reason: str | None) -> None:
        """Leave the whole node to steps."""
        state, fill = self._state, self._fill
        if reason:
            log.info("building_in_ranges", view=self._lease.view, error=reason)
        for table in list(fill.uuids):
            await self._partials.drop(table)
        state.unbuilt.remove(fill.node)
        state.fill, state.phase = None, Phase.CATCHING_UP

    async def _reporting(self, work: Awaitable[None], seconds: float) -> None:
        """Wait for one long command. The server tells no progress, so that goes by the time expected."""

        async def report() -> None:
            for second in count(1):
                await asyncio.sleep(1)
                self._request.report(progress_of(self._state, second / (second + seconds / 2)))

        with self._context.costs.waiting():
            await first_of(work, report())


def _entry_tables(node: Node) -> list[Table]:
    return [edge.inlet.table for edge in node.edges if edge.inlet.table is not None]
