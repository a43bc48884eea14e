"""Rounds as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, aclosing

import structlog
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from materializer.web.feeds.followers import OUTAGE, Round
from materializer.web.feeds.messages import Message
from materializer.web.parameters import Asked
from materializer.web.responses import as_json, described

log = structlog.get_logger()

KEEP_ALIVE = 15
STALLED_AFTER = 60.0
"""Seconds after which an event stream whose client takes nothing is dropped."""
MESSAGE_BYTES = 256_000
"""The most stored bytes in a message of several rows. A client that takes nothing holds up one message."""
_RECONNECT_MS = 1000
_SMALL = 1000


class EventStream(EventSourceResponse):
    """It gives up its `place` when it ends."""

    def __init__(self, events: AsyncIterator[bytes], place: ExitStack) -> None:
        super().__init__(events, ping=KEEP_ALIVE, send_timeout=STALLED_AFTER)
        self._place = place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._place:
                await super().__call__(scope, receive, send)
        except TimeoutError:  # no fault of the daemon's, so it needs no traceback
            log.info("stalled_client_dropped", path=scope["path"])


async def events_of_one(first: Message, rounds: AsyncGenerator[Round, None]) -> AsyncIterator[bytes]:
    """A page in each message. The stream waits through an outage, and ends at any other error."""
    async with aclosing(rounds):
        for piece in _event(first.standing.version, first.json):
            yield piece
        del first
        async for news in rounds:
            if isinstance(news[0], Message):
                for piece in _event(news[0].standing.version, news[0].json):
                    yield piece


async def events_of_many(
    asked: Sequence[Asked], refused: Round, rounds: AsyncGenerator[Round, None], *, for_user: bool
) -> AsyncIterator[bytes]:
    """A round in each message, whose id has the version of every view."""
    versions = [each.query.since or "0" for each in asked]
    subjects = [(name, query.partition) for name, query in asked]
    del asked

    def entry(place: int, news: Message | Exception) -> str:
        which = dict(zip(("view", "partition"), subjects[place], strict=True))
        if isinstance(news, Exception):
            status, body = described(news, for_user=for_user)
            return as_json({**which, **body, "status": status, "ended": news is not OUTAGE})
        versions[place] = news.standing.version
        return f"{as_json({**which, 'together': news.standing.together})[:-1]},{news.json[1:]}"

    def event(news: Round) -> Iterator[bytes]:
        entries = ",".join(entry(place, each) for place, each in sorted(news.items()))
        return _event(".".join(versions), f'{{"views":[{entries}]}}')

    async with aclosing(rounds):
        for piece in event(refused) if refused else ():
            yield piece
        refused.clear()
        async for news in rounds:
            for piece in event(news):
                yield piece


def _event(event_id: str, json: str) -> Iterator[bytes]:
    """The response holds on to its last piece while it is idle, so a large event ends with a small one."""
    lines = f"id: {event_id}\r\nretry: {_RECONNECT_MS}\r\ndata: {json}\r\n"
    return map(str.encode, [lines + "\r\n"] if len(lines) < _SMALL else [lines, "\r\n"])
