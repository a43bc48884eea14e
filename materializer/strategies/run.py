"""What a strategy is given for one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bson import Timestamp

from materializer.feed.causes import Cause
from materializer.feed.snapshots import MANY, Batches, Snapshot
from materializer.pipeline.stages import Pipeline
from materializer.planner import Plan
from materializer.strategies.state import GroupStore
from materializer.targets.diff import Diff


class Rebuild(Exception):
    """The run cannot go on incrementally, or would cost more that way."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


@dataclass(frozen=True)
class Span:
    """The `_id`s after one value and through another. An empty bound is open."""

    after: Sequence[Any] = ()
    through: Sequence[Any] = ()

    @property
    def is_whole(self) -> bool:
        return not (self.after or self.through)

    @property
    def stages(self) -> Pipeline:
        """Unlike a query's `$gt`, an expression's compares across types, and it still uses the index."""
        bounds = [{"$gt": ["$_id", {"$literal": value}]} for value in self.after]
        bounds += [{"$lte": ["$_id", {"$literal": value}]} for value in self.through]
        return [{"$match": {"$expr": {"$and": bounds}}}] if bounds else []


@dataclass
class Run:
    """Moves a view from the cut of `before` to that of `now`."""

    plan: Plan
    as_of: Timestamp
    before: Snapshot
    now: Snapshot
    diff: Diff
    max_ids: int
    store: GroupStore | None = None
    changed: Mapping[str, set[bytes]] = field(default_factory=dict)
    built: Span = Span()
    """The part of the source that the view covers so far."""
    adding: Span | None = None
    """The part that this run adds. The first run of a rebuild has it start at the beginning."""
    adding_size: int = 0
    """Roughly how many documents that is."""
    published: Span | None = Span()
    """The stored groups that have their rows so far."""
    publishing: Span | None = None

    @property
    def covered(self) -> Span:
        """The part of the source that the view covers after this run."""
        return self.built if self.adding is None else Span(through=self.adding.through)

    @property
    def is_whole(self) -> bool:
        return self.adding is not None and self.adding.is_whole

    @property
    def groups(self) -> GroupStore:
        assert self.store is not None
        return self.store

    def source(self, snapshot: Snapshot, pipeline: Pipeline) -> Batches:
        many = self.adding is not None or sum(map(len, self.changed.values())) > MANY
        return snapshot.batches(self.plan.source, pipeline, self.plan.collation, many=many)
