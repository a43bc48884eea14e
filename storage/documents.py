"""The public class."""

from collections.abc import AsyncGenerator
from contextlib import nullcontext
from typing import Any

from pymongo.database import Database as BlockingDatabase

from storage.driver import Database
from storage.pages import Page
from storage.reader import Reader
from storage.wakeup import Wakeup


class DocumentStorage(Reader):
    """Versioned documents in one collection, or in one partition of it, and their change log."""

    def __init__(self, db: Database, collection: str, *, partition: Any = None, **options: Any) -> None:
        if isinstance(db, BlockingDatabase) or not hasattr(type(db), "get_collection"):
            raise TypeError(
                "DocumentStorage needs a database of an AsyncMongoClient or of Motor, such as "
                f"client['shop'], and got {type(db).__name__}. With a blocking MongoClient, "
                "use storage.sync.DocumentStorage."
            )
        super().__init__(db, collection, partition=partition, **options)
        self._options = options

    def for_partition(self, partition: Any) -> "DocumentStorage":
        return DocumentStorage(self._log.db, self._log.collection, partition=partition, **self._options)

    def follow(
        self, since: str | int | None = None, *, limit: int = 1000, wakeup: Wakeup | None = None
    ) -> AsyncGenerator[Page, None]:
        """The page after `since` and then, for ever, each page that tells something new.

        Each follower has a change stream of its own, unless it is given an open `wakeup` to share.
        """
        if wakeup is not None and (wakeup.log.db.name, wakeup.log.id) != (self._log.db.name, self._log.id):
            raise ValueError(
                "That `wakeup` is of another collection or partition. Use this one's `wakeup()`."
            )
        return self._pages(since, limit, self.wakeup() if wakeup is None else nullcontext(wakeup))

    def wakeup(self) -> Wakeup:
        """A change stream for many followers to share: `async with storage.wakeup() as wakeup`."""
        return Wakeup(self._log)
