"""Rebuilds of a view with `lookback` whose measurements have expired."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewError
from materializer.records import REQUESTS, TARGETS
from tests.history.expiry import expire
from tests.support.harness import PATIENCE

HOURLY = {"$group": {"_id": {"$dateTrunc": {"date": "$at", "unit": "hour"}}, "n": {"$sum": 1}}}
VIEW = {
    "_id": "hourly",
    "source": "readings",
    "pipeline": [HOURLY],
    "lookback": "2h",
    "refresh_every": "100ms",
}
EDITED = {**VIEW, "pipeline": [HOURLY, {"$set": {"unit": "C"}}]}


@pytest.fixture(autouse=True)
async def _built(harness):
    db, now = harness.db, datetime.now(UTC)
    await db.create_collection(
        "readings", timeseries={"timeField": "at", "metaField": "sensor"}, expireAfterSeconds=10**7
    )
    await db.readings.insert_many({"at": now - timedelta(days=days), "sensor": days} for days in (0, 9))
    await harness.views.declare(VIEW)
    await harness.start()
    await harness.views.wait("hourly", timeout=PATIENCE)


async def rows(harness):
    return (await harness.views.wait("hourly", timeout=PATIENCE)).rows


async def test_only_a_request_to_lose_history_removes_expired_hours(harness, cli, tmp_path):
    db, views = harness.db, harness.views
    await views.refresh("hourly", timeout=PATIENCE)
    request = await db[REQUESTS].find_one()
    await expire(db, "readings", 1, expireAfterSeconds=86400)
    for refused in (lambda: views.refresh("hourly"), views.reset, lambda: views.declare(EDITED)):
        with pytest.raises(ViewError, match="--lose-history hourly"):
            await refused()
    (path := tmp_path / "hourly.json").write_text(json.dumps(EDITED))
    assert "--lose-history" in (await cli("apply", str(path))).err
    assert (await db[REQUESTS].find_one(), await views.definition("hourly")) == (request, VIEW)

    await views.declare(EDITED, force=True)
    assert "--lose-history" in (await harness.until_state("hourly", "errored")).error
    assert await db.hourly.count_documents({}) == 2
    assert "has 1 row" in (await cli("refresh", "hourly", "--lose-history")).out

    await db.readings.delete_many({})
    await views.declare({**VIEW, "lookback": None}, force=True)
    assert "--lose-history" in (await harness.until_state("hourly", "errored")).error
    assert await db.hourly.count_documents({})


@pytest.mark.soak
async def test_undoing_the_edit_or_adding_a_freeze_keeps_the_rows(harness):
    views = harness.views
    await expire(harness.db, "readings", 1, expireAfterSeconds=86400)
    for remedy in (VIEW, {**EDITED, "freeze": {"field": "_id", "after": "3h", "migrate": []}}):
        await views.declare(EDITED, force=True)
        await harness.until_state("hourly", "errored")
        await views.declare(remedy)
        assert await rows(harness) == 2
    await views.refresh("hourly", timeout=PATIENCE)
    assert await rows(harness) == 2


@pytest.mark.soak
async def test_rows_with_no_note_of_their_age_are_kept_too(harness):
    await harness.stop()
    await harness.db[TARGETS].update_many({}, {"$unset": {"measured": ""}})
    await expire(harness.db, "readings", 1, expireAfterSeconds=86400)
    await harness.views.declare(EDITED)
    await harness.start()
    assert "--lose-history" in (await harness.until_state("hourly", "errored")).error
    assert await harness.db.hourly.count_documents({}) == 2


@pytest.mark.soak
@pytest.mark.parametrize(("old", "new"), [("versioned", "generations"), ("generations", "versioned")])
async def test_only_a_request_to_lose_history_lets_another_form_remove_expired_hours(harness, old, new):
    views = harness.views
    await views.declare({**VIEW, "form": old})
    assert await rows(harness) == 2
    await harness.db.readings.delete_many({"sensor": 9})
    await views.declare({**VIEW, "form": new}, force=True)
    assert "--lose-history" in (await harness.until_state("hourly", "errored")).error
    await views.declare({**VIEW, "form": old}, force=True)
    assert await rows(harness) == 2
    await views.declare({**VIEW, "form": new}, force=True)
    await harness.until_state("hourly", "errored")
    await views.refresh("hourly", lose_history=True, timeout=PATIENCE)
    assert await rows(harness) == 1
