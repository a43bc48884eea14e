"""Reading a target's documents as rows, a page at a time, in a daemon or on any client."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from more_itertools import constrained_batches

from materializer.operators.base.keys import KeyRange
from materializer.pipeline.analysis.identity import Identity
from materializer.pipeline.stages import Pipeline
from materializer.targets.naming import partition_in, prefix_of
from storage.server.driver import RAW, Database, Document, aggregate, bookkeeping
from storage.values import raw
from storage.values.form import Form
from storage.values.raw import Encoded, Key, Wrapped
from storage.writing.change import removal

_PAGE_ROWS, _PAGE_BYTES = 500, 2_000_000


class Stored(NamedTuple):
    """A document of a target."""

    document: Encoded
    form: Form
    prefix: str
    """That of its partition under `partition_by`, and else empty."""

    @property
    def row(self) -> Encoded:
        return self.form.load_raw(self.document)

    @property
    def key(self) -> str:
        return removal(self.document).key or ""

    @property
    def id(self) -> Wrapped:
        return raw.wrap(raw.stored_id(self.document))

    @property
    def name(self) -> str:
        """What a message calls it."""
        return f"{raw.loosely(self.id)['k']!r:.200}"


@dataclass(frozen=True)
class StoredRows:
    """One view's part of a target."""

    db: Database
    collection: str
    form: Form
    partition_by: str | None
    collation: Document | None = None
    page_rows: int = _PAGE_ROWS

    async def pages(
        self, query: Document | None = None, after: Key | None = None
    ) -> AsyncIterator[list[Stored]]:
        """Yield the rows, or the documents that match, in the order of their `_id`s."""
        documents = bookkeeping(self.db, self.collection).with_options(codec_options=RAW)
        match = {"$match": self.form.rows() if query is None else query}
        limit = {"$limit": min(self.page_rows, _PAGE_ROWS)}
        while found := await aggregate(
            documents, [match, *KeyRange(after).of_documents(), {"$sort": {"_id": 1}}, limit]
        ):
            for page in constrained_batches(_encoded(found), _PAGE_BYTES, strict=False):
                yield list(map(self._stored, page))
                after = raw.key_of(raw.stored_id(page[-1]))

    async def through(self, rows: Sequence[Encoded], stages: Pipeline) -> list[Encoded]:
        """Have the server run stages on these rows, in their order."""
        given = {"$documents": {"$literal": list(map(raw.sendable, rows))}}
        options = {"collation": self.collation} if self.collation else {}
        return _encoded(await aggregate(self.db.with_options(codec_options=RAW), [given, *stages], **options))

    def _stored(self, document: Encoded) -> Stored:
        if self.partition_by is None:
            return Stored(document, self.form, "")
        prefix = prefix_of(raw.fields(document).get(self.partition_by.encode(), raw.tagged(None)))
        return Stored(document, Form(partition_in(prefix), self.partition_by), prefix)


def position_of(page: Sequence[Stored]) -> Key:
    """The `after` with which to go on behind this page."""
    return raw.canonical(page[-1].id)


def value_at(row: Encoded, path: str) -> Key:
    """A row's value at a dotted path, in a form that compares as on the server. If missing, it is null."""
    value = Identity("fields", (path,)).of(row)[0]
    assert value is not None
    return raw.canonical(value)


def _encoded(found: Sequence[Any]) -> list[Encoded]:
    return [Encoded(bytes(each.raw)) for each in found]
