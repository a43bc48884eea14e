"""The clients that wait for pages, of one view or of many. All share one change stream.

A client gets *rounds*. A round reads those of its views that may have news, and all that are `together` with
one of them, as of one moment. The next is read only once the client has taken the last.
"""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import TypeAlias

import structlog
from pymongo.errors import PyMongoError

from materializer.clock import Clock
from materializer.errors import MaterializerError
from materializer.logs import crash, told
from materializer.tasks import cancel, first_of
from materializer.web.access.tokens import User
from materializer.web.feeds.follower import Follower, Subscription
from materializer.web.feeds.messages import Message, empty_page
from materializer.web.feeds.reads import Outcome, Reads, Request
from materializer.web.feeds.watches import TURN, Watches
from materializer.web.responses import Refusal
from storage import StorageError
from storage.server.driver import Database

log = structlog.get_logger()

OUTAGE = Refusal(
    503, "database_unavailable", "The daemon has lost its database.", "The view goes on when that is back."
)
"""The one error after which a view is still followed."""

Round: TypeAlias = dict[int, Message | Exception]
"""What there is to tell of some views, by their places in the request."""


class Followers:
    def __init__(self, db: Database, clock: Clock) -> None:
        self._clock = clock
        self._watches = Watches(db, self._tell_of_outage)
        self._reads = Reads(db)
        self._clients: dict[asyncio.Task[None], _Client] = {}
        self._closed = False

    async def rounds(
        self, subscriptions: Mapping[int, Subscription], max_bytes: int, user: User | None
    ) -> AsyncGenerator[Round, None]:
        """Yield each round that has news, until all the views, the token or the listener end.

        A round is emptied when the next is asked for, so that an idle client holds no rows.
        """
        if self._closed or not subscriptions:
            return
        client = _Client(self._watches, self._reads, max_bytes)
        name = ", ".join(each.view.name for each in subscriptions.values())

        async def until_expiry(subscriptions: Mapping[int, Subscription]) -> None:
            try:
                client.follow(subscriptions)
                del subscriptions  # their facts are shared from now on
                if user is None:
                    await client.serve()
                elif (left := user.seconds_left) > 0:
                    await first_of(client.serve(), self._clock.sleep(left))
            finally:
                await client.close()

        # Reads run in a task of their own: Starlette cancels a response at every await, the driver's
        # clean-up included.
        task = asyncio.create_task(until_expiry(subscriptions), name=f"materializer followers of {name}")
        del subscriptions
        self._clients[task] = client
        task.add_done_callback(partial(self._ended, name))
        try:
            while news := await client.queue.get():
                yield news
                news.clear()
                client.queue.task_done()
        finally:
            task.cancel()

    async def close(self) -> None:
        self._closed = True
        await cancel(self._clients)
        await self._watches.close()

    def _tell_of_outage(self) -> None:
        for client in self._clients.values():
            client.tell_of_outage()

    def _ended(self, views: str, task: "asyncio.Task[None]") -> None:
        self._clients.pop(task).queue.put_nowait(None)
        if not task.cancelled() and (error := task.exception()):
            log.error("follower_crashed", view=views, **crash(error))


class _Client:
    """The followers of one request, and the rounds that it has yet to take."""

    def __init__(self, watches: Watches, reads: Reads, max_bytes: int) -> None:
        self.queue: asyncio.Queue[Round | None] = asyncio.Queue()
        self._watches, self._reads, self._max_bytes = watches, reads, max_bytes
        self._followers: dict[int, Follower] = {}
        self._woken = asyncio.Event()
        self._knows_of_outage = False

    def follow(self, subscriptions: Mapping[int, Subscription]) -> None:
        for place, subscription in subscriptions.items():
            self._followers[place] = Follower(subscription, self._woken, self._watches, self._reads)

    async def serve(self) -> None:
        while self._followers:
            self._woken.clear()
            if not any(follower.is_due for follower in self._followers.values()):
                await self._woken.wait()
            elif news := await self._round():
                self._knows_of_outage = False
                self.queue.put_nowait(news)
                await self.queue.join()

    def tell_of_outage(self) -> None:
        if self._followers and not self._knows_of_outage:
            self._knows_of_outage = True
            self.queue.put_nowait(dict.fromkeys(self._followers, OUTAGE))
            for follower in self._followers.values():
                follower.told = None  # so that even an empty page tells the client when it is over

    async def close(self) -> None:
        while self._followers:
            await self._followers.popitem()[1].close()

    async def _round(self) -> Round:
        due = {place for place, follower in self._followers.items() if follower.is_due}
        groups = {self._followers[place].together for place in due} - {None}
        places = [place for place, each in self._followers.items() if place in due or each.together in groups]
        outcomes = await self._read(places)
        news: Round = {place: each for place, each in outcomes.items() if isinstance(each, Exception)}
        for place, error in news.items():
            await self._drop(place, error)
        pages = self._without_edited({place: each for place, each in outcomes.items() if place not in news})
        return news | self._news_in(pages)

    async def _read(self, places: list[int]) -> dict[int, Outcome | Exception]:
        outcomes: dict[int, Outcome | Exception] = {}
        requests: dict[int, Request] = {}
        for place in places:
            follower = self._followers[place]
            try:
                if request := await follower.request():
                    requests[place] = request
                else:
                    page = empty_page(follower.since)
                    outcomes[place] = await Message.of(page, follower.view, follower.grant.partition)
            except (MaterializerError, StorageError, PyMongoError) as error:
                outcomes[place] = error
        try:
            read = await self._reads.read(list(requests.values()), self._max_bytes) if requests else []
        except PyMongoError as error:
            return outcomes | dict.fromkeys(requests, error)
        return outcomes | dict(zip(requests, read, strict=True))

    def _without_edited(self, outcomes: Mapping[int, object]) -> dict[int, Message]:
        """An edited view is read again once its new facts are in, and its group waits for it."""
        edited = [self._followers[place] for place, outcome in outcomes.items() if outcome is None]
        groups = {follower.together for follower in edited} - {None}
        pages = {}
        for place, outcome in outcomes.items():
            follower = self._followers[place]
            if isinstance(outcome, Message) and follower.together not in groups:
                pages[place] = outcome
            else:
                follower.rest(TURN)
        return pages

    def _news_in(self, pages: Mapping[int, Message]) -> Round:
        """Views that are `together` are all told of, if one has news."""
        followers = {place: self._followers[place] for place in pages}
        with_news = {place for place, message in pages.items() if followers[place].take(message)}
        groups = {pages[place].standing.together for place in with_news} - {None}
        news: Round = {}
        for place, message in pages.items():
            if place in with_news or message.standing.together in groups:
                news[place], followers[place].told = message, message.standing
        if not any(message.standing.has_more for message in pages.values()):
            for follower in followers.values():
                follower.end_series()
        return news

    async def _drop(self, place: int, error: object) -> None:
        assert isinstance(error, Exception)
        follower = self._followers.pop(place)
        tell = log.info if isinstance(error, MaterializerError) else log.warning  # a removed view
        tell(
            "follower_dropped",
            view=follower.view.name,
            error=str(error) if isinstance(error, StorageError) else told(error),
        )
        await follower.close()
