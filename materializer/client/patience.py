"""Polling and retrying for a caller, until its timeout."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import pymongo
from tenacity import RetryCallState

from materializer.client.reports import Report
from storage.server.driver import Database, pause
from storage.server.faults import is_transient, message_of
from storage.server.retries import error_of, retried

_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.2
_REST = 2
"""A pause lasts this many times as long as the look before it."""
_SEE_STATUS = "See `materializer status`."
_GRACE = 2.0
"""Seconds past the timeout that the server gets to answer, so that the error can tell the view's state."""

T = TypeVar("T")


class Patience:
    """The time that one call has left, and the pauses between its looks at the database."""

    def __init__(self, db: Database, timeout: float | None) -> None:
        self._db = db
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._pause, self._woke = _FIRST_PAUSE, time.monotonic()

    def limit(self) -> AbstractContextManager[None]:
        """Keeps a server that does not answer from holding the caller past the timeout."""
        if self._deadline == math.inf:
            return nullcontext()
        return pymongo.timeout(max(self._deadline - time.monotonic(), 0) + _GRACE)

    async def persist(self, name: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry through elections and lost connections, until the timeout."""

        async def limited() -> T:
            with self.limit():
                return await attempt()

        failures: list[str] = []

        def note(state: RetryCallState) -> None:
            failures[:] = [message_of(error_of(state))]

        return await retried(
            limited, is_transient, before_sleep=note, sleep=lambda _: self.pause(name, None, *failures)
        )

    async def pause(self, name: str, report: Report | None, failure: str = "") -> None:
        left = self._deadline - time.monotonic()
        if left <= 0:
            state = report.status().state if report else "out of reach"
            step = "Start a daemon that serves its queue." if state == "unserved" else _SEE_STATUS
            if report is None and failure:
                step = f"The last error was: {failure}. {step}"
            elif report is not None and report.hindrance:
                step = str(report.hindrance)
            raise TimeoutError(
                f"The view {name!r} did not catch up in {self._timeout:g} s; it is {state}. {step}"
            )
        # Asking a busy server again at once would only take its time from the daemon.
        asking = min(_REST * (time.monotonic() - self._woke), _LONGEST_PAUSE)
        await pause(self._db, min(max(self._pause, asking), left))
        self._pause, self._woke = min(self._pause * 1.3, _LONGEST_PAUSE), time.monotonic()
