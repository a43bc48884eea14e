"""What the commands say of a view that freezes its rows."""

from datetime import UTC, datetime

import pytest

from tests.support.harness import PATIENCE

DAYS = [datetime(2020, 1, day, tzinfo=UTC) for day in (1, 2, 3)]
VIEW = {
    "_id": "daily",
    "source": "events",
    "pipeline": [{"$group": {"_id": "$day", "n": {"$sum": {"$toInt": "$n"}}}}],
    "freeze": {"field": "_id", "after": "3d"},
}


@pytest.fixture(autouse=True)
async def _events(db):
    await db.events.insert_many({"day": day, "n": "1"} for day in DAYS[1:])


async def test_verify_passes_over_a_bad_document_under_a_frozen_row(cli, harness, db):
    await harness.start()
    await harness.views.declare(VIEW)
    await harness.views.wait("daily", timeout=PATIENCE)
    await db.events.insert_one({"day": DAYS[0], "n": "twelve"})
    result = await cli("verify", "daily")
    assert result.status == 0
    assert "leaves out 2 frozen rows" in result.out
