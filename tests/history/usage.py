"""Daily totals of events that a TTL index deletes after a week."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewError
from materializer.targets.history.writer import HistoryWriter
from storage import DocumentStorage
from tests.support.harness import PATIENCE, eventually

DAY = {"$dateTrunc": {"date": "$at", "unit": "day"}}
FREEZE = {"field": "_id.day", "after": "3d"}
AGES = (0, 5, 10, 11)
"""In days. All but the first are frozen, and the last two expire."""
USERS = ("ann", "bob")
TODAY = datetime.now(UTC).replace(tzinfo=None, hour=0, minute=0, second=0, microsecond=0)


def day(age):
    return TODAY - timedelta(days=age)


def daily(key=None, freeze=None, *, fields=None, **options):
    group = {"_id": key or {"day": DAY, "user": "$user"}, "qty": {"$sum": "$qty"}, **(fields or {})}
    view = {"_id": "daily", "source": "events", "pipeline": [{"$group": group}]}
    return {**view, "freeze": {**FREEZE, **(freeze or {})}, **options}


def billable(migrate, **options):
    """The view with one more field."""
    return daily(freeze={"migrate": migrate}, fields={"billable": {"$sum": "$qty"}}, **options)


async def stock(db):
    events = ({"at": day(age), "user": user, "qty": 10, "org": user} for age in AGES for user in USERS)
    await db.events.insert_many(events)


async def expire(db):
    """Index the events, and wait until the server has deleted the old ones."""

    async def are_gone():
        return not await db.events.find_one({"at": {"$lt": day(8)}})

    await db.events.create_index("at", expireAfterSeconds=7 * 86400)
    old = await db.client.admin.command("setParameter", ttlMonitorSleepSecs=1)
    try:
        await eventually(are_gone, timeout=3 * PATIENCE)
    finally:
        await db.client.admin.command("setParameter", ttlMonitorSleepSecs=old["was"])


async def with_history(harness, *views, **settings):
    """Build the views, and let the old events expire."""
    await stock(harness.db)
    await harness.start(**settings)
    for view in views:
        await harness.views.declare(view, force=True)
    for view in views:
        await harness.views.wait(view["_id"], timeout=PATIENCE)
    await expire(harness.db)


async def applied(harness, view):
    await harness.views.declare(view)
    await harness.views.wait(view["_id"], timeout=PATIENCE)


async def refused(harness, view, code):
    with pytest.raises(ViewError) as raised:
        await applied(harness, view)
    assert raised.value.code == code, raised.value
    return str(raised.value)


async def stored(db):
    return await db.daily.find().sort("_id").to_list()


async def column(db, name, partition=None):
    """A field of all rows as readers get them, the oldest day first."""
    page = await DocumentStorage(db, "daily", partition=partition).changes()
    assert page.as_of is not None
    rows = sorted((each.value for each in page.changed), key=lambda row: tuple(row["_id"].values()))
    return [row.get(name) for row in rows]


@contextmanager
def dying_after(commits):
    """Let a daemon make this many commits to history, and learn of none from the last on."""
    commit, left = HistoryWriter.commit, [commits]

    async def dying(*arguments):
        if left[0]:
            await commit(*arguments)
            left[0] -= 1
        if not left[0]:
            raise ViewError("The daemon is gone.", code="died")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HistoryWriter, "commit", dying)
        yield
