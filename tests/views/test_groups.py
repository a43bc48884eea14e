"""The status of views that are `together` or read such views, and waiting for them."""

from datetime import UTC, datetime, timedelta

import pytest
from bson import Timestamp

from materializer import ViewError, Views
from materializer.records import DAEMONS, LEASES, STATUS, VIEWS
from materializer.records.migrations import LEASE_FORMAT
from materializer.views.declared import digest_of
from storage.server.driver import bookkeeping
from tests.support.harness import PATIENCE

pytestmark = pytest.mark.usefixtures("patient_waits")

LONG_AGO, FAR_AHEAD = Timestamp(1, 1), Timestamp(2**32 - 1, 1)
ERRORED = {"state": "errored", "error": "It is broken.", "error_code": "pipeline_failed", "tried": FAR_AHEAD}


def member(**status):
    return {"together": "books", "joined": True, **status}


async def record(db, views, applied=FAR_AHEAD):
    """Store views with these fields of their status, as held by a daemon that is busy with them all."""
    now = datetime.now(UTC)
    behind = [{"view": name, "time": LONG_AGO, "since": now, "busy": True} for name in views]
    beat = {"format": 1, "expires": now + timedelta(hours=1), "queues": ["default"], "claims": 1}
    beat |= {"applied": applied, "cut": LONG_AGO, "fresh_until": now, "behind": behind}
    await db[DAEMONS].replace_one({"_id": "daemon"}, beat, upsert=True)
    for name, fields in views.items():
        group = fields.get("together")
        definition = {"_id": name, "source": "orders", "pipeline": [], "together": group}
        definition["paused"] = fields.get("state") == "paused"
        fellows = [each for each in views if group and each != name and views[each].get("together") == group]
        status = {
            "format": 1,
            "definition": digest_of(definition),
            "state": "ok",
            "as_of": LONG_AGO,
            "term": 1,
        }
        status |= {"inputs": [], "fellows": fellows, "blind": False, "answered": None, **fields}
        lease = {"format": LEASE_FORMAT, "holder": "daemon", "term": 1, "claim": 1, "checkpoint": {}}
        for collection, document in ((VIEWS, definition), (STATUS, status), (LEASES, lease)):
            await bookkeeping(db, collection).replace_one({"_id": name}, document, upsert=True)


async def codes(db):
    listed = await Views(db).list()
    for status in listed:
        alone = await Views(db).status(status.name)
        assert (alone.state, alone.error) == (status.state, status.error)
    return {status.name: status.error_code or status.state for status in listed}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (ERRORED, "errored: It is broken."),
        ({**ERRORED, "state": "cycle"}, "in a cycle: It is broken."),
        ({"state": "paused"}, "paused. Resume it"),
    ],
)
async def test_a_stopped_member_stops_the_others_and_their_followers(db, fault, cause):
    await record(db, {"bad": member(**fault), "good": member(), "below": {"inputs": ["good"]}, "apart": {}})
    views = Views(db)
    for name in ("good", "below"):
        status = await views.status(name)
        assert (status.state, status.error_code) == ("errored", "together_stopped")
        assert f"'bad', which is {cause}" in status.error
        for call in (views.wait, views.refresh):
            with pytest.raises(ViewError, match=f"'bad', which is {cause}") as raised:
                await call(name, timeout=PATIENCE)
            assert raised.value.code == "together_stopped"
    assert [(each.name, each.together) for each in await views.list() if each.state == "ok"] == [
        ("apart", None)
    ]
    assert (await views.status("good")).together == "books"


async def test_an_errored_input_stops_a_group_only_if_a_joined_member_follows_it(db):
    plain = {"inputs": ["input"], "plain_inputs": ["input"]}
    views = {
        "input": ERRORED,
        "reader": member(inputs=["input"]),
        "fellow": member(),
        "newcomer": member(joined=False),
        "other_reader": member(together="other", **plain),
        "other_fellow": member(together="other"),
        "other_newcomer": member(together="other", joined=False, **ERRORED),
        "paused": {"state": "paused", "inputs": ["input"]},
        "below_paused": {"inputs": ["paused"], "plain_inputs": ["paused"]},
    }
    await record(db, views)
    assert await codes(db) == {
        "input": "pipeline_failed",
        "reader": "input_errored",
        "fellow": "together_stopped",
        "newcomer": "ok",
        "other_reader": "input_errored",
        "other_fellow": "ok",
        "other_newcomer": "pipeline_failed",
        "paused": "paused",
        "below_paused": "ok",
    }
    assert "'input', which is errored: It is broken." in (await Views(db).status("fellow")).error
    assert (await Views(db).status("below_paused")).plain_inputs == ("paused",)


@pytest.mark.parametrize(
    ("fault", "applied"), [({**ERRORED, "tried": LONG_AGO}, FAR_AHEAD), ({"state": "paused"}, LONG_AGO)]
)
async def test_wait_does_not_raise_for_a_stop_that_the_daemon_may_be_about_to_clear(db, fault, applied):
    await record(db, {"bad": member(**fault), "good": member(as_of=FAR_AHEAD)}, applied)
    with pytest.raises(TimeoutError):
        await Views(db).wait("good", timeout=0)


@pytest.mark.soak
async def test_a_daemon_s_group_stops_and_recovers_with_one_member(harness, db):
    await db.orders.insert_one({"amount": 1})
    await harness.start()
    await harness.declare([{"$project": {"n": {"$toInt": "$amount"}}}], "bad", together="books")
    good = await harness.declare([{"$count": "n"}], "good", together="books")
    await harness.views.wait("bad", timeout=PATIENCE)
    await harness.check(good)
    await db.orders.insert_one({"_id": 1, "amount": "one"})
    with pytest.raises(ViewError, match="'bad', which is errored") as raised:
        await harness.views.wait("good", timeout=PATIENCE)
    assert raised.value.code == "together_stopped"
    await db.orders.update_one({"_id": 1}, {"$set": {"amount": 1}})
    await harness.check(good)
