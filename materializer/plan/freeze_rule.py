"""Refusing a `freeze` under which rows would be final before their period ends, or after they have shrunk."""

import math
from collections.abc import Mapping

from materializer.durations import spelled
from materializer.errors import ViewError
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline
from materializer.plan.dating import Dating, dating_of
from materializer.plan.periods import DAY, HOUR
from materializer.views.definition import Definition


def checked_dating(view: Definition, pipeline: Pipeline, sources: Mapping[str, Facts]) -> Dating | None:
    """Find what the rows' dates stand for, and raise `ViewError` unless the view's `freeze` suits them."""
    if (rule := view.freeze) is None:
        return None
    dating = dating_of(pipeline, rule.field)
    life, source = min((facts.expires_after or math.inf, name) for name, facts in sources.items())
    least = dating.period or 0
    most = life - dating.lead - room(dating) - (view.refresh_every or 0)
    if least <= rule.after <= most:
        return dating
    covers = f"A row takes in documents for up to {_spelled(least)} after its date in {rule.field!r}"
    after = f"`freeze.after` is {_spelled(rule.after)}"
    expire = f"documents of {source!r} expire after {_spelled(life)}"
    if dating.lead:
        expire += f" and can be {_spelled(dating.lead)} older than their row's date"
    if view.refresh_every:
        expire += f", with a refresh every {_spelled(view.refresh_every)}"
    if most < max(least, 1):
        needed = _spelled(life - most + _suitable(least, math.inf))
        raise ViewError(
            f"{covers}, and the {expire}, so no `freeze.after` can keep a row whole.",
            f"{_chain(least, most)} documents for {needed}.",
            code="refused",
        )
    raise ViewError(
        f"{covers}, but {after}, so it would freeze unfinished."
        if rule.after < least
        else f"The {expire}, and {after}, which leaves no room to freeze a row before it shrinks.",
        f"Set `freeze.after` to {_spelled(_suitable(least, most))}.",
        code="refused",
    )


def room(dating: Dating) -> float:
    """The seconds to leave before a row's first document expires: an hour for a day, and less for less."""
    return min(max((dating.period or 0) / 24, 1), HOUR)


def _suitable(least: float, most: float) -> float:
    """A round time that leaves room both for late documents and for an outage."""
    if least == 0 and most == math.inf:
        return HOUR
    wanted = min(least + min(2 * least, 2 * DAY) if least else math.inf, (least + most) / 2)
    rounded = (wanted // unit * unit for unit in (DAY, HOUR, 60, 1))
    return next((each for each in rounded if each > least), math.ceil(least) or 1)


def _chain(least: float, most: float) -> str:
    """The first words of advice for rows that are longer than their documents' life."""
    for unit, length in (("days", DAY), ("hours", HOUR), ("minutes", 60)):
        if length < least and 2 * length <= most:
            longer = "months" if 28 * DAY <= least < 33 * DAY else "these rows"
            return (
                f"Freeze the {unit} in one view, with `after: {_spelled(_suitable(length, most))}`, and sum "
                f"them into {longer} in a second view that reads it and has no `freeze`. Or keep the"
            )
    return "Keep the"


def _spelled(seconds: float) -> str:
    """A long time that is no whole number of hours is rounded up to one."""
    if seconds == math.inf:
        return "no time"
    return spelled(math.ceil(seconds / HOUR) * HOUR if seconds > 10 * DAY else seconds)
