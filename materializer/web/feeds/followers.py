"""The clients that wait for pages. All share one change stream, and those at one version share a read.

A follower keeps only its version and reads from the log, so one that is slow queues nothing.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import structlog
from pymongo.errors import PyMongoError

from materializer.clock import Clock
from materializer.errors import MaterializerError
from materializer.tasks import cancel, first_of
from materializer.web.access.grants import Grant
from materializer.web.access.tokens import User
from materializer.web.feeds.logs import Location, ViewFacts, still_holds
from materializer.web.feeds.messages import Message, empty_page, logs_of
from materializer.web.feeds.watches import TURN, Watch, Watches
from storage import StorageError, Wakeup
from storage.log import Log
from storage.reading.follow import read_patiently
from storage.reading.shared_reads import SharedReads
from storage.reading.size import PageSize
from storage.reading.version import parse_version
from storage.server.driver import Database
from storage.server.faults import message_of
from storage.server.retries import may_retry, outlast

log = structlog.get_logger()


@dataclass(frozen=True)
class Subscription:
    """What a request was allowed to read."""

    view: ViewFacts
    grant: Grant
    size: PageSize
    user: User | None = None


class _Edited(Exception):
    """The view was edited or lost its target before a page was read, which may not be for its reader."""


class Followers:
    def __init__(self, db: Database, clock: Clock) -> None:
        self._db = db
        self._clock = clock
        self._logs = logs_of(db)
        self._watches = Watches(db)
        self._reads = SharedReads[Message]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def messages(self, subscription: Subscription, since: str) -> AsyncGenerator[Message, None]:
        """Yield a message at once and after each change, until the view, the token or the listener ends."""
        if self._closed:
            return
        # Reads run in a task of their own: Starlette cancels a response at every await, the driver's
        # clean-up included.
        queue: asyncio.Queue[Message | None] = asyncio.Queue()

        async def hand_over() -> None:
            async with aclosing(self._follow(subscription, since)) as messages:
                async for message in messages:
                    queue.put_nowait(message)
                    await queue.join()

        async def until_expiry() -> None:
            if subscription.user is None:
                await hand_over()
            elif (left := subscription.user.seconds_left) > 0:
                await first_of(hand_over(), self._clock.sleep(left))

        task = asyncio.create_task(until_expiry(), name=f"materializer followers of {subscription.view.name}")
        self._tasks.add(task)
        task.add_done_callback(partial(self._ended, subscription.view.name))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while message := await queue.get():
                yield message
                queue.task_done()
        finally:
            task.cancel()

    async def close(self) -> None:
        self._closed = True
        await cancel(self._tasks)
        await self._watches.close()

    async def _follow(self, subscription: Subscription, since: str) -> AsyncGenerator[Message, None]:
        try:
            with self._watches.watching(subscription.view) as watch:
                while True:
                    location = subscription.grant.location(view := watch.current())
                    if location is None:
                        yield (
                            message := await Message.of(
                                empty_page(since), view.state_of(subscription.grant.partition)
                            )
                        )
                        since = message.version
                        while watch.current() is view:
                            await asyncio.sleep(TURN)
                        continue
                    async with aclosing(self._until_moved(subscription, watch, location, since)) as messages:
                        async for message in messages:
                            since = message.version
                            yield message
        except (MaterializerError, StorageError, PyMongoError) as error:
            tell = log.info if isinstance(error, MaterializerError) else log.warning  # a removed view
            tell("follower_dropped", view=subscription.view.name, error=message_of(error))

    async def _until_moved(
        self, subscription: Subscription, watch: Watch, location: Location, since: str
    ) -> AsyncGenerator[Message, None]:
        async with Wakeup(location.log(self._db)) as wakeup:
            watch.wakeups.add(wakeup)
            try:
                settled_doubts = None
                while subscription.grant.location(view := watch.current()) == location:
                    noted, doubts = wakeup.noted, wakeup.doubts
                    in_doubt = doubts != settled_doubts
                    size = subscription.size
                    request = view.name, view.reading, wakeup.log.id, wakeup.cause, since, size, in_doubt
                    read = partial(self._read, view, wakeup.log, since, size, in_doubt)
                    try:
                        message = await self._reads.get(request, read)
                    except _Edited:
                        await asyncio.sleep(TURN)
                        continue
                    since, settled_doubts = message.version, doubts
                    yield message
                    if not message.has_more:
                        await wakeup.wait_after_page(noted, message.as_of)
            finally:
                watch.wakeups.remove(wakeup)

    async def _read(
        self, view: ViewFacts, source: Log, since: str, size: PageSize, in_doubt: bool
    ) -> Message:
        page = await read_patiently(source, self._logs, parse_version(since), size, in_doubt=in_doubt)
        # The poll would notice an edit too, but only after users had been sent what followed it.
        if view.readers is not None:
            check = partial(still_holds, self._db, view)
            if not await outlast(self._db, f"Reading the view {view.name!r}", check, may_retry):
                raise _Edited
        return await Message.of(page, view.state_of(source.form.partition))

    def _ended(self, view: str, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("follower_crashed", view=view, exc_info=error)
