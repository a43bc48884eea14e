"""Holding the daemon at a chosen step, so that a test can force one interleaving."""

import asyncio
from contextlib import contextmanager
from unittest.mock import patch

from tests.support.harness import PATIENCE


class Gate:
    def __init__(self):
        self.calls = 0
        self.arrived, self.opened = asyncio.Event(), asyncio.Event()

    async def reached(self):
        await asyncio.wait_for(self.arrived.wait(), PATIENCE)

    def open(self):
        self.opened.set()


@contextmanager
def gate(owner, method, *, after=False, skip=0, when=lambda *_: True):
    """Hold one call of an async method, before or `after` it does its work, until the block ends."""
    original, held = getattr(owner, method), Gate()

    async def hold(args):
        if when(*args):
            held.calls += 1
            if held.calls == skip + 1:
                held.arrived.set()
                await held.opened.wait()

    async def gated(*args, **kwargs):
        if not after:
            await hold(args)
        result = await original(*args, **kwargs)
        if after:
            await hold(args)
        return result

    with patch.object(owner, method, gated):
        try:
            yield held
        finally:
            held.open()
