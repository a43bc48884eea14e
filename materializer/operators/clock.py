"""Clock: a row-local stage that compares a value of the document with `$$NOW`, or a time derived from it.

Its plain twin is the stage with `$$NOW` set to the step's cut. The operator only finds the keys whose value
the moving limit has passed, and the next time at which it will pass one. It would be wrong if the stage used
the clock in any other way. Unless an index of the source has the values, the table `bounds` has those that a
limit can still reach:

    {"_id": {"k": 17}, "value": datetime(2025, 1, 31, 9, 30)}
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bson import DatetimeMS, Timestamp

from materializer.operators.base.context import Context, gather_keys
from materializer.operators.base.description import Description, WantedIndex
from materializer.operators.base.draft import Draft
from materializer.operators.base.operator import Dirtied, Everything, Inlet, Timer
from materializer.operators.base.queries import Query
from materializer.pipeline.analysis.bounds import Bound, at_time, bounds_in, only_rises
from materializer.pipeline.analysis.origin import origin
from materializer.pipeline.expressions import field_path
from materializer.pipeline.stages import Pipeline, Stage
from materializer.pipeline.tags import TAG
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Key, Tagged

_RANGED = frozenset({raw.DATE, raw.INT, raw.LONG, raw.DOUBLE, raw.DECIMAL, raw.TEXT, raw.OBJECT_ID})
"""Between two values of such a type lie only values that a range query finds."""
_AHEAD = f"ahead{TAG}"
"""A variable that no limit binds itself."""
_HORIZONS = (60, 3600, 86400)
"""Seconds. A limit such as "a month ago" can also move backwards, so every second ahead has to be tried."""


@dataclass(eq=False, kw_only=True)
class TimeBound(Timer):
    """Makes the keys dirty whose value a moving limit has passed."""

    limits: Sequence[Any]
    collection: str
    """The source, or a table of each key's values."""
    path: str
    key_path: str
    scope: Mapping[str, Any]

    async def time_passed(self, context: Context, before: Timestamp) -> Dirtied:
        found: set[Key] = set()
        if before.time == context.as_of.time:
            return found
        for then, now in zip(*await self._limits_at(context, before.time, context.as_of.time), strict=True):
            if then == now:
                continue
            if raw.kind_of(then) != raw.kind_of(now) or raw.kind_of(now) not in _RANGED:
                return Everything("untraced")
            between = [self._where({b"$gte": low, b"$lte": high}) for low, high in ((then, now), (now, then))]
            stages: Pipeline = [{"$match": {"$or": between}}, {"$replaceWith": {"k": self.key_path}}]
            if not await gather_keys(context, Query(self.collection, stages), found):
                return Everything("too_many_changes")
        return found

    async def next_change(self, context: Context, *, is_idle: bool) -> int | None:
        now, horizons = context.as_of.time, _HORIZONS if is_idle else _HORIZONS[:1]
        [limits] = await self._limits_at(context, now)
        known = {
            f"{name}{place}".encode(): value
            for place, limit in enumerate(limits)
            for name, value in (await self._neighbours(context, limit)).items()
        }
        stays = {"$and": [_stays(limit, place) for place, limit in enumerate(self.limits)]}
        moving = {"as": _AHEAD, "cond": {"$not": stays}, "limit": 1}
        firsts = [{"$first": {"$filter": {"input": {"$range": [1, end]}, **moving}}} for end in horizons]
        given = raw.document({**known, b"now": raw.tagged(DatetimeMS(1000 * now))})
        wait = {"$replaceWith": {"seconds": {"$ifNull": [*firsts, horizons[-1]]}}}
        [found] = await context.read(Query(None, later=[wait], documents=[given]))
        return now + int(raw.loosely(found)["seconds"])

    async def _limits_at(self, context: Context, *seconds: int) -> list[list[Tagged]]:
        times = [raw.document({b"now": raw.tagged(DatetimeMS(1000 * each))}) for each in seconds]
        stage = {"$replaceWith": {"k": at_time(list(self.limits), "$now")}}
        found = await context.read(Query(None, later=[stage], documents=times))
        return [raw.items(raw.first_value(each)) for each in found]

    async def _neighbours(self, context: Context, limit: Tagged) -> dict[str, Tagged]:
        """The limit, and the nearest stored value on each side of it that has one."""
        if raw.kind_of(limit) not in _RANGED:
            return dict.fromkeys(("limit", "low", "high"), limit)
        low, high = self._nearest("low", b"$lte", limit, -1), self._nearest("high", b"$gte", limit, 1)
        both = [*low, {"$unionWith": {"coll": self.collection, "pipeline": high}}]
        found = [
            pair for each in await context.read(Query(self.collection, both)) for pair in raw.elements(each)
        ]
        return {"limit": limit, **{name.decode(): value for name, value in found}}

    def _nearest(self, name: str, side: bytes, limit: Tagged, way: int) -> list[Stage]:
        is_whole = {"$expr": {"$not": {"$isArray": f"${self.path}"}}}
        found = {"$match": {**self._where({side: limit}), **is_whole}}
        return [found, {"$sort": {self.path: way}}, {"$limit": 1}, {"$replaceWith": {name: f"${self.path}"}}]

    def _where(self, condition: dict[bytes, Tagged]) -> Document:
        return {**self.scope, self.path: raw.sendable(raw.document(condition))}


def lower(draft: Draft, stages: Pipeline) -> int:
    by_value: dict[bytes, list[Bound]] = {}
    for bound in bounds_in(stages[0]):
        by_value.setdefault(raw.tagged([bound.value, bound.guards]), []).append(bound)
    for bounds in by_value.values():
        draft.open.joins.append(_clock(draft, bounds[0], [bound.limit for bound in bounds]))
    return draft.take(stages[0]) if by_value else 0


def _clock(draft: Draft, bound: Bound, limits: list[Any]) -> TimeBound:
    value, guards = bound.value, [{"$match": guard} for guard in bound.guards]
    node, scope, field = draft.open, draft.scope_of(draft.source), field_path(value)
    title = f"Clock on {'.'.join(field or ('a computed value',))}"
    description = Description(title, node.head.description.key, "the documents that crossed the bound")
    common: dict[str, Any] = {"description": description, "limits": limits}
    found = origin(node.stages, field) if field and draft.is_on_source else None
    path = ".".join(found.path) if found and found.is_direct else None
    if path and draft.facts[draft.source].orders({path: 1}, scope):
        return TimeBound(**common, collection=draft.source, path=path, key_path="$_id", scope=scope)
    holds = "the value that each key compares with the clock"
    table = draft.entries("bounds", holds, draft.index([("value", 1)]))
    clock = TimeBound(
        **common,
        tables=[table],
        collection=table.alias,
        path="value",
        key_path=f"${table.id_field}.k",
        scope={},
    )
    entry = {"value": {"$cond": [{"$isArray": "$value"}, "$$REMOVE", "$value"]}}
    values: list[Stage] = [{"$replaceWith": {"value": value}}, {"$match": {"value": {"$exists": True}}}]
    if all(map(only_rises, limits)):  # so a value that they have passed is never crossed again
        values.append({"$match": {"$expr": {"$or": [{"$gte": ["$value", limit]} for limit in limits]}}})
    node.feed(clock, Inlet(table, entry), [*node.stages, *guards, *values])
    if path:
        keys = dict.fromkeys([*scope, path], 1)
        description.wanted_indexes.append(WantedIndex(draft.source, keys, f"to save the table {table.name}"))
    return clock


def _stays(limit: Any, place: int) -> Document:
    """Whether, `_AHEAD` seconds from now, the limit has reached no stored value."""
    now, low, high = (f"${name}{place}" for name in ("limit", "low", "high"))
    is_inside = [
        {"$eq": [{"$type": "$$then"}, {"$type": now}]},
        {"$or": [{"$eq": [{"$type": low}, "missing"]}, {"$lt": [low, "$$then"]}]},
        {"$or": [{"$eq": [{"$type": high}, "missing"]}, {"$lt": ["$$then", high]}]},
    ]
    then = at_time(limit, {"$add": ["$now", {"$multiply": [f"$${_AHEAD}", 1000]}]})
    return {"$let": {"vars": {"then": then}, "in": {"$or": [{"$eq": ["$$then", now]}, {"$and": is_inside}]}}}
