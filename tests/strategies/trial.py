"""Many views under one run of random writes, each compared with `aggregate` at every `as_of`."""

import asyncio
from collections import Counter
from unittest.mock import patch

import bson

from materializer.strategies import delta
from storage.keys import canonical
from tests.strategies.random_writes import fill, write_some
from tests.support.harness import PATIENCE, metric
from tests.support.oracle import Copy, aggregate, assert_same_rows

UNORDERED = ("joined", "set_")
"""Fields whose names start so hold arrays whose order the pipeline leaves open."""


def assert_no_hidden_fault(daemon, **labels):
    """A rebuild mends what a faulty incremental run did, so right rows alone prove too little."""
    for reason in ("drift", "confirming_error"):
        assert not metric(daemon, "fallbacks_total", reason=reason, **labels), f"a rebuild for {reason}"


def sampling(documents):
    """Has even a small build guess the types of its summed numbers, from this many documents."""
    return patch.multiple(delta, _WORTH_SAMPLING=0, _SAMPLE=documents)


class Trial:
    def __init__(self, harness, shapes, random):
        self.harness, self.shapes, self.random = harness, shapes, random
        self.failures = {}
        """By view: the first thing that was wrong."""
        self.counts = Counter()

    async def run(self, views, rounds, **settings):
        """The first writes race with the builds. Each collection is then written to `rounds` times."""
        db = self.harness.db
        await fill(db, self.shapes)
        copies = []
        for view in views:
            await self.harness.views.declare({"min_interval": 0, **view})
            copies.append(Copy(db, view, checked=False))
        self.daemon = await self.harness.start(**settings)
        built = asyncio.create_task(self._compare_all(copies))
        for name in list(self.shapes) * 4:
            await asyncio.wait([built], timeout=0.03)
            await write_some(db, self.shapes, name, self.random)
        await built
        for name in list(self.shapes) * rounds:
            await write_some(db, self.shapes, name, self.random)
            await self._compare_all(copies)
        for strategy in ("rerun", "rows", "regroup", "delta", "staged"):
            self.counts[f"{strategy} runs"] += int(metric(self.daemon, "runs_total", strategy=strategy))

    async def _compare_all(self, copies):
        written = (await self.harness.db.command("hello"))["lastWrite"]["opTime"]["ts"]
        for copy in copies:
            await self._compare(copy, written)

    async def _compare(self, copy, written):
        name = copy.view["_id"]
        if name in self.failures:
            return
        try:
            await self.harness.views.wait(name, after=written, timeout=4 * PATIENCE)
            told = copy.as_of
            await copy.pull()
            # There is no `as_of` while racing writes have a run in groups half written. An old one
            # says that the writes since made no difference, so the rows must hold after them too.
            for at in {max(copy.as_of, written), copy.as_of} - ({told} - {written}) if copy.as_of else ():
                expected = await aggregate(self.harness.db, copy.view, at)
                assert_same_rows(_in_order(list(copy.rows.values())), _in_order(expected))
                self.counts["comparisons"] += 1
            assert_no_hidden_fault(self.daemon, view=name)
        except Exception as error:
            self.failures[name] = f"{error!r:.1500}\nin {copy.view}"


def _in_order(value, name=""):
    if isinstance(value, dict):
        return {field: _in_order(item, field) for field, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [_in_order(item) for item in value]
    if name.startswith(UNORDERED):
        items.sort(key=lambda item: bson.encode({"": canonical(item)}))
    return items
