import pytest
from pymongo.errors import ExecutionTimeout, OperationFailure

from tests.support.failpoints import fail_command


async def test_the_server_has_transactions_and_change_streams(client, db):
    await db.create_collection("orders")
    async with await db.orders.watch() as stream, client.start_session() as session:
        async with await session.start_transaction():
            await db.orders.insert_one({"_id": 1}, session=session)
        assert (await stream.next())["documentKey"] == {"_id": 1}


async def test_a_failpoint_counts_its_own_entries_only(client, db):
    for _ in range(2):
        async with fail_command(client, "insert", namespace=db.orders.full_name, errorCode=112) as point:
            await db.others.insert_one({})
            with pytest.raises(OperationFailure) as raised:
                await db.orders.insert_one({})
            assert raised.value.code == 112
            await point.entered()
            with pytest.raises(ExecutionTimeout):
                await point.entered(2, timeout=0.05)


async def test_a_failpoint_is_turned_off_after_an_error(client, db):
    with pytest.raises(OperationFailure):
        async with fail_command(client, ["insert"], errorCode=112):
            await db.orders.insert_one({})
    await db.orders.insert_one({})
    assert await db.orders.count_documents({}) == 1
