"""The reads of a storage on a blocking `MongoClient`."""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any, Generic

from pymongo.database import Database

from storage.consuming.hold import KEPT_TOMBSTONES, LEASE, Hold
from storage.consuming.records import Consumer
from storage.reading.pages import Page, Row
from storage.reading.query import Sort
from storage.reading.reader import Reader
from storage.reading.size import MAX_BYTES, PageSize
from storage.reading.wakeup import BlockingWakeup
from storage.server.driver import run_blocking
from storage.values.model import V

__all__ = ["DocumentStorage"]


class _BlockingReader(Reader[V]):
    def follow(self, since: str | int | None, size: PageSize) -> AsyncGenerator[Page[V], None]:
        return self._pages(since, size, BlockingWakeup(self._log))

    def consume(
        self, name: str, size: PageSize, lease: float, max_tombstones: int, all_partitions: bool
    ) -> AsyncGenerator[Page[V], None]:
        hold = Hold(self._log, name, lease, max_tombstones)
        return self._consumed(hold, size, BlockingWakeup(self._log), all_partitions)


class DocumentStorage(Generic[V]):
    """`storage.DocumentStorage` for a blocking `MongoClient`.

    It has the same options, reads and consumers, but no writes and no `watch`.
    """

    def __init__(
        self,
        db: Database[Any],
        collection: str,
        *,
        partition: Any = None,
        model: type[V] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(db, Database):
            raise TypeError(
                "storage.sync.DocumentStorage needs a database of a blocking MongoClient, such as "
                f"client['shop'], and got {type(db).__name__}. With an async client, "
                "use storage.DocumentStorage."
            )
        self._reader = _BlockingReader(db, collection, partition=partition, model=model, **options)
        self._db, self._collection = db, collection
        self._options: dict[str, Any] = {**options, "model": model}

    def for_partition(self, partition: Any) -> "DocumentStorage[V]":
        return DocumentStorage(self._db, self._collection, partition=partition, **self._options)

    def changes(
        self, since: str | int | None = None, *, limit: int = 1000, max_bytes: int = MAX_BYTES
    ) -> Page[V]:
        return run_blocking(self._reader.changes(since, limit=limit, max_bytes=max_bytes))

    def follow(
        self, since: str | int | None = None, *, limit: int = 1000, max_bytes: int = MAX_BYTES
    ) -> Generator[Page[V], None, None]:
        return _blocking(self._reader.follow(since, PageSize(limit, max_bytes)))

    def consume(
        self,
        name: str,
        *,
        limit: int = 1000,
        max_bytes: int = MAX_BYTES,
        lease: float = LEASE,
        max_tombstones: int = KEPT_TOMBSTONES,
        all_partitions: bool = False,
    ) -> Generator[Page[V], None, None]:
        size = PageSize(limit, max_bytes)
        return _blocking(self._reader.consume(name, size, lease, max_tombstones, all_partitions))

    def consumers(self) -> list[Consumer]:
        return run_blocking(self._reader.consumers())

    def rewind_consumer(self, name: str, to: str | None = None) -> None:
        run_blocking(self._reader.rewind_consumer(name, to))

    def remove_consumer(self, name: str) -> None:
        run_blocking(self._reader.remove_consumer(name))

    def get(self, key: Any) -> V | None:
        return run_blocking(self._reader.get(key))

    def get_row(self, key: Any) -> Row[V] | None:
        return run_blocking(self._reader.get_row(key))

    def get_many(self, keys: Iterable[Any]) -> dict[str, V]:
        return run_blocking(self._reader.get_many(keys))

    def find(
        self, filter: Mapping[str, Any] | None = None, *, sort: Sort | None = None, limit: int | None = None
    ) -> list[V]:
        return run_blocking(self._reader.find(filter, sort=sort, limit=limit))

    def count(self, filter: Mapping[str, Any] | None = None) -> int:
        return run_blocking(self._reader.count(filter))


def _blocking(pages: AsyncGenerator[Page[V], None]) -> Generator[Page[V], None, None]:
    try:
        while True:
            yield run_blocking(pages.asend(None))
    finally:
        run_blocking(pages.aclose())
