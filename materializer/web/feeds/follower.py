"""One client's place in one view: its version, what it was told, and whether there may be news."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from materializer.web.access.grants import Grant
from materializer.web.feeds.logs import Location, ViewFacts
from materializer.web.feeds.messages import Message, Standing
from materializer.web.feeds.reads import Reads, Request
from materializer.web.feeds.watches import Watches
from storage import Wakeup
from storage.log import Log
from storage.reading.together import Reading
from storage.reading.version import parse_version

_FIRST_ROWS = 32
"""The size of a view's rows is not known beforehand, so a series of pages starts small."""
_GROWTH = 8


@dataclass(frozen=True)
class Subscription:
    """What a request was allowed to read, and from where."""

    view: ViewFacts
    grant: Grant
    since: str | None
    limit: int
    told: Standing | None = None
    """The last message, if the client has had one."""


class _Bell(Wakeup):
    """A wakeup for a follower that waits for several logs at once."""

    def __init__(self, log: Log, ring: Callable[[], None]) -> None:
        super().__init__(log)
        self._ring = ring

    def wake(self, cause: object) -> None:
        super().wake(cause)
        self._ring()

    def tell_of_finish(self, cause: object) -> None:
        super().tell_of_finish(cause)
        self._ring()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._ring()


class Follower:
    """It sets `woken` whenever it may have become due. It keeps no rows, so a slow one queues none."""

    def __init__(
        self, subscription: Subscription, woken: asyncio.Event, watches: Watches, reads: Reads
    ) -> None:
        self.grant, self.since, self.told = subscription.grant, subscription.since, subscription.told
        self._most_rows, self._rows = subscription.limit, min(_FIRST_ROWS, subscription.limit)
        self._woken, self._watches, self._reads = woken, watches, reads
        self._watch = watches.join(subscription.view, self.wake)
        self.view = self._watch.view
        """The facts by which it was last located."""
        self._location: Location | None = None
        self._bell: _Bell | None = None
        self._is_woken = True
        self._wakes = self._finishes = 0
        self._doubts: int | None = None
        self._doubts_of_read = 0
        self._last: Standing | None = None
        """The standing of the last page that was read, whether or not the client was told of it."""

    def wake(self, cause: object) -> None:
        self._is_woken = True
        self._woken.set()
        if self._bell is not None:
            self._bell.cause = cause

    def rest(self, seconds: float) -> None:
        """Forget the page that was read, and be due again after a while."""
        self._last = None
        asyncio.get_running_loop().call_later(seconds, self.wake, object())

    @property
    def is_due(self) -> bool:
        if self._is_woken or self._bell is None or self._last is None:
            return self._is_woken
        if self._last.has_more or self._bell.wakes != self._wakes or self._bell.failure is not None:
            return True
        # A partition can get its `as_of` from the shared log alone.
        return self._last.as_of is None and self._bell.finishes != self._finishes

    @property
    def together(self) -> str | None:
        return self._watch.view.together

    async def request(self) -> Request | None:
        """What to read, or None while the view has no log. It raises if the client may no longer read it."""
        while (location := self.grant.location(view := self._watch.current())) != self._location:
            await self._stop_listening()
            self._location, self._doubts, self._is_woken = location, None, True
            if location is not None:
                self._bell = await _Bell(self._reads.log_at(location), self._woken.set).__aenter__()
        was_due, self.view, self._is_woken = self.is_due, view, False
        if (bell := self._bell) is None:
            return None
        if bell.failure is not None:
            raise bell.failure
        self._wakes, self._finishes, self._doubts_of_read = bell.wakes, bell.finishes, bell.doubts
        reading = Reading(bell.log, parse_version(self.since), self._rows, bell.doubts != self._doubts)
        return Request(view, reading, bell.cause if was_due else None)

    def take(self, message: Message) -> bool:
        """Move past a message, and tell whether it is news to the client."""
        self._last, self.since, self._doubts = (
            message.standing,
            message.standing.version,
            self._doubts_of_read,
        )
        if message.standing.has_more:
            # A power of two, so that followers whose pages were nearly alike ask for the same.
            wanted = (
                self._rows * _GROWTH if message.entries == self._rows else 1 << message.entries.bit_length()
            )
            self._rows = min(wanted, self._most_rows)
        return self.told is None or message.is_news_after(self.told, for_tenant=self.grant.is_of_a_tenant)

    def end_series(self) -> None:
        self._rows = min(_FIRST_ROWS, self._most_rows)

    async def close(self) -> None:
        self._watches.leave(self._watch, self.wake)
        await self._stop_listening()

    async def _stop_listening(self) -> None:
        bell, self._bell = self._bell, None
        if bell is not None:
            await bell.__aexit__()
