"""Following a log: getting a page after each wake-up, and yielding it if it has something new."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from storage.log import Log
from storage.reading.log_stream import Listener
from storage.reading.pages import Page, page_in, read_page
from storage.reading.size import PageSize
from storage.reading.version import Version, parse_version
from storage.server.logger import logger
from storage.server.retries import may_retry, outlast


@dataclass(frozen=True)
class _Request:
    """All that decides a page. Followers with equal requests share a read."""

    log_id: str
    cause: object
    since: Version | None
    size: PageSize
    in_doubt: bool
    codec: Any = field(hash=False)


async def pages(
    log: Log,
    logs: Any,
    since: Version | None,
    size: PageSize,
    opening: AbstractAsyncContextManager[Listener],
) -> AsyncGenerator[Page, None]:
    async with opening as listener:
        news, doubts, notice = News(log), None, None
        while True:
            noted, in_doubt, doubts = listener.noted, listener.doubts != doubts, listener.doubts
            # A first page is never another's, which could lack a write that this caller has just made.
            cause = object() if news.told is None else listener.cause
            page = page_in(notice, log, logs, since, size) if notice and not in_doubt else None
            page = page or await listener.reads.get(
                _Request(log.id, cause, since, size, in_doubt, logs.codec_options),
                partial(read_patiently, log, logs, since, size, in_doubt=in_doubt),
            )
            since = parse_version(page.version)
            if news.tells(page):
                yield page
            if not page.has_more:
                await listener.wait_after_page(noted, page.as_of)
            notice = None if page.has_more else listener.notice


async def read_patiently(log: Log, logs: Any, since: Version | None, size: PageSize, **options: Any) -> Page:
    """Read a page, waiting out a failover."""
    read = partial(read_page, log, logs, since, size, **options)
    return await outlast(log.db, f"Reading the changes of {log.collection!r}", read, may_retry)


class News:
    """Picks the pages that tell a follower something."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.told: Page | None = None

    def tells(self, page: Page) -> bool:
        if self.told is not None and not _is_news(page, self.told):
            return False
        # Without an `as_of`, an application may have taken the rows over long ago.
        if page.orphaned and (not self.told.orphaned if self.told else page.as_of):
            logger.warning(
                "The view that wrote %r has been removed or has moved. "
                "This follower waits for another to write there.",
                self._log.collection,
            )
        self.told = Page(page.version, has_more=page.has_more, as_of=page.as_of, orphaned=page.orphaned)
        return True


def _is_news(page: Page, told: Page) -> bool:
    # A consumer that was told `has_more` waits for the page that ends the series, even an empty one.
    has_rows = bool(page.changed or page.tombstones or page.reset or told.has_more)
    return has_rows or page.as_of not in (None, told.as_of) or page.orphaned != told.orphaned
