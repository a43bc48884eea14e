"""The record of late documents: how many came for which frozen dates, in a bounded number of *spans*.

    {"prefix": "", "first": 1738281600000, "last": 1738281600000, "count": 12, "some": [["events", {"k": 7}]],
     "from": "2025-01-31", "to": "2025-01-31", "safe_until": 1738886400000}

A span has one date of one partition until there are too many, which are then merged. Its `prefix` is None if
it is of several partitions. One that `is_unread` stands for changes that could not be read, and counts once.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from more_itertools import map_reduce

from materializer.plan import Plan
from materializer.targets.freezing import Thaw
from materializer.targets.row_dates import DAY, spelled
from storage.server.driver import Document
from storage.values.raw import Wrapped

_MOST_SPANS, _MOST_NAMED, _LONGEST_ID = 200, 10, 200
_COARSER: Sequence[Callable[[Document], Hashable]] = (
    lambda span: (span["prefix"], span["first"], span["last"]),
    lambda span: (span["prefix"], span["first"] // DAY),
    lambda span: span["first"] // DAY,
    lambda span: span["first"] // (32 * DAY),
    lambda span: None,
)


class Late(NamedTuple):
    """One insert or update that falls under frozen dates."""

    prefix: str | None
    first: float
    last: float
    collection: str | None = None
    id: Wrapped | None = None


def with_late(spans: Sequence[Document], found: Iterable[Late], plan: Plan) -> list[Document]:
    """Count more late documents."""
    known = [*(span for span in spans if not span.get("is_unread")), *map(_span_of, found)]
    groups = next(each for by in _COARSER if len(each := map_reduce(known, by)) <= _MOST_SPANS)
    merged = (_spelled(_merged(same), plan) for same in groups.values())
    return [
        *sorted(merged, key=lambda span: span["first"]),
        *(span for span in spans if span.get("is_unread")),
    ]


def with_unread(spans: Sequence[Document], settled: float, plan: Plan) -> list[Document]:
    """Note that any row from before this date may have missed a late document."""
    unread: Document = {
        "prefix": None,
        "first": settled,
        "last": settled,
        "count": 1,
        "some": [],
        "is_unread": True,
    }
    return [*(span for span in spans if not span.get("is_unread")), _spelled(unread, plan)]


def without_thawed(
    spans: Sequence[Document], thaws: Sequence[Thaw], stopped: Collection[str]
) -> list[Document]:
    """Those that a build with these thaws has not taken in."""

    def is_taken_in(span: Document) -> bool:
        if span["prefix"] in stopped or (stopped and span["prefix"] is None):
            return False
        return any(all(thaw.covers(span[end], span["prefix"]) for end in ("first", "last")) for thaw in thaws)

    return [span for span in spans if not is_taken_in(span)]


def count_late(spans: Iterable[Document]) -> int:
    return sum(span["count"] for span in spans)


def _span_of(late: Late) -> Document:
    some = [[late.collection, bytes(late.id)]] if late.id and len(late.id) <= _LONGEST_ID else []
    return {"prefix": late.prefix, "first": late.first, "last": late.last, "count": 1, "some": some}


def _merged(spans: Sequence[Document]) -> Document:
    prefix, *others = {span["prefix"] for span in spans}
    named = dict.fromkeys(tuple(each) for span in spans for each in span["some"])
    return {
        "prefix": None if others else prefix,
        "first": min(span["first"] for span in spans),
        "last": max(span["last"] for span in spans),
        "count": count_late(spans),
        "some": list(map(list, named))[:_MOST_NAMED],
    }


def _spelled(span: Document, plan: Plan) -> Document:
    """Add what a client needs for the command, so that it can do without the plan."""
    ends = {"from": spelled(span["first"], plan.dating), "to": spelled(span["last"], plan.dating)}
    return span | ends | {"safe_until": span["first"] + 1000 * (plan.shortest_life or math.inf)}
