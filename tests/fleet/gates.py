"""Holding the runs of chosen views in flight."""

import asyncio
from collections import Counter, defaultdict

from tests.support.harness import eventually


class Gates:
    def __init__(self):
        self.runs = Counter()
        """How many runs of each view have begun."""
        self.held = set()
        self._closed = defaultdict(asyncio.Event)

    def close(self, *views):
        for view in views:
            self._closed[view].clear()

    def open(self, *views):
        """With no view, all gates."""
        for view in views or list(self._closed):
            self._closed.pop(view).set()

    async def holding(self, count=1):
        async def reached():
            return len(self.held) >= count

        await eventually(reached)

    async def pass_through(self, view):
        self.runs[view] += 1
        if view in self._closed:
            self.held.add(view)
            try:
                await self._closed[view].wait()
            finally:
                self.held.discard(view)
