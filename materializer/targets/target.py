"""What a run needs of a target, whatever its form."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bson import Timestamp

from materializer.feed.snapshots import MANY, Batches, Snapshot, in_chunks
from materializer.planner import Plan
from materializer.targets.placement import Placement
from materializer.targets.spool import Entry, Spool
from materializer.views.definition import Definition
from storage.change import Change
from storage.driver import Database, Document, bookkeeping, decode_exactly
from storage.statements import Write
from storage.transaction import Backoff


@dataclass(frozen=True)
class Commit:
    """One transaction of a run."""

    changes: Sequence[Change]
    along: Sequence[Write]
    as_of: Timestamp | None
    unfinished: bool
    session: Any
    backoff: Backoff


class Target(ABC):
    epoch: str
    """Changes whenever the rows may be other than the view's commits left them."""
    finished: bool
    """Whether the rows are a whole result."""

    holds_old_rows = False
    """Whether a run in groups is written among the rows that it replaces."""

    def __init__(self, db: Database, view: Definition, plan: Plan, placement: Placement) -> None:
        self.db = db
        self.view = view
        self.plan = plan
        self.placement = placement
        self.form = placement.form
        self.replaces_in_place = not any(index.unique for index in view.indexes)

    @abstractmethod
    async def open(self) -> None:
        """Make ready to write, once the view owns the partition. No earlier writer can commit afterwards."""

    @abstractmethod
    def document(self, key: str, identity: Any, value: Document) -> Document: ...

    @abstractmethod
    def change(self, document: Document, stored: Document | None) -> Change | None:
        """None if `stored`, which is used up, already is that document."""

    @abstractmethod
    async def write(self, one: Commit) -> None: ...

    @abstractmethod
    async def begin_rebuild(self, *, in_steps: bool) -> None:
        """Before the first row of a whole new result is compared."""

    @abstractmethod
    async def purge(self, session: Any, backoff: Backoff) -> None:
        """Remove this form's rows, to make way for the other form."""

    @property
    @abstractmethod
    def documents(self) -> Document:
        """The filter for everything that a rebuild compares with."""

    @property
    @abstractmethod
    def rows(self) -> Document:
        """The filter for those of them that were written as rows."""

    @property
    def displaceable(self) -> Document:
        """The filter for what may be removed when it has the `_id` that a row needs."""
        return {}

    @abstractmethod
    def is_row(self, stored: Document) -> bool: ...

    def former_key(self, stored: Document) -> str | None:
        """The key by which readers may know a row, if a raw write has changed its `_key`."""
        return None

    @abstractmethod
    def path(self, path: str) -> str:
        """Where a field of the rows is stored."""

    @property
    def order(self) -> list[list[Any]]:
        """The view's last `$sort`, in stored fields."""
        return [[self.path(path), direction] for path, direction in self.plan.order]

    async def in_groups(self, spool: Spool) -> AsyncIterator[Entry]:
        """What to write for a run that takes more than one transaction."""
        for entry in spool:
            yield entry

    async def ran(self, spool: Spool) -> None:  # noqa: B027 (most forms have nothing to do)
        """After the last commit of a run that left a whole result."""

    def next_chore(self) -> float | None:
        """When `do_chore` is due, on the daemon's clock."""
        return None

    async def do_chore(self, session: Any, backoff: Backoff) -> None:  # noqa: B027
        pass

    async def by_key(self, keys: Iterable[str]) -> dict[str, Document]:
        found: dict[str, Document] = {}
        for chunk in in_chunks(keys, len):
            query = {**self.rows, "_key": {"$in": chunk}}
            async for batch in self._at_once(query, len(chunk)) if len(chunk) > MANY else self.scan(query):
                found.update((stored["_key"], stored) for stored in batch if self.is_row(stored))
        return found

    async def _at_once(self, query: Document, expected: int) -> Batches:
        """A raw `find` has its documents in the first reply, where a raw `aggregate` needs a second."""
        rows = bookkeeping(self.db, self.placement.collection)
        async for data in rows.find_raw_batches(query, batch_size=expected + 1):
            yield decode_exactly(data)

    def scan(self, query: Document, *stages: Document, many: bool = False) -> Batches:
        pipeline = [{"$match": query}, *stages]
        return Snapshot(self.db, None).batches(self.placement.collection, pipeline, many=many)

    async def is_empty(self) -> bool:
        return await self.db[self.placement.collection].find_one(self.documents, {"_id": 1}) is None

    async def count(self, query: Document) -> int:
        return int(await self.db[self.placement.collection].count_documents(query))
