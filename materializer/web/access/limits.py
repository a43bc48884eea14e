"""How many event streams, long polls and waits may be open."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import structlog

from materializer.settings import Settings
from materializer.web.access.tokens import User
from materializer.web.parameters import MAX_VIEWS
from materializer.web.responses import Refusal

log = structlog.get_logger()

_OTHER_FILES = 512
"""Kept free for the connections to MongoDB, and for requests that end at once."""


class StreamLimits:
    """A user's waits are counted apart from their streams, since a screen may wait for each of its views."""

    def __init__(self, settings: Settings) -> None:
        self._most, self._most_each = _make_room(settings.max_streams), settings.max_streams_per_subject
        self._open = 0
        self._streams: Counter[str | None] = Counter()
        self._waits: Counter[str | None] = Counter()

    def place_for(self, user: User | None) -> AbstractContextManager[None]:
        if user and self._streams[user.subject] >= self._most_each:
            cause = f"This user has {self._most_each:,} streams open, which is all that is allowed."
            raise Refusal(429, "too_many_streams", cause, "Close one, or raise `max_streams_per_subject`.")
        return self._counting(self._streams, user)

    def wait_for(self, user: User | None) -> AbstractContextManager[None]:
        if user and self._waits[user.subject] >= MAX_VIEWS:
            cause = f"This user has {MAX_VIEWS} waits open, which is all that is allowed."
            raise Refusal(429, "too_many_waits", cause, "Try again when one has ended.")
        return self._counting(self._waits, user)

    @contextmanager
    def _counting(self, counts: Counter[str | None], user: User | None) -> Iterator[None]:
        if self._open >= self._most:
            cause = "This daemon has all the streams and waits open that it allows."
            raise Refusal(503, "too_many_followed", cause, "Try again or at another, or raise `max_streams`.")
        subject = user.subject if user else None
        self._open += 1
        counts[subject] += 1
        try:
            yield
        finally:
            self._open -= 1
            counts[subject] -= 1
            if not counts[subject]:
                del counts[subject]


def _make_room(streams: int) -> int:
    """Raise the process's limit on open files as far as needed and allowed, and tell how many streams fit.

    Without a file to spare, the daemon could neither refuse a stream nor connect to MongoDB.
    """
    if sys.platform == "win32":
        return streams
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = streams + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return streams
    files = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    except (OSError, ValueError):  # macOS allows fewer than its hard limit says; the warning follows
        files = soft
    if files < needed:
        streams = min(streams, max(files - _OTHER_FILES, files // 2))
        log.warning("max_streams_lowered", max_streams=streams, next_step=f"Set `ulimit -n {needed}`.")
    return streams
