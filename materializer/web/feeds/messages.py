"""A page as it is sent. It is encoded once, however many clients get it."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from bson import Timestamp
from pymongo import ReadPreference

from materializer.web.feeds.logs import Location, ViewFacts
from materializer.web.parameters import NOW
from materializer.web.responses import as_json, page_body
from storage import Page
from storage.log import LOGS
from storage.reading.pages import read_page
from storage.reading.size import PageSize
from storage.reading.version import Version, parse_version
from storage.server.driver import Database, Document
from storage.values.raw import LENIENT

_NO_LOG = Version("", 0)
_MANY_VALUES = 1000
_MANY_CHARACTERS = 500_000


class Standing(NamedTuple):
    """What a message tells besides its rows. It is all that a follower keeps of it."""

    version: str
    state: str
    as_of: Timestamp | None
    has_more: bool
    order: Document | None
    together: str | None


@dataclass(frozen=True)
class Message:
    standing: Standing
    entries: int
    """How many rows and tombstones it has."""
    has_changes: bool
    json: str

    @classmethod
    async def of(cls, page: Page, view: ViewFacts, partition: Any) -> "Message":
        # A user who may not have the rows yet is not told their fields either.
        order = view.order if parse_version(page.version) != _NO_LOG else None
        standing = Standing(
            page.version, view.state_of(partition), page.as_of, page.has_more, order, view.together
        )
        body = {**page_body(page), "state": standing.state, "order": order}
        # Encoding a large page takes long enough to hold up the views and the other requests.
        text = await asyncio.to_thread(as_json, body) if _is_large(body) else as_json(body)
        entries = len(page.changed) + len(page.tombstones)
        return cls(standing, entries, bool(entries or page.reset or page.has_more), text)

    def is_news_after(self, told: Standing, *, for_tenant: bool) -> bool:
        """A tenant is told only that it has an `as_of`, since another's writes can cause a later one."""
        is_later = self.standing.as_of not in (None, told.as_of) and not (for_tenant and told.as_of)
        return self.has_changes or is_later or self.standing._replace(as_of=told.as_of) != told


def _is_large(body: object) -> bool:
    """Judge the size by the number of values rather than rows, since one row can have a million."""
    values, characters = [body], 0
    for value in values:
        if isinstance(value, str | bytes):
            characters += len(value)
        elif isinstance(value, dict | list):
            if len(values) + len(value) > _MANY_VALUES:
                return True
            values.extend(value.values() if isinstance(value, dict) else value)
    return characters > _MANY_CHARACTERS


def logs_of(db: Database) -> Any:
    """On the primary, because a secondary could be behind the change stream."""
    return db.get_collection(LOGS, codec_options=LENIENT, read_preference=ReadPreference.PRIMARY)


async def first_page(db: Database, location: Location | None, since: str | None, size: PageSize) -> Page:
    if location is None:
        return empty_page(None if since == NOW else since)
    if since != NOW:
        return await read_page(location.log(db), logs_of(db), parse_version(since), size)
    return Page(str(await end_of_log(db, location)))


async def end_of_log(db: Database, location: Location | None) -> Version:
    """A page from the start knows where the log stood when it was read."""
    if location is None:
        return _NO_LOG
    page = await read_page(location.log(db), logs_of(db), None, PageSize(1), values=False)
    start = parse_version(page.version) or _NO_LOG
    return Version(start.epoch, start.settled)


def empty_page(since: str | None) -> Page:
    """Return the page that a storage gives before its collection exists."""
    return Page(str(_NO_LOG), reset=parse_version(since) != _NO_LOG)
