"""The horizon of each step of a view with frozen rows, and what its state keeps for that.

The state's `freezing` goes from each build to the next:

| Field | Meaning |
|---|---|
| `target` | the target that all this is about |
| `whole_at` | the last cut before the build at which the rows were right |
| `behind` | that cut for each partition that was stopped and has not caught up |
| `after` | that of the rule which held when the rows were last right |
| `defined` | the date from which the present definition has computed the rows |
| `is_thawed` | true during a build in which nothing is frozen, as the target was empty |
| `thaws` | the requests for a thaw that the present build answers |
| `answered` | the ids of the requests that builds have taken, so that none is taken twice |
| `kept`, `kept_dates` | how many rows froze before they were up to date, and the span of their dates |
| `partial` | the dates of the rows that were computed after some of their documents may have expired |
| `late` | the spans of late documents |
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from bson import Timestamp

from materializer.records import REQUESTS
from materializer.targets.freeze_record import Heritage, forget_floors
from materializer.targets.freezing import Horizon, Thaw, before, expired_by, life_of
from materializer.targets.late_spans import without_thawed
from materializer.targets.pairs import Findings
from materializer.targets.target import Target
from materializer.views.definition import Freeze
from storage.server.driver import Document, bookkeeping

_DATES_TOLD = 100


@dataclass
class Freezer:
    """Gives one view's horizons."""

    target: Target
    heritage: Heritage

    async def for_build(self, last: Document, whole_at: Timestamp | None, *, is_edit: bool) -> Document:
        """The state's `freezing` for a new build, from the last checkpoint."""
        target, old = self.target, dict(last.get("freezing", {}))
        request = await bookkeeping(target.db, REQUESTS).find_one({"_id": target.view.name}) or {}
        asked = request.get("thaws", [])
        thaws = [each for each in asked if each["id"] not in old.get("answered", ())]
        if old.get("target", target.placement.id) != target.placement.id:
            old, whole_at = {}, None
        if "since" in old:  # the commit 601483b noted only in the next step when a partition had stopped
            old["behind"] = dict.fromkeys(last.get("stopped", ()), old.pop("since")) | old.get("behind", {})
        whole_at = whole_at or old.get("whole_at")
        state = {"after": self.heritage.after, **self.heritage.left, **old}
        state |= {"target": target.placement.id, "answered": [each["id"] for each in asked]}
        state["whole_at"] = whole_at or self.heritage.left.get("whole_at")
        if target.view.freeze is None and not self.heritage.floors:
            return state
        if is_edit and state["whole_at"] and target.view.freeze:
            state["defined"] = before(state["whole_at"], target.view.freeze.after)
        # A view that is merely empty so far has frozen its past all the same.
        if (whole_at is None or last.get("rows")) and await target.is_empty():
            return {name: state[name] for name in ("target", "answered")} | {"is_thawed": True}
        return {**state, "thaws": [*old.get("thaws", ()), *thaws]}

    async def horizon(self, state: Document, right_at: Timestamp | None, cut: Timestamp) -> Horizon | None:
        """None if no row is frozen, and none has to be checked."""
        rule, plan, right_at = self.target.view.freeze, self.target.plan, right_at or state.get("whole_at")
        if rule is None and not self.heritage.floors:
            return None
        expired = expired_by(cut, plan.shortest_life or math.inf)
        thaws = (
            [Thaw()]
            if state.get("is_thawed")
            else [_still_safe(each, expired) for each in state.get("thaws", ())]
        )
        if self.heritage.floors and Thaw() in thaws:
            await forget_floors(self.target.db, self.target.placement.id)
            self.heritage = self.heritage._replace(floors=[])
        if rule is None and not self.heritage.floors:
            return None
        general = Horizon(self.heritage.floors, None, -math.inf, -math.inf, right_at, thaws=thaws)
        if rule is None or plan.dating is None:
            return general
        is_whole_or_gone = plan.dating.period == 0
        general = replace(
            general,
            field=rule.field,
            zone=plan.dating.zone,
            expired=-math.inf if is_whole_or_gone else expired,
        )
        after, behind = max(rule.after, state.get("after", 0)), state.get("behind", {})
        by_time = {
            time: self._since(general, rule, after, time, cut) for time in {right_at, *behind.values()}
        }
        return replace(by_time[right_at], behind={prefix: by_time[time] for prefix, time in behind.items()})

    def _since(
        self, general: Horizon, rule: Freeze, after: float, right_at: Timestamp | None, cut: Timestamp
    ) -> Horizon:
        """For rows that were last right at that time, under a rule with this `after`."""
        due, life = before(cut, rule.after), life_of(self.target.view, self.target.plan, after)
        settled = before(right_at, after) if right_at else due
        return replace(
            general, final=min(due, max(settled, expired_by(cut, life))), settled=settled, right_at=right_at
        )


def _still_safe(request: Document, expired: float) -> Thaw:
    """Documents go on expiring while a request waits, so it leaves out the rows that may have lost some."""
    start = request["start"] if request["lose_history"] else max(request["start"], expired)
    return Thaw(start, request["end"], request["prefix"])


def with_kept(state: Document, dates: Collection[float]) -> Document:
    """Count rows that froze before they were up to date."""
    span = [*dates, *state.get("kept_dates", ())]
    return {**state, "kept": state.get("kept", 0) + len(dates), "kept_dates": [min(span), max(span)]}


def with_partial(state: Document, findings: Findings) -> Document:
    """Note the dates of rows that may lack documents."""
    dates = sorted({*findings.partial, *state.get("partial", ())})
    return {**state, "partial": dates[-_DATES_TOLD:]} if findings.partial else state


def once_whole(
    state: Document, rule: Freeze | None, horizon: Horizon | None, stopped: Collection[str]
) -> Document:
    """The `freezing` of a whole result. Its thaws have ended, and all but the stopped have caught up."""
    whole = {name: value for name, value in state.items() if name not in ("is_thawed", "thaws")}
    if horizon is None:
        return {name: value for name, value in whole.items() if name in ("target", "answered")}
    whole["after"] = rule.after if rule else 0
    whole["behind"] = {prefix: horizon.of(prefix).right_at for prefix in stopped}
    if horizon.thaws:
        whole["late"] = without_thawed(state.get("late", ()), horizon.thaws, stopped)
        dates = state.get("kept_dates") or (-math.inf, math.inf)
        if not stopped and any(all(thaw.covers(date, None) for date in dates) for thaw in horizon.thaws):
            whole |= {"kept": 0, "kept_dates": []}
    return whole
