"""Stopping a client between two of its commands, to force an interleaving."""

import asyncio
import threading
from contextlib import asynccontextmanager

from motor.motor_asyncio import AsyncIOMotorClient
from pymongo.monitoring import CommandListener


class Steps(CommandListener):
    """`db` is Motor's, which sends each command from a thread that the listener can hold."""

    def __init__(self, uri, database, app_name):
        self.app_name = app_name
        self.db = AsyncIOMotorClient(uri, appname=app_name, event_listeners=[self])[database]
        self.commands = []
        self._hold = None
        self._go = threading.Event()

    def names(self):
        return [next(iter(command)) for command in self.commands]

    def sent_in_transaction(self):
        """How many commands of a transaction the server has had, while one is held."""
        return sum("autocommit" in command for command in self.commands[:-1])

    @asynccontextmanager
    async def held(self, call, *, before, then_wait=True):
        """Start `call`, and stop it before a command: by name, by number from 0, or once `before()`.

        Gives the task, which is done already if it never came to that command. Leaving lets it go on.
        """
        loop = asyncio.get_running_loop()
        reached = loop.create_future()
        self.commands.clear()
        self._go.clear()
        self._hold = before, lambda: loop.call_soon_threadsafe(reached.set_result, None)
        task = asyncio.ensure_future(call)
        try:
            await asyncio.wait([task, reached], return_when=asyncio.FIRST_COMPLETED)
            yield task
        finally:
            self._hold = None
            self._go.set()
            if then_wait:
                await asyncio.wait([task])

    def close(self):
        self._go.set()
        self.db.client.close()

    def started(self, event):
        self.commands.append(event.command)
        before = self._hold and self._hold[0]
        if before() if callable(before) else before in (event.command_name, len(self.commands) - 1):
            (_, tell), self._hold = self._hold, None
            tell()
            self._go.wait()

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass
