"""What the planner is told, and what it decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from materializer.pipeline.identity import Identity
from materializer.pipeline.origin import Origin
from materializer.pipeline.stages import Path, Pipeline

Strategy: TypeAlias = Literal["rerun", "rows", "regroup", "delta", "staged"]


@dataclass(frozen=True)
class Facts:
    """What the server's catalog says about one name."""

    kind: Literal["missing", "collection", "capped", "timeseries", "view"] = "missing"
    uuid: str | None = None
    collation: Mapping[str, Any] | None = None
    view_on: str = ""
    pipeline: Pipeline = ()


@dataclass(frozen=True)
class Input:
    """One collection that a view reads."""

    fields: frozenset[str] | None
    """The top-level fields that matter, or None for all."""
    confined: bool
    reruns: str | None = None
    """Why a change to it costs a rerun, if it does."""


@dataclass(frozen=True)
class Join:
    """A `$lookup` whose changes can be traced back to what they touch."""

    collection: str
    foreign: Path
    local: Origin
    """Where the joined value is: in the documents of `parent`, else in the groups or the source."""
    parent: "Join | None" = None
    on_groups: bool = False
    traces_null: bool = False
    traces_arrays: bool = False
    """A changed document that joins as null, or holds an array, costs a rerun unless these are set."""
    scans: bool = False
    """An unwound array may hold arrays, whose elements join though no index has them."""


@dataclass(frozen=True)
class Group:
    spec: Mapping[str, Any]
    components: tuple[Any, ...]
    """The expressions that make up the key."""
    names: tuple[str, ...] | None
    """Their names, if the key is a document."""
    origins: tuple[Origin | None, ...]
    """For each, the field of the source that an index can find it in."""
    additive: bool
    """Whether a group can be adjusted by the documents that left and came."""
    spelled: bool
    """Whether later stages turn numbers into text, so that 2 and 2.00 differ."""

    @property
    def has_extremes(self) -> bool:
        return any(spec.keys() & {"$min", "$max"} for name, spec in self.spec.items() if name != "_id")


@dataclass(frozen=True)
class Plan:
    """`pipeline` gives the whole result. For an incremental strategy, so do `head`, `group`, `after`
    and `tail` in a row, though perhaps in another order."""

    strategy: Strategy
    reason: str
    source: str
    pipeline: Pipeline
    identity: Identity
    inputs: Mapping[str, Input]
    scope: Mapping[str, Any] = field(default_factory=dict)
    collation: Mapping[str, Any] | None = None
    order: tuple[tuple[str, int], ...] = ()
    """The last `$sort`, in fields of the rows."""
    periodic: bool = False
    """Whether the result can change with no event to say so."""
    blind: bool = False
    """Whether writes to an input give no events."""
    advice: str = ""
    head: Pipeline = ()
    group: Group | None = None
    after: Pipeline = ()
    tail: Pipeline = ()
    joins: tuple[Join, ...] = ()
