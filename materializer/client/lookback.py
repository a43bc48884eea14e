"""Refusing, before anything changes, what would rebuild a view with `lookback` and lose its old rows."""

from materializer.client.present import present
from materializer.client.reports import read_reports
from materializer.client.view_storage import rows_filter
from materializer.engine.lookback import may_have_expired, refusal
from materializer.records import TARGETS
from materializer.views.definition import Definition
from storage.log import log_id
from storage.server.driver import Database, Document, bookkeeping, resolved

_REBUILDING = (
    "source",
    "source_database",
    "pipeline",
    "key_fields",
    "collation",
    "stamp",
    "lookback",
    "form",
    "partition_by",
)
"""The fields of a definition whose change needs a rebuild."""


async def refuse_lossy_rebuild(db: Database, definition: Document, command: str) -> None:
    """Before the command `refresh` or `reset`."""
    if not definition.get("freeze") and (note := await _at_risk(db, {"owner": {"$eq": definition["_id"]}})):
        raise refusal(definition["_id"], note, "Nothing was requested. First", command)


async def refuse_lossy_edit(db: Database, view: Definition) -> None:
    """Before a definition is stored."""
    mine = {"_id": log_id(view.target, view.partition), "owner": view.name}
    if view.freeze or not (note := await _at_risk(db, mine)):
        return
    report = (await read_reports(db, [view.name])).get(view.name)
    if report is None or not report.is_current or "error" in report.stored:
        return  # the edit may undo one that has not been built, and else the daemon refuses it
    old = Definition.parse(report.definition)
    if any(getattr(old, field) != getattr(view, field) for field in _REBUILDING):
        raise refusal(
            view.name, note, "Nothing was written. In the edit,", first="apply the edit with --force and "
        )


async def _at_risk(db: Database, query: Document) -> Document | None:
    """The note of a target that has rows whose measurements may have expired."""
    record = await resolved(bookkeeping(db, TARGETS).find_one(query)) or {}
    note: Document | None = record.get("measured")
    if not (note and note["is_built"]):
        return None
    if not await resolved(bookkeeping(db, record["target"]).find_one(rows_filter(record), {"_id": 1})):
        return None
    return note if await may_have_expired(db, note, (await present(db))[0]) else None
