"""Many views under one run of random writes, each compared with `aggregate` at every `as_of`."""

import asyncio
from collections import Counter

import bson

from materializer.records import LEASES
from storage.values.keys import canonical
from tests.engine.built import built_by_the_server, contents, difference_of
from tests.engine.kinds import tables
from tests.engine.random_writes import fill, write_some
from tests.support.harness import PATIENCE, metric
from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition

TENANTS = ["t", "T", 5]
UNORDERED = ("joined", "set_")
"""Fields whose names start so hold arrays whose order the pipeline leaves open."""


def assert_no_hidden_fault(daemon, **labels):
    """A rebuild mends what a faulty step did, so right rows alone prove too little."""
    for reason in ("drift", "interrupted"):
        assert not metric(daemon, "fallbacks_total", reason=reason, **labels), f"a rebuild for {reason}"


class Trial:
    def __init__(self, harness, shapes, random, *, resetting=None):
        """`resetting` gives, by view, the fields that it removes and sets again. Their place is open."""
        self.harness, self.shapes, self.random, self.resetting = harness, shapes, random, resetting or {}
        self.failures = {}
        """By view: the first thing that was wrong."""
        self.counts = Counter()
        self.daemons = []

    async def run(self, views, rounds, *, kills=0, **settings):
        """The first writes race with the builds. Each collection is then written to `rounds` times.

        After the share `kills` of the writes, the daemon is cut off wherever it is, and another starts.
        """
        db, copies = self.harness.db, []
        await fill(db, self.shapes)
        for view in views:
            await self.harness.views.declare({"min_interval": 0, **view})
            readers = [for_partition(view, each) for each in TENANTS] if "partition_by" in view else [view]
            copies += [Copy(db, each, checked=False) for each in readers]
        self._settings = {"close_timeout": 0.001, "lease": 1, **settings} if kills else settings
        self.daemons.append(await self.harness.start(**self._settings))
        for name in list(self.shapes) * 3:
            await self._write(name, copies, kills)
            await asyncio.sleep(0.03)
        await self._settle(copies)
        for name in list(self.shapes) * rounds:
            await self._write(name, copies, kills)
            await self._settle(copies)
        for status in await self.harness.views.list():
            if "but not in parts" in (status.reason or ""):
                self.failures.setdefault(status.name, f"{status.reason}\nin {_named(views, status.name)}")

    async def compare_with_builds(self, views):
        """Have the server build a twin of each view. Its tables must be those that the steps have left."""
        harness, views = self.harness, [view for view in views if view["_id"] not in self.failures]
        await harness.stop()
        async with built_by_the_server(harness.db) as built:
            self.daemons.append(await harness.start(build_range=2))
            for view in views:
                await harness.views.declare({**view, "_id": f"{view['_id']}_built"})
            for view in views:
                twin = {**view, "_id": f"{view['_id']}_built"}
                readers = (
                    [for_partition(twin, each) for each in TENANTS] if "partition_by" in view else [twin]
                )
                self.resetting[twin["_id"]] = self.resetting.get(view["_id"], ())
                await self._settle([Copy(harness.db, each, checked=False) for each in readers])
        for view in views:
            name = view["_id"]
            await harness.views.wait(name, timeout=PATIENCE)
            if "$$NOW" not in str(view["pipeline"]):  # else the two are right at different times
                stepped, twins = [
                    await contents(harness.db, each, view, self.resetting.get(name, ()))
                    for each in (name, f"{name}_built")
                ]
                if await self._fallbacks(name) != await self._fallbacks(f"{name}_built"):
                    twins = await self._rebuilt(view)
                if difference := difference_of(stepped, twins):
                    self.failures.setdefault(name, f"{difference:.2000}\nin {view}")
                self.counts["tables that the server built"] += len(
                    await tables(harness.db, f"{name}_built") & built
                )
            self.counts["targets that the server built"] += f"{name}_built" in built

    async def _fallbacks(self, name):
        return (await self.harness.db[LEASES].find_one({"_id": name}))["checkpoint"]["fallbacks"]

    async def _rebuilt(self, view):
        """The tables of a build under the view's own plan, which documents that are gone may have changed."""
        db, name = self.harness.db, view["_id"]
        stepped = await tables(db, name)
        await db[name].drop()
        await self.harness.views.wait(name, timeout=PATIENCE)
        assert stepped.isdisjoint(await tables(db, name))
        return await contents(db, name, view, self.resetting.get(name, ()))

    async def _write(self, name, copies, kills):
        await write_some(self.harness.db, self.shapes, name, self.random)
        if self.random.random() < kills:
            await asyncio.sleep(self.random.random() / 5)
            await self.daemons[-1].close()
            for copy in copies:
                await self._compare(copy, None)
            self.daemons.append(await self.harness.start(**self._settings))
            self.counts["kills"] += 1

    async def _settle(self, copies):
        written = (await self.harness.db.command("hello"))["lastWrite"]["opTime"]["ts"]
        for copy in copies:
            await self._compare(copy, written)

    async def _compare(self, copy, written):
        """With no time `written` to wait for, the copy is checked at whatever `as_of` it is told."""
        name = copy.view["_id"]
        if name in self.failures:
            return
        try:
            status = written and await self.harness.views.wait(name, after=written, timeout=4 * PATIENCE)
            assert not (status and status.stopped), await self.harness.views.failures(name)
            if status and "refresh_every" in status.reason:  # it is only right at the `as_of` of its pages
                status = None
            told = copy.as_of
            await copy.pull()
            # An old `as_of` says that the writes since made no difference, so the rows hold after them too.
            times = {copy.as_of} - {told, None} | (
                {max(copy.as_of, status.as_of)} if status and copy.as_of else set()
            )
            for at in times:
                expected = await aggregate(self.harness.db, copy.view, at)
                sides = [list(copy.rows.values()), expected]
                sides = [[_with_last(row, self.resetting.get(name, ())) for row in rows] for rows in sides]
                assert_same_rows(*(_in_order(rows, copy) for rows in sides), spellings=True)
                self.counts["comparisons"] += 1
                self.counts["comparisons with rows"] += bool(expected)
            for daemon in self.daemons:
                assert_no_hidden_fault(daemon, view=name)
        except Exception as error:
            self.failures[name] = f"{error!r:.1500}\nin {copy.view}"


def _named(views, name):
    return next(view for view in views if view["_id"] == name)


def _with_last(row, fields):
    return dict(sorted(row.items(), key=lambda item: item[0] if item[0] in fields else ""))


def _in_order(value, copy, name=""):
    """Also in lower case, if the view's collation leaves open which spelling of a text it keeps."""
    if isinstance(value, dict):
        return {field: _in_order(item, copy, field) for field, item in value.items()}
    if not isinstance(value, list):
        return value.lower() if isinstance(value, str) and "collation" in copy.view else value
    items = [_in_order(item, copy) for item in value]
    if name.startswith(UNORDERED):
        items.sort(key=lambda item: bson.encode({"": canonical(item)}))
    return items
