"""Telling what each view, and each node of it, costs."""

from tests.daemon.samples import delivered
from tests.engine.profiling import settled
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, metric

TOP = [{"$group": {"_id": "$customer", "most": {"$max": "$amount"}}}, {"$sort": {"most": -1}}, {"$limit": 2}]
OF_ALL_VIEWS = "ticks|daemons|status|views|requests|leases"


async def test_commands_name_their_view_and_each_node_has_its_figures(harness, db):
    await db.orders.insert_many({"_id": n, "org": n % 2, "customer": n % 3, "amount": n} for n in range(9))
    await db.memos.insert_one({})
    await db.command("profile", 2)
    await harness.declare(TOP, "top")
    await harness.declare([], "tenants", partition_by="org", indexes=[{"keys": {"amount": 1}}])
    await harness.declare([], "notes", "memos", form="generations")
    daemon = await harness.start()
    await settled(harness)
    held = {"blockConnection": True, "blockTimeMS": 500, "namespace": db.memos.full_name}
    async with fail_command(db.client, "aggregate", times=1, app_name="materializer", **held):
        await db.memos.update_one({}, {"$set": {"text": "new"}})
        await settled(harness)  # a read that views share would not name the collection
        await db.orders.update_one({"_id": 0}, {"$set": {"amount": 100}})
        await settled(harness)
    await delivered(db)  # a waiting client has the statuses written
    await db.command("profile", 0)

    sent = {"appName": "materializer", "op": {"$in": ["command", "query"]}}
    shared = {"ns": {"$regex": rf"\.materializer\.({OF_ALL_VIEWS})$"}}
    of_catalog = [
        {f"command.{name}": {"$exists": True}} for name in ("listCollections", "listIndexes", "killCursors")
    ]
    of_daemon = [shared, *of_catalog, {"command.pipeline.0.$changeStream": {"$exists": True}}]
    of_daemon += [{"command.pipeline.1.$count": "found"}, {"command.connectionStatus": {"$exists": True}}]
    commands = [each["command"] async for each in db.system.profile.find({**sent, "$nor": of_daemon})]
    named = {name for command in commands for name in command.get("comment", str(command)).split(", ")}
    assert named == {"top", "tenants", "notes"}

    status = await harness.views.wait("top", timeout=PATIENCE)
    assert [(node["title"], node["inputs"], node["documents"]) for node in status.nodes] == [
        ("Scan orders", [], 10),
        ("Accumulate", [1], 4),
        ("TopK 2", [2], 4),
    ]
    assert sum(node["table_bytes"] for node in status.nodes) == status.table_bytes > 0
    assert metric(daemon, "node_documents_total", view="top", node="1") == 10
    assert metric(daemon, "node_table_bytes", view="top") == status.table_bytes
    held_up = await harness.views.status("notes")
    assert (
        held_up.nodes[0]["server_seconds"] >= 0.5 <= metric(daemon, "node_server_seconds_total", view="notes")
    )
    assert 0 < held_up.load < 1
