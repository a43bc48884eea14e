"""A clock that moves only when the test says so."""

import asyncio

from materializer import Clock


class ManualClock(Clock):
    def __init__(self):
        self.time = 0.0
        self.sleeps = []
        """The length of every sleep that was asked for."""
        self._sleepers = {}

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.sleeps.append(seconds)
        woken = asyncio.get_running_loop().create_future()
        self._sleepers[woken] = self.time + seconds
        try:
            await woken
        finally:
            del self._sleepers[woken]

    @property
    def deadlines(self):
        return sorted(due for woken, due in self._sleepers.items() if not woken.done())

    def advance(self, seconds):
        self.time += seconds
        for woken, due in list(self._sleepers.items()):
            if due <= self.time and not woken.done():
                woken.set_result(None)
