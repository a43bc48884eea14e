"""Versioned documents in MongoDB, with a change log that readers pull."""

from storage.documents import DocumentStorage
from storage.errors import Forbidden, InvalidVersion, StorageError, VersionConflict
from storage.keys import default_row_key
from storage.pages import Page, Row, Tombstone
from storage.wakeup import Wakeup
from storage.watch import Hint

__all__ = [
    "DocumentStorage",
    "Forbidden",
    "Hint",
    "InvalidVersion",
    "Page",
    "Row",
    "StorageError",
    "Tombstone",
    "VersionConflict",
    "Wakeup",
    "default_row_key",
]
