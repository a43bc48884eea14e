"""What a step has changed in a view's tables, and not yet committed."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from bson import ObjectId
from pymongo.errors import DocumentTooLarge

from materializer.engine.tables import SENTINEL, Tables
from materializer.operators.base.context import Overlay
from materializer.operators.base.tables import Table, id_of
from materializer.records import FORMAT
from storage.errors import Overtaken
from storage.server.statements import Write
from storage.values import raw
from storage.values.raw import Encoded, Key, Tagged

_FOR_KEYS = 2**15
LARGEST_DOCUMENT = 16 * 2**20 - 2 * _FOR_KEYS
"""Of what the server gives for an entry, to which the engine adds keys."""
_OVERLAY_DOCUMENTS, _OVERLAY_BYTES = 100, 1_000_000


class _Put(NamedTuple):
    document: Encoded | None
    stored_id: Tagged | None
    """The `_id` of the committed document that it replaces or removes."""


class PendingWrites:
    """The changes that a step has made to tables since its last commit."""

    def __init__(self, tables: Tables, sizes: dict[str, int]) -> None:
        self.count = self.bytes = 0
        self.total = 0
        """How many documents the step has written, also in its earlier write sets."""
        self._tables, self._sizes = tables, sizes
        self._puts: defaultdict[str, dict[Key, _Put]] = defaultdict(dict)
        """By the table's alias and the document's id."""
        self._relied_on: set[str] = set()

    def put(self, table: Table, content: Encoded | None, old: Encoded | None) -> None:
        old_content, old_id = (table.content(old), raw.stored_id(old)) if old else (None, None)
        either = content or old_content
        if either is None or content == old_content:
            return
        if content and len(content) > LARGEST_DOCUMENT + _FOR_KEYS:
            raise too_large(len(content))
        if content and table.id_field != "_id":
            content = raw.with_first(b"_id", old_id or raw.tagged(ObjectId()), content)
        puts, id_ = self._puts[table.alias], id_of(either)
        earlier = puts.get(id_)
        puts[id_] = _Put(content, earlier.stored_id if earlier else old_id)
        self.count += earlier is None
        self.total += earlier is None
        self.bytes += len(content or id_)
        self._sizes[table.name] = self._sizes.get(table.name, 0) + len(content or b"") - len(old or b"")

    def written(self, table: Table, ids: Collection[Key]) -> dict[Key, Encoded | None]:
        puts = self._puts[table.alias]
        return {id_: puts[id_].document for id_ in ids if id_ in puts}

    def overlay(self, table: Table) -> Overlay:
        puts = self._puts[table.alias].values() if self.can_overlay(table.alias) else ()
        return Overlay(
            [put.stored_id for put in puts if put.stored_id], [put.document for put in puts if put.document]
        )

    def can_overlay(self, alias: str) -> bool:
        """Whether the writes to a table are few enough to be sent with a query."""
        puts = self._puts[alias]
        return len(puts) <= _OVERLAY_DOCUMENTS and (
            sum(len(put.document or id_) for id_, put in puts.items()) <= _OVERLAY_BYTES
        )

    def has_changed(self, alias: str) -> bool:
        return bool(self._puts.get(alias))

    def rely_on(self, alias: str) -> None:
        """Note that the step has read a table, so that its commit fails if that was dropped."""
        self._relied_on.add(alias)

    def writes(self) -> list[Write]:
        dropped, writes = Overtaken("A table of the view was dropped or written to."), []
        for alias in sorted(self._relied_on | set(filter(self.has_changed, self._puts))):
            name = self._tables.name_of(alias)
            gone, changed, new = self._by_kind(alias)
            # Any statement that must find its document tells that the table is still there.
            updates = changed if changed or gone else [(SENTINEL, {"$set": {"format": FORMAT}})]
            writes += Write.all_of(name, gone, updates, new, or_else=dropped)
        return writes

    def clear(self) -> None:
        """Forget the writes, once they have committed."""
        self._puts.clear()
        self.count = self.bytes = 0

    def _by_kind(self, alias: str) -> tuple[list[Any], list[Any], list[Any]]:
        gone, changed, new = [], [], []
        for document, stored_id in self._puts[alias].values():
            stored = stored_id and raw.sendable(raw.document({b"_id": stored_id}))
            if document and raw.stored_id(document) == stored_id:
                changed.append((stored, raw.sendable(document)))
                continue
            if stored_id:
                gone.append(stored)
            if document:
                new.append(raw.sendable(document))
        return gone, changed, new


def too_large(size: int) -> DocumentTooLarge:
    return DocumentTooLarge(f"a document of {size:,} bytes is too large to be stored")
