"""Reading a view by its name, whatever its form."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any, NoReturn

from materializer.client.reports import read_report
from materializer.errors import ViewError
from materializer.records import TARGETS
from storage import Forbidden, default_row_key
from storage.log import checked_partition
from storage.reading.query import Sort, sort_keys, within
from storage.reading.reader import first_found, reading_codec, several
from storage.server.driver import Database, Document, bookkeeping, find, resolved
from storage.values.form import GENERATION, Form
from storage.values.keys import RowKey, possible_keys


async def read_record(db: Database, name: str, session: Any = None) -> Document | None:
    """The record of the view's target, or None until a daemon has opened it."""
    records = bookkeeping(db, TARGETS)
    record: Document | None = await resolved(records.find_one({"owner": {"$eq": name}}, session=session))
    if record is None:
        await read_report(db, name)
    return record


def of_partition(name: str, place: Document, partition: Any) -> Document:
    """Give the record or definition that the view would have if it kept only this `partition`."""
    if place.get("partition_by") and partition is None:
        cause = f"The view {name!r} has rows for each value of {place['partition_by']!r}."
        raise ViewError(cause, "Name a partition, with --partition or `partition=`.", code="no_partition")
    check_partition(name, place, partition)
    return {**place, "partition": checked_partition(partition)} if place.get("partition_by") else place


def check_partition(name: str, place: Mapping[str, Any], partition: Any) -> None:
    if partition is not None and not place.get("partition_by"):
        raise ViewError(
            f"The view {name!r} has no `partition_by`.", "Name no partition.", code="no_partition"
        )


def form_of(record: Document) -> Form:
    return Form(record["partition"], record["partition_field"] or "")


def rows_filter(record: Document | None) -> Document:
    if record is None:
        return {GENERATION: 0}
    generation = {GENERATION: record.get("current", 0)} if record["form"] == "generations" else {}
    return {**form_of(record).scope, **generation}


def _value_of(record: Document, stored: Document, codec: Any) -> Document:
    stored.pop(GENERATION, None)
    return form_of(record).load(stored, codec)


class ViewStorage:
    """Reads a view's rows by the view's name, whatever its form.

    Each read uses one snapshot, so it never sees two generations or half of a change to one.
    """

    def __init__(
        self, db: Database, name: str, *, row_key: RowKey = default_row_key, partition: Any = None
    ) -> None:
        """For a view with `partition_by`, `partition` chooses the partition to read."""
        self._partition = partition
        self._db = db
        self._name = name
        self._row_key = row_key
        self._codec = reading_codec(db)

    async def get(self, key: Any) -> Any:
        return next(iter((await self.get_many([key])).values()), None)

    async def get_many(self, keys: Iterable[Any]) -> dict[str, Any]:
        wanted = [possible_keys(key, self._row_key, self._codec) for key in several(keys)]
        found = await self._read({"_key": {"$in": list(chain(*wanted))}}, "_key", None)
        return first_found(wanted, dict(found))

    async def find(
        self, filter: Mapping[str, Any] | None = None, *, sort: Sort | None = None, limit: int | None = None
    ) -> list[Any]:
        """Return the matching rows, by default in the order of the view's last `$sort`, or else by key."""
        return [value for _, value in await self._read(filter, sort, limit)]

    async def count(self, filter: Mapping[str, Any] | None = None) -> int:
        async with self._snapshot() as (record, session):
            if record is None:
                return 0
            rows = bookkeeping(self._db, record["target"])
            return int(await resolved(rows.count_documents(_query(record, filter), session=session)))

    async def set(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Forbidden(
            f"{self._name!r} is a view, which only the daemon writes. Write to its source instead."
        )

    set_many = delete = delete_many = clear = set

    async def _read(
        self, filter: Mapping[str, Any] | None, sort: Sort | None, limit: int | None
    ) -> list[tuple[str, Document]]:
        async with self._snapshot() as (record, session):
            if record is None:
                return []
            keys = dict(sort_keys(sort, own_ids=_own_ids(record)) if sort else record.get("order", ()))
            keys.setdefault("_key", 1)
            rows = bookkeeping(self._db, record["target"]).with_options(codec_options=self._codec)
            query, options = _query(record, filter), {"limit": limit or 0, "session": session}
            if record.get("collation") and not sort:
                query = {"$and": [query, form_of(record).scope_under_collation]}
                options["collation"] = record["collation"]
            stored = await find(rows, query, sort=list(keys.items()), **options)
            return [(document["_key"], _value_of(record, document, self._codec)) for document in stored]

    @asynccontextmanager
    async def _snapshot(self) -> AsyncIterator[tuple[Document | None, Any]]:
        session = await resolved(self._db.client.start_session(snapshot=True))
        try:
            record = await read_record(self._db, self._name, session)
            yield record and of_partition(self._name, record, self._partition), session
        finally:
            await resolved(session.end_session())


def _own_ids(record: Document) -> bool:
    return bool(record["form"] == "versioned" and record["partition"] is None)


def _query(record: Document, filter: Mapping[str, Any] | None) -> Document:
    keyed = {"_key": {"$type": "string", "$not": {"$type": "array"}}}
    rows = form_of(record).rows() if record["form"] == "versioned" else {**rows_filter(record), **keyed}
    return within(rows, filter, own_ids=_own_ids(record))
