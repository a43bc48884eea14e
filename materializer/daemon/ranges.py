"""Cutting a build into ranges of `_id` that each end well within the snapshot window."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from materializer.feed.snapshots import Snapshot, collect
from materializer.pipeline.stages import Pipeline
from materializer.planner import Plan
from materializer.strategies.run import Span
from materializer.strategies.state import GroupStore
from storage.driver import Database

_STEP_SECONDS = 30.0
_SHRINK = 4
_STAY = 1 / 15
"""The share of a step's time for which a build may take further steps at the same cut."""


class Pace:
    """Asking the server for its window takes more than `readWrite`, so this learns from overrunning it."""

    def __init__(self, largest: int) -> None:
        self.limit = self.size = largest
        self._largest = largest
        self._budget = _STEP_SECONDS
        self._moved_on = 0.0
        self._steps: deque[tuple[int, float]] = deque(maxlen=2)
        """Sizes and starts. A step reads at the cut of the one before, so both must fit in the window."""

    @property
    def may_stay(self) -> bool:
        return time.monotonic() - self._moved_on < self._budget * _STAY

    def moved_on(self) -> None:
        """To a new cut."""
        self._moved_on = time.monotonic()

    def begin(self, documents: int) -> None:
        self._steps.append((documents, time.monotonic()))

    def stepped(self, fill: float) -> None:
        """`fill` is the share of one transaction that the step's rows took, if that should bound it."""
        documents, began = self._steps[-1]
        in_time = documents * self._budget / max(time.monotonic() - began, 1e-3)
        # A step that is slow whatever its size, as on a busy server, must not shrink the next to nothing.
        in_time = max(in_time, self.limit / _SHRINK**2)
        self.size = max(1, int(min(in_time, documents / max(fill, 1 / _SHRINK), self._largest)))

    def caught_up(self) -> None:
        self._steps.clear()

    def overran(self) -> bool:
        """Take smaller steps if the last ones were to blame. False if they cannot get smaller."""
        if not self._steps:
            return True
        documents = max(size for size, _ in self._steps)
        self._budget = min(self._budget, time.monotonic() - self._steps[0][1]) / _SHRINK
        self.limit = self.size = max(1, documents // _SHRINK)
        self._steps.clear()
        return documents > 1


async def source_size(db: Database, plan: Plan, at_most: int) -> int:
    """Roughly. A partition is counted only up to `at_most`; past that, the whole collection stands in."""
    whole = int(await db[plan.source].estimated_document_count())
    if not plan.scope or whole <= at_most:
        return whole
    counted = int(await db[plan.source].count_documents(plan.scope, limit=at_most + 1))
    return whole if counted > at_most else counted


async def source_range(snapshot: Snapshot, plan: Plan, after: Sequence[Any], size: int) -> Span:
    """The last range is open, so that it has the documents that are inserted later."""
    # A query's `$gt` is quicker than an expression's, but ends with the `_id`s of one type.
    of_one_type: list[Pipeline] = [[{"$match": {"_id": {"$gt": value}}}] for value in after]
    for rest in (*of_one_type, Span(after).stages):
        stages = [*rest, {"$sort": {"_id": 1}}, *_nth(size)]
        for last in await snapshot.read(plan.source, stages, plan.collation):
            return Span(after, [last["_id"]])
    return Span(after)


async def group_range(store: GroupStore, after: Sequence[Any], size: int) -> Span:
    return Span(after, [last["_id"] for last in await collect(store.between(after, (), *_nth(size)))])


def _nth(number: int) -> list[dict[str, Any]]:
    return [{"$skip": number - 1}, {"$limit": 1}, {"$project": {"_id": 1}}]
