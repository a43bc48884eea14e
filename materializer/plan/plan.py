"""What planning is told, and what it decides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from materializer.databases import qualified
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Head, Operator, Timer
from materializer.operators.base.tables import SIMPLE, Index, Table
from materializer.pipeline.analysis.identity import Identity
from materializer.pipeline.partitions import Partitioning
from materializer.pipeline.stages import Pipeline, collections_in, must_be_first
from materializer.plan.dating import Dating
from materializer.plan.owned import Owned

RowsBy: TypeAlias = Literal["identity", "group", "key", "result"]
"""What a key of the last node is: a row's identity, a partition and a group's `_id`, a row's key, or all."""

FAILURES = Table("failures", "what is skipped, with the cause", [Index((("node", 1), ("key", 1)), SIMPLE)])


@dataclass(frozen=True)
class Setting:
    """Where a view is kept, as far as that decides its plan."""

    partition_field: str
    sharded: bool = False
    has_own_row_key: bool = False
    is_target_partitioned: bool = False
    densifies_nothing: bool = False
    """Whether the server's `$densify` fills fixed bounds even if no document has a value."""
    followed: Sequence[str] = ()
    """The collections that are targets of views which it follows. Each is read at a time of its own."""
    lives: Sequence[tuple[str, float]] = ()
    """For a view with `freeze`: the targets of other views, each with the seconds until its rows shrink."""


@dataclass(frozen=True)
class PlanFallbacks:
    """What steps have found out that planning could not. Each makes the plan more general."""

    by_content: bool = False
    """The rows lack the identity that the pipeline promised."""
    by_row_key: bool = False
    """The stored rows do not tell their identities."""
    copies_sources: bool = False
    """Joined documents change too fast for the rows to follow before the server's snapshots expire."""
    refusal: str | None = None
    """The server's error for a query of the plan, in a case where the pipeline itself succeeds."""
    stores_old_values: bool = False
    """The source is too large to be grouped at one snapshot, and has too many groups to do so in parts."""
    plain_joins: bool = False
    """A join to the many has met an array, or its stages fail on a document that nothing joins."""

    @property
    def are_costly(self) -> bool:
        """Whether some of them do not affect the rows' keys, so that a refresh can drop them."""
        return self.copies_sources or self.stores_old_values or self.plain_joins or self.refusal is not None


@dataclass(frozen=True)
class Input:
    """One collection that a view reads."""

    fields: frozenset[str] | None
    """The top-level fields that matter, or None for all."""
    confined: bool
    reruns: str | None = None
    """Why a change to it costs a pass over all of some node's input, if it does."""


@dataclass(frozen=True)
class Plan:
    strategy: str
    reason: str
    source: str
    scans: Mapping[str, Head]
    """For each input, a head that reads its documents as they are, to look into those that fail."""
    pipeline: Pipeline
    """The rewritten pipeline, which the nodes were made from."""
    as_written: Pipeline
    """The view's own stages, confined to its partition, or under `partition_by` run for each."""
    copied: frozenset[str]
    """The collections that are joined through a copy."""
    nodes: Sequence[Node]
    """Each comes after those that it reads. The output of the last is the result."""
    rows_by: RowsBy
    identity: Identity
    inputs: Mapping[str, Input]
    setting: Setting
    fallbacks: PlanFallbacks
    scope: Mapping[str, Any]
    collation: Mapping[str, Any] | None
    order: tuple[tuple[str, int], ...]
    """The last `$sort`, in fields of the rows."""
    lost_sort_field: str | None
    """The field of that `$sort` from which on the rows do not tell their order."""
    stamp: str | None
    has_no_events: bool
    """Whether writes to an input give no events."""
    advice: tuple[str, ...]
    warnings: tuple[str, ...]
    """Warnings of data that the view will lose, which its author may not intend."""
    shortest_life: float | None
    """The fewest seconds after a row's date at which a TTL index removes one of its documents, if known."""
    dating: Dating | None
    """What the date in `freeze.field` stands for. None with no `freeze`."""
    dated_by: frozenset[str]
    """The collections whose documents give the rows that date."""
    leaves_out_frozen: bool
    """Whether the documents that only frozen rows need are filtered out before a `$group`."""
    partitioning: Partitioning | None
    """Under `partition_by`, where every document of the pipeline carries its partition."""
    unpartitioned: frozenset[str]
    unconfined: frozenset[str]
    """Those, and the collections under them if they are standard views. All their partitions are read."""
    failures: Table | None
    """The table of skipped keys, if the view skips what fails or has `partition_by`."""
    has_turned_joins: bool
    """Whether `PlanFallbacks.plain_joins` would give it other nodes."""
    databases: Mapping[str, str]
    """The source database of each name that is in one. Other names, and tables, are in the daemon's own."""
    into: Owned | None = None
    """The fields that it keeps on the application's documents. No step needs to know of them."""

    def qualified(self, name: str) -> str:
        return qualified(self.databases.get(name), name)

    def spans_databases(self, names: Iterable[str]) -> bool:
        """Whether no one command can read all of these."""
        return bool(self.databases) and len(set(map(self.databases.get, names))) > 1

    @property
    def zone(self) -> str | None:
        """The zone in which the rows' dates are read where they are texts. None is UTC."""
        return self.dating.zone if self.dating else None

    @property
    def operators(self) -> Iterator[Operator]:
        return (operator for node in self.nodes for operator in node.operators)

    def inputs_of(self, *operators: Operator) -> list[int]:
        """The numbers, from 1, of the other nodes whose output goes to these operators."""
        return [
            number
            for number, node in enumerate(self.nodes, 1)
            if any(node.feeds(each) and each not in node.operators for each in operators)
        ]

    @cached_property
    def places(self) -> dict[Operator, int]:
        """The index of each operator's node."""
        return {operator: index for index, node in enumerate(self.nodes) for operator in node.operators}

    @cached_property
    def tables(self) -> list[Table]:
        of_operators = [table for operator in self.operators for table in operator.tables]
        return [*of_operators, *filter(None, [self.failures])]

    @cached_property
    def periodic(self) -> bool:
        """Whether the result can change with no event to say so."""
        return any(node.head.is_periodic for node in self.nodes)

    @cached_property
    def uses_clock(self) -> bool:
        """Whether operators tell when time alone will change the result."""
        return bool(self.timers)

    @cached_property
    def timers(self) -> list[Timer]:
        return [operator for operator in self.operators if isinstance(operator, Timer)]

    @cached_property
    def first_readers(self) -> dict[str, int]:
        """The first node that is told of each collection's changes, in the order of the nodes."""
        found: dict[str, int] = {}
        for index, node in enumerate(self.nodes):
            for name in sorted(name for operator in node.operators for name in operator.watches):
                found.setdefault(name, index)
        return found

    @cached_property
    def only_scanned(self) -> frozenset[str]:
        """The collections that are only read a document at a time, so that changes can be laid over them."""
        if any(must_be_first(stage) for node in self.nodes for stage in node.stages):
            return frozenset()
        return frozenset(self.inputs).difference(*(operator.read_at_once for operator in self.operators))

    @cached_property
    def needs_one_snapshot(self) -> bool:
        """Whether some command reads the target of a followed view along with another collection."""
        followed = set(self.setting.followed)
        return any(len(names) > 1 and followed & names for names in self.read_in_one_command)

    @property
    def read_in_one_command(self) -> list[Set[str]]:
        by_stage = (collections_in([stage]) for node in self.nodes for stage in node.stages)
        return [*(operator.read_at_once for operator in self.operators), *by_stage]

    @cached_property
    def reads_the_past(self) -> bool:
        """Whether the first node's last output comes from the snapshot at the previous cut."""
        return any(edge.inlet.table is None for edge in self.nodes[0].edges)
