"""`freeze.migrate`: running stages once over the rows that an earlier definition left.

Rows that are not frozen yet are migrated too. The rebuild that follows replaces them, unless it is held up
for so long that they freeze first, and then they have the right fields.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

import bson
from bson import Timestamp
from pymongo.errors import OperationFailure

from materializer.errors import ViewError
from materializer.pipeline.stages import Pipeline
from materializer.targets.history.stored import Stored, StoredRows, position_of, value_at
from materializer.targets.history.writer import HistoryWriter
from materializer.targets.refusals import is_too_large
from materializer.views.definition import Definition
from storage.server.driver import CODEC, Document
from storage.server.faults import is_refusal, message_of
from storage.values import raw
from storage.values.keys import canonical
from storage.values.raw import Encoded
from storage.writing.change import Change, put

_NULL = raw.key_of(raw.tagged(None))


def digest_of_stages(stages: Pipeline) -> str:
    """A digest that is the same for 1 and 1.0, so that reformatting a file does not migrate rows again."""
    return blake2b(
        bson.encode(canonical({"stages": stages}), codec_options=CODEC), digest_size=12
    ).hexdigest()


def pending(stages: Pipeline, lacking: Collection[str]) -> Document:
    """The `migration` of a history in which these stages have yet to begin.

    If any fields are named as `lacking`, the stages are only for the rows that lack one of them.
    """
    work = {"stages": stages, "lacking": sorted(lacking)}
    return {"stages": bson.encode(work, codec_options=CODEC), "after": None}


@dataclass(frozen=True)
class Migration:
    rows: StoredRows
    view: Definition
    date_fields: Collection[str]
    """Those by which rows are frozen."""
    now: Timestamp

    async def try_out(self, migration: Document, query: Document | None) -> None:
        """Raise if the stages fail on any row, or document that matches: none changes unless all can."""
        async for page in self.rows.pages(query):
            await self._of_page(page, migration)

    async def finish(self, writer: HistoryWriter) -> None:
        """Go on from where the history says."""
        if (progress := writer.history.migration) is None:
            return
        async for page in self.rows.pages(after=progress["after"]):
            moved_on = replace(writer.history, migration={**progress, "after": position_of(page)})
            await writer.commit(await self._of_page(page, progress), moved_on)
        await writer.commit([], replace(writer.history, migration=None))

    async def _of_page(self, page: Sequence[Stored], migration: Document) -> list[Change]:
        work = bson.decode(migration["stages"], CODEC)
        if lacking := {name.encode() for name in work["lacking"]}:
            page = [each for each in page if not lacking <= raw.fields(each.row).keys()]
        return await self._changes(page, work["stages"]) if page else []

    async def _changes(self, page: Sequence[Stored], stages: Pipeline) -> list[Change]:
        try:
            migrated = await self.rows.through([each.row for each in page], stages)
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            if len(page) == 1:
                raise _failure(f"fails on the row {page[0].name}: {message_of(error)}") from None
            middle = len(page) // 2
            return [*await self._changes(page[:middle], stages), *await self._changes(page[middle:], stages)]
        changes = (self._change(stored, row) for stored, row in zip(page, migrated, strict=True))
        return [change for change in changes if change]

    def _change(self, stored: Stored, row: Encoded) -> Change | None:
        old, row = stored.row, raw.id_first(row)
        if row == old:
            return None
        dates = [path for path in self.date_fields if value_at(old, path) != _NULL]
        for path in [*(self.view.key_fields or ["_id"]), *dates]:
            if value_at(row, path) != value_at(old, path):
                raise _failure(f"changes {path!r} in the row {stored.name}, whose key and date must stay")
        if self.view.stamp:
            stamp = self.view.stamp.encode()
            rest = raw.joined(field for field in raw.elements(row) if field[0] != stamp)
            row = raw.with_last(rest, stamp, raw.tagged(self.now.as_datetime()))
        change = put(stored.key, stored.form.store_raw(stored.key, stored.id, row), stored.document)
        if change and is_too_large(change):
            raise _failure(f"makes the row {stored.name} too large to store")
        return change and change._replace(prefix=stored.prefix)


def _failure(what: str) -> ViewError:
    return ViewError(
        f"`freeze.migrate` {what}.", "Correct its stages. No row has been lost.", code="migrate_failed"
    )
