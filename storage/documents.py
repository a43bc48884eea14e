"""The public class."""

from typing import Any

from storage.driver import Database
from storage.reader import Reader


class DocumentStorage(Reader):
    """Versioned documents in one collection, or in one partition of it, and their change log."""

    def __init__(self, db: Database, collection: str, *, partition: Any = None, **options: Any) -> None:
        super().__init__(db, collection, partition=partition, **options)
        self._options = options

    def for_partition(self, partition: Any) -> "DocumentStorage":
        return DocumentStorage(self._log.db, self._log.collection, partition=partition, **self._options)
