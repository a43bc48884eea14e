"""Finding what the last node's output changes in the target."""

from collections.abc import Sequence, Set
from contextlib import aclosing
from functools import partial

from materializer.engine.context import StepContext
from materializer.engine.signals import Replan
from materializer.feed.snapshots import Batches
from materializer.operators.base.keys import EVERY_KEY, ONLY_KEY, KeyRange, Keys, Selection
from materializer.pipeline.analysis.identity import Row
from materializer.plan.order import without_sorts
from materializer.targets.diff import Diff
from materializer.targets.naming import group_key, identity_in, prefix_in, row_key_in
from materializer.targets.pairs import Policy
from materializer.targets.target import Target
from materializer.tasks import together
from storage.values import raw
from storage.values.keys import plain_key
from storage.values.raw import Encoded, Key, Wrapped
from storage.writing.change import removal


class RowComparison:
    """Compares the rows of one selection of keys with those that are stored. It writes nothing."""

    def __init__(
        self,
        context: StepContext,
        target: Target,
        selection: Selection,
        policies: Sequence[Policy],
        *,
        renumber: bool,
    ) -> None:
        self._context, self._target, self._selection, self._plan = context, target, selection, context.plan
        self._is_whole = selection == EVERY_KEY or self._plan.rows_by == "result"
        self._keys = set(selection.keys if isinstance(selection, Keys) else ())
        can_collide = self._plan.rows_by in ("identity", "group") and not self._is_whole
        colliding = partial(_colliding, context, target, self._keys) if can_collide else None
        self.diff = Diff(target, context.naming, colliding, policies, context.horizon, renumber=renumber)

    async def run(self, pieces: Sequence[Selection], *, is_empty: bool, among_old_rows: bool) -> None:
        """Keys of the selection that are in none of the `pieces` have no rows."""
        target = self._target
        if is_empty:
            await self._evaluate(pieces)
        elif self._is_whole:
            stored = self._context.costs.timed(target.scan(target.documents, many=target.row_count > 200))
            await together(self._evaluate(pieces), self._show(stored))
        elif isinstance(self._selection, Keys):
            stored = target.by_key(set(map(self._row_key, self._keys)), self._context.find)
            head = self._plan.nodes[-1].head
            await self._context.side_by_side(
                head, self._selection, self._evaluate(pieces), self._show(stored)
            )
        else:
            await self._evaluate(pieces, looks_up=True)
        await self.diff.compare()
        if among_old_rows and not is_empty:
            await self.diff.make_room(outside_only=self._is_whole)

    async def _evaluate(self, pieces: Sequence[Selection], *, looks_up: bool = False) -> None:
        plan, node = self._plan, self._plan.nodes[-1]
        row_of = _named_row if plan.rows_by == "key" else self._context.naming.row
        needs_ids = plan.identity.kind == "former" and plan.rows_by == "identity"
        async with aclosing(self._context.output(node.head, pieces, without_sorts(node.stages))) as batches:
            async for batch in batches:
                rows = list(map(row_of, batch))
                named = [row for row in rows if isinstance(row, Row)]
                if needs_ids and any(self._target.stored_id(r.key, r.identity) != r.identity for r in named):
                    raise Replan(by_row_key=True)
                self.diff.give(rows)
                if looks_up:
                    await self._show(self._target.by_key({row.key for row in named}, self._context.find))

    async def _show(self, stored: Batches) -> None:
        async with aclosing(stored) as batches:
            async for batch in batches:
                self.diff.show(batch)

    def _row_key(self, key: Key) -> str:
        if self._plan.rows_by == "group":
            return prefix_in(key) + self._context.naming.key(identity_in(key))
        return self._context.naming.key(key) if self._plan.rows_by == "identity" else row_key_in(key)


async def stored_page(
    context: StepContext, target: Target, after: Key | None, size: int
) -> tuple[list[Encoded], Keys]:
    """The next documents of the target by `_id`, and the keys of the last node that would give them."""
    stages = [*KeyRange(after).of_documents(), {"$sort": {"_id": 1}}, {"$limit": size}]
    async with aclosing(target.scan(target.documents, *stages)) as batches:
        page: list[Encoded] = await anext(batches, [])
    rows = (each for each in page if target.at(target.prefix_of(each))[0].is_row(raw.loosely(each)))
    return page, Keys([key for key in {key_of_row(context, target, each) for each in rows} if key])


def key_of_row(context: StepContext, target: Target, stored: Encoded) -> Key | None:
    """The key of the last node that would give a stored row, if any would."""
    if context.plan.rows_by == "result":
        return ONLY_KEY
    if context.plan.rows_by == "key":
        return context.naming.table_key(target.prefix_of(stored) + plain_key(removal(stored).key or ""))
    identity = _identity_of(context, target, stored)
    return _key_for(identity, context, target, stored) if identity else None


def _key_for(identity: Wrapped, context: StepContext, target: Target, stored: Encoded) -> Key:
    if context.plan.rows_by == "group":
        return group_key(target.prefix_of(stored), raw.unwrap(identity))
    return raw.canonical(identity)


def _colliding(context: StepContext, target: Target, keys: Set[Key], stored: Encoded) -> Wrapped | None:
    """The identity of a row that only shares the text of its key with one of these."""
    identity = _identity_of(context, target, stored)
    return None if identity is None or _key_for(identity, context, target, stored) in keys else identity


def _named_row(entry: Encoded) -> Row | Encoded:
    fields = raw.fields(entry)
    key = row_key_in(raw.inner_wrapped(fields[b"group"]))
    return Row(key, raw.inner_wrapped(fields[b"identity"]), raw.inner(fields[b"document"]))


def _identity_of(context: StepContext, target: Target, stored: Encoded) -> Wrapped | None:
    """None for a row that the present plan cannot have given."""
    is_flat = context.plan.identity.kind == "former" or target.form.has_its_own_id(stored)
    found = raw.id_of(stored if is_flat else target.form.load_raw(stored))
    if found is None:
        return None
    if raw.kind_of(found) in (raw.UNDEFINED, raw.REGEX, raw.ARRAY) and context.plan.nodes[-1].head.watches:
        return None
    identity = raw.wrap(found)
    return identity if context.naming.key(identity) == plain_key(removal(stored).key or "") else None
