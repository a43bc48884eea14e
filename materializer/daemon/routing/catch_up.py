"""Replaying the changes that a newly claimed view missed before it joined the feed."""

import asyncio
from dataclasses import dataclass, replace

import structlog
from bson import Timestamp
from more_itertools import map_reduce
from pymongo.errors import NetworkTimeout, PyMongoError

from materializer.daemon.host import Host
from materializer.daemon.routing.router import Recipient, Router
from materializer.databases import by_database, sibling
from materializer.feed.cuts import Cut
from materializer.feed.feed import is_beyond_reach
from materializer.feed.replay import replay
from materializer.feed.stream import SourceFilter
from materializer.logs import told
from materializer.tasks import cancel

log = structlog.get_logger()

_AT_ONCE = 3
_GATHER = 0.005


@dataclass
class _Request:
    recipient: Recipient
    since: Timestamp
    until: Timestamp
    done: "asyncio.Future[None]"


class CatchUp:
    """Views that are claimed together share one temporary stream on each database."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._waiting: list[_Request] = []
        self._asked = asyncio.Event()

    async def replay(self, recipient: Recipient, since: Timestamp, until: Timestamp) -> None:
        if since < until:
            request = _Request(recipient, since, until, asyncio.get_running_loop().create_future())
            self._waiting.append(request)
            self._asked.set()
            await request.done

    async def serve(self) -> None:
        lanes = [asyncio.create_task(self._lane(), name="materializer replay") for _ in range(_AT_ONCE)]
        try:
            await asyncio.gather(*lanes)
        finally:
            await cancel(lanes)

    async def _lane(self) -> None:
        while True:
            await self._asked.wait()
            await asyncio.sleep(_GATHER)
            self._asked.clear()
            requests, self._waiting = self._waiting, []
            if requests:
                await self._answer(requests)

    async def _answer(self, requests: list[_Request]) -> None:
        of_sources = map_reduce(requests, lambda request: request.recipient.spec.source_database)
        for database, some in {**of_sources, None: requests}.items():
            try:
                await self._replay(database, some)
            except PyMongoError as error:
                log.warning("replay_failed", error=told(error))
                for request in some:
                    _fail(request, error)
        for request in requests:
            if not request.done.done():
                request.done.set_result(None)

    async def _replay(self, database: str | None, requests: list[_Request]) -> None:
        feed = self._host.stream
        router = Router(self._host.db, self._host.settings.partition_field)
        asked = {request.recipient: request for request in requests}
        for recipient in asked:
            router.add(recipient)

        async def deliver(cut: Cut) -> None:
            def missed(recipient: Recipient) -> bool:
                return asked[recipient].since < cut.time and cut.previous < asked[recipient].until

            for to, collection, ids, rerun in await router.route(cut):
                if missed(to):
                    to.receive(cut, collection, ids, rerun)
            for recipient in filter(missed, asked) if cut.gap or cut.lost or cut.removed else ():
                if cut.gap or cut.lost or cut.removed & recipient.spec.reads:
                    recipient.receive(cut, "", set(), "source_replaced")

        sources, targets, owners = router.collections
        names = by_database(sources).get(database, frozenset())
        times = sorted({time for request in requests for time in (request.since, request.until)})
        wanted = replace(feed.filter, sources=names, targets=targets, owners=owners)
        wanted = SourceFilter("", (), names) if database else wanted
        await replay(feed, sibling(self._host.db, database), wanted, times, deliver)


def _fail(request: _Request, error: PyMongoError) -> None:
    if request.done.done():
        return
    # A server that takes too long to reach the first event would take as long again.
    if is_beyond_reach(error) or isinstance(error, NetworkTimeout):
        request.recipient.receive(Cut(request.since, request.until), "", set(), "history_lost")
    else:
        request.done.set_exception(error)
