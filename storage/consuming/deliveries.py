"""Handing a consumer its pages, in order and at least once."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from storage.consuming.hold import Hold
from storage.consuming.renewal import renewing
from storage.reading.follow import News, read_patiently
from storage.reading.log_stream import Listener
from storage.reading.pages import Page
from storage.reading.size import PageSize
from storage.reading.version import Version, parse_version


@dataclass
class Delivery:
    """A page on its way. The position moves past the `page` that it has when the next is asked for."""

    page: Page
    time: datetime
    """A time later than that of every earlier delivery to this consumer, by any process."""
    since: Version | None

    @property
    def count(self) -> int:
        """Of its rows and tombstones."""
        return len(self.page.changed) + len(self.page.tombstones)

    def shorten(self, count: int) -> None:
        """Keep only so many rows and tombstones, at least one. The others come in later pages."""
        page, end = self.page, parse_version(self.page.version)
        assert end is not None and 0 < count < self.count
        last = sorted([*(row.seq for row in page.changed), *(seq for _, seq in page.tombstones)])[count - 1]
        began = end.settled if page.reset or self.since is None else self.since.began
        self.page = replace(
            page,
            version=str(Version(end.epoch, last, began)),
            changed=[row for row in page.changed if row.seq <= last],
            tombstones=[each for each in page.tombstones if each.seq <= last],
            has_more=True,
            as_of=None,
        )


class ReadSize:
    """How much to read for a consumer: not much more than it keeps, if it shortens its pages."""

    def __init__(self, most: PageSize) -> None:
        self._most = self.size = most

    def learn(self, read: Page, delivery: Delivery) -> None:
        rows = delivery.count if delivery.page is not read else self.size.limit
        self.size = replace(self._most, limit=min(2 * rows, self._most.limit))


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
    news, doubts, reading = News(hold.log), None, ReadSize(size)
    while True:
        noted, in_doubt, doubts = listener.noted, listener.doubts != doubts, listener.doubts
        version = parse_version(since)
        page = await read_patiently(hold.log, logs, version, reading.size, in_doubt=in_doubt)
        if not (time := await hold.take_page(page.version)):
            return
        if news.tells(page):
            yield (delivery := Delivery(page, time, version))
            reading.learn(page, delivery)
            page = delivery.page
        if page.version != since and not await hold.finish_page(page.version, is_last=not page.has_more):
            return
        since = page.version
        if not page.has_more:
            hold.is_idle = True
            await listener.wait_after_page(noted, page.as_of)
