"""Passing the difference in a node's output to an operator that reads it.

The last output of some keys has two sources, and no operator knows which it has: a table, or the snapshot at
the previous cut.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence, Sized
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from materializer.engine.context import StepContext, chunks_of
from materializer.engine.limits import StepLimits
from materializer.engine.pending import LARGEST_DOCUMENT, too_large
from materializer.engine.signals import Refused, StepTooLarge
from materializer.feed.snapshots import MANY, Batches, collect
from materializer.operators.base.keys import EVERY_KEY, KeyRange, Keys, Selection
from materializer.operators.base.named_rows import named_row
from materializer.operators.base.node import Edge
from materializer.operators.base.operator import Dirtied, Entry, Head, documents_in
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import SIMPLE, Table, id_of
from materializer.pipeline.analysis.identity import Row
from materializer.tasks import ahead
from storage.values import raw
from storage.values.raw import Encoded, Key

_AT_ONCE = 2000
_FAR_TOO_MANY = 4
"""Times a transaction's limit, for what cannot be committed in parts."""
_WORTH_COMBINING = 3
"""Documents for each group. With fewer, grouping them takes the server longer than it saves the daemon."""


class _Difference(NamedTuple):
    """An entry that differs from the stored one."""

    new: Encoded | None
    stored: Encoded | None


@dataclass
class EdgePropagator:
    """Brings the inlet of one edge up to date with some keys of its node, as pending writes."""

    context: StepContext
    limits: StepLimits
    head: Head
    edge: Edge
    mark: Callable[[Dirtied], object]
    """Makes keys dirty in the reader's node."""

    async def through_table(self, selection: Selection, entries: Batches) -> AsyncGenerator[None, None]:
        """Store these entries in place of all that the table has under the selection.

        It pauses whenever the pending writes fill a transaction. They may commit there with the keys still
        dirty, because doing this again changes nothing.
        """
        table, pending = self.edge.inlet.table, self.context.pending
        assert table is not None
        held: list[_Difference] = []
        size = 0
        async with aclosing(self._differences(table, selection, entries)) as batches:
            async for batch in batches:
                for difference in batch:
                    if (
                        pending.count + len(held) >= self.limits.rows
                        or pending.bytes + size >= self.limits.bytes
                    ):
                        await self._apply(table, held)
                        held, size = [], 0
                        yield
                    held.append(difference)
                    size += len(difference.new or difference.stored or b"")
        await self._apply(table, held)

    async def diff_snapshots(self, keys: Keys, then: StepContext, built: KeyRange) -> None:
        """Give an inlet with no table the difference between the keys' output `then` and at the cut.

        That must happen exactly once, so it commits with the new state. It can read ahead, because such an
        inlet is fed by a plain scan, which reads no table.
        """
        edge, is_many, scattered = self.edge, len(keys.keys) > MANY, self.limits.scattered
        within = () if built is EVERY_KEY else built.of_documents()

        async def read(chunk: Selection) -> tuple[list[Encoded], list[Encoded]]:
            combines = is_many and edge.reader not in scattered
            stages = [*within, *(edge.for_many if combines else edge.stages)]
            left, came = (
                then.output(self.head, [chunk], stages),
                self.context.output(self.head, [chunk], stages),
            )
            return await self.context.side_by_side(self.head, chunk, collect(left), collect(came))

        async def absorb(left: list[Encoded], came: list[Encoded]) -> None:
            if not set(left).isdisjoint(came):
                same = Counter(left) & Counter(came)
                left, came = (list((Counter(side) - same).elements()) for side in (left, came))
            sides = self._counted(left), self._counted(came)
            groups = await self._absorb(*sides)
            if is_many and (documents := max(sum(map(documents_in, side)) for side in sides)) > MANY:
                is_scattered = isinstance(groups, Sized) and len(groups) * _WORTH_COMBINING > documents
                (scattered.add if is_scattered else scattered.discard)(edge.reader)
            self._refuse_if_too_large(len(keys.keys))

        chunks = list(chunks_of(keys))
        if len(chunks) == 1:
            return await absorb(*await read(chunks[0]))
        async with aclosing(ahead(await read(chunk) for chunk in chunks)) as answers:
            async for answer in answers:
                await absorb(*answer)
        return None

    async def add_range(self, selection: KeyRange, size: int) -> None:
        """Give an inlet with no table the output of keys that had none before."""
        async with aclosing(self.context.output(self.head, [selection], self.edge.for_many)) as batches:
            async for batch in batches:
                await self._absorb([], self._counted(batch))
                self._refuse_if_too_large(size)

    async def _differences(
        self, table: Table, selection: Selection, entries: Batches
    ) -> AsyncGenerator[list[_Difference], None]:
        places = Counter[Key]()
        # A source's collation can find a document whose id the table tells apart from the one asked for.
        is_inexact = (
            isinstance(selection, Keys) and self.context.plan.collation and table.id_collation == SIMPLE
        )
        wanted = set(selection.keys) if isinstance(selection, Keys) and is_inexact else None
        async with aclosing(entries):
            known, batch = await self.context.side_by_side(
                self.head, selection, self._few_stored(table, selection), _next_of(entries)
            )
            while batch is not None:
                if (size := max(map(len, batch), default=0)) > LARGEST_DOCUMENT:
                    raise Refused(too_large(size))
                new = dict(
                    self._completed(table, each, places)
                    for each in batch
                    if not wanted or _key_of(each) in wanted
                )
                stored = await self.context.get(table, new) if known is None else known
                pairs = (_Difference(content, stored.pop(id_, None)) for id_, content in new.items())
                yield [pair for pair in pairs if not pair.stored or table.content(pair.stored) != pair.new]
                batch = await anext(entries, None)
        if known is not None:
            yield [_Difference(None, each) for each in known.values()]
            return
        async with aclosing(self._stored(table, selection)) as batches:
            async for batch in batches:
                yield [
                    _Difference(None, each)
                    for each in batch
                    if not self._was_given(table.content(each), places)
                ]

    def _completed(self, table: Table, entry: Encoded, places: Counter[Key]) -> tuple[Key, Encoded]:
        """Add what a build has the server add: an entry's place under its key, and a row's own key."""
        key, id_field, own_key = id_of(entry), table.id_field.encode(), raw.first_value(entry)
        place, places[key] = places[key], places[key] + 1
        if self.edge.inlet.holds == "named rows":
            fields = raw.fields(entry)
            row = self.context.naming.row(raw.inner(fields.pop(b"document")))
            assert isinstance(row, Row)
            entry = named_row(fields, self.context.naming.table_key(row.key), row)
        if not place:
            return key, entry
        id_ = raw.with_last(raw.inner(own_key), b"place", raw.tagged(place))
        entry = raw.with_first(id_field, raw.embedded(id_), raw.without_first(entry))
        return raw.canonical(id_), raw.with_last(entry, b"of", own_key)

    def _was_given(self, entry: Encoded, places: Counter[Key]) -> bool:
        """`places` has how many entries came with each id, before any places were added."""
        if self.edge.places != "counted":
            return id_of(entry) in places
        _, *place = raw.items(raw.first_value(entry))
        return sum(map(raw.integer, place)) < places[_key_of(entry)]

    async def _apply(self, table: Table, differences: Sequence[_Difference]) -> None:
        for new, stored in differences:
            self.context.pending.put(table, new, stored)
        left = [raw.fields(stored) for _, stored in differences if stored]
        await self._absorb(left, [raw.fields(new) for new, _ in differences if new])

    async def _absorb(self, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
        dirtied = await self.edge.inlet.absorb(self.context, left, came) if left or came else ()
        self.mark(dirtied)
        return dirtied

    async def _few_stored(self, table: Table, selection: Selection) -> dict[Key, Encoded] | None:
        """The last output by id, unless it is too large to hold."""
        found: dict[Key, Encoded] = {}
        size = 0
        async with aclosing(self._stored(table, selection)) as batches:
            async for batch in batches:
                found |= {id_of(table.content(entry)): entry for entry in batch}
                size += sum(map(len, batch))
                if len(found) > max(self.limits.rows, _AT_ONCE) or size > _FAR_TOO_MANY * self.limits.bytes:
                    return None
        return found

    async def _stored(self, table: Table, selection: Selection) -> Batches:
        """The last output as it is committed. The step has changed only entries that it gave."""
        for chunk in chunks_of(selection):
            under = chunk.of_numbered_entries if self.edge.places else chunk.on
            query = Query(
                table.alias, [{"$match": under(table.id_field)}], overlaid=True, collation=table.id_collation
            )
            async with aclosing(self.context.batches(query)) as batches:
                async for batch in batches:
                    yield batch

    def _counted(self, documents: Iterable[Encoded]) -> list[Entry]:
        """The entries of an inlet with no table. Each was counted as one document, but may stand for more."""
        entries, costs = list(map(raw.fields, documents)), self.context.costs
        costs.documents[costs.node] += sum(map(documents_in, entries)) - len(entries)
        return entries

    def _refuse_if_too_large(self, documents: int) -> None:
        if documents > 1 and self.context.pending.count > _FAR_TOO_MANY * max(self.limits.rows, _AT_ONCE):
            self.limits.largest = self.limits.size = max(1, documents // _FAR_TOO_MANY)
            raise StepTooLarge


async def _next_of(batches: Batches) -> list[Encoded] | None:
    return await anext(batches, None)


def _key_of(entry: Encoded) -> Key:
    return raw.key_of(raw.first_value(raw.inner(raw.first_value(entry))))
