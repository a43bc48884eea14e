"""Stopping on SIGTERM and SIGINT: cleanly on the first, at once on the second."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

_STOPS = (signal.SIGTERM, signal.SIGINT)


def run_until_signal(work: Coroutine[Any, Any, None]) -> None:
    """A signal cancels the work, which is no failure."""

    async def stoppable() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

        def stop(*_: object) -> None:
            _leave_to_the_system()
            loop.call_soon_threadsafe(task.cancel)

        for number in _STOPS:
            signal.signal(number, stop)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(stoppable())


def _leave_to_the_system() -> None:
    for number in _STOPS:
        signal.signal(number, signal.SIG_DFL)
