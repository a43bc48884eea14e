"""A plan while it is being lowered: the complete nodes, and the open one that stages are added to."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from materializer.operators.base.node import Node
from materializer.operators.base.operator import Head, Inlet, Operator
from materializer.operators.base.tables import SIMPLE, Collation, Index, Table
from materializer.pipeline.analysis.order import order_shows
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline, Stage


class Lowering(Protocol):
    """How an operator has its sub-pipelines lowered."""

    def from_source(self, draft: "Draft", pipeline: Pipeline) -> None: ...

    def onward(self, draft: "Draft", stages: Pipeline) -> None: ...


@dataclass
class Draft:
    source: str
    facts: Mapping[str, Facts]
    scope_of: Callable[[str], Mapping[str, Any]]
    """The filter that confines a collection to the view's partition."""
    fields: Mapping[str, frozenset[str] | None]
    """For each collection, the top-level fields that the view reads, or None for all."""
    lowering: Lowering
    stores_old_values: bool
    copies_sources: bool
    collation: Collation
    is_sharded: bool
    densifies_nothing: bool
    followed: frozenset[str]
    """The collections that are targets of views which this one follows."""
    is_together: bool
    turns_joins: bool
    """Whether a join from the one to the many may be kept from the side of the many."""
    open: Node = field(init=False)
    nodes: list[Node] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    copied: set[str] = field(default_factory=set)
    """The collections that are joined through a copy."""
    trunk: "Draft | None" = None
    """The draft whose open node this one goes on from, as one of several."""
    ends_in_order: bool = False
    """Whether order matters to what comes after the stages that the rules are given."""

    @property
    def is_collated(self) -> bool:
        return self.collation != SIMPLE

    def must_copy(self, collections: Set[str]) -> bool:
        """Whether one command cannot read these collections as they are.

        A command has one snapshot, and a followed view's rows are right at a later one than the others. The
        rows of a view that is `together` with this one are in no snapshot until both have committed. A
        command also has one database.
        """
        if len({self.facts[name].database for name in collections}) > 1:
            return True
        return bool(self.followed & collections) and (self.is_together or len(collections) > 1)

    def table(self, kind: str, holds: str, *indexes: Index) -> Table:
        self.tables.append(Table(f"{kind}{len(self.tables) + 1}", holds, list(indexes)))
        return self.tables[-1]

    def entries(self, kind: str, holds: str, *indexes: Index, of: Head | None = None) -> Table:
        """A table for the last output of the open node, or of the node with this head."""
        keys = (of or self.open.head).keys
        table = self.table(kind, holds, *indexes)
        if not keys.fit_in_an_id or self.is_collated or keys.collation != SIMPLE:
            table.id_field, table.id_collation = "id", keys.collation
            table.indexes.append(Index((("id", 1),), keys.collation))
        return table

    def index(self, keys: Iterable[tuple[str, int]]) -> Index:
        """An index that compares as the view does. A `$sort` may give a direction as a double."""
        return Index(tuple((path, int(way)) for path, way in keys), self.collation)

    def take(self, *stages: Stage) -> int:
        """Add row-local stages to the open node."""
        self.open.stages += stages
        return len(stages)

    def close(self, reader: Operator, inlet: Inlet) -> None:
        """Pass the open node's output to an operator."""
        self.open.feed(reader, inlet)
        if self.open not in self.nodes:
            self.nodes.append(self.open)

    def follow(self, head: Head, inlet: Inlet) -> None:
        """Close the open node, and open one that reads it."""
        self.close(head, inlet)
        self.open = Node(head)

    def shows_order(self, later: Pipeline) -> bool:
        return order_shows(later, at_end=self.ends_in_order)

    def on(self, collection: str, *, ends_in_order: bool) -> Self:
        """A draft for a sub-pipeline on another collection. Its nodes are still to be added to this one's."""
        own: dict[str, Any] = {"nodes": [], "trunk": None, "ends_in_order": ends_in_order}
        return replace(self, source=collection, stores_old_values=True, **own)

    def fork(self) -> Self:
        """A draft for one of several sub-pipelines that read the open node."""
        fork = replace(self, trunk=self, stores_old_values=True, ends_in_order=True)
        fork.open = self.open
        return fork

    @property
    def has_plain_keys(self) -> bool:
        """Whether no collation affects the open node's keys or its stages."""
        return not self.is_collated and self.open.head.keys.collation == SIMPLE

    @property
    def is_on_source(self) -> bool:
        """Whether the open node's keys are the ids of the source, so that its indexes can find them."""
        return self.open.head.scans == self.source and self.has_plain_keys
