"""Random lives of a view that freezes, against a model that keeps every document.

Rows are of two seconds, and a real TTL index deletes events after twelve, so that a test sees it all.
"""

import asyncio
import math
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from random import Random

import bson
import pytest

from materializer import ViewError
from materializer.records import TARGETS
from tests.support.harness import PATIENCE
from tests.support.oracle import Copy
from tests.support.processes import daemon_processes

PERIOD, LIFE = 2, 12
AFTERS = (3, 4, 6)
KEY = {"at": {"$dateTrunc": {"date": "$at", "unit": "second", "binSize": PERIOD}}, "user": "$user"}
ACTIONS = {
    "write": 14,
    "update": 4,
    "late": 2,
    "pause": 1,
    "kill": 1,
    "edit": 1,
    "migrate": 1,
    "thaw": 1,
    "redeclare": 1,
}


def period_of(at):
    return math.floor(at.replace(tzinfo=UTC).timestamp() / PERIOD) * PERIOD


class Life:
    def __init__(self, harness, daemons, seed):
        self.daemons, self.views, self.db, self.random = daemons, harness.views, harness.db, Random(seed)
        self.partition_by = "user" if seed % 2 else None
        self.events, self.after, self.copies, self.version = {}, AFTERS[0], [], 0
        self.may_be_late = Counter()
        """The writes, by period, to rows that were old enough to be frozen."""
        self.resumes_at, self.starts_at, self.daemon = None, None, daemons.spawn(lease=1)

    @property
    def view(self):
        """Each migration adds a field that equals `qty`."""
        sums = {name: {"$sum": "$qty"} for name in ["qty", *self.copies]}
        freeze = {"field": "_id.at", "after": self.after}
        if self.copies:
            freeze["migrate"] = [{"$set": dict.fromkeys(self.copies, "$qty")}]
        stages = [{"$match": {"qty": {"$ne": -self.version}}}, {"$group": {"_id": KEY, **sums}}]
        view = {"_id": "usage", "source": "events", "pipeline": stages, "freeze": freeze}
        return view | {"partition_by": self.partition_by}

    async def write(self, age=0):
        at = datetime.now(UTC) - timedelta(seconds=age)
        event = {"_id": len(self.events), "at": at, "user": self.random.choice("ab"), "qty": 1}
        await self.db.events.insert_one(event)
        self.events[event["_id"]] = event
        self.note(event)

    async def late(self):
        await self.write(self.random.uniform(0, LIFE - 3))

    async def update(self):
        event = self.random.choice(list(self.events.values())[-40:])
        if (await self.db.events.update_one({"_id": event["_id"]}, {"$inc": {"qty": 10}})).matched_count:
            event["qty"] += 10
            self.note(event)

    def note(self, event):
        print("  in the row", period_of(event["at"]), event["user"])
        if period_of(event["at"]) < time.time() - AFTERS[0]:
            self.may_be_late[period_of(event["at"])] += 1

    async def pause(self):
        await self.views.pause("usage")
        self.resumes_at = time.monotonic() + self.outage()

    async def kill(self):
        if self.starts_at is None:
            await self.daemon.end(signal.SIGKILL)
            self.starts_at = time.monotonic() + self.outage()

    def outage(self):
        return self.random.choice([0, 0, 1, 2, 5, LIFE])

    async def edit(self):
        self.after, self.version = self.random.choice(AFTERS), self.version + self.random.randrange(2)
        await self.views.declare(self.view)

    async def migrate(self):
        self.copies.append(f"copy{len(self.copies)}")
        await self.views.declare(self.view)

    async def redeclare(self):
        await self.views.remove("usage")
        await self.write()
        await self.views.declare(self.view)

    async def thaw(self):
        start = datetime.now(UTC) - timedelta(seconds=self.random.uniform(0, LIFE + 4))
        with suppress(ViewError, TimeoutError):  # it is unsafe, or its request waits for the outage to end
            await self.views.refresh("usage", thaw=True, start=start, timeout=0.3)

    async def settled(self):
        """A migration that interrupts an earlier one is refused, with the advice to declare that first."""
        try:
            return await self.views.wait("usage", timeout=PATIENCE)
        except ViewError as error:
            if "half way" not in str(error):
                raise
        stages = bson.decode((await self.db[TARGETS].find_one())["history"]["migration"]["stages"])["stages"]
        for copies in (list(stages[0]["$set"]), self.copies):
            self.copies = copies
            await self.views.declare(self.view)
            status = await self.views.wait("usage", timeout=PATIENCE)
        return status

    async def end_outages(self, now):
        if self.resumes_at is not None and self.resumes_at <= now:
            self.resumes_at = await self.views.resume("usage")
        if self.starts_at is not None and self.starts_at <= now:
            self.starts_at, self.daemon = None, self.daemons.spawn(lease=1)


@pytest.fixture
async def daemons(uri, db, client):
    """Those that a test starts as processes, on a server that looks for expired documents each second."""
    old = await client.admin.command("setParameter", ttlMonitorSleepSecs=1)
    with daemon_processes(uri, db) as started:
        yield started
    await client.admin.command("setParameter", ttlMonitorSleepSecs=old["was"])


@pytest.mark.first_case
@pytest.mark.parametrize(("seed", "seconds"), [(0, 16), *((seed, 40) for seed in range(1, 13))])
async def test_each_total_is_the_model_s_or_reported(harness, daemons, seed, seconds):
    life, db = Life(harness, daemons, seed), harness.db
    await db.events.create_index("at", expireAfterSeconds=LIFE)
    await life.write()
    await harness.views.declare(life.view)
    await harness.views.wait("usage", timeout=PATIENCE)
    end = time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        await life.end_outages(now)
        [action] = life.random.choices(list(ACTIONS), list(ACTIONS.values()))
        print(f"{time.time():.1f} {action}")
        await getattr(life, action)()
        await asyncio.sleep(0.15)  # time has to pass for rows to freeze
    await life.end_outages(math.inf)
    status = await life.settled()

    model, rows = Counter(), {}
    for event in life.events.values():
        model[period_of(event["at"]), event["user"]] += event["qty"]
    for partition in "ab" if life.partition_by else [None]:
        copy = Copy(db, {"_id": "usage", "partition": partition}, checked=False)
        await copy.pull()
        rows |= {(period_of(row["_id"]["at"]), row["_id"]["user"]): row for row in copy.rows.values()}
    late = {
        period_of(datetime.fromisoformat(re.search(r"--from (\S+)", each.cause)[1]))
        for each in await harness.views.failures("usage")
    }
    wrong = {key for key in model.keys() | rows.keys() if model[key] != rows.get(key, {}).get("qty")}
    partial = set(map(period_of, status.partial))
    unreported = {key for key in wrong if key[0] not in late | partial}
    assert len(unreported) <= status.kept, ({key: (model[key], rows.get(key)) for key in unreported}, status)
    stayed = {period_of(each["at"]) async for each in db.events.find()}
    assert late & stayed - {min(stayed, default=0)} <= life.may_be_late.keys()
    assert all(row[name] == row["qty"] for row in rows.values() for name in life.copies)
    assert len(wrong) < len(model) and await harness.views.verify("usage")
    print(f"{len(model)} rows, {len(wrong)} differ, {status.late} late, {status.kept} kept")
