"""A writer in a process of its own."""

import asyncio
import json
import os
import random
import select
import sys

from pymongo import AsyncMongoClient
from pymongo.monitoring import CommandListener

from storage import DocumentStorage, VersionConflict

MAX_TOMBSTONES = 2
VICTIMS_LEASE = 0.25


class SignalAtStep(CommandListener):
    def __init__(self, step, signal):
        self.left, self.signal = step, signal

    def started(self, event):
        self.left -= 1
        if self.left == -1:
            os.kill(os.getpid(), self.signal)

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass


async def churn(uri, database, name):
    """Set and delete keys of its own, and count in a shared one, until input ends. Print the outcome."""
    choose, rows, counted = random.Random(name), {}, 0
    async with AsyncMongoClient(uri) as client:
        storage = DocumentStorage(client[database], "things", max_tombstones=MAX_TOMBSTONES)
        while not select.select([sys.stdin], [], [], 0.1)[0]:
            key = f"{name}{choose.randrange(8)}"
            if rows.pop(key, None):
                await storage.delete(key)
            else:
                rows[key] = {"n": choose.random()}
                await storage.set(key, rows[key])
            _, seq, value = await storage.get_row("counter")
            try:
                await storage.set("counter", {"n": value["n"] + 1}, expected_seq=seq)
                counted += 1
            except VersionConflict:
                pass
    print(json.dumps({"rows": rows, "counted": counted}))


async def victim(uri, database, name, step, signal):
    """Set or delete one key, and get `signal` before the command numbered `step`."""
    async with AsyncMongoClient(uri, event_listeners=[SignalAtStep(int(step), int(signal))]) as client:
        storage = DocumentStorage(client[database], "things", max_tombstones=0, write_lease=VICTIMS_LEASE)
        if name.startswith("set"):
            await storage.set(name, {})
        else:
            await storage.delete(name)
        client.options.event_listeners[0].left = -1


if __name__ == "__main__":
    asyncio.run({"churn": churn, "victim": victim}[sys.argv[1]](*sys.argv[2:]))
