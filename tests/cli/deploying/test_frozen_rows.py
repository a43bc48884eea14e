"""What the commands say of a view that freezes its rows."""

import json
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


@pytest.mark.parametrize("old", [DAYS[0], "2020-01-01", "2020-01"])
async def test_a_job_s_old_documents_are_not_overwritten(cli, harness, db, tmp_path, old):
    await db.daily.insert_many({"_id": day, "n": 50} for day in (old, datetime.now(UTC)))
    file = tmp_path / "daily.json"
    file.write_text(json.dumps({**VIEW, "overwrite_target": True}))
    await harness.start()
    result = await cli("apply", file, "--wait", "--timeout", PATIENCE)
    assert result.status == 1
    assert "with dates that `freeze` covers" in " ".join((result.out + result.err).split())
    await harness.views.declare({**VIEW, "overwrite_target": True})
    assert "with dates that `freeze` covers" in (await harness.until_state("daily", "errored")).error
    assert [row["n"] async for row in db.daily.find()] == [50, 50]

    await db.daily.delete_one({"_id": old})
    await harness.views.refresh(["daily"], timeout=PATIENCE)
    assert [row["n"] async for row in db.daily.find()] == [1, 1]


async def test_verify_passes_over_a_bad_document_under_a_frozen_row(cli, harness, db):
    await harness.start()
    await harness.views.declare(VIEW)
    await harness.views.wait("daily", timeout=PATIENCE)
    await db.events.insert_one({"day": DAYS[0], "n": "twelve"})
    result = await cli("verify", "daily")
    assert result.status == 0
    assert "leaves out 2 frozen rows" in result.out
