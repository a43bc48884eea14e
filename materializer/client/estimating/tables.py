"""Running the pipelines that define a plan's tables on a random sample of its sources."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, takewhile

from bson import DatetimeMS, ObjectId, Timestamp
from pymongo.errors import OperationFailure

from materializer.client.estimating.sizes import Sample
from materializer.databases import sibling
from materializer.engine.pending import PendingWrites
from materializer.engine.tables import Tables, is_table
from materializer.operators.base.keys import EVERY_KEY
from materializer.operators.base.node import Edge, Node
from materializer.operators.base.queries import HORIZON, IS_HELD, Query, literal_documents
from materializer.operators.base.tables import Table
from materializer.pipeline.clock import bind_clock
from materializer.pipeline.stages import Pipeline, at_start
from materializer.plan import Plan
from storage.server.driver import RAW, Database, aggregate, resolved
from storage.server.faults import is_refusal
from storage.values import raw
from storage.values.raw import Encoded

_SAMPLED, _MOST_ENTRIES, _MOST_BYTES = 10_000, 30_000, 8_000_000
_NOTHING_FROZEN = {HORIZON: DatetimeMS(-(2**63)), IS_HELD: False}


class TableSampler:
    """A join with a table finds nothing here, since no table exists yet."""

    def __init__(self, db: Database, plan: Plan, time: Timestamp, rows: int) -> None:
        self._db, self._plan, self._time, self._rows = db, plan, time, rows
        self._samples: dict[str, Sample] = {}

    async def sample(self) -> dict[str, Sample]:
        """By the alias of each table. One whose pipeline fails on the sample is left out."""
        for node, edge in [(each, one) for each in self._plan.nodes for one in each.edges]:
            try:
                await self._sample_edge(node, edge)
            except OperationFailure as error:
                if not is_refusal(error):
                    raise
        return self._samples

    async def _sample_edge(self, node: Node, edge: Edge) -> None:
        queries = node.head.queries(EVERY_KEY, PendingWrites(Tables(self._db, self._plan, ""), {}))
        parts = [await self._output(node, query.then(edge.stages)) for query in queries]
        total = sum(each.total for each in parts) if edge.inlet.holds == "entries" else self._rows
        entries = _limited([each for part in parts for each in part.documents], total)
        if table := edge.inlet.table:
            self._samples[table.alias] = _as_stored(table, entries)
        if (summary := edge.inlet.summary) and entries.documents:
            groups = await self._run(None, [literal_documents(entries.documents), *summary.stages])
            self._samples[summary.table.alias] = _as_stored(
                summary.table, _limited(groups, _groups_in(entries))
            )

    async def _output(self, node: Node, query: Query) -> Sample:
        name, stages = query.collection or "", [*query.stages, *query.later]
        if not is_table(name):
            size = await resolved(self._db_of(name)[name].estimated_document_count())
            found = await self._run(name, at_start([{"$sample": {"size": _SAMPLED}}], stages))
            return Sample(found, len(found) * max(size / _SAMPLED, 1))
        given = self._samples.get(name, Sample([], 0))
        found = await self._run(None, [literal_documents(given.documents), *stages])
        if node.head.key_expression is None and len(found) < len(given.documents):
            return Sample(found, len(found))
        gives_groups = node.head.groups_by and not node.head.repeats_keys and given.documents
        if gives_groups and b"group" in raw.fields(given.documents[0]):
            return Sample(found, _groups_in(given) * len(found) / len(_group_sizes(given)))
        return Sample(found, len(found) * given.scale)

    async def _run(self, collection: str | None, stages: Pipeline) -> list[Encoded]:
        db = self._db_of(collection or "").with_options(codec_options=RAW)
        options = {"collation": self._plan.collation} if self._plan.collation else {}
        pipeline = [*bind_clock(stages, self._time), {"$limit": _MOST_ENTRIES}]
        found = await aggregate(
            db[collection] if collection else db, pipeline, let=_NOTHING_FROZEN, **options
        )
        return [Encoded(bytes(each.raw)) for each in found]  # type: ignore[attr-defined]

    def _db_of(self, collection: str) -> Database:
        return sibling(self._db, self._plan.databases.get(collection))


def _limited(documents: Sequence[Encoded], total: float) -> Sample:
    """As many as fit in a command."""
    fitting = takewhile(lambda size: size < _MOST_BYTES, accumulate(map(len, documents)))
    return Sample(documents[: len(list(fitting))], total)


def _as_stored(table: Table, sample: Sample) -> Sample:
    if table.id_field == "_id":
        return sample
    return sample._replace(
        documents=[raw.with_first(b"_id", raw.tagged(ObjectId()), each) for each in sample.documents]
    )


def _group_sizes(entries: Sample) -> Counter[bytes | None]:
    return Counter(raw.fields(each).get(b"group") for each in entries.documents)


def _groups_in(entries: Sample) -> float:
    """How many groups all entries have, by Chao's estimate from those that the sample has once and twice."""
    sizes = _group_sizes(entries)
    seen, unseen_share = Counter(sizes.values()), max(0.0, 1 - 1 / entries.scale) if entries.scale else 0
    unseen = seen[1] * (seen[1] - 1) / (2 * (seen[2] + 1)) * unseen_share
    return min(len(sizes) + unseen, max(entries.total, len(sizes)))
