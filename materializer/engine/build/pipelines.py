"""The pipelines with which the server fills tables, and running them."""

from collections.abc import Mapping
from typing import Any

from bson import Timestamp
from pymongo.errors import ExecutionTimeout, OperationFailure

from materializer.engine.context import StepContext
from materializer.engine.transactions import Transactions
from materializer.feed.snapshots import read_concern
from materializer.logs import told
from materializer.operators.base.node import Edge
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import SIMPLE
from materializer.pipeline.stages import Pipeline, Stage, collections_in
from materializer.plan import Plan
from materializer.targets.filling.stages import naming
from storage.server.driver import Document
from storage.server.faults import Fault, fault_of, is_transient


def entry_stages(plan: Plan, edge: Edge) -> Pipeline:
    """From what a node's head gives to the entries of an edge's table, exactly as a step stores them."""
    table = edge.inlet.table
    assert table is not None
    named = [naming(plan, table.id_field)] if edge.inlet.holds == "named rows" else []
    is_coarser = (plan.collation or SIMPLE) not in (SIMPLE, table.id_collation)
    return [
        *edge.stages,
        *named,
        *(_numbering(table.id_field, is_coarser) if edge.places == "counted" else ()),
    ]


def _numbering(id_field: str, is_coarser: bool) -> list[Stage]:
    """Give each entry its place under its key. Under a coarser collation, a hash tells keys apart."""
    key = [f"${id_field}", {"$toHashedIndexKey": f"${id_field}"}] if is_coarser else f"${id_field}"
    own = f"$entry.{id_field}"
    placed = {id_field: {"k": f"{own}.k", "place": {"$toInt": "$place"}}, "of": own}
    return [
        {"$group": {"_id": key, "entry": {"$push": "$$ROOT"}}},
        {"$unwind": {"path": "$entry", "includeArrayIndex": "place"}},
        {"$replaceWith": {"$cond": ["$place", {"$mergeObjects": ["$entry", placed]}, "$entry"]}},
    ]


async def append(
    context: StepContext,
    query: Query,
    into: str,
    transactions: Transactions,
    time: Timestamp | None,
    seconds: float | None,
) -> None:
    """Have the server add a query's output to a collection. It reads at `time`, or else the present.

    With these options `$merge` inserts in batches, nearly as fast as `$out`, which cannot append.
    """
    assert query.collection is not None
    stages, db = [*query.stages, *query.later], context.db_of(names_in(query))
    place = {"db": context.tables.db.name, "coll": into}
    merge = {"$merge": {"into": place, "whenMatched": "fail", "whenNotMatched": "insert"}}
    collation: Mapping[str, Any] | None = context.plan.collation and (
        query.collation or context.plan.collation
    )
    options: Document = {
        "collation": collation and dict(collation),
        "readConcern": await read_concern(db, time),
        "let": context.variables,
        "maxTimeMS": seconds and max(1, round(1000 * seconds)),
    }
    async with transactions.session() as session:  # so that a successor can end the command
        await db[context.collection_for(query.collection)].aggregate(
            [*context.prepared(stages), merge],
            session=session,
            allowDiskUse=True,
            **{name: value for name, value in options.items() if value},
        )


def names_in(query: Query) -> list[str]:
    """The collections and tables that a query reads, its own first."""
    return [*filter(None, [query.collection]), *sorted(collections_in([*query.stages, *query.later]))]


def took_too_long(error: OperationFailure) -> bool:
    return isinstance(error, ExecutionTimeout) or fault_of(error) is Fault.SNAPSHOT_GONE


def reason_in(error: OperationFailure) -> str:
    """Why work is left to steps, for the log. An outage is raised instead, to be tried again later."""
    if is_transient(error) and not took_too_long(error):
        raise error
    return told(error)
