"""On three members with authentication: the printed role is enough, and heavy reads leave the primary."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import pytest
from pymongo import AsyncMongoClient
from pymongo.errors import OperationFailure

from materializer import Settings, ViewError, Views, ViewStorage
from materializer.cli.inspecting.checkup import examine
from materializer.local import ReplicaSet
from materializer.views.definition import Definition
from storage import DocumentStorage
from tests.graphs.test_generated import ON_MANY_SERVERS, TINY, run, seeds
from tests.graphs.trial import GraphTrial
from tests.into.blog import COUNTS, error_of
from tests.support.failpoints import failpoint
from tests.support.harness import PATIENCE, eventually

ANALYTICS = "secondary&readPreferenceTags=nodeType:ANALYTICS"
TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
JOIN = {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "_id", "as": "who"}}
PIPELINES = {
    "totals": TOTALS,
    "rows": [{"$project": {"amount": 1}}],
    "largest": [{"$group": {"_id": "$customer", "most": {"$max": "$amount"}}}],
    "joined": [JOIN],
    "first": [{"$sort": {"amount": -1}}, {"$limit": 3}],
}
ORDERS, A_SCAN = 600, 300


@pytest.fixture(scope="module")
def server():
    """The last member is as an analytics node of Atlas is."""
    options = {"parameters": {"enableTestCommands": True}, "options": ["--journalCommitInterval=5"]}
    with ReplicaSet(3, auth=True, **options) as replica_set:
        yield replica_set


@pytest.fixture(autouse=True)
async def analytics(server, client):
    """A client of that member alone."""
    config = (await client.admin.command("replSetGetConfig"))["config"]
    if not config["members"][2]["tags"]:
        config["members"][2] |= {"tags": {"nodeType": "ANALYTICS"}, "priority": 0}
        config["settings"]["electionTimeoutMillis"] = 60_000
        await client.admin.command("replSetReconfig", {**config, "version": config["version"] + 1})
    login = server.uri.partition("@")[0]
    async with AsyncMongoClient(f"{login}@{server.nodes[2].address}/?directConnection=true") as direct:
        yield direct


async def findings_for(uri, db, views=(), reader_of=None, **settings):
    settings = Settings(uri=uri, database=db.name, **settings)
    return {
        each.check: each for each in await examine(settings, list(map(Definition.parse, views)), reader_of)
    }


async def login_with(uri, db, finding):
    """Make the role as it is printed, and give the URI of a user who has only that."""
    role = json.loads(re.fullmatch(r'db.getSiblingDB\("admin"\).createRole\((.*)\)', finding.next_step)[1])
    name, admin = role.pop("role"), db.client.admin
    await admin.command("createRole", name, **role, writeConcern={"w": 3})
    await admin.command("createUser", name, pwd="secret", roles=[name], writeConcern={"w": 3})
    return f"mongodb://{name}:secret@{uri.partition('@')[2]}"


def reading(*databases):
    return [{"_id": db.name, "source": "a", "source_database": db.name, "pipeline": []} for db in databases]


@pytest.fixture
async def daemon_uri(uri, db, sources):
    return await login_with(uri, db, (await findings_for(uri, db, reading(*sources)))["daemon role"])


@pytest.fixture
async def shop(sources):
    await sources[0].orders.insert_many({"_id": n, "customer": n % 400, "amount": n} for n in range(ORDERS))
    await sources[0].customers.insert_many({"_id": n} for n in range(400))
    return sources[0]


@asynccontextmanager
async def scans(*databases):
    """Gives a list that afterwards has the reads in these databases that went through many documents."""
    found = []
    for db in databases:
        await db.command("profile", 2)
    yield found
    for db in databases:
        await db.command("profile", 0)
        many = {"$or": [{"docsExamined": {"$gte": A_SCAN}}, {"keysExamined": {"$gte": A_SCAN}}]}
        reads = {"op": {"$in": ["query", "command", "getmore"]}, "command.bulkWrite": None, **many}
        async for entry in db.system.profile.find(reads):
            if "$changeStream" not in str(command := entry.get("originatingCommand", entry["command"])):
                found.append(str(command)[:400])


async def writes_by_others(client, databases):
    """The oplog's entries in these databases that no session of this client's user made."""
    names = {"$regex": "^(" + "|".join(db.name for db in databases) + r")\."}
    touching = {"$or": [{"ns": names}, {"o.applyOps.ns": names}]}
    entries = await client.local["oplog.rs"].find(touching).to_list()
    users = {entry["lsid"]["uid"] for entry in entries if "lsid" in entry}
    return len(users) - 1


@seeds(700, 8)
@pytest.mark.timeout(600)
async def test_generated_graphs_over_two_source_databases(harness, client, sources, daemon_uri, seed):
    trial = GraphTrial(harness, seed, sources)
    trial.patience = ON_MANY_SERVERS
    await trial.declare()
    await harness.start(uri=daemon_uri, build_read_preference=ANALYTICS, **(TINY if seed % 2 else {}))
    await run(trial, [trial.edit], has_large_changes=seed % 2)
    assert await writes_by_others(client, sources) == 0
    async with AsyncMongoClient(daemon_uri) as own:
        for status in await harness.views.list():
            assert await Views(own[harness.db.name]).verify(status.name)
        with pytest.raises(OperationFailure, match="not authorized"):
            await own[sources[0].name].usage.insert_one({})


@pytest.mark.soak
@pytest.mark.parametrize("preference", [ANALYTICS, None])
async def test_builds_reruns_and_verify_scan_only_the_chosen_member(
    harness, db, shop, daemon_uri, preference
):
    await harness.start(uri=daemon_uri, build_read_preference=preference, max_transaction_rows=A_SCAN + 50)
    async with scans(db, shop) as found:
        copies = [
            await harness.declare(pipeline, name, source_database=shop.name)
            for name, pipeline in PIPELINES.items()
        ]
        copies.append(await harness.declare(TOTALS, "again", source_database=shop.name, mode="rerun"))
        await shop.orders.update_one({"_id": 1}, {"$inc": {"amount": 1}})
        for view in (copy.view for copy in copies):
            await harness.views.wait(view["_id"], timeout=PATIENCE)
            await harness.views.refresh(view["_id"], timeout=PATIENCE)
            assert await harness.views.verify(view["_id"]) and await harness.views.preview(view)
    assert bool(found) == (preference is None), found
    for copy in copies:
        await harness.check(copy)


@pytest.mark.soak
async def test_a_member_that_lags_or_is_lost_delays_a_build_and_no_step(harness, server, analytics, shop):
    async def is_waiting():
        return (await harness.views.status("late")).error_code == "waiting_for_member"

    daemon = await harness.start(build_read_preference=ANALYTICS)
    await harness.check(built := await harness.declare(TOTALS, source_database=shop.name))
    async with failpoint(analytics, "stopReplProducer") as stopped:
        await stopped.entered()
        await shop.orders.delete_many({"_id": {"$lt": 50}})
        late = await harness.declare(TOTALS, "late", source_database=shop.name)
        await eventually(is_waiting)
        await harness.check(built)
        assert not await late.storage.find()
        with pytest.raises(ViewError, match="lags"):
            await harness.views.verify("view", timeout=0)
    await harness.check(late)
    await asyncio.to_thread(server.nodes[2].stop)
    try:
        await harness.views.reset("late")
        await eventually(is_waiting)
        with pytest.raises(TimeoutError, match="build_read_preference"):
            await harness.views.wait("late", timeout=0.1)
        await shop.orders.delete_many({"_id": {"$lt": 99}})
        await harness.check(built)
        assert daemon.healthy
    finally:
        await asyncio.to_thread(server.nodes[2].start)
    await harness.check(late)
    assert (await harness.views.status("late")).error is None


@pytest.mark.soak
async def test_a_database_that_may_not_be_read_stops_only_its_views_until_it_may(harness, uri, db, shop):
    login = await login_with(uri, db, (await findings_for(uri, db))["daemon role"])
    user, role = f"materializer_{db.name}", [{"role": "read", "db": shop.name}]
    await harness.start(uri=login, lease=1)
    own, copy = await harness.declare(TOTALS, "own"), await harness.declare(TOTALS, source_database=shop.name)
    for _ in range(2):
        assert (await harness.until_state("view", "errored")).error_code == "unauthorized"
        lacking = (await findings_for(login, db))["privileges"]
        assert lacking.result == "failed" and json.dumps(role) in lacking.next_step
        await harness.check(own)
        await db.client.admin.command("grantRolesToUser", user, roles=role)
        await harness.until_state("view", "ok")
        await harness.check(copy)
        assert (await findings_for(login, db))["privileges"].result == "ok"
        await db.client.admin.command("revokeRolesFromUser", user, roles=role)
        await shop.orders.insert_one({"customer": 1, "amount": 1})


@pytest.mark.soak
async def test_a_reader_s_role_opens_one_view_and_no_other(harness, uri, db, shop):
    await harness.start()
    for name in ("mine", "other"):
        await harness.check(await harness.declare(TOTALS, name, source_database=shop.name))
    login = await login_with(uri, db, (await findings_for(uri, db, reader_of="mine"))["reader role"])
    async with AsyncMongoClient(login) as client:
        storage = DocumentStorage(client[db.name], "mine")
        page = await storage.changes()
        assert page.as_of and len(page.changed) == len(await storage.find()) == 400
        await shop.orders.delete_many({"customer": 0})
        await harness.views.wait("mine", timeout=PATIENCE)
        assert len((await storage.changes(page.version)).tombstones) == 1
        for refused in (client[db.name].other.find_one, client[db.name]["storage.logs"].watch):
            with pytest.raises(OperationFailure, match="not authorized"):
                await refused()


@pytest.mark.soak
async def test_a_reader_s_role_finds_the_current_generation(harness, uri, db, shop):
    await harness.start()
    await harness.declare(TOTALS, source_database=shop.name, form="generations")
    await harness.views.wait("view", timeout=PATIENCE)
    async with AsyncMongoClient(
        await login_with(uri, db, (await findings_for(uri, db))["reader role"])
    ) as client:
        own = client[db.name]
        assert await own.view.count_documents(await Views(own).filter("view")) == 400
        assert len(await ViewStorage(own, "view").find()) == 400


@pytest.mark.soak
async def test_doctor_tells_whether_a_member_has_the_tags(uri, db):
    for preference, result in ((ANALYTICS, "ok"), ("secondary&readPreferenceTags=no:such", "failed")):
        assert (await findings_for(uri, db, build_read_preference=preference))[
            "build member"
        ].result == result


@pytest.mark.soak
async def test_into_needs_only_the_right_to_update_its_collection(harness, uri, db, sources):
    blog = sources[0]
    await blog.posts.insert_one({"_id": 1})
    await blog.comments.insert_one({"post": 1})
    view = {**COUNTS, "source_database": blog.name}
    harness.uri = await login_with(uri, db, (await findings_for(uri, db, [view]))["daemon role"])
    await harness.start()
    await harness.views.declare(view)
    await harness.views.wait("counts", timeout=PATIENCE)
    assert await blog.posts.find().to_list() == [{"_id": 1, "commentCount": 1}]

    await blog.drafts.insert_one({"_id": 1})
    await harness.views.declare({**view, "into": {"collection": "drafts"}})
    assert (await error_of(harness)).code == "unauthorized"
