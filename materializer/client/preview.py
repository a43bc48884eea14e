"""Comparing a view's stored rows with what a definition gives now, without waiting for a daemon."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bson import Timestamp
from pymongo.errors import OperationFailure

from materializer.client.compared_rows import Partitions
from materializer.client.failures import skipped_at
from materializer.client.verify import Comparison, Selection, compare
from materializer.errors import ViewError
from materializer.plan import Plan
from materializer.records import LEASES
from materializer.views.definition import Definition
from storage.server.driver import Database, Document, bookkeeping, resolved
from storage.server.faults import Fault, fault_of
from storage.values.raw import Encoded


async def compare_now(
    db: Database,
    view: Definition,
    plan: Plan,
    record: Document,
    now: Timestamp,
    partition: Any = None,
    selection: Selection | None = None,
    on_row: Callable[[Encoded], None] = lambda _: None,
    on_frozen: Callable[[Encoded], None] = lambda _: None,
) -> Comparison:
    comparing = partial(
        compare, db, view, plan, record, now, now, selection=selection, on_row=on_row, on_frozen=on_frozen
    )
    try:
        return await comparing(chosen=Partitions(partition))
    except OperationFailure as error:
        if plan.failures is None or fault_of(error) is not Fault.OF_THE_VIEW:
            raise
        # The view goes on without what fails, and the declared one has found out what that is.
        lease = await resolved(bookkeeping(db, LEASES).find_one({"_id": view.name})) or {}
        if not (skipped := await skipped_at(db, lease, None)):
            raise
    stopped = lease["checkpoint"].get("stopped", ())
    if selection and stopped and partition is None:
        raise ViewError(
            f"Partitions of {view.name!r} are stopped, so their rows cannot be computed.",
            "Correct what `materializer failures` lists, or name another partition with --partition.",
            code="partitions_stopped",
        )
    return await comparing(skipped, Partitions(partition, stopped))
