"""Handing a consumer its pages, in order and at least once."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing
from datetime import datetime
from typing import Any, NamedTuple

from storage.consuming.hold import Hold
from storage.consuming.renewal import renewing
from storage.reading.follow import News, read_patiently
from storage.reading.log_stream import Listener
from storage.reading.pages import Page
from storage.reading.size import PageSize
from storage.reading.version import parse_version


class Delivery(NamedTuple):
    page: Page
    time: datetime
    """A time later than that of every earlier delivery to this consumer, by any process."""


async def deliveries(
    hold: Hold, logs: Any, size: PageSize, opening: AbstractAsyncContextManager[Listener]
) -> AsyncGenerator[Delivery, None]:
    """A page is finished when the next is asked for."""
    await hold.log.locate()  # a wrong partition fails here, and leaves no consumer behind
    await hold.register()
    try:
        async with opening as listener, renewing(hold):
            while True:
                since = await hold.claim()
                async with aclosing(_while_held(hold, logs, since, size, listener)) as held:
                    async for delivery in held:
                        yield delivery
    finally:
        await hold.release()


async def pages_of(delivered: AsyncGenerator[Delivery, None]) -> AsyncGenerator[Page, None]:
    async with aclosing(delivered):
        async for delivery in delivered:
            yield delivery.page


async def _while_held(
    hold: Hold, logs: Any, since: str | None, size: PageSize, listener: Listener
) -> AsyncGenerator[Delivery, None]:
    news, doubts = News(hold.log), None
    while True:
        noted, in_doubt, doubts = listener.noted, listener.doubts != doubts, listener.doubts
        page = await read_patiently(hold.log, logs, parse_version(since), size, in_doubt=in_doubt)
        if not (time := await hold.take_page(page.version)):
            return
        if news.tells(page):
            yield Delivery(page, time)
        if page.version != since and not await hold.finish_page(page.version, is_last=not page.has_more):
            return
        since = page.version
        if not page.has_more:
            hold.is_idle = True
            await listener.wait_after_page(noted, page.as_of)
