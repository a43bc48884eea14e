"""The reads of a storage."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from itertools import chain
from typing import Any, Generic, TypeVar

from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo import ReadPreference

from storage.consuming import records
from storage.consuming.all_partitions import deliveries_of_all
from storage.consuming.deliveries import deliveries, pages_of
from storage.consuming.hold import Hold
from storage.errors import StorageError
from storage.log import LOGS, MAX_TOMBSTONES, WRITE_LEASE, Log
from storage.reading.follow import pages
from storage.reading.log_stream import Listener
from storage.reading.pages import Page, Row, read_page
from storage.reading.query import Sort, has_own_ids, sort_keys, within
from storage.reading.size import MAX_BYTES, PageSize
from storage.reading.version import parse_version
from storage.reading.wakeup import BlockingWakeup, Wakeup
from storage.server.bound_sessions import unbound, unbound_read, unbound_write
from storage.server.driver import Database, Document, find, resolved
from storage.values.keys import RowKey, default_row_key, possible_keys
from storage.values.model import Model, V

T = TypeVar("T")


class Reader(Generic[V]):
    def __init__(
        self,
        db: Database,
        collection: str,
        *,
        partition: Any = None,
        partition_field: str | None = None,
        row_key: RowKey = default_row_key,
        max_tombstones: int = MAX_TOMBSTONES,
        write_lease: float = WRITE_LEASE,
        read_preference: Any = ReadPreference.PRIMARY,
        codec_options: CodecOptions[Any] | None = None,
        model: type[V] | None = None,
    ) -> None:
        if max_tombstones < 0 or write_lease <= 0:
            raise StorageError("`max_tombstones` cannot be negative, and `write_lease` must be above zero.")
        self._log = Log(
            db,
            collection,
            partition,
            partition_field=partition_field,
            max_tombstones=max_tombstones,
            write_lease=write_lease,
        )
        self._row_key = row_key
        self._model = Model(model)
        self._codec = codec_options or reading_codec(db)
        options = {"codec_options": self._codec, "read_preference": read_preference}
        self._rows = db.get_collection(collection, **options)
        self._logs = db.get_collection(LOGS, **options)

    @unbound_read
    async def changes(
        self, since: str | int | None = None, *, limit: int = 1000, max_bytes: int = MAX_BYTES
    ) -> Page[V]:
        """Return a page of the rows that were written and deleted after the version `since`.

        It has at most `limit` rows and tombstones, in at most `max_bytes` as stored. A larger row gets a page
        to itself.
        """
        page = await read_page(self._log, self._logs, parse_version(since), PageSize(limit, max_bytes))
        return self._typed(page)

    def _pages(
        self, since: str | int | None, size: PageSize, listener: AbstractAsyncContextManager[Listener]
    ) -> AsyncGenerator[Page[V], None]:
        """What `follow` iterates."""
        return self._each_typed(pages(self._log, self._logs_on_primary, parse_version(since), size, listener))

    def _consumed(
        self, hold: Hold, size: PageSize, listener: Wakeup | BlockingWakeup, all_partitions: bool
    ) -> AsyncGenerator[Page[V], None]:
        deliver = deliveries_of_all if all_partitions else deliveries
        return self._each_typed(pages_of(deliver(hold, self._logs_on_primary, size, listener)))

    @property
    def _logs_on_primary(self) -> Any:
        """Read the bookkeeping from the primary, because a secondary could be behind the change stream."""
        return self._log.db.get_collection(
            LOGS, codec_options=self._codec, read_preference=ReadPreference.PRIMARY
        )

    @unbound_read
    async def consumers(self) -> list[records.Consumer]:
        """List this partition's consumers by name, each with its lag."""
        return await records.list_consumers(self._log)

    @unbound_write
    async def rewind_consumer(self, name: str, to: str | None = None) -> None:
        """Make a consumer go on from the version `to`, or start over with a reset. It may be running."""
        await records.rewind(self._log, name, to)

    @unbound_write
    async def remove_consumer(self, name: str) -> None:
        """Forget a consumer's position. If it is running, it raises `StorageError`."""
        await records.remove(self._log, name)

    async def _each_typed(self, plain: AsyncGenerator[Page, None]) -> AsyncGenerator[Page[V], None]:
        try:
            while True:
                with unbound():
                    page = await anext(plain, None)
                if page is None:
                    return
                yield self._typed(page)
        finally:
            with unbound():
                await plain.aclose()

    def _typed(self, page: Page) -> Page[V]:
        """A new page, since followers with other models may share the one that was read."""
        if self._model.kind is None:
            return page
        return replace(page, changed=[self._typed_row(row) for row in page.changed])

    def _typed_row(self, row: Row) -> Row[V]:
        return Row(row.key, row.seq, self._model.load(row.key, row.value))

    async def get(self, key: Any) -> V | None:
        """Return the value with this key or identity, or None."""
        return next(iter((await self.get_many([key])).values()), None)

    async def get_row(self, key: Any) -> Row[V] | None:
        """Return the row with its `seq`, which a write can pass as `expected_seq`, or None."""
        return next(iter(await self._rows_of([key])), None)

    async def get_many(self, keys: Iterable[Any]) -> dict[str, V]:
        """Return the values that exist, by key, in the order given."""
        return {row.key: row.value for row in await self._rows_of(keys)}

    async def _rows_of(self, keys: Iterable[Any]) -> list[Row[V]]:
        form = await self._log.locate()
        wanted = [possible_keys(key, self._row_key, self._codec) for key in several(keys)]
        keyed = {"$in": list(chain(*wanted))}
        stored = await find(self._rows, form.rows(key=keyed))
        is_as_expected = len(stored) >= len(wanted) and not any(map(form.is_of_another_layout, stored))
        if not is_as_expected and await self._log.locate_again() != form:
            form = self._log.form
            stored = await find(self._rows, form.rows(key=keyed))
        rows = [
            Row(document["_key"], document["_seq"], form.load(document, self._codec)) for document in stored
        ]
        return [self._typed_row(row) for row in first_found(wanted, {row.key: row for row in rows}).values()]

    async def find(
        self, filter: Mapping[str, Any] | None = None, *, sort: Sort | None = None, limit: int | None = None
    ) -> list[V]:
        """Return the matching values, by default ordered by the view's last `$sort`, or as first written."""
        form = await self._log.locate()
        head = await resolved(self._logs.find_one({"_id": self._log.head_id}))
        if head is None or head["partition_field"] != self._log.field_in_use:
            form = await self._log.locate_again()
        order = (head or {}).get("order") or {}
        keys = dict(sort_keys(sort, own_ids=has_own_ids(form)) if sort else order.get("sort", ()))
        keys.setdefault("_ord", 1)
        options: Document = {"collation": order["collation"]} if order.get("collation") and not sort else {}
        scope = form.scope_under_collation if options else form.scope
        query = within({**form.rows(), **scope}, filter, own_ids=has_own_ids(form))
        stored = await find(self._rows, query, sort=list(keys.items()), limit=limit or 0, **options)
        return [self._model.load(document["_key"], form.load(document, self._codec)) for document in stored]

    async def count(self, filter: Mapping[str, Any] | None = None) -> int:
        form = await self._log.locate_again()
        query = within(form.rows(), filter, own_ids=has_own_ids(form))
        return int(await resolved(self._rows.count_documents(query)))


def several(keys: Iterable[Any]) -> Iterable[Any]:
    if isinstance(keys, str | bytes):
        raise TypeError(f"Pass a list of keys, such as [{keys!r:.60}], not one key.")
    return keys


def first_found(wanted: Iterable[list[str]], found: Mapping[str, T]) -> dict[str, T]:
    """For each list of `possible_keys`, what was found under the first that exists."""
    existing = ([key for key in keys if key in found] for keys in wanted)
    return {keys[0]: found[keys[0]] for keys in existing if keys}


def reading_codec(db: Database) -> CodecOptions[Any]:
    """The caller's own options, but no date that MongoDB can store makes a read fail."""
    codec: CodecOptions[Any] = db.codec_options.with_options(document_class=dict)
    if codec.datetime_conversion == DatetimeConversion.DATETIME:
        return codec.with_options(datetime_conversion=DatetimeConversion.DATETIME_AUTO)
    return codec
