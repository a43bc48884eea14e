"""A step's reads: of the sources at its cut, and of the tables with its own writes. None of them commits."""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from bson import DatetimeMS, Timestamp

from materializer.batching import in_chunks
from materializer.catalog.collections import facts_of
from materializer.databases import is_on_primary, sibling
from materializer.engine.commands import commands_for
from materializer.engine.costs import Costs
from materializer.engine.inputs import InputRows
from materializer.engine.pending import PendingWrites
from materializer.engine.shared_reads import Answer, Place, Share
from materializer.engine.signals import Refused
from materializer.engine.tables import Tables, is_table
from materializer.feed.snapshots import MANY, Batches, Snapshot, collect, find_raw
from materializer.operators.base.keys import Keys, Selection
from materializer.operators.base.operator import Head
from materializer.operators.base.queries import HORIZON, IS_HELD, Query, literal_documents
from materializer.operators.base.tables import SIMPLE, Collation, Table, id_of
from materializer.pipeline.analysis.identity import Row
from materializer.pipeline.clock import bind_clock
from materializer.pipeline.stages import Pipeline, collections_in, renamed
from materializer.plan import Plan
from materializer.plan.rewrites import guards_first
from materializer.targets.freezing import Horizon
from materializer.targets.naming import Naming
from materializer.tasks import in_turn, together
from storage.server.driver import Database, Document, list_collections
from storage.server.faults import is_refusal
from storage.values import raw
from storage.values.raw import Encoded, Key, Wrapped

A = TypeVar("A")
B = TypeVar("B")

_PRESENT = Place(None, None)


@dataclass
class StepContext:
    """The `Context` that operators get, with what the engine's own parts need besides."""

    plan: Plan
    as_of: Timestamp
    tables: Tables
    pending: PendingWrites
    naming: Naming
    horizon: Horizon | None
    max_keys: int
    costs: Costs
    as_written: bool
    """Whether stages run exactly as they are, without their guards being put first."""
    inputs: InputRows
    share: Share | None
    """Runs a small read along with those of other views, if any step at the same moment."""
    reader: Callable[[], Database]
    """Gives the daemon's database, with the read preference for the work at hand."""
    is_diagnosing: bool = False
    """Whether it only looks for the cause of an error, for which nearly the right snapshot will do."""

    def but(self, **changes: Any) -> "StepContext":
        """A copy with some other fields. A step makes several, and `dataclasses.replace` is slow."""
        return StepContext(**vars(self) | changes)

    def time_of(self, collection: str) -> Timestamp:
        """The snapshot in which a collection is right for the cut."""
        return max(self.as_of, self.inputs.times.get(collection, self.as_of))

    @property
    def variables(self) -> Mapping[str, Any]:
        if self.horizon is None:
            return {}
        date = DatetimeMS(int(max(self.horizon.needed_from, -(2**63))))
        return {HORIZON: date, IS_HELD: bool(self.horizon.behind)}

    def output(self, head: Head, pieces: Sequence[Selection], stages: Pipeline) -> Batches:
        """What the stages make of the documents that the head has under the keys."""
        reads = (
            self.batches(query.then(stages), many=not _is_few(head, chunk))
            for piece in pieces
            for chunk in chunks_of(piece)
            for query in head.queries(chunk, self.pending)
        )
        return self._one_after_another(next(reads, None), reads)

    def side_by_side(
        self, head: Head, selection: Selection, first: Awaitable[A], second: Coroutine[Any, Any, B]
    ) -> Awaitable[tuple[A, B]]:
        """Await two that each take up a read under these keys, which has been asked for."""
        are_shared = self.share and _is_few(head, selection) and not (self.plan.collation or self.horizon)
        return (in_turn if are_shared else together)(first, second)

    def batches(self, query: Query, *, many: bool = False) -> Batches:
        if not query.reads:
            return _given(query.documents)
        if self.pending.count and self._misses_writes(query):
            raise RuntimeError("A query would read a table without the step's own writes to it.")
        query = self.inputs.laid_over(query, is_collated=self.plan.collation is not None)
        first, *others = commands_for(query, self._place_of, splits=self.needs_two_collations(query))
        if query.collection is None and not query.stages:
            found = self._through(_given(query.documents), first)
        else:
            found = self._run(query.collection, first, query.collation, many=many)
        for stages in others:
            found = self._through(found, stages)
        return found

    async def read(self, query: Query) -> list[Encoded]:
        return await collect(self.batches(query))

    async def get(self, table: Table, ids: Collection[Key]) -> dict[Key, Encoded]:
        found = self.pending.written(table, ids)
        name = self.collection_for(table.alias)
        collation = None if table.id_collation == SIMPLE else dict(table.id_collation)
        for chunk in in_chunks([id_ for id_ in ids if id_ not in found], len):
            stored = await collect(self.find(name, Keys(chunk).on(table.id_field), len(chunk), collation))
            found.update((id_of(table.content(each)), each) for each in stored)
        found |= self.pending.written(table, found) if collation else {}
        return {id_: document for id_, document in found.items() if document}

    def find(
        self, collection: str, query: Document, expected: int, collation: Document | None = None
    ) -> Batches:
        """The present documents of a table or of the target that match, of which about `expected` do."""
        alone = partial(find_raw, self.tables.db, collection, query, expected, collation)
        if self.share is None or collation or expected > MANY:
            return self.costs.timed(alone())
        return self._shared_or_alone(self.share(collection, [{"$match": query}], _PRESENT), alone)

    async def count(self, collection: str, scope: Mapping[str, Any], at_most: int) -> int:
        documents = self.db_of([collection])[self.collection_for(collection)]
        whole = int(await documents.estimated_document_count())
        if not scope or whole <= at_most:
            return whole
        counted = int(await documents.count_documents(scope, limit=at_most + 1))
        return whole if counted > at_most else counted

    async def life_of(self, time_series: str) -> float | None:
        found = await list_collections(self.db_of([time_series]), [time_series])
        return facts_of(found.get(time_series)).expires_after

    def db_of(self, names: Sequence[str]) -> Database:
        """The database for a command that reads these collections and tables."""
        return sibling(self.reader(), self._database_of(names))

    async def classes(
        self, values: Collection[Wrapped], collation: Collation | None = None
    ) -> dict[Wrapped, Key]:
        keys = dict(zip(values, map(raw.canonical, values), strict=True))
        collation = collation or self.plan.collation or SIMPLE
        if collation == SIMPLE:
            return keys
        texts = [key for key in dict.fromkeys(keys.values()) if raw.has_text(raw.unwrap(key))]
        first = await self._first_equal(texts, collation)
        return {value: first.get(key, key) for value, key in keys.items()}

    def occurrence(self, document: Encoded, number: int) -> tuple[Key, Row]:
        row = self.naming.occurrence(document, number)
        return self.naming.table_key(row.key), row

    def needs_a_commit(self, head: Head, selection: Selection, later: Sequence[Pipeline]) -> bool:
        """Whether the pending writes have to commit before these keys go through the `later` stages."""
        if not self.pending.count:
            return False
        queries = [each for each in head.queries(selection, self.pending) if each.reads]
        overlaid = (name for query in queries if query.overlaid for name in _named_by(query))
        if any(map(self._misses_writes, queries)) or not all(map(self.pending.can_overlay, overlaid)):
            return True
        return any(self.pending.has_changed(name) for stages in later for name in collections_in(stages))

    def needs_two_collations(self, query: Query) -> bool:
        """Whether the query's own stages and later ones cannot run in one command."""
        return query.collation is not None and query.collation != (self.plan.collation or SIMPLE)

    def prepared(self, stages: Pipeline) -> Pipeline:
        """The stages as the server gets them: with the clock at the cut, and the tables' present names."""
        stages = stages if self.as_written else guards_first(stages)
        stages = bind_clock(stages, self.as_of) if self.plan.periodic or self.plan.uses_clock else stages
        return renamed(stages, self.collection_for)

    def collection_for(self, name: str) -> str:
        """The collection to read for a name in a plan."""
        if not is_table(name):
            return name
        self.pending.rely_on(name)
        return self.tables.name_of(name)

    async def _one_after_another(self, read: Batches | None, others: Iterator[Batches]) -> Batches:
        try:
            while read is not None:
                async with aclosing(read):
                    async for batch in read:
                        self.costs.documents[self.costs.node] += len(batch)
                        yield batch
                read = next(others, None)
        except Exception as error:
            if is_refusal(error):
                raise Refused(error) from error
            raise

    def _misses_writes(self, query: Query) -> bool:
        read_as_committed = collections_in(query.later) | (set() if query.overlaid else _named_by(query))
        return any(map(self.pending.has_changed, read_as_committed))

    def _run(
        self, collection: str | None, stages: Pipeline, collation: Collation | None, *, many: bool
    ) -> Batches:
        time = self._snapshot_for(collection, stages)
        names = [collection] if collection else []
        names += sorted(collections_in(stages)) if self.plan.databases else ()
        db, collation = self.db_of(names), self.plan.collation and (collation or self.plan.collation)
        name, prepared = collection and self.collection_for(collection), self.prepared(stages)

        def alone() -> Batches:
            snapshot = Snapshot(db, time, {"let": self.variables} if self.horizon else {})
            return snapshot.batches(name, prepared, collation, many=many)

        if self.share is None or many or collation or self.horizon or not is_on_primary(db):
            return self.costs.timed(alone())
        return self._shared_or_alone(self.share(name, prepared, Place(self._database_of(names), time)), alone)

    async def _shared_or_alone(self, answer: Answer, alone: Callable[[], Batches]) -> Batches:
        with self.costs.waiting():
            found = await answer
        if found is None:
            async with aclosing(self.costs.timed(alone())) as batches:
                async for batch in batches:
                    yield batch
        elif found:
            yield found

    def _place_of(self, collection: str) -> Place:
        return Place(self.plan.databases.get(collection), self.time_of(collection))

    def _database_of(self, names: Sequence[str]) -> str | None:
        if not (names and self.plan.databases):
            return None
        if self.plan.spans_databases(names):
            if not self.is_diagnosing:
                raise RuntimeError("A command would read two databases.")
            self.inputs.was_approximate = True
        return self.plan.databases.get(names[0])

    def _snapshot_for(self, collection: str | None, stages: Pipeline) -> Timestamp | None:
        """The time at which one command reads. None is the present, for tables."""
        if collection is not None and not self.inputs.differ_from_the_cut:
            return None if is_table(collection) else self.as_of
        joined = collections_in(stages)
        names = [name for name in joined | {collection} if name and not is_table(name)]
        times = set(map(self.time_of, names))
        if len(times) > 1 or joined & self.inputs.overlays.keys():
            if not self.is_diagnosing:
                raise RuntimeError("A command would read collections that are right at different times.")
            self.inputs.was_approximate = True
        return max(times, default=None)

    async def _through(self, documents: Batches, stages: Pipeline) -> Batches:
        async with aclosing(documents):
            async for given in documents:
                for chunk in in_chunks(given, len):
                    own = [literal_documents(chunk), *stages]
                    async with aclosing(
                        self._run(None, own, None, many=False) if stages else _given(chunk)
                    ) as found:
                        async for batch in found:
                            yield batch

    async def _first_equal(self, keys: Sequence[Key], collation: Collation) -> dict[Key, Key]:
        """Ask the server which keys a collation holds equal. Many keys take a command for each two chunks."""
        first: dict[Key, Key] = {}
        chunks = list(in_chunks(keys, len)) if len(keys) > 1 else []
        grouping: Pipeline = [
            {"$group": {"_id": "$$ROOT", "all": {"$push": "$$ROOT"}}},
            {"$match": {"all.1": {"$exists": True}}},
        ]
        for number, later in enumerate(chunks):
            for earlier in chunks[:number] or [[]]:
                both = [key for key in (*earlier, *later) if first.get(key, key) == key]
                for group in await self.read(
                    Query(None, [literal_documents(both), *grouping], collation=collation)
                ):
                    same = [raw.canonical(raw.inner(each)) for each in raw.items(raw.fields(group)[b"all"])]
                    first |= dict.fromkeys(same, same[0])
        return {key: first[representative] for key, representative in first.items()}


def chunks_of(selection: Selection) -> Iterable[Selection]:
    """Selections that each fit in a command."""
    if isinstance(selection, Keys) and len(selection.keys) != 1:
        return map(Keys, in_chunks(selection.keys, len))
    return [selection]


def _is_few(head: Head, selection: Selection) -> bool:
    """Whether the keys are likely to have few documents."""
    is_few = head.key_expression is None or (isinstance(selection, Keys) and len(selection.keys) <= MANY)
    return is_few and not head.untraced


def _named_by(query: Query) -> set[str]:
    return {*collections_in(query.stages), *filter(None, [query.collection])}


async def _given(documents: Sequence[Encoded]) -> Batches:
    for chunk in in_chunks(list(documents), len):
        yield chunk
