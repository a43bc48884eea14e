"""A step: from what has changed to the writes that follow from it. It reads, and never commits.

1. `note` asks each operator which keys the changes make dirty.
2. `write_sets` takes the nodes in order. It evaluates some dirty keys of each, and passes the difference in
   their output to the nodes that read it, where that makes keys dirty in turn.
3. The difference in the last node's output is the changes to the rows.

A node that is still dirty afterwards ends the step, so that no later node sees half of a change. What is left
is in the state, for the next step.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from bson import Timestamp

from materializer.engine.context import StepContext
from materializer.engine.dirty import Dirty
from materializer.engine.edges import EdgePropagator
from materializer.engine.failures.skips import Sifted, Skips
from materializer.engine.failures.stopping import rows_of
from materializer.engine.inputs import InputRows
from materializer.engine.limits import StepLimits
from materializer.engine.row_step import RowStep
from materializer.engine.selecting import Attempt, next_range, some_keys
from materializer.engine.signals import Refused
from materializer.engine.state import ViewState
from materializer.engine.write_set import WriteSet, WriteSets
from materializer.operators.base.key_spaces import KeySpace
from materializer.operators.base.keys import EVERY_KEY, ONLY_KEY, KeyRange, Keys
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Dirtied, Everything, Operator
from materializer.plan.order import without_sorts
from materializer.targets.pairs import Policy
from materializer.targets.target import Target
from storage.values.raw import Wrapped


class Step:
    """One view's computation at one cut. It changes the state that it is given as its work goes on."""

    def __init__(
        self,
        context: StepContext,
        state: ViewState,
        target: Target,
        limits: StepLimits,
        policies: Sequence[Policy],
    ) -> None:
        self.context = context
        self.attempt: Attempt | None = None
        """The keys that it is evaluating, to which an error can be traced."""
        self.diagnosing = context.but(is_diagnosing=True)
        self.skips = Skips(self.diagnosing, target, state.skipped, state.stopped)
        self.rows = RowStep(context, state, target, limits, policies, self.skips)
        self._state, self._target, self._limits, self._nodes = state, target, limits, context.plan.nodes
        self._took_part_of_a_pass = False

    async def note(
        self, changed: Mapping[str, Collection[Wrapped] | None], before: Timestamp
    ) -> dict[Operator, Everything]:
        """Mark what changes make dirty. Gives the operators that had to mark all keys.

        `changed` has the ids by collection, or None where there were too many to name.
        """
        fully_dirty = {}
        for operator, index in self.context.plan.places.items():
            self.context.costs.node = index
            questions = [
                partial(self._changed, operator, name, changed[name])
                for name in operator.watches & changed.keys()
            ]
            for ask in (*questions, partial(operator.time_passed, self.context, before)):
                if self._state.dirty[index].is_all:
                    break
                if everything := self._mark(operator, await ask()):
                    fully_dirty[operator] = everything
        for node, key in await self.skips.untraced() if changed else ():
            self._mark(node.head, [key])
        return fully_dirty

    async def hold(self, prefixes: Set[str]) -> None:
        """Keep the rows of these partitions as they are, and compare again those that were held before."""
        state = self._state
        if not (prefixes or state.held):
            return
        released = set(state.held) - prefixes
        counts = Counter(state.stopped) + Counter(prefixes) - Counter(state.held)
        state.held = sorted(prefixes)
        state.stopped.clear()
        state.stopped.update(counts)
        if released:
            self._mark(self._nodes[-1].head, await rows_of(self.context, self._target, released))

    async def write_sets(self) -> WriteSets:
        """The step's writes. There are several write sets only if one would be too large, or if a node has to
        read tables that the step has written."""
        state = self._state
        for index, (node, dirty) in enumerate(zip(self._nodes, state.dirty, strict=True)):
            self.context.costs.node = index
            if index in state.unbuilt or not state.may_run(index):
                break
            # After a build on the server, the last node's tables catch up before any row is compared.
            gives_rows = node is self._nodes[-1] and not (state.uncompared.is_all and dirty)
            async with aclosing(
                self._publish(node) if gives_rows else self._advance(node, dirty)
            ) as write_sets:
                async for write_set in write_sets:
                    yield write_set
                    if write_set.ends_step:
                        return
            if dirty:
                break
        self.skips.check(is_whole=False)
        yield WriteSet(state, self.context.pending)

    def ended(self, last: WriteSet) -> None:
        """Learn from the step's writes how large the next range can be."""
        if self._took_part_of_a_pass:
            writes = self.context.pending.total + (last.rows.changes.count if last.rows else 0)
            self._limits.ended_range(writes / self._limits.rows)

    async def _changed(self, operator: Operator, collection: str, ids: Collection[Wrapped] | None) -> Dirtied:
        if ids is None:
            return Everything("too_many_changes")
        return await operator.changed(self.context, collection, ids)

    async def _advance(self, node: Node, dirty: Dirty) -> WriteSets:
        """Evaluate some dirty keys of a node, for the operators that read it."""
        context, limits = self.context, self._limits
        if not dirty:
            return
        if dirty.keys:
            attempt = await some_keys(context, limits, node, dirty, min(limits.rows, limits.largest))
        else:
            if context.pending.count:  # a range is found in the tables as they are committed
                yield self._partial_write_set()
            stores = any(edge.inlet.table for edge in node.edges)
            attempt = await next_range(context, limits, node, dirty, limits.size, stores=stores)
        if selection := await node.head.still_readable(context, attempt.selection, self._state.right_at):
            readable = attempt._replace(selection=selection)
            async with aclosing(
                self._evaluate(readable, partial(self._pass_on, readable, dirty))
            ) as write_sets:
                async for write_set in write_sets:
                    yield write_set
        dirty.retire(attempt.selection, attempt.size)

    async def _publish(self, node: Node) -> WriteSets:
        """Evaluate some keys of the last node, and end the step with the changes to their rows."""
        if self.rows.takes_a_range and self.context.pending.count:
            yield self._partial_write_set()
        if attempt := await self.rows.select():
            if self.rows.begins_a_pass:
                is_whole = attempt.selection == EVERY_KEY
                yield replace(
                    self._partial_write_set(),
                    prepares_target="for one step" if is_whole else "for several steps",
                )
                await self.rows.begin_pass()
            async with aclosing(self._evaluate(attempt, partial(self._compare, attempt))) as write_sets:
                async for write_set in write_sets:
                    yield write_set
        yield self.rows.write_set()

    async def _compare(self, attempt: Attempt, sifted: Sifted) -> WriteSets:
        if self.rows.stores_entries:
            async with aclosing(self._pass_on(attempt, self._state.dirty[-1], sifted)) as write_sets:
                async for write_set in write_sets:
                    yield write_set
        await self.rows.compare(sifted.pieces)

    async def _evaluate(self, attempt: Attempt, work: Callable[[Sifted], WriteSets]) -> WriteSets:
        """Do the work for all of the keys or, in a view that skips what fails, for those that do not."""
        node, selection, size = attempt
        self._took_part_of_a_pass |= isinstance(selection, KeyRange) and selection != EVERY_KEY
        stages = [without_sorts(node.stages), *(edge.stages for edge in node.edges)]
        if self.context.needs_a_commit(node.head, selection, stages):
            yield self._partial_write_set()
        self.attempt = attempt
        if released := await self.skips.forget(node, selection):
            self._mark(self._nodes[-1].head, await rows_of(self.context, self._target, released))
            self.rows.release(released, attempt)
        try:
            async with aclosing(work(Sifted([selection]))) as write_sets:
                async for write_set in write_sets:
                    yield write_set
        except Refused:
            # The keys at fault are found by halves, and a range of keys that nothing lists has none.
            is_unlisted = isinstance(selection, KeyRange) and type(node.head.keys) is KeySpace
            if self.context.plan.failures is None or node.head.key_expression is None or is_unlisted:
                raise
            yield self._partial_write_set()  # so that what was passed on is the last output now
            async with aclosing(work(await self.skips.sift(node, selection, size))) as write_sets:
                async for write_set in write_sets:
                    yield write_set
        self.attempt = None

    async def _pass_on(self, attempt: Attempt, dirty: Dirty, sifted: Sifted) -> WriteSets:
        context, (node, selection, size) = self.context, attempt
        for place, edge in enumerate(node.edges):
            propagator = EdgePropagator(
                context, self._limits, node.head, edge, partial(self._mark, edge.reader)
            )
            if edge.inlet.table is not None:
                entries = context.output(node.head, sifted.of_edge(place), edge.stages)
                async with aclosing(propagator.through_table(selection, entries)) as pauses:
                    async for _ in pauses:
                        yield self._partial_write_set()
            elif isinstance(selection, Keys):
                built = KeyRange(None, dirty.ranges[0].after) if dirty.ranges else EVERY_KEY
                before = self._state.before or context.as_of
                then = context.but(as_of=before, inputs=InputRows(self._state.inputs.before))
                await propagator.diff_snapshots(selection, then, built)
            else:
                await propagator.add_range(selection, size)

    def _partial_write_set(self) -> WriteSet:
        """The pending writes, with a state in which the keys at hand are still dirty."""
        return WriteSet(self._state, self.context.pending, ends_step=False)

    def _mark(self, operator: Operator, dirtied: Dirtied) -> Everything | None:
        if not dirtied:
            return None
        index = self.context.plan.places[operator]
        if self._nodes[index].head.key_expression is None and isinstance(dirtied, Everything):
            dirtied = [ONLY_KEY]
        return self._state.mark(index, dirtied, self.context.max_keys)
