"""Daemons in the test's own process, and views that are checked against the server."""

import asyncio

from materializer import Materializer, Settings, Views
from tests.support.oracle import ComposedOracle, Copy, aggregate, aggregate_raw, assert_same_rows, stored_rows

PATIENCE = 30


class Harness:
    def __init__(self, uri, db):
        self.uri, self.db = uri, db
        self.views = Views(db)
        self.oracle = ComposedOracle(db)
        self.daemons = []

    async def start(self, **options):
        """Start a daemon. Options are settings or options of `Materializer`."""
        settings = {name: options.pop(name) for name in list(options) if name in Settings.model_fields}
        daemon = Materializer(Settings(**{"uri": self.uri, "database": self.db.name, **settings}), **options)
        self.daemons.append(daemon)
        await daemon.start()
        return daemon

    async def stop(self):
        while self.daemons:
            await self.daemons.pop().close()
        await self.oracle.clear()

    async def declare(self, pipeline, name="view", source="orders", spellings=False, **fields):
        """Declare a view, and give a reader's copy of it."""
        view = {"_id": name, "source": source, "pipeline": pipeline, **fields}
        await self.views.declare(view, force=True)
        self.oracle.remember(view)
        return Copy(self.db, view, spellings=spellings, oracle=self.oracle)

    async def check(self, copy):
        """Wait for the view; then the target and the copy must equal a fresh run. Gives the pages read."""
        await self.views.wait(copy.view["_id"], timeout=PATIENCE)
        pages = await copy.pull()
        expected = await aggregate(self.db, copy.view)
        assert pages[-1].as_of is not None
        for rows in (copy.rows.values(), await copy.storage.find()):
            assert_same_rows(rows, expected, spellings=copy.spellings)
        stored = await stored_rows(self.db, copy.view["_id"])
        assert_same_rows(stored, await aggregate_raw(self.db, copy.view), spellings=copy.spellings)
        return pages

    async def until_state(self, name, state):
        async def reached():
            status = await self.views.status(name)
            return status if status.state == state else None

        return await eventually(reached)


async def eventually(attempt, timeout=PATIENCE):
    """Poll an async function until it gives something true, for states that nothing can be awaited for."""
    async with asyncio.timeout(timeout):
        while not (result := await attempt()):
            await asyncio.sleep(0.01)
    return result


def metric(daemon, name, **labels):
    """The sum of a metric's samples with these labels, such as `metric(daemon, "runs_total", view="v")`."""
    samples = (sample for family in daemon.metrics.collect() for sample in family.samples)
    wanted = labels.items()
    return sum(s.value for s in samples if s.name == f"materializer_{name}" and wanted <= s.labels.items())
