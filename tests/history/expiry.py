"""Having the server's own TTL monitor delete documents."""

from tests.support.harness import eventually


async def expire(db, collection, left, **change):
    """Shorten a collection's TTL with `collMod`, and wait until only `left` documents remain."""
    admin = db.client.admin
    was = (await admin.command("setParameter", 1, ttlMonitorSleepSecs=1))["was"]
    try:
        await db.command("collMod", collection, **change)

        async def has_expired():
            return await db[collection].count_documents({}) == left

        await eventually(has_expired, timeout=90)
    finally:
        await admin.command("setParameter", 1, ttlMonitorSleepSecs=was)
