"""What keeps failing in a daemon: the one source for its log, its heartbeat and `/healthz`."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import structlog

from materializer.logs import told
from storage.server.faults import fault_of, is_from_the_driver, message_of
from storage.server.retries import error_of, retried

log = structlog.get_logger()

T = TypeVar("T")

LASTING = 5
"""After this many failures in a row, a duty counts as one that keeps failing."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


@dataclass
class Trouble:
    duty: str
    view: str | None
    """None if the duty serves all of the daemon's views."""
    error: str = ""
    failures: int = 0


class Troubles:
    """Each duty, of the daemon or of one view, reports here whether its latest try failed or succeeded."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str | None], Trouble] = {}

    @property
    def lasting(self) -> list[Trouble]:
        return [trouble for trouble in self._open.values() if trouble.failures >= LASTING]

    def is_failing(self, duty: str, view: str | None = None) -> bool:
        """Whether its latest try failed."""
        return (duty, view) in self._open

    def failed(self, duty: str, error: BaseException, view: str | None = None) -> float:
        """Log the failure, and give the seconds to wait before the next try."""
        trouble = self._open.setdefault((duty, view), Trouble(duty, view))
        trouble.error = message_of(error) or type(error).__name__
        trouble.failures += 1
        about = _about(trouble) | {"fault": fault_of(error).name.lower(), "error": told(error)}
        if trouble.failures == LASTING:
            log.error("keeps_failing", duty=duty, **about)
        else:
            log.warning(f"{duty}_failed", **about)
        longest = min(_FIRST_PAUSE * 2 ** min(trouble.failures - 1, 16), _LONGEST_PAUSE)
        return random.uniform(longest / 2, longest)

    def succeeded(self, duty: str, view: str | None = None) -> None:
        trouble = self._open.pop((duty, view), None)
        if trouble is not None and trouble.failures >= LASTING:
            log.info("recovered", duty=duty, **_about(trouble))

    def forget(self, view: str) -> None:
        """The daemon no longer serves this view."""
        self._open = {key: trouble for key, trouble in self._open.items() if trouble.view != view}

    async def persist(
        self,
        duty: str,
        attempt: Callable[[], Awaitable[T]],
        view: str | None = None,
        *,
        unless: Callable[[BaseException], bool] = lambda _: False,
    ) -> T:
        """Try until it succeeds, after any database error except those for which `unless` is true."""

        result = await retried(
            attempt,
            lambda error: is_from_the_driver(error) and not unless(error),
            wait=lambda state: self.failed(duty, error_of(state), view),
        )
        self.succeeded(duty, view)
        return result


def _about(trouble: Trouble) -> dict[str, object]:
    return {"failures": trouble.failures} | ({} if trouble.view is None else {"view": trouble.view})
