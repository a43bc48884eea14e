"""Telling the embedding program that a `generations` target changed."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import structlog

from materializer.views.definition import Definition
from storage.driver import resolved

log = structlog.get_logger()

MAX_IDS = 10_000
_PUBLISH_TIMEOUT = 5.0


@dataclass(frozen=True)
class ViewHint:
    """One run's change. With `reset` the ids are empty, and a subscriber reads the view again."""

    id: str
    """Unique, so that a subscriber can drop a hint that a broker delivers twice."""
    topic: str
    view: str
    target: str
    partition: Any
    changed: tuple[str, ...]
    removed: tuple[str, ...]
    reset: bool


@dataclass(frozen=True)
class Hints:
    publish: Callable[[ViewHint], Any] | None = None
    topic: str | Callable[[str, Any], str] | None = None
    """A text, or a function of the target and the partition. By default the target's name."""
    row_id_of: Callable[[Mapping[str, Any]], Any] | None = None

    async def send(self, view: Definition, ids: Callable[[], Iterable[tuple[Any, bool]]] | None) -> None:
        """`ids` gives each id and whether its row is still there; None means a reset. Never raises."""
        if self.publish is None:
            return
        try:
            found = None if ids is None else list(ids())
            reset = (
                found is None or len(found) > MAX_IDS or any(not isinstance(name, str) for name, _ in found)
            )
            listed = [] if reset else found or []
            changed = dict.fromkeys(name for name, there in listed if there)
            removed = dict.fromkeys(name for name, _ in listed if name not in changed)
            topic = self.topic(view.target, view.partition) if callable(self.topic) else self.topic
            where = (topic or view.target, view.name, view.target, view.partition)
            async with asyncio.timeout(_PUBLISH_TIMEOUT):
                await resolved(
                    self.publish(ViewHint(uuid4().hex, *where, tuple(changed), tuple(removed), reset))
                )
        except Exception as error:
            log.warning("publish_failed", view=view.name, error=repr(error))
