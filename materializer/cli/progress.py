"""Waiting for views, with a progress bar for each build."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from materializer.cli.output import complain, counted, say, styled
from materializer.client import Outcome, Views
from materializer.client.waiting import Until
from materializer.views.status import Status

_TIME_TO_CLAIM = 3.0
"""A new view is unserved for a moment even where a daemon runs."""


async def wait_for(views: Views, names: Sequence[str], timeout: float | None) -> list[Status]:
    """Wait for all the views, within one shared `timeout`."""
    for name in names:
        await views.status(name)  # a misspelt name must not wait its turn behind a long build
    with _displayed() as display:
        statuses = []
        for name in names:
            left = None if timeout is None else max(round(timeout - display.elapsed, 1), 0)
            statuses.append(await views.wait(name, timeout=left, on_status=display.show))
        return statuses


async def rebuild(
    views: Views, names: Sequence[str], until: Until, timeout: float | None, **options: Any
) -> list[Outcome]:
    """Refresh the views, and wait for that. The options are those of `Views.refresh`."""
    with _displayed() as display:
        for name in names:
            display.draw(name, "requested", 0)
        return await views.refresh(names, until=until, timeout=timeout, on_status=display.show, **options)


def phase_of(status: Status) -> str:
    """Give the text that follows the state of a view that is being built, such as ` (catching up)`."""
    return f" ({status.phase.replace('_', ' ')})" if status.phase else ""


def say_current(status: Status) -> None:
    say(f"{status.name} is current, with {counted(status.rows, 'row')}.")


class _Display:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._started = time.monotonic()
        self._bars: dict[str, TaskID] = {}
        self._warned = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def draw(self, name: str, text: str, completed: float) -> None:
        if name not in self._bars:
            self._bars[name] = self._progress.add_task("", total=1)
        description = styled(f"{name}: {text}").plain
        self._progress.update(self._bars[name], description=description, completed=completed)

    def show(self, status: Status) -> None:
        completed = 1 if status.state == "ok" else status.progress or 0
        self.draw(status.name, status.state + phase_of(status), completed)
        if status.state == "unserved" and self.elapsed > _TIME_TO_CLAIM and not self._warned:
            self._warned = True
            complain(f"No daemon holds {status.name!r} yet. Start one with `materializer run`.", "Waiting")


@contextmanager
def _displayed() -> Iterator[_Display]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        yield _Display(progress)
