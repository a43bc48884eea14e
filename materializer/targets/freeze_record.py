"""What a target's record keeps, so that its frozen rows outlast the view that froze them.

It has the view's rule as `freeze`, with its `zone` and the `life` of its documents, and the `floors` that
earlier rules have left. A view that gives the target up leaves the `freezing` of its state there, for the
next view to go on from.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bson import Timestamp

from materializer.plan import Plan
from materializer.records import LEASES, TARGETS
from materializer.records.migrations import current_lease
from materializer.targets.freezing import before, expired_by, life_of
from materializer.targets.naming import prefix_of
from materializer.views.definition import Definition, Freeze
from storage.server.driver import Database, Document, bookkeeping, find, resolved
from storage.values import raw

_LEFT = ("whole_at", "behind", "kept", "kept_dates", "partial", "late")
_FROZEN = [{"freeze": {"$ne": None}}, {"floors.0": {"$exists": True}}]


class Heritage(NamedTuple):
    """What a view finds of earlier rules, when it opens its target."""

    floors: list[Document]
    after: float
    """That of the rule which held until now, or 0."""
    left: Document
    """The `freezing` that earlier views have left, if the view has none of its own for this target."""


async def keep_rule(
    db: Database, record: Document, view: Definition, plan: Plan, checkpoint: Document, now: Timestamp
) -> Heritage:
    """Note the view's rule in its target's record, with a floor for each rule that it replaces."""
    records, rule = bookkeeping(db, TARGETS), view.freeze
    life = life_of(view, plan, rule.after) if rule else None
    own = _to_leave(checkpoint, record["_id"])
    left = own or record.get("freezing", {})
    others = [] if own else await other_records(db, view)
    right_at, behind = left.get("whole_at") or now, left.get("behind", {})
    # Documents expire unseen only for the view that wrote the rows last.
    seen_until = right_at if any(_is_later(other, left) for other in others) else now
    floors = floors_under(record, rule, right_at, behind, seen_until)
    if life and life > (record.get("life") or math.inf):  # a longer life does not bring documents back
        floor = _floor_of(record, right_at, behind, seen_until)
        floors = _highest([*floors, *[floor] * ("after" in floor)])
    for other in others:
        moved = _moved_floors(other, record, now, is_later=_is_later(other, left))
        floors, left = _highest([*floors, *moved]), _moved(other, record, left)
    noted: Document = {"freeze": rule and {"field": rule.field, "after": rule.after}}
    noted |= {"zone": plan.zone, "life": life, "floors": floors}
    if any((record.get(name) or None) != (value or None) for name, value in noted.items()):
        mine = {"_id": record["_id"], "owner": record["owner"], "freeze": record.get("freeze")}
        await records.update_one(mine, {"$set": noted})
    return Heritage(floors, (record.get("freeze") or {}).get("after", 0), {} if own else left)


async def other_records(db: Database, view: Definition) -> list[Document]:
    """The records of the same rows from before a move between `partition` and `partition_by`."""
    if view.partition_by is None and view.partition is None:
        return []
    of_other_kind = {"target": view.target, "partition_by": None if view.partition_by else {"$ne": None}}
    return await find(bookkeeping(db, TARGETS), {**of_other_kind, "$or": _FROZEN})


async def leave_freezing(db: Database, view: str, keep: str | None = None) -> None:
    """Note in a view's targets, except the one to `keep`, what its state knows of their frozen rows."""
    records = bookkeeping(db, TARGETS)
    for record in await find(records, {"owner": view, "_id": {"$ne": keep}, "$or": _FROZEN}):
        for lease in await find(bookkeeping(db, LEASES), {"_id": view}):
            if left := _to_leave(current_lease(lease)["checkpoint"], record["_id"]):
                await resolved(records.update_one({"_id": record["_id"]}, {"$set": {"freezing": left}}))


async def forget_floors(db: Database, record_id: str) -> None:
    """Note that all rows of a target are being computed again."""
    await bookkeeping(db, TARGETS).update_one({"_id": record_id}, {"$unset": {"floors": "", "freezing": ""}})


async def forget_rules(db: Database, record: Document) -> None:
    """Note that the rows of a record are being deleted, which under `partition_by` are all of the target."""
    which = (
        {"target": record["target"], "owner": None} if record.get("partition_by") else {"_id": record["_id"]}
    )
    fields = dict.fromkeys(("freeze", "zone", "life", "floors", "freezing"), "")
    await resolved(bookkeeping(db, TARGETS).update_many(which, {"$unset": fields}))


def floors_under(
    record: Document,
    rule: Freeze | None,
    right_at: Timestamp,
    behind: Document | None = None,
    now: Timestamp | None = None,
) -> list[Document]:
    """Those that a target has once this is its view's rule, if its rows were last right at that time."""
    floors, old = list(record.get("floors", ())), record.get("freeze")
    if old and (rule is None or (old["field"], old["after"]) != (rule.field, rule.after)):
        floors.append(_floor_of(record, right_at, behind or {}, now or right_at))
    return _highest(floors)


def _floor_of(record: Document, right_at: Timestamp, behind: Document, now: Timestamp) -> Document:
    """What the record's rule had frozen, and what it would keep now because documents may have expired."""
    field, after = record["freeze"]["field"], record["freeze"]["after"]
    gone = min(before(now, after), expired_by(now, record.get("life") or math.inf))
    earlier = {prefix: max(before(time, after), gone) for prefix, time in behind.items()}
    floor = {"field": field, "before": max(before(right_at, after), gone), "zone": record.get("zone")}
    is_unsettled = gone > before(min([right_at, *behind.values()]), after)
    return floor | ({"behind": earlier} if earlier else {}) | ({"after": after} if is_unsettled else {})


def _highest(floors: Sequence[Document]) -> list[Document]:
    """The floors that no other covers."""
    by_place = {
        (*map(floor.get, ("field", "prefix", "zone", "after")), *floor.get("behind", ())): floor
        for floor in sorted(floors, key=lambda floor: floor["before"])
    }
    return list(by_place.values())


def _to_leave(checkpoint: Document, record_id: str) -> Document:
    """What a checkpoint knows of this target. It is empty unless the rows there have once been right."""
    freezing = checkpoint.get("freezing", {})
    time = checkpoint.get("right_at" if checkpoint.get("torn") else "time") or freezing.get("whole_at")
    if freezing.get("target", record_id) != record_id or time is None:
        return {}
    return {**{name: freezing[name] for name in _LEFT if name in freezing}, "whole_at": time}


def _prefix(record: Document) -> str:
    return prefix_of(raw.tagged(record["partition"]))


def _is_later(other: Document, left: Document) -> bool:
    """Whether the other record's view wrote the rows after the one that has left this."""
    theirs = other.get("freezing")
    return bool(theirs and not (left.get("whole_at") and left["whole_at"] >= theirs["whole_at"]))


def _moved_floors(other: Document, record: Document, now: Timestamp, *, is_later: bool) -> list[Document]:
    """The floors for rows that a view with `partition` left to one with `partition_by`, or the reverse."""
    left = other.get("freezing", {})
    floors = floors_under(
        other, None, left.get("whole_at") or now, left.get("behind"), now if is_later else None
    )
    if record.get("partition_by"):
        return [{**floor, "prefix": _prefix(other)} for floor in floors]
    own = _prefix(record)
    return [
        {**floor, "prefix": None, "before": floor.get("behind", {}).get(own, floor["before"]), "behind": {}}
        for floor in floors
        if floor.get("prefix") in (None, own)
    ]


def _moved(other: Document, record: Document, left: Document) -> Document:
    """Add what the other record has on the same rows, if its view wrote them later."""
    if not _is_later(other, left):
        return left
    theirs: Document = other["freezing"]
    if not record.get("partition_by"):
        own = _prefix(record)
        late = [{**each, "prefix": ""} for each in theirs.get("late", ()) if each["prefix"] in (None, own)]
        time = theirs.get("behind", {}).get(own, theirs["whole_at"])
        return {**theirs, "whole_at": time, "behind": {}, "late": late}
    return left | {
        "behind": {**left.get("behind", {}), _prefix(other): theirs["whole_at"]},
        "late": [
            *left.get("late", ()),
            *({**each, "prefix": _prefix(other)} for each in theirs.get("late", ())),
        ],
        "partial": sorted({*left.get("partial", ()), *theirs.get("partial", ())}),
        "kept": left.get("kept", 0) + theirs.get("kept", 0),
        "kept_dates": sorted([*left.get("kept_dates", ()), *theirs.get("kept_dates", ())]),
    }
