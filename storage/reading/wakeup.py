"""Waiting until a log may have a new page."""

import asyncio
from collections.abc import Callable
from typing import Self

from storage.log import Log
from storage.reading.log_stream import AsyncLogStream, BlockingLogStream, Listener


class Wakeup(Listener):
    """Wakes the followers of a change log when it may have a new page.

    It is an async context manager for one event loop, and misses no write after it is entered. However many
    writes come while a follower is busy, they cost it one read.
    """

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._woken = asyncio.Event()
        self._stream: AsyncLogStream | None = None

    async def __aenter__(self) -> Self:
        self._stream = AsyncLogStream.join(self, asyncio.get_running_loop())
        self.reads, self.cause, self.failure = self._stream.reads, object(), None
        try:
            await self._stream.opened.wait()
            self._raise_failure()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stream, self._stream = self._stream, None
        self._woken.set()
        if stream is not None:
            await stream.leave(self)

    async def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._raise_failure()
            if self._stream is None:
                raise RuntimeError("This Wakeup is not open. Use it inside `async with`.")
            self._woken.clear()
            await self._woken.wait()

    def wake(self, cause: object) -> None:
        super().wake(cause)
        self._woken.set()

    def tell_of_finish(self, cause: object) -> None:
        super().tell_of_finish(cause)
        self._woken.set()

    def fail(self, error: Exception) -> None:
        """Make every follower raise `error` rather than wait."""
        super().fail(error)
        self._woken.set()

    def _raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure


class BlockingWakeup(Listener):
    """Wakes one follower on a blocking client, and needs no event loop."""

    async def __aenter__(self) -> Self:
        self._stream = BlockingLogStream.join(self)
        self.reads = self._stream.reads
        try:
            self._stream.open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stream.leave(self)

    async def _until(self, done: Callable[[], bool]) -> None:
        self._stream.read_until(done)
