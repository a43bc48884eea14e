"""Running coroutines side by side, and waiting, without leaving a task behind."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import closing, suppress
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")

_CANCEL_AGAIN = 1.0
_QUIET_PASSES = 3
"""Of the event loop. A task that starts another and waits for it takes so many to go on."""


async def together(first: Awaitable[A], second: Awaitable[B]) -> tuple[A, B]:
    """Run both side by side. A failure of the first ends the second, and either is raised as itself.

    Only the second takes a task, which costs as much as a small read does.
    """
    started = asyncio.ensure_future(second)
    try:
        return await first, await started
    except BaseException:
        await cancel([started])
        raise


async def in_turn(first: Awaitable[A], second: Coroutine[Any, Any, B]) -> tuple[A, B]:
    """Await one and then the other. It spares `together`'s task if the second's work is on its way."""
    with closing(second):
        return await first, await second


async def ahead(items: AsyncIterator[A]) -> AsyncGenerator[A, None]:
    """Ask for each item while the caller is busy with the one before. No item may be None."""
    following = asyncio.ensure_future(anext(items, None))
    try:
        while (item := await following) is not None:
            following = asyncio.ensure_future(anext(items, None))
            await asyncio.sleep(0)  # so that the request is sent before the caller takes the processor
            yield item
    finally:
        await cancel([following])


async def cancel(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel tasks until they end, because on Python 3.11 the driver can swallow a cancellation."""
    tasks = list(tasks)
    interrupted = None
    while running := [task for task in tasks if task.cancel()]:
        try:
            await asyncio.wait(running, timeout=_CANCEL_AGAIN)
        except asyncio.CancelledError as error:  # the caller's own, which must not leave these running
            interrupted = error
    await asyncio.gather(*tasks, return_exceptions=True)
    if interrupted:
        raise interrupted


async def first_of(*awaitables: Awaitable[Any]) -> None:
    started = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        await cancel(started)


async def set_within(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, but no longer than this."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def until_quiet(count: Callable[[], int]) -> None:
    """Let the tasks that are ready run, for as long as they raise the count. It waits for no input."""
    last, quiet = count(), 0
    while quiet < _QUIET_PASSES:
        await asyncio.sleep(0)
        last, quiet = count(), quiet + 1 if count() == last else 0
