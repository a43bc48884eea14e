"""Filling a table of groups from an inlet's entries."""

import time
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

import structlog
from bson import Timestamp
from pymongo.errors import OperationFailure

from materializer.batching import in_chunks
from materializer.engine.build.partials import Partials
from materializer.engine.build.pipelines import append
from materializer.engine.context import StepContext
from materializer.engine.tables import create_indexes
from materializer.engine.transactions import Transactions
from materializer.logs import told
from materializer.operators.base.operator import Summary
from materializer.operators.base.queries import Query
from materializer.pipeline.stages import Stage
from materializer.tasks import ahead
from storage.server.driver import bookkeeping
from storage.server.faults import is_refusal
from storage.values import raw

log = structlog.get_logger()

_SAMPLE = 20_000
_BY_GROUP: Stage = {
    "$setWindowFields": {
        "partitionBy": "$group",
        "sortBy": {"order": 1},
        "output": {"number": {"$documentNumber": {}}},
    }
}


class Forecast(NamedTuple):
    seconds: float
    """Roughly how long the server takes to group all entries."""
    has_many_groups: bool


async def forecast(context: StepContext, entries: Query, size: int) -> Forecast:
    """Judge by the first documents of a source of this size."""
    counting: list[Stage] = [{"$group": {"_id": "$group"}}, {"$count": "groups"}]
    began = time.monotonic()
    found = await context.read(entries._replace(stages=[*entries.stages, {"$limit": _SAMPLE}]).then(counting))
    seconds, sample = time.monotonic() - began, min(size, _SAMPLE)
    return Forecast(seconds * size / sample, bool(found) and raw.loosely(found[0])["groups"] > sample / 10)


@dataclass(frozen=True)
class SummaryFiller:
    """Fills the partial collection of one table of groups."""

    context: StepContext
    partials: Partials
    summary: Summary
    transactions: Transactions

    async def fill(self, entries: Query, size: int, time: Timestamp | None, seconds: float | None) -> None:
        """The server alone tries first. If it meets what it cannot add up exactly, Python adds that."""
        table, name = self.summary.table, self.partials.name_of(self.summary.table.name)
        try:
            await self.partials.create(table.name)
            await append(
                self.context, entries.then(self.summary.stages), name, self.transactions, time, seconds
            )
            await create_indexes(self.context.tables.db, name, table)
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            log.debug("adding_up_in_python", view=self.partials.lease.view, error=told(error))
            await self.partials.create(table.name)
            await self._through_python(entries, size, name)
            await create_indexes(self.context.tables.db, name, table)

    async def _through_python(self, entries: Query, size: int, name: str) -> None:
        stages = [*entries.stages, *entries.later, *self.summary.parts(size), _BY_GROUP]
        collection = bookkeeping(self.context.tables.db, name)
        parts = self.context.batches(Query(entries.collection, stages), many=True)
        async with (
            aclosing(parts),
            aclosing(self.summary.merge(parts)) as merged,
            aclosing(ahead(merged)) as batches,
        ):
            async for batch in batches:
                for chunk in in_chunks(batch, len):
                    await collection.insert_many(map(raw.sendable, chunk))
