"""`DocumentStorage` for async clients."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Literal

import bson
from pymongo.database import Database as BlockingDatabase

from storage.consuming.hold import KEPT_TOMBSTONES, LEASE, Hold
from storage.reading.pages import Page
from storage.reading.reader import Reader, several
from storage.reading.size import MAX_BYTES, PageSize
from storage.reading.wakeup import Wakeup
from storage.reading.watch import Hint, watching
from storage.server.bound_sessions import unbound_write
from storage.server.driver import Database
from storage.values.keys import key_of
from storage.values.model import V
from storage.writing.edits import Encoder
from storage.writing.writer import Family, Writer


class DocumentStorage(Reader[V]):
    """Rows in one collection, or in one partition of it, with a change log that readers can follow.

    `db` is a database of PyMongo's async client or of Motor. docs/reference/storage.md lists the options.
    """

    def __init__(
        self,
        db: Database,
        collection: str,
        *,
        partition: Any = None,
        model: type[V] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(db, BlockingDatabase) or not hasattr(type(db), "get_collection"):
            raise TypeError(
                "DocumentStorage needs a database of an AsyncMongoClient or of Motor, such as "
                f"client['shop'], and got {type(db).__name__}. With a blocking MongoClient, "
                "use storage.sync.DocumentStorage."
            )
        super().__init__(db, collection, partition=partition, model=model, **options)
        self._options: dict[str, Any] = {**options, "model": model}
        self._encoder = Encoder(self._codec, self._row_key)
        self._family = Family()

    def for_partition(self, partition: Any) -> "DocumentStorage[V]":
        other: DocumentStorage[V] = DocumentStorage(
            self._log.db, self._log.collection, partition=partition, **self._options
        )
        other._family = self._family
        return other

    @unbound_write
    async def set(self, key: Any, value: V | Mapping[str, Any], *, expected_seq: int | None = None) -> int:
        """Store a document under a key or an identity, and return its `seq`.

        With `expected_seq`, only if the row has that `seq`; 0 means that there must be no row.
        """
        edit = self._encoder.setting(key, self._model.dump(key, value), expected_seq)
        return (await self._writer.write([edit]))[edit.key]

    @unbound_write
    async def set_many(self, values: Mapping[Any, Any] | Iterable[tuple[Any, Any]]) -> dict[str, int]:
        """Store the values, and return each key's `seq`. Each batch of 1,000 rows or 4 MiB is atomic."""
        pairs = values.items() if isinstance(values, Mapping) else values
        edits = [self._encoder.setting(key, self._model.dump(key, value)) for key, value in pairs]
        seqs = await self._writer.write(edits)
        return {edit.key: seqs[edit.key] for edit in edits}

    @unbound_write
    async def delete(self, key: Any, *, expected_seq: int | None = None) -> bool:
        """Remove a row, and return whether there was one."""
        return bool(await self._writer.write([self._encoder.deleting(key, expected_seq)]))

    @unbound_write
    async def delete_many(self, keys: Iterable[Any]) -> int:
        """Remove the rows, in batches as `set_many` does, and return how many there were."""
        return len(await self._writer.write([self._encoder.deleting(key) for key in several(keys)]))

    @unbound_write
    async def clear(self) -> int:
        """Remove every document of the partition, in batches, and return how many there were."""
        return await self._writer.clear()

    def follow(
        self,
        since: str | int | None = None,
        *,
        limit: int = 1000,
        max_bytes: int = MAX_BYTES,
        wakeup: Wakeup | None = None,
    ) -> AsyncGenerator[Page[V], None]:
        """Yield the page after `since`, and then wait for and yield every page with something new.

        All followers that share a client, a database and an event loop share one change stream.
        """
        if wakeup is not None and (wakeup.log.db.name, wakeup.log.id) != (self._log.db.name, self._log.id):
            raise ValueError(
                "That `wakeup` is of another collection or partition. Use this one's `wakeup()`."
            )
        return self._pages(
            since, PageSize(limit, max_bytes), self.wakeup() if wakeup is None else nullcontext(wakeup)
        )

    def consume(
        self,
        name: str,
        *,
        limit: int = 1000,
        max_bytes: int = MAX_BYTES,
        lease: float = LEASE,
        max_tombstones: int = KEPT_TOMBSTONES,
        all_partitions: bool = False,
    ) -> AsyncGenerator[Page[V], None]:
        """Yield pages as `follow` does, from a position that is stored in MongoDB under `name`.

        A page counts as done when you ask for the next. One process holds a name at a time. Others wait, and
        take over `lease` seconds after it dies. The storage keeps up to `max_tombstones` tombstones that the
        consumer has not received.

        With `all_partitions`, on a handle with no partition, it yields the pages of every partition. Each is
        about its own `partition` alone, and so is its `reset`.
        """
        hold = Hold(self._log, name, lease, max_tombstones)
        return self._consumed(hold, PageSize(limit, max_bytes), self.wakeup(), all_partitions)

    def wakeup(self) -> Wakeup:
        """Keep the change stream open between followers: `async with storage.wakeup() as wakeup`."""
        return Wakeup(self._log)

    def watch(
        self,
        *,
        own_writes: Literal["skip", "publish"] = "skip",
        raw_writes: Literal["adopt", "ignore"] = "adopt",
    ) -> AbstractAsyncContextManager[AsyncIterator[Hint]]:
        """Report the keys of later writes: `async with storage.watch() as hints`."""
        if own_writes not in ("skip", "publish"):
            raise ValueError(f'`own_writes` is "skip" or "publish", not {own_writes!r}.')
        if raw_writes not in ("adopt", "ignore"):
            raise ValueError(f'`raw_writes` is "adopt" or "ignore", not {raw_writes!r}.')
        return watching(
            self._log,
            self._family if own_writes == "skip" else None,
            self._key_of_stored if raw_writes == "adopt" else None,
        )

    @property
    def _writer(self) -> Writer:
        return Writer(self._log, self._family)

    def _key_of_stored(self, stored_id: Any) -> str:
        """`row_key` expects an identity as the caller's codec gives it."""
        return key_of(bson.decode(bson.encode({"id": stored_id}), self._codec)["id"], self._row_key)
