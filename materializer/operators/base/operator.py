"""What the engine asks of an operator, and what it offers one.

An operator never compares, pages, retries or commits. It says which tables it needs, which of its node's
keys a change makes dirty, and which queries give the documents under some keys.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from bson import Timestamp

from materializer.causes import Cause
from materializer.operators.base.queries import ONLY_KEY, KeyRange, Query, Selection, Table
from materializer.pipeline.analysis.identity import Row
from materializer.pipeline.stages import Pipeline
from storage.server.driver import Document
from storage.values import raw

Batches: TypeAlias = AsyncGenerator[list[bytes], None]
Queries: TypeAlias = AsyncGenerator[Query, None]
Entry: TypeAlias = dict[bytes, bytes]
"""The fields of an entry, as tagged values."""


@dataclass(frozen=True)
class Everything:
    """In place of dirty keys: all of them."""

    cause: Cause


Dirtied: TypeAlias = Iterable[bytes] | KeyRange | Everything
"""A range suits only a node whose output goes to a table."""


class Overlay(NamedTuple):
    """What a step has changed in a table: the ids to leave out, and the documents to add.

    Laying it over the table gives the same before and after those changes commit.
    """

    ids: list[bytes]
    documents: list[bytes]


class Step(Protocol):
    """The engine, as an operator sees it during one step."""

    as_of: Timestamp
    collation: Mapping[str, Any] | None
    max_keys: int
    """More dirty keys than this are not worth finding, as the engine takes them for all."""

    @property
    def variables(self) -> Mapping[str, Any]:
        """What every query can refer to."""

    def batches(self, query: Query) -> Batches: ...

    async def read(self, query: Query) -> list[bytes]: ...

    async def count(self, collection: str, scope: Mapping[str, Any], at_most: int) -> int:
        """Roughly. A scope is counted only up to `at_most`; past that, the whole collection stands in."""

    async def comparable(
        self, values: Collection[bytes], collation: Mapping[str, Any] | None
    ) -> dict[bytes, bytes]:
        """For each wrapped value, one that compares without a collation as it does with this one."""

    async def get(self, table: Table, ids: Collection[bytes]) -> dict[bytes, bytes]:
        """Documents by `_id`, with the step's own changes."""

    def put(self, table: Table, id_: bytes, document: bytes | None, old: bytes | None) -> None:
        """Store a document, or remove it, in place of the `old` one that `get` gave."""

    async def overlay(self, table: Table) -> Overlay: ...

    def row(self, document: bytes) -> Row | bytes:
        """The row that a document of the result is, or its value alone if only its content identifies it."""

    def occurrence(self, document: bytes, number: int) -> Row:
        """The row that a document is, as the one with this number among those with its content."""


Absorb: TypeAlias = Callable[[Step, Sequence[Entry], Sequence[Entry]], Awaitable[Dirtied]]


async def _nothing(step: Step, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
    return ()


@dataclass(frozen=True)
class Inlet:
    """How the output of a node reaches an operator."""

    table: Table | None
    """Holds the last output. Without one, the snapshot at the previous cut gives it."""
    entry: Document
    """The fields of an entry, as expressions on a document of that output."""
    absorb: Absorb = _nothing
    """Is told once of the entries that left and came, and gives the keys that they make dirty."""
    shape: Callable[[Step, Sequence[Entry]], Awaitable[None]] | None = None
    """Completes entries with what the server cannot work out."""
    reads: frozenset[str] | None = None
    """The top-level fields that entries need, or None for all."""
    is_ordered: bool = False
    """Whether entries refer to the fields of the last `$sort`."""
    combining: Pipeline = ()
    """With no table: stages that turn many documents into a few entries, which `absorb` also takes."""


class Subject(NamedTuple):
    """What a key stands for, in terms that a user knows."""

    kind: Literal["document", "group", "window", "row"]
    collection: str | None
    value: bytes
    """Wrapped."""


class WantedIndex(NamedTuple):
    collection: str
    keys: dict[str, int]
    purpose: str


@dataclass(eq=False, kw_only=True)
class Operator:
    title: str
    """With `key` and `cost`, what a printed plan says of it."""
    key: str
    cost: str
    tables: list[Table] = field(default_factory=list)
    watches: frozenset[str] = frozenset()
    """The collections whose changes `changed` is told of."""
    untraced: Mapping[str, str] = field(default_factory=dict)
    """The collections of which any change makes all keys dirty, each with the reason."""
    wanted_indexes: list[WantedIndex] = field(default_factory=list)
    uses_clock: bool = False
    """Whether `next_change` can tell when time alone will change its node's output."""

    async def changed(self, step: Step, collection: str, ids: Collection[bytes]) -> Dirtied:
        """The keys of its node that a change to these documents makes dirty."""
        return Everything("untraced")

    async def time_passed(self, step: Step, before: Timestamp) -> Dirtied:
        """The keys that may have changed with no event to say so, since the last commit's cut."""
        return ()

    async def next_change(self, step: Step, *, is_idle: bool) -> int | None:
        """A second of the cluster's clock before which `time_passed` will give nothing.

        If the view `is_idle`, it is worth looking further ahead.
        """
        return None


@dataclass(eq=False, kw_only=True)
class Head(Operator, ABC):
    """The operator that a node starts with. By default, all of its output falls under one key."""

    strategy: str
    """What a status calls a plan that ends with it."""
    reason: str
    key_expression: Any = None
    """Gives, for a document that `read` gave, the value that `key_of` makes its key from."""
    scans: str | None = None
    """The collection whose documents it gives as they are."""
    order: Mapping[str, Any] = field(default_factory=dict)
    """An earlier `$sort`, whose fields it puts in the tag of each document."""
    is_periodic: bool = False
    """Whether its output can change at times that nothing tells, so that it needs `refresh_every`."""

    @abstractmethod
    def read(self, step: Step, selection: Selection) -> Queries:
        """Queries that together give the documents under these keys."""

    def row(self, step: Step, document: bytes) -> Row | bytes:
        """What a document of its node's output is to readers, if that node is the last."""
        return step.row(document)

    def key_of(self, value: bytes) -> bytes:
        return ONLY_KEY

    def value_of(self, key: bytes) -> bytes:
        """The inverse of `key_of`, but for the spelling of numbers."""
        return key

    def subject(self, key: bytes) -> Subject:
        return Subject("group", None, self.value_of(key))

    def key_at(self, end: bytes) -> bytes:
        """The key that `end_of_range` stopped at."""
        return end

    async def size(self, step: Step, at_most: int) -> int:
        """Roughly how many documents it has to read for all keys."""
        return 0

    async def end_of_range(self, step: Step, span: KeyRange, size: int) -> bytes | None:
        """The key up to which the span has about `size` documents to read, or None if it has fewer."""
        return None


def documents_in(entry: Entry) -> int:
    """How many documents it stands for, if its inlet has no table. A combined entry says so in `n`."""
    return int.from_bytes(entry[b"n"][1:], "little") if b"n" in entry else 1


async def gather_keys(step: Step, query: Query, found: set[bytes]) -> bool:
    """Add the keys that the query gives. False if they are too many."""
    async with aclosing(step.batches(query)) as batches:
        async for batch in batches:
            found.update(map(raw.canonical, batch))
            if len(found) > step.max_keys:
                return False
    return True
