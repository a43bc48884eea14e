"""What the workers of one daemon share."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

import structlog
from pymongo.errors import PyMongoError

from materializer.catalog.server import Server
from materializer.clock import Clock
from materializer.daemon.budget import Budget
from materializer.daemon.commenting import Commenting
from materializer.daemon.metrics import Metrics
from materializer.daemon.slots import Slots
from materializer.engine.transactions import Transactions
from materializer.feed.feed import Cuts, Feed
from materializer.logs import crash, told
from materializer.settings import Settings
from materializer.targets.generations import GenerationOptions
from materializer.targets.placement import Placement
from materializer.troubles import Troubles
from materializer.views.definition import Definition
from storage.server.driver import Database

log = structlog.get_logger()

OPENING = 8
"""How many views may be claiming or opening at once."""
_CONFLICT_WAIT = 0.01
_LONGEST_COMMENT = 1000


@dataclass
class Claims:
    """Counts the daemon's claims. All copies of a host share one."""

    made: int = 0


@dataclass
class Host:
    id: str
    settings: Settings
    clock: Clock
    db: Database
    """The database for steps. The feed has its own connection pool, so that steps cannot starve it."""
    feed: Cuts
    """The cuts that a view must use. For a view with a partition they may be behind `stream`."""
    slots: Slots
    metrics: Metrics
    place: Callable[[Definition], Placement]
    generations: GenerationOptions
    server: Server
    troubles: Troubles
    """Where every duty and worker reports its failures and successes."""
    stream: Feed
    """The feed itself, for the daemon's own duties. Views use `feed`."""
    plain_db: Database
    """As `db`, but its commands name no view."""
    budget: Budget
    """Of all rounds."""
    asks_for_places: bool
    """Whether `place` asks the program's `storage_targets`, whose answer can change at any time."""
    claims: Claims = field(default_factory=Claims)
    opening: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(OPENING))
    background: set["asyncio.Task[None]"] = field(default_factory=set)

    def next_claim(self) -> int:
        self.claims.made += 1
        return self.claims.made

    def db_for(self, views: Sequence[str]) -> Database:
        """The database for steps, with a comment that names these views in each command."""
        return Commenting(self.plain_db, ", ".join(dict.fromkeys(views))[:_LONGEST_COMMENT])

    def transactions(self, views: Sequence[str]) -> Transactions:
        """For the writes of these views."""

        async def wait_after_conflict(retry: int) -> None:
            if len(views) == 1:  # else it is not known whose it is
                self.metrics.conflicts.labels(*views).inc()
            await self.clock.sleep(_CONFLICT_WAIT * retry * random.uniform(0.5, 1.5))

        return Transactions(self.db_for(views), self.slots.session, wait_after_conflict)

    def tidy(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Delete in the background what nothing refers to. If that fails, the next rebuild does it."""

        async def attempt() -> None:
            try:
                await work()
            except PyMongoError as error:
                log.warning("cleanup_failed", error=told(error))
            except Exception as error:
                log.error("cleanup_failed", **crash(error))

        self.spawn(attempt(), "materializer tidy")

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> None:
        """Run work that raises nothing in a task of its own, which ends with the daemon."""
        task = asyncio.create_task(work, name=name)
        self.background.add(task)
        task.add_done_callback(self.background.discard)
