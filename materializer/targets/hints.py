"""Telling the embedding program that a `generations` target changed."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import structlog

from materializer.logs import crash
from materializer.views.definition import Definition
from storage.server.driver import resolved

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
            listed = _listed(view, ids)
            changed = tuple(name for name, there in (listed or {}).items() if there)
            removed = tuple(name for name, there in (listed or {}).items() if not there)
            topic = self.topic(view.target, view.partition) if callable(self.topic) else self.topic
            where = (topic or view.target, view.name, view.target, view.partition)
            hint = ViewHint(uuid4().hex, *where, changed, removed, reset=listed is None)
            async with asyncio.timeout(_PUBLISH_TIMEOUT):
                await resolved(self.publish(hint))
        except Exception as error:
            log.warning("publish_failed", view=view.name, **crash(error))


def _listed(view: Definition, ids: Callable[[], Iterable[tuple[Any, bool]]] | None) -> dict[str, bool] | None:
    """Each id and whether a row has it now, or None if a hint cannot list them."""
    if ids is None:
        return None
    listed: dict[str, bool] = {}
    try:
        for name, there in ids():
            if not isinstance(name, str):
                return None
            listed[name] = there or listed.get(name, False)
    except Exception as error:
        log.warning("row_id_failed", view=view.name, **crash(error))
        return None
    return listed if len(listed) <= MAX_IDS else None
