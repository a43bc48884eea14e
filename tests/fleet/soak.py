"""Three daemons under faults, with writers, and readers that check all they are told."""

import asyncio
import json
import signal
import time
from collections import Counter
from contextlib import suppress
from random import Random

from bson import Timestamp
from pymongo import AsyncMongoClient, WriteConcern
from pymongo.errors import PyMongoError

from materializer.local import ShardedCluster
from storage.server.faults import Fault, fault_of, is_transient
from tests.fleet import billing, shop
from tests.fleet.shards import move, shard_the_shop, stalled_commits
from tests.graphs.reading import assert_one_time
from tests.support.failpoints import fail_command, forget_the_past
from tests.support.harness import eventually
from tests.support.oracle import Copy, aggregate, for_partition

LEASE = 2
# Few rows a transaction, so that faults also meet runs in groups.
_SETTINGS = {"lease": LEASE, "rewatch": 0.2, "max_transaction_rows": 25}
_RECOVERY = 90
_DROPPABLE = ("aggregate", "getMore", "update", ["bulkWrite", "delete"], "commitTransaction")


class Soak:
    def __init__(self, deployment, harness, daemons, seed):
        """The deployment is a replica set of three nodes, or a sharded cluster."""
        self.faults, self.writes, self.copies = Counter(), 0, {}
        self._set, self._harness, self._daemons, self._db = deployment, harness, daemons, harness.db
        self._random, self._seed = Random(seed), seed
        self._resting = asyncio.Lock()
        """The writers wait while it is held."""
        self._fleet = []
        """The oldest first; the last may still be starting."""
        self._over, self._is_sharded = False, isinstance(deployment, ShardedCluster)

    async def run(self, faults):
        """`faults` tells how often each is to happen. After every 25th, all views must catch up."""
        await (shard_the_shop if self._is_sharded else shop.stock)(self._db, self._random)
        self.copies = await shop.declare_all(self._harness, shop.VIEWS | shop.OTHER_OPERATORS)
        self.copies |= await shop.declare_graph(self._harness)
        await self._declare_options()
        self._fleet = [self._daemons.spawn(**_SETTINGS) for _ in range(3)]
        for daemon in self._fleet:
            await daemon.joined()
        await self._recovered()
        # Only now, since the oldest events would expire while all the other views are built.
        usage, self.copies["coded"] = await billing.declare(self._harness)
        await self._recovered()
        await self._harness.views.wait("usage", timeout=_RECOVERY)
        began = time.monotonic()
        order = list(Counter(faults).elements())
        self._random.shuffle(order)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._write(self._db, shop.write, 0.15))
            tasks.create_task(self._write(self._db, shop.transfer, 0.5))
            # These can be rolled back, and must then never have been in a view.
            tasks.create_task(
                self._write(self._db.with_options(write_concern=WriteConcern(1)), shop.write, 0.4)
            )
            tasks.create_task(self._write(self._db, billing.write, 0.3))
            for copy in [*self.copies.values(), usage]:
                tasks.create_task(self._read(copy))
            tasks.create_task(self._read_the_group())
            for number, fault in enumerate(order, 1):
                await asyncio.sleep(self._random.uniform(0, 0.2))
                await getattr(self, f"_{fault}")()
                self.faults[fault] += 1
                if number % 25 == 0:
                    await self._readers_caught_up()
                print(f"{time.monotonic() - began:6.1f} s  {number}/{len(order)} {fault}", flush=True)
            self._over = True
        await eventually(self._is_at_rest)
        await self._recovered()
        assert await self._harness.views.verify("tenants")
        await billing.check(self._harness, usage)
        await shop.check_all(
            self._harness, {name: each for name, each in self.copies.items() if name != "tenants"}
        )
        for daemon in self._fleet:
            await daemon.joined()
            assert await daemon.end() == 0, daemon.log

    def logged(self):
        """Every line of every daemon's log, which must all be events."""
        lines = [line for daemon in self._daemons.started for line in daemon.log.splitlines()]
        assert not [line for line in lines if not line.startswith("{")]
        return list(map(json.loads, lines))

    async def _declare_options(self):
        """Views with the tables and logs for failures and freezing, whose every `as_of` can be checked."""
        await self._touch_everything()
        daily = [
            {"$group": {"_id": {"$dateTrunc": {"date": "$at", "unit": "day"}}, "sum": {"$sum": "$amount"}}}
        ]
        options = {"freeze": {"field": "_id", "after": "3d"}, "on_error": "skip"}
        self.copies["daily"] = await self._harness.declare(daily, "daily", **options)
        tenants = await self._harness.declare(shop.TOTALS, "tenants", partition_by="customer")
        self.copies["tenants"] = Copy(self._db, for_partition(tenants.view, 0))

    async def _is_at_rest(self):
        """Until the last recent order has aged, a fresh run differs from one a moment before."""
        return not (await aggregate(self._db, self.copies["lately"].view) or await self._db.lately.find_one())

    async def _recovered(self):
        await asyncio.gather(*(self._harness.views.wait(name, timeout=_RECOVERY) for name in self.copies))

    async def _readers_caught_up(self):
        """After a write that concerns every view, each reader must be told of a time later than now."""
        now = Timestamp(int(time.time()), 2**32 - 1)  # the servers share this machine's clock
        await asyncio.sleep(1 - time.time() % 1)
        await eventually(self._touch_everything, _RECOVERY)
        deadline = time.monotonic() + _RECOVERY
        for name, copy in self.copies.items():
            while copy.as_of is None or copy.as_of < now:
                assert time.monotonic() < deadline, (name, copy.as_of, now, await self._harness.views.list())
                await asyncio.sleep(0.05)

    async def _touch_everything(self):
        with suppress(PyMongoError):
            await self._db.orders.update_one({"_id": -1, "customer": 0}, {"$inc": {"amount": 1}}, upsert=True)
            return await self._db.customers.update_one({"_id": 0}, {"$bit": {"region": {"xor": 1}}})

    async def _write(self, db, write, pause):
        random = Random(f"{self._seed}/{pause}")
        while not self._over:
            with suppress(PyMongoError):
                await write(db, random)
                self.writes += 1
            await asyncio.sleep(pause)
            async with self._resting:
                pass

    async def _read(self, copy):
        copy.limit = 20
        while not self._over:
            try:
                await copy.pull()
            except PyMongoError as error:
                if not is_transient(error) and fault_of(error) is not Fault.SNAPSHOT_GONE:
                    raise
                copy.as_of = None  # it may not have been checked yet
            await asyncio.sleep(2)

    async def _read_the_group(self):
        members = [
            Copy(self._db, c.view, checked=False) for c in self.copies.values() if "together" in c.view
        ]
        while not self._over:
            try:
                await assert_one_time(members)
            except PyMongoError as error:
                if not is_transient(error) and fault_of(error) is not Fault.SNAPSHOT_GONE:
                    raise
            await asyncio.sleep(0.5)

    async def _sigkill(self):
        await self._replace(signal.SIGKILL, -signal.SIGKILL)

    async def _sigterm(self):
        await self._replace(signal.SIGTERM, 0)

    async def _replace(self, how, status):
        daemon = await self._fleet.pop(0).joined()
        assert await daemon.end(how) == status, daemon.log
        self._fleet.append(self._daemons.spawn(**_SETTINGS))

    async def _sigstop(self):
        daemon = await self._random.choice(self._fleet[:2]).joined()
        daemon.pause()
        await asyncio.sleep(LEASE * self._random.uniform(0.5, 2))
        daemon.resume()

    async def _long_outage(self):
        """No daemon runs until the server has forgotten the time of every view."""
        for daemon in self._fleet:
            await (await daemon.joined()).end(signal.SIGKILL)
        await forget_the_past(self._db)
        self._fleet = [self._daemons.spawn(**_SETTINGS) for _ in range(3)]

    async def _migration(self):
        await move(self._db, "orders", 0, f"shard{self.faults['migration'] % 2 ^ 1}")

    async def _stalled_commit(self):
        async with stalled_commits(self._set) as stalled:
            await stalled()
            await asyncio.sleep(self._random.uniform(0, 1))

    async def _step_down(self):
        await asyncio.to_thread(self._set.step_down)

    async def _killed_primary(self):
        node = await asyncio.to_thread(self._set.primary)
        # A node replays its oplog since its last checkpoint, which takes minutes on a machine that is busy.
        async with AsyncMongoClient(node.address, directConnection=True) as client:
            await client.admin.command("fsync")
        node.kill()
        await asyncio.to_thread(self._set.primary)
        async with self._resting:
            await asyncio.to_thread(node.start)
            await asyncio.to_thread(self._set.wait_for_members)

    async def _dropped_connections(self):
        await self._inject(self._random.choice(_DROPPABLE), closeConnection=True)

    async def _write_conflicts(self):
        conflict = {"errorCode": 112, "errorLabels": ["TransientTransactionError"]}
        await self._inject(["bulkWrite", "commitTransaction"], **conflict)

    async def _lost_commit_replies(self):
        await self._inject("commitTransaction", writeConcernError={"code": 64, "errmsg": "timed out"})

    async def _inject(self, command, **how):
        """A burst of failures, which counts as one fault, and only once the daemons have met them all."""
        times = self._random.randint(1, 8)
        address = self._set.uri if self._is_sharded else (await asyncio.to_thread(self._set.primary)).address
        async with (
            AsyncMongoClient(address, directConnection=True) as client,
            fail_command(client, command, times=times, app_name="materializer", **how) as failpoint,
        ):
            await failpoint.entered(times, timeout=_RECOVERY)
