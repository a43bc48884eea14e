"""What `apply --dry-run` estimates. `make bench` compares it with large builds."""

import pytest

from materializer.client.disk import disk_bytes
from tests.support.harness import PATIENCE

JOIN = {"$lookup": {"from": "orders", "localField": "customer", "foreignField": "amount", "as": "others"}}
PIPELINES = [
    [{"$group": {"_id": "$customer", "last": {"$top": {"sortBy": {"amount": -1}, "output": "$note"}}}}],
    [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}, {"$sort": {"total": 1}}, {"$limit": 3}],
    [JOIN, {"$project": {"note": "$others.note"}}],
]


@pytest.mark.first_case
@pytest.mark.parametrize("pipeline", PIPELINES)
async def test_the_bytes_are_within_a_factor_of_two_and_nothing_is_written(harness, db, sources, pipeline):
    shop = sources[0]
    await shop.orders.insert_many(
        {"_id": n, "customer": n * 7919 % 3001, "amount": n, "note": f"order {n**3:x}"} for n in range(12_000)
    )
    view = {"_id": "view", "source": "orders", "source_database": shop.name, "pipeline": pipeline}
    if JOIN in pipeline:  # the dry run would scan for each order, and the view keeps a copy
        view["pipeline"] = [{"$match": {"_id": {"$lt": 50}}}, *pipeline]
    estimate = await harness.views.estimate(view)
    assert not await db.list_collection_names()
    await harness.start()
    await harness.views.declare(view)
    status = await harness.views.wait("view", timeout=PATIENCE)
    await db.client.admin.command("fsync")
    real = (await disk_bytes(db, [status]))["view"]
    assert estimate.changes.rows == status.rows
    assert 0.5 < (estimate.target_bytes + estimate.table_bytes) / real < 2


async def test_a_dry_run_says_that_they_are_estimates(cli, orders, tmp_path):
    (tmp_path / "v.yaml").write_text("{_id: v, source: orders, pipeline: [{$group: {_id: $customer}}]}")
    result = await cli("apply", "--dry-run", tmp_path)
    assert "estimates from a sample" in result.out and "VIEW ROWS TARGET TABLES OPLOG" in result.lines
    [estimates] = [each["estimates"] for each in (await cli("apply", "--dry-run", "--json", tmp_path)).json]
    assert estimates["rows"] == 3 and all(estimates[f"{name}_bytes"] for name in ("target", "table", "oplog"))


async def test_a_job_for_another_database_becomes_a_view_with_a_source_database(
    cli, harness, db, sources, tmp_path
):
    def write(start, into):
        merge = f'{{$merge: {{into: {{db: "{into}", coll: "orders"}}}}}}'
        (tmp_path / "job.js").write_text(f'{start}.orders.aggregate([{{$count: "n"}}, {merge}])')

    await sources[0].orders.insert_one({})
    await harness.start()
    for start, into, cause in [
        ("db", db.name, "does not say which one the pipeline reads"),
        (f"use {sources[0].name}\ndb", "elsewhere", "Name the script's database"),
    ]:
        write(start, into)
        refused = await cli("apply", tmp_path)
        assert refused.status == 1 and cause in refused.err
    write(f'db.getSiblingDB("{sources[0].name}")', db.name)
    assert (await cli("apply", "--wait", tmp_path)).status == 0
    assert (await harness.views.definition("orders"))["source_database"] == sources[0].name
    assert (await db.orders.find_one())["n"] == 1
