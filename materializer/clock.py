"""The daemon's clock, which tests and embedding programs can replace."""

import asyncio
import time


class Clock:
    """Times debouncing, pauses between reruns, periodic reruns, retries and `generation_grace`.

    Ticks, heartbeats and time-outs stay on real time, so a stopped clock stops no daemon.
    """

    def now(self) -> float:
        """Seconds from any fixed moment."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
