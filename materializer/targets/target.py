"""What a step needs of a target, whatever its form."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from bson import Timestamp
from more_itertools import chunked
from pymongo.errors import DuplicateKeyError

from materializer.batching import in_chunks
from materializer.feed.snapshots import Batches, Snapshot, find_raw
from materializer.plan import Plan
from materializer.targets.changes import Changes
from materializer.targets.placement import Placement
from materializer.views.definition import Definition
from storage.server.driver import Database, Document
from storage.server.statements import Write
from storage.server.transaction import Transact
from storage.values.keys import clash_range, is_clash_key, plain_key
from storage.values.raw import Encoded, Wrapped
from storage.writing.change import Change, removal
from storage.writing.partition_logs import FindShared

RANGES_A_QUERY = 100

Find: TypeAlias = Callable[[str, Document, int], Batches]
"""Reads the documents of a collection that match a query, given about how many do."""


class Commit(NamedTuple):
    """One transaction of a step."""

    changes: Sequence[Change]
    along: Sequence[Write]
    as_of: Timestamp | None
    unfinished: bool
    transact: Transact
    """Sends that transaction."""
    prepare: Transact
    """Sends any other that the target needs before it."""
    stopped: Collection[str] = ()
    """The prefixes of the partitions that get no new `as_of`."""
    is_first_at_its_time: bool = False
    """Whether it has to fail if the mark has its `as_of` already, as nothing else keeps it from repeating."""
    find_shared: FindShared | None = None


class Target(ABC):
    epoch: str
    """Changes whenever the rows may be other than the view's commits left them."""
    finished: bool
    """Whether the rows are a whole result."""

    row_count: int

    own_uuid: str | None = None
    """The UUID of the collection, if a view made it. Only such a one may be replaced by a filled one."""
    mark_id: str | None = None
    """The `_id` of the one document in which each commit leaves its `as_of`, if there is one."""
    holds_old_rows = False
    """Whether a step in batches is written among the rows that it replaces."""
    needs_new_numbers = False
    """Whether some row has a number under which a reader would miss it."""
    has_clashes = False
    """Whether some row may have a clash key."""
    lacks_unique_index = False
    """Whether a unique index of the view is dropped or could not be built, so that nothing enforces it."""
    is_atomic = False
    """Whether readers must never see part of a change, so that one of several steps is written aside."""
    is_erased: Callable[[str, str, Encoded], bool] | None = None
    """Tells by its prefix, key and value whether a row must not come back. None if no row was erased."""

    def __init__(self, db: Database, view: Definition, plan: Plan, placement: Placement) -> None:
        self.db = db
        self.reader: Callable[[], Database] = lambda: db
        """Gives the database with the read preference for scans. The engine sets it."""
        self.view = view
        self.plan = plan
        self.placement = placement
        self.form = placement.form
        self.replaces_in_place = not any(index.unique for index in view.indexes)

    @abstractmethod
    async def open(self) -> None:
        """Make ready to write, once the view owns the partition. No earlier writer can commit afterwards."""

    @abstractmethod
    async def restore_own_indexes(self) -> None:
        """Build again the indexes on the bookkeeping fields, if someone has dropped them."""

    @abstractmethod
    def stored_id(self, key: str, identity: Wrapped | None) -> Wrapped:
        """Wrapped, as the identity is. With none, it is made of the key."""

    @abstractmethod
    def document(self, key: str, stored_id: Wrapped, value: Encoded) -> Encoded: ...

    @abstractmethod
    def change(self, key: str, document: Encoded, stored: Encoded | None, *, renumber: bool) -> Change | None:
        """None if `stored` already is that document."""

    @abstractmethod
    def growth(self, changes: Iterable[Change]) -> int:
        """By how much the changes raise `row_count`."""

    @abstractmethod
    async def write(self, one: Commit) -> None: ...

    @abstractmethod
    async def begin_rebuild(self, transact: Transact, *, in_steps: bool) -> None:
        """Make ready for a whole new result, and find out whether the target `needs_new_numbers`."""

    @abstractmethod
    async def purge(self, transact: Transact) -> None:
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

    def at(self, key: str) -> tuple["Target", str, str]:
        """For a key of the engine: what spells its partition's rows, its prefix, and the readers' key."""
        return self, "", key

    def prefix_of(self, stored: Encoded) -> str:
        return ""

    def clashing(self, changes: Sequence[Change], error: DuplicateKeyError) -> Change | None:
        """A change of the partition in which a unique index broke, if only that partition has to stop."""
        return None

    def key_of_id(self, stored: Encoded) -> str | None:
        """The key under which readers know the row that would have this document's `_id`."""
        return None

    @abstractmethod
    def path(self, path: str) -> str:
        """Where a field of the rows is stored."""

    @property
    def order(self) -> list[list[Any]]:
        """The view's last `$sort`, in stored fields."""
        return [[self.path(path), direction] for path, direction in self.plan.order]

    @property
    def is_writing_aside(self) -> bool:
        return False

    async def in_batches(self, changes: Changes) -> AsyncIterator[Change]:
        """What to write for a step that takes more than one transaction."""
        for change in changes:
            yield change

    async def stepped(self, changes: Changes) -> None:  # noqa: B027 (most forms have nothing to do)
        """After the last commit of a step that left a whole result."""

    def next_chore(self) -> float | None:
        """When `do_chore` is due, on the daemon's clock."""
        return None

    async def do_chore(self, transact: Transact) -> None:  # noqa: B027
        pass

    async def look_for_clashes(self) -> None:
        clashing = {**self.rows, "_key": clash_range(None)}
        self.has_clashes = (
            await self.db[self.placement.collection].find_one(clashing, {"_id": 0, "_key": 1}) is not None
        )

    def by_key(self, keys: Iterable[str], find: Find | None = None) -> Batches:
        """Read the rows with these keys, and those that would have one but for a clash."""
        wanted, find = set(keys), find or partial(find_raw, self.db)
        reads = (find(self.placement.collection, *each) for each in self._around_keys(wanted))
        return self._under(wanted, next(reads, None), reads)

    async def _under(self, keys: Set[str], read: Batches | None, others: Iterator[Batches]) -> Batches:
        """The first read is made beforehand, as `find` may send it at once."""

        def is_wanted(stored: Encoded) -> bool:
            key = removal(stored).key or ""
            return not is_clash_key(key) or self.prefix_of(stored) + plain_key(key) in keys

        while read is not None:
            async with aclosing(read):
                async for batch in read:
                    yield list(filter(is_wanted, batch)) if self.has_clashes else batch
            read = next(others, None)

    def _around_keys(self, keys: Iterable[str]) -> Iterator[tuple[Document, int]]:
        """Queries for at least the rows of `by_key`, each with its number of keys.

        The clash keys of other keys can lie among theirs.
        """
        for chunk in in_chunks(keys, len):
            queries: list[Document] = [{**self.rows, "_key": {"$in": chunk}}]
            for some in chunked(chunk if self.has_clashes else (), RANGES_A_QUERY):
                queries.append({"$or": [{**self.rows, "_key": clash_range(key)} for key in some]})
            yield from ((query, len(chunk)) for query in queries)

    def scan(self, query: Document, *stages: Document, many: bool = False) -> Batches:
        pipeline = [{"$match": query}, *stages]
        return Snapshot(self.reader(), None).batches(self.placement.collection, pipeline, many=many)

    async def is_empty(self) -> bool:
        return not await self.db[self.placement.collection].count_documents(self.documents, limit=1)

    async def count(self, query: Document) -> int:
        return int(await self.db[self.placement.collection].count_documents(query))
