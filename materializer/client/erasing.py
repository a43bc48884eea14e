"""Asking a view's daemon to erase frozen rows, and waiting until it has."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import bson
from bson import ObjectId

from materializer.client.declaring import as_stored
from materializer.client.present import present
from materializer.client.reports import read_report
from materializer.client.view_storage import form_of, read_record
from materializer.client.waiting import Outcome
from materializer.errors import ViewError
from materializer.literals import parse_filter
from materializer.pipeline.guard import guard
from materializer.records import ERASURES
from materializer.targets.freeze_record import floors_under
from materializer.targets.freezing import Horizon
from materializer.targets.history.erasure import matching
from materializer.targets.history.stored import StoredRows
from materializer.views.definition import Definition
from storage.server.driver import CODEC, Database, Document, bookkeeping, resolved


@dataclass(frozen=True)
class Erasure:
    """How many rows a filter of `erase` matched."""

    erased: int
    """The frozen ones, which are deleted, or in a dry run would be."""
    not_frozen: int
    """The others. They stay for as long as the source has their documents."""


async def erase(
    db: Database,
    name: str,
    where: str | Mapping[str, Any],
    refresh: Callable[[], Awaitable[Sequence[Outcome]]],
    *,
    dry_run: bool,
) -> Erasure:
    """`refresh` has the daemon look at the view's requests, and waits for it."""
    query = _checked(db, where)
    counted = await _count(db, name, query)
    if dry_run or not counted.erased:
        return counted
    requests, own = bookkeeping(db, ERASURES), {"_id": ObjectId()}
    try:
        encoded = bson.encode(query, codec_options=CODEC)
        await resolved(requests.insert_one({**own, "view": name, "where": encoded, "erased": 0}))
        (outcome,) = await refresh()
    except TimeoutError as error:
        raise TimeoutError(f"{error} The request is withdrawn, and rows may be left. Erase again.") from None
    finally:
        request = await resolved(requests.find_one_and_delete(own)) or {"erased": 0}
    if "not_frozen" in request:
        return Erasure(request["erased"], request["not_frozen"])
    cause = request.get("error") or outcome.error or "The daemon did not take the request. Upgrade it."
    raise ViewError(
        f"Only {request['erased']:,} of {counted.erased:,} rows were erased. {cause}",
        "Then erase again.",
        code=outcome.error.code if outcome.error else "refused",
    )


def _checked(db: Database, where: str | Mapping[str, Any]) -> Document:
    query = as_stored(db, {"where": parse_filter(where) if isinstance(where, str) else where})["where"]
    if not isinstance(query, dict) or not query:
        raise ViewError(
            "The filter names no rows.", 'Write a condition, such as {"_id.user": 42}.', code="refused"
        )
    guard([{"$match": query}])
    return query


async def _count(db: Database, name: str, query: Document) -> Erasure:
    report = await read_report(db, name)
    if report.is_paused:
        raise ViewError(
            f"The view {name!r} is paused, and only a daemon that runs it may write to its target.",
            "Resume it, and erase again.",
            code="paused",
        )
    view, record = Definition.parse(report.definition), await read_record(db, name)
    if record is None:
        raise ViewError(f"No daemon has opened {name!r} yet.", "Wait for the view first.", code="refused")
    now, _ = await present(db)
    horizon = Horizon.at(now, view.freeze, floors_under(record, view.freeze, now), record.get("zone"))
    if not horizon.fields:
        raise ViewError(
            f"The view {name!r} has no `freeze`, so its rows go with their documents.",
            f"Delete the documents from {view.source!r}.",
            code="refused",
        )
    rows = StoredRows(db, record["target"], form_of(record), record.get("partition_by"), view.collation)
    frozen = total = 0
    async for page in matching(rows, query):
        frozen, total = (
            frozen + sum(horizon.is_frozen(each.row, each.prefix) for each in page),
            total + len(page),
        )
    return Erasure(frozen, total - frozen)
