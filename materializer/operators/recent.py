"""Recent: the `$group` of a view with `lookback`, over a time series. Its keys are slices of time.

Its plain twin is the stages on all measurements. Such a collection gives no events, so each refresh takes the
slices that `lookback` reaches for dirty. It is wrong if an older measurement changes, which is the user's
promise that none does. A join can make an older slice dirty, which is then read again unless
some of its measurements may have expired.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from bson import DatetimeMS, Timestamp

from materializer.operators.base.context import Context, Pending
from materializer.operators.base.description import Description
from materializer.operators.base.draft import Draft
from materializer.operators.base.keys import EVERY_KEY, ONLY_KEY, KeyRange, Keys, Selection
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Dirtied, Head
from materializer.operators.base.queries import Query
from materializer.pipeline.analysis.origin import keeps
from materializer.pipeline.analysis.time_slices import REPEATED_MS, SHORTER_THAN_A_DAY, time_slice
from materializer.pipeline.stages import ROW_LOCAL, Pipeline, collections_in, name_of
from materializer.pipeline.tags import TAG, TAGGED_KEY
from storage.values import raw
from storage.values.raw import Key


@dataclass(eq=False, kw_only=True)
class Recent(Head):
    key_expression: str = TAGGED_KEY
    is_periodic: bool = True
    keeps_history: bool = True
    collection: str
    time_field: str
    slices: dict[str, Any]
    lookback: float
    stages: Pipeline

    async def time_passed(self, context: Context, before: Timestamp) -> Dirtied:
        return KeyRange(await self._before_slice(context, _date(before, self.lookback)))

    async def still_readable(
        self, context: Context, selection: Selection, right_at: Timestamp | None
    ) -> Selection | None:
        if right_at is None or (isinstance(selection, KeyRange) and selection.after):
            return selection  # a build, or what `lookback` reaches
        recent = await self._before_slice(context, _date(right_at, self.lookback))
        after = min(recent, await self._before_whole_slices(context) or recent, key=_milliseconds)
        if isinstance(selection, KeyRange):
            return KeyRange(after, selection.through)
        keys = [key for key in selection.keys if _milliseconds(key) > _milliseconds(after)]
        return Keys(keys) if keys else None

    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        stages = self.stages
        starts = selection.keys if isinstance(selection, Keys) else list(filter(None, [selection.after]))
        if starts:
            is_local = "timezone" in self.slices and self.slices.get("unit") not in SHORTER_THAN_A_DAY
            earliest = DatetimeMS(min(map(_milliseconds, starts)) - REPEATED_MS * is_local)
            stages = [{"$match": {self.time_field: {"$gte": earliest}}}, *stages]
        if selection != EVERY_KEY:
            stages = [*stages, {"$match": selection.on(TAG)}]
        return [Query(self.collection, stages)]

    async def _before_whole_slices(self, context: Context) -> Key | None:
        """The last moment before the slices that have lost no measurement, if any is left."""
        oldest: Pipeline = [
            {"$sort": {self.time_field: 1}},
            {"$limit": 1},
            {"$replaceWith": {"k": f"${self.time_field}"}},
        ]
        if not (found := await context.read(Query(self.collection, oldest))):
            return None
        time: Any = DatetimeMS(_milliseconds(raw.canonical(found[0])))
        if (life := await context.life_of(self.collection)) is not None:
            expiring = {"$dateTrunc": {"date": _date(context.as_of, life), **self.slices}}
            length: dict[str, Any] = {
                name: self.slices[name] for name in ("unit", "timezone") if name in self.slices
            }
            following: dict[str, Any] = {
                "startDate": expiring,
                "amount": self.slices.get("binSize", 1),
                **length,
            }
            time = {"$max": [time, {"$dateAdd": following}]}
        return await self._before_slice(context, time)

    async def _before_slice(self, context: Context, time: Any) -> Key:
        """The last moment before the slice that a time is in."""
        just_before = {"$subtract": [{"$dateTrunc": {"date": time, **self.slices}}, 1]}
        [key] = await context.read(
            Query(None, later=[{"$replaceWith": {"k": just_before}}], documents=[ONLY_KEY])
        )
        return raw.canonical(key)


def _date(cut: Timestamp, seconds_before: float) -> DatetimeMS:
    return DatetimeMS(round(1000 * (cut.time - seconds_before)))


def _milliseconds(key: Key) -> int:
    return raw.integer(raw.unwrap(key))


def start(draft: Draft, pipeline: Pipeline, lookback: float) -> int:
    """Open the draft with the stages through a `$group` by time, if there is one. Gives their number."""
    time = draft.facts[draft.source].time_field
    before = list(takewhile(lambda stage: name_of(stage) in ROW_LOCAL | {"$sort"}, pipeline))
    spec = pipeline[len(before)].get("$group") if len(before) < len(pipeline) else None
    if not (spec and time and keeps(before, (time,))) or collections_in(before):
        return 0
    if (slices := time_slice(spec.get("_id"), f"${time}")) is None:
        return 0
    tag = {"$first": {"k": {"$dateTrunc": {"date": f"${time}", **slices}}}}
    head = Recent(
        description=Description(
            f"Recent {draft.source}",
            str(slices.get("unit")),
            "the measurements within lookback, on each refresh_every",
            "regroup",
            "a time series gives no change events, so each refresh_every recomputes the recent groups",
        ),
        watches=frozenset([draft.source]),
        collection=draft.source,
        time_field=time,
        slices=slices,
        lookback=lookback,
        stages=[*before, {"$group": {**spec, TAG: tag}}],
    )
    draft.open = Node(head)
    return len(before) + 1
