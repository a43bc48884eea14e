"""`erase`: deleting the frozen rows that match a filter.

A client puts a request in `materializer.erasures`, and the lease's holder does it as it opens the view:

    {_id: ObjectId(…), view: "daily", where: BinData(…), erased: 0}

It counts in `erased` as it deletes. At the end it removes `where`, which is personal data, and sets
`not_frozen` or `error`. The client then deletes the request, which also withdraws one that is not done.
"""

from collections.abc import AsyncIterator
from dataclasses import replace

import bson
from pymongo.errors import OperationFailure

from materializer.errors import ViewError
from materializer.records import ERASED, ERASURES
from materializer.targets.freezing import Horizon
from materializer.targets.history.erased import Erased
from materializer.targets.history.stored import Stored, StoredRows
from materializer.targets.history.writer import HistoryWriter
from storage.errors import OwnershipLost
from storage.server.driver import CODEC, Document, bookkeeping, find
from storage.server.faults import is_refusal, message_of
from storage.server.statements import Write
from storage.values import raw
from storage.values.raw import Encoded
from storage.writing.change import removal

PENDING = {"where": {"$exists": True}}

_PLACE = "__place"


async def matching(rows: StoredRows, where: Document) -> AsyncIterator[list[Stored]]:
    """Yield the rows that match, in pages. The filter sees a row's own fields, and its partition."""
    stages: list[Document] = [{"$match": where}, {"$project": {"_id": 0, _PLACE: 1}}]
    async for page in rows.pages():
        try:
            found = await rows.through([_to_match(each, place) for place, each in enumerate(page)], stages)
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            raise ViewError(
                f"The filter fails: {message_of(error)}.", "Correct it.", code="refused"
            ) from None
        yield [page[raw.loosely(each)[_PLACE]] for each in found]


async def carry_out_erasures(writer: HistoryWriter, rows: StoredRows, horizon: Horizon) -> None:
    requests = bookkeeping(rows.db, ERASURES)
    for request in await find(requests, {"view": writer.target.view.name, **PENDING}):
        try:
            outcome: Document = {"not_frozen": await _erase(writer, rows, horizon, request)}
        except ViewError as error:  # only the client sees it: it may quote the filter, and the view is sound
            outcome = {"error": str(error)}
        await requests.update_one({"_id": request["_id"]}, {"$set": outcome, "$unset": {"where": ""}})


async def _erase(writer: HistoryWriter, rows: StoredRows, horizon: Horizon, request: Document) -> int:
    """Gives how many matching rows stay, as they are not frozen."""
    target, fields, staying = writer.target.placement.id, horizon.fields, 0
    erased, withdrawn = (
        Erased(writer.target.view, fields),
        OwnershipLost("A request to erase rows was withdrawn."),
    )
    async for page in matching(rows, bson.decode(request["where"], CODEC)):
        frozen = [each for each in page if horizon.is_frozen(each.row, each.prefix)]
        staying += len(page) - len(frozen)
        if not frozen:
            continue
        digests = {digest for each in frozen for digest in erased.digests_of(each.prefix, each.key, each.row)}
        counting = ({"_id": request["_id"]}, {"$inc": {"erased": len(frozen)}})
        await writer.commit(
            [removal(each.document)._replace(prefix=each.prefix) for each in frozen],
            replace(writer.history, erased_by=sorted({*writer.history.erased_by, *fields})),
            Write.update(ERASURES, [counting], or_else=withdrawn),
            Write.update(ERASED, [({"_id": each}, {"target": target}) for each in digests], upsert=True),
        )
    return staying


def _to_match(stored: Stored, place: int) -> Encoded:
    scope = {name.encode(): raw.tagged(value) for name, value in stored.form.scope.items()}
    return raw.document({**scope, **raw.fields(stored.row), _PLACE.encode(): raw.tagged(place)})
