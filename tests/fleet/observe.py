"""Waiting for what daemons record about themselves."""

from collections import Counter

from materializer.records import DAEMONS, NUDGE, TICKS
from tests.support.harness import eventually


async def shared_out(harness, shares):
    """Wait until all views are `ok` and daemons hold these numbers of them. Gives each view's daemon."""

    async def reached():
        statuses = await harness.views.list()
        held = Counter(status.daemon for status in statuses if status.state == "ok")
        return sorted(held.values()) == sorted(shares) and {one.name: one.daemon for one in statuses}

    return await eventually(reached)


async def heard(db, daemon, times=1):
    """Wait until the daemon has been told of every write so far, and has said so; or that several times."""
    for _ in range(times):
        async with db.client.start_session() as session:
            await db[TICKS].update_one({"_id": NUDGE}, {"$inc": {"count": 1}}, upsert=True, session=session)
            reported = {"_id": daemon.id, "applied": {"$gte": session.operation_time}}
        await eventually(lambda reported=reported: db[DAEMONS].find_one(reported))
