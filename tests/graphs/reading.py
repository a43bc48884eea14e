"""Reading views while they change, as followers, as pollers and in one snapshot."""

import asyncio
from contextlib import aclosing, asynccontextmanager

from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import Copy, for_partition


async def declare_together(harness, pipeline, name, source="orders", **fields):
    """Declare a member of the group `dashboard`, and give a reader's copy of it."""
    return await harness.declare(pipeline, name, source, together="dashboard", **fields)


def of_tenant(copy, tenant):
    """A reader of one tenant of a view with `partition_by`."""
    return Copy(copy.db, for_partition(copy.view, tenant), checked=copy.checked, oracle=copy.oracle)


def label(copy):
    """The name of a reader's view, with its tenant if it has one."""
    return "/".join(copy.view[field] for field in ("_id", "partition") if field in copy.view)


async def caught_up(harness, copies, patience=PATIENCE):
    """Wait for the views, and have each reader read to the end. Unlike `check`, this suits tenants too."""
    names = {copy.view["_id"] for copy in copies}
    await asyncio.gather(*(harness.views.wait(name, timeout=patience) for name in names))
    for copy in copies:
        await copy.pull()


async def times_of(copies):
    """Have each reader read to the end, in turn. Gives the `as_of` of each by its label."""
    for copy in copies:
        await copy.pull()
    return {label(copy): copy.as_of for copy in copies}


async def assert_one_time(members):
    """Read each member's page and then the first one's again. Gives the times in that order.

    Commits may come between the reads. If the members always share one `as_of`, these never go back.
    """
    told = [*(await times_of(members)).items(), *(await times_of(members[:1])).items()]
    times = [time for _, time in told if time]
    assert times == sorted(times), f"members that are together, read in turn, have the times {told}"
    return times


async def in_one_snapshot(db, names):
    """Read collections as any driver can. Gives the snapshot's time, and the documents by collection."""
    async with db.client.start_session(snapshot=True) as session:
        found = {name: await db[name].find(session=session).to_list() for name in names}
        return session.operation_time, found


@asynccontextmanager
async def following(harness, copy):
    """Follow a view in the block and until it catches up. Gives a list of each `as_of` with its rows."""
    told = []

    async def follow():
        async with aclosing(copy.storage.follow()) as pages:
            async for page in pages:
                await copy.apply(page)
                if page.as_of:
                    told.append((page.as_of, list(copy.rows.values())))

    async def has_caught_up():
        await harness.views.wait(copy.view["_id"], timeout=PATIENCE)
        latest = (await copy.storage.changes()).as_of

        async def is_told():
            return told and told[-1][0] >= latest

        await eventually(is_told)

    async with beside(follow()):
        await has_caught_up()
        yield told
        await has_caught_up()


@asynccontextmanager
async def beside(*endless):
    """Run coroutines until the block ends. The first failure ends the block, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_until_cancelled(each)) for each in endless]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _until_cancelled(coroutine):
    """The driver can swallow a cancellation that comes with a reply, so it is repeated until it works."""
    task = asyncio.create_task(coroutine)
    try:
        await asyncio.shield(task)
    finally:
        while task.cancel():
            await asyncio.wait([task], timeout=0.1)
