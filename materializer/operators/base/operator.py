"""What the engine asks of an operator.

An operator says which tables it has, which keys of its node a change makes dirty, and which queries give the
documents under some keys. It never compares, pages, retries or commits. Two invariants bind it:

- If a key's output can differ between two cuts, `changed`, `time_passed` or an inlet's `absorb` gives that
  key. Giving more keys is harmless.
- The queries for a key depend only on the sources at the cut and on the tables, so that evaluating a key
  again, or as part of another selection, gives the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from bson import Timestamp

from materializer.causes import Cause
from materializer.operators.base.context import Batches, Context, Pending
from materializer.operators.base.description import Description
from materializer.operators.base.key_spaces import KeySpace
from materializer.operators.base.keys import KeyRange, Selection
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import Table
from materializer.pipeline.stages import Pipeline, Stage
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Key, Tagged, Wrapped

Entry: TypeAlias = dict[bytes, Tagged]
"""The fields of an entry."""


@dataclass(frozen=True)
class Everything:
    """In place of dirty keys: all of them."""

    cause: Cause


Dirtied: TypeAlias = Iterable[Key] | KeyRange | Everything
"""A range has no upper end, and suits only a node whose output goes to a table."""


class Subject(NamedTuple):
    """What a key stands for, in terms that a user knows."""

    kind: Literal["document", "group", "window", "row"]
    collection: str | None
    value: Wrapped


@dataclass(eq=False, kw_only=True)
class Operator:
    """Follows something that a node reads."""

    description: Description
    tables: list[Table] = field(default_factory=list)
    watches: frozenset[str] = frozenset()
    """The collections whose changes `changed` is told of."""
    untraced: Mapping[str, str] = field(default_factory=dict)
    """The collections of which any change makes all keys dirty, each with the reason."""

    @property
    def read_at_once(self) -> frozenset[str]:
        """The watched collections that its stages read other than a document at a time, in one command."""
        return self.watches

    async def changed(self, context: Context, collection: str, ids: Collection[Wrapped]) -> Dirtied:
        """The keys of its node that a change to these documents makes dirty."""
        return Everything("untraced")

    async def time_passed(self, context: Context, before: Timestamp) -> Dirtied:
        """The keys that may have changed since an earlier cut, with no event to say so."""
        return ()


class Timer(Operator, ABC):
    """An operator that can tell when time alone will next change its node's output."""

    @abstractmethod
    async def next_change(self, context: Context, *, is_idle: bool) -> int | None:
        """A second of the cluster's clock before which `time_passed` will give nothing.

        If the view `is_idle`, it is worth looking further ahead.
        """


@dataclass(eq=False, kw_only=True)
class Head(Operator, ABC):
    """The operator that a node starts with. By default, all of its output falls under one key."""

    keys: KeySpace = field(default_factory=KeySpace)
    key_expression: Any = None
    """An expression for the key of an output document, such as `"$_id"`."""
    scans: str | None = None
    """The user's collection whose documents it gives as they are."""
    groups_by: Stage | None = None
    """The `$group` or window stage whose groups its keys are."""
    repeats_keys: bool = True
    """Whether it can give several documents under one key."""
    place_expression: Any = None
    """An expression that tells those documents apart, if there is one."""
    order: Mapping[str, Any] = field(default_factory=dict)
    """An earlier `$sort`, whose fields it puts in the tag of each document."""
    is_periodic: bool = False
    """Whether its output can change at times that nothing tells, so that it needs `refresh_every`."""
    keeps_history: bool = False
    """Whether its last output outlasts the documents that gave it, so that a rebuild would lose some."""

    @abstractmethod
    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        """Queries that together give the documents under these keys."""

    async def still_readable(
        self, context: Context, selection: Selection, right_at: Timestamp | None
    ) -> Selection | None:
        """Those of the dirty keys that can be evaluated again. The others keep their last output.

        `right_at` is the last cut at which the view was right, or None during a build.
        """
        return selection

    def subject(self, key: Key) -> Subject:
        """What to call the key if it fails."""
        return Subject("group", None, key)


Absorb: TypeAlias = Callable[[Context, Sequence[Entry], Sequence[Entry]], Awaitable[Dirtied]]


async def _nothing(context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
    return ()


@dataclass(frozen=True)
class Summary:
    """A table with one document for each group of an inlet's entries, and how a build makes it."""

    table: Table
    stages: Pipeline
    """From all entries to the table's documents. They fail on values that only Python can add up."""
    parts: Callable[[int], Pipeline]
    """The stages to use if those fail, given the number of entries. They give *parts* of groups, each with
    the wrapped key of its `group`, and an `order` within that."""
    merge: Callable[[Batches], Batches]
    """Makes the documents from the parts, which come in that order. Each group's have a `number` from 1."""


@dataclass(frozen=True)
class Inlet:
    """How the output of a node reaches an operator."""

    table: Table | None
    """Holds the last output. Without one, the snapshot at the previous cut gives it."""
    entry: Document
    """The fields of an entry, as expressions on a document of that output."""
    absorb: Absorb = _nothing
    """Is told once of the entries that left and came, and gives the keys that they make dirty.

    With a table, these are all of the table's uncommitted writes.
    """
    reads: frozenset[str] | None = None
    """The top-level fields that entries need, or None for all."""
    is_ordered: bool = False
    """Whether the order of the entries matters. They can then refer to the fields of the last `$sort`."""
    combining: Pipeline = ()
    """With no table: stages that turn many entries into a few, which `absorb` also takes."""
    summary: Summary | None = None
    """The table that `absorb` keeps, if it keeps one."""
    holds: Literal["entries", "named rows", "unnamed rows"] = "entries"
    """The engine adds their keys to named rows. Unnamed ones get a digest, which only Python can make."""


def documents_in(entry: Entry) -> int:
    """How many documents an entry stands for. A combined one says so in `count`."""
    return raw.integer(entry[b"count"]) if b"count" in entry else 1
