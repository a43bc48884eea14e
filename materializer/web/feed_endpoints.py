"""The answers that users can get too: pages, event streams, and word that a view holds a write."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, aclosing, nullcontext

import structlog
from starlette.requests import Request
from starlette.responses import Response

from materializer.client.reports import unknown
from materializer.errors import MaterializerError
from materializer.settings import Settings
from materializer.tasks import first_of
from materializer.web.access.grants import Grant, grant_for
from materializer.web.access.limits import StreamLimits
from materializer.web.access.tokens import User
from materializer.web.feeds.follower import Subscription
from materializer.web.feeds.followers import Followers, Round
from materializer.web.feeds.logs import ITS_OWN, ViewFacts, read_each_facts, still_hold
from materializer.web.feeds.messages import Message, end_of_log, first_page
from materializer.web.feeds.streams import MESSAGE_BYTES, EventStream, events_of_many, events_of_one
from materializer.web.feeds.waits import Waits, stopped
from materializer.web.feeds.watches import TURN
from materializer.web.parameters import (
    NOW,
    Asked,
    ChangesQuery,
    EventsQuery,
    WaitQuery,
    query_of,
    view_name,
    views_asked_for,
)
from materializer.web.responses import PATIENCE, Refusal, json_response
from storage import StorageError
from storage.reading.size import PageSize
from storage.server.driver import Database

log = structlog.get_logger()

_PAGE_BYTES_OF_A_USER = 1_000_000
"""An answer stays in memory until its client has taken it."""
_ONE_LOOK = 1.0
"""Seconds that even a wait with no `timeout` gets."""


class FeedEndpoints:
    def __init__(self, db: Database, followers: Followers, waits: Waits, settings: Settings) -> None:
        self._db = db
        self._followers = followers
        self._waits = waits
        self._limits = StreamLimits(settings)

    async def changes(self, request: Request) -> Response:
        query = query_of(request, ChangesQuery)
        size = PageSize(query.limit, min(query.max_bytes, _PAGE_BYTES_OF_A_USER if request.user else 2**62))
        message: Message

        async def wait_for_news() -> None:
            nonlocal message
            state = message.standing.state
            rounds = self._followers.rounds({0: subscription}, size.max_bytes, request.user)
            async with aclosing(rounds):
                async for news in rounds:
                    if isinstance(news[0], Message):
                        message = news[0]
                        if message.has_changes or message.standing.state != state:
                            return

        with self._limits.place_for(request.user) if query.wait else nullcontext():
            subscription, message = await self._begin(request, query, size)
            if query.wait and not message.has_changes:
                await first_of(wait_for_news(), asyncio.sleep(query.wait), _disconnected(request))
        return Response(message.json, media_type="application/json")

    async def events(self, request: Request) -> Response:
        # A browser reconnects to the URL that it began with, so the header is the later of the two.
        query = query_of(request, EventsQuery, since=request.headers.get("last-event-id"))
        size = PageSize(query.limit, min(query.max_bytes, MESSAGE_BYTES))
        with ExitStack() as place:
            place.enter_context(self._limits.place_for(request.user))
            subscription, message = await self._begin(request, query, size)
            rounds = self._followers.rounds({0: subscription}, size.max_bytes, request.user)
            return EventStream(events_of_one(message, rounds), place.pop_all())

    async def events_of_many(self, request: Request) -> Response:
        asked, user = views_asked_for(request), request.user
        with ExitStack() as place:
            place.enter_context(self._limits.place_for(user))
            async with asyncio.timeout(PATIENCE):
                subscriptions, refused = await self._admit(user, asked)
            rounds = self._followers.rounds(subscriptions, min(asked[0].query.max_bytes, MESSAGE_BYTES), user)
            events = events_of_many(asked, refused, rounds, for_user=user is not None)
            return EventStream(events, place.pop_all())

    async def wait(self, request: Request) -> Response:
        query, name, user = query_of(request, WaitQuery), view_name(request), request.user
        answer: Response | None = None

        async def reach() -> None:
            nonlocal answer
            answer = json_response({"version": await self._version_after(user, name, query)})

        with self._limits.wait_for(user):
            async with asyncio.timeout(PATIENCE):
                _log_to_wait_for(user, await self._facts_for(user, name), query.partition)
            await first_of(reach(), asyncio.sleep(max(query.timeout, _ONE_LOOK)), _disconnected(request))
        if answer is None:
            cause = f"The view has not reached that time in {query.timeout:g} s."
            raise Refusal(504, "not_reached", cause, "Ask again; `materializer status` shows its lag.")
        return answer

    async def _version_after(self, user: User | None, name: str, query: WaitQuery) -> str | None:
        """Wait until the view holds the writes, and give a version whose readers have them."""
        while True:
            try:
                await self._waits.reach(name, query.after)
            except MaterializerError:
                _log_to_wait_for(
                    user, await self._facts_for(user, name), query.partition
                )  # its refusal first
                raise
            view = await self._facts_for(user, name)
            if (grant := _log_to_wait_for(user, view, query.partition)) is None:
                return None
            if view.has_stopped(grant.partition):
                raise stopped("errored")
            version = str(await end_of_log(self._db, location := grant.location(view)))
            # With no `as_of`, the rows were reset or are part of a change.
            page = await first_page(self._db, location, version, PageSize(1))
            if page.as_of is not None:
                return page.version
            await asyncio.sleep(TURN)

    async def _begin(
        self, request: Request, query: EventsQuery, size: PageSize
    ) -> tuple[Subscription, Message]:
        name, user = view_name(request), request.user
        async with asyncio.timeout(PATIENCE):
            while True:
                view = await self._facts_for(user, name)
                grant = grant_for(user, view, query.partition)
                page = await first_page(self._db, location := grant.location(view), query.since, size)
                if user is None or location is None or await still_hold(self._db, [view]):
                    break
                await asyncio.sleep(TURN)
        message = await Message.of(page, view, grant.partition)
        return Subscription(view, grant, page.version, query.limit, message.standing), message

    async def _admit(
        self, user: User | None, asked: Sequence[Asked]
    ) -> tuple[dict[int, Subscription], Round]:
        """Check each view as its own route does."""
        facts = await read_each_facts(self._db, list(dict.fromkeys(name for name, _ in asked)))
        subscriptions, refused = {}, Round()
        for place, (name, query) in enumerate(asked):
            try:
                view = _shown_to(user, name, facts[name])
                grant = grant_for(user, view, query.partition)
                location, since = grant.location(view), query.since
                if since == NOW:
                    since = str(await end_of_log(self._db, location))
                subscriptions[place] = Subscription(view, grant, since, query.limit)
            except (MaterializerError, StorageError) as error:
                refused[place] = error
        return subscriptions, refused

    async def _facts_for(self, user: User | None, name: str) -> ViewFacts:
        return _shown_to(user, name, (await read_each_facts(self._db, [name]))[name])


def _shown_to(user: User | None, name: str, facts: ViewFacts | MaterializerError) -> ViewFacts:
    if isinstance(facts, ViewFacts):
        return facts
    if user is None or getattr(facts, "code", None) == "unknown_view":
        raise facts
    log.warning("reading_for_user_failed", error=str(facts))
    raise unknown(name)  # the error would tell that the view exists


def _log_to_wait_for(user: User | None, view: ViewFacts, partition: str | None) -> Grant | None:
    """Raise as a request for pages would. It is None if the operator waits for a view that has no one log."""
    grant = grant_for(user, view, partition)
    is_of_many = grant.partition is ITS_OWN and view.definition.get("partition_by") is not None
    if user is None and (is_of_many or view.definition.get("form") == "generations"):
        return None
    grant.location(view)
    return grant


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
