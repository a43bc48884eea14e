"""What each node of a view has cost since this daemon took the view."""

import math
import time
from collections import Counter, defaultdict
from contextlib import aclosing

from materializer.feed.snapshots import Batches
from materializer.views.status import LOAD_SECONDS


class Costs:
    def __init__(self) -> None:
        self.node = 0
        """The place in the plan of the node that is being worked on."""
        self.seconds = defaultdict[int, float](float)
        """Spent waiting for the server. Commands that run side by side each count in full."""
        self.documents = Counter[int]()
        self._load, self._at = 0.0, time.monotonic()

    @property
    def load(self) -> float:
        """Seconds of waiting in each second, averaged over the recent past."""
        return self._load * math.exp((self._at - time.monotonic()) / LOAD_SECONDS)

    def waiting(self) -> "_Waiting":
        """A block whose time counts as spent on the present node."""
        return _Waiting(self)

    def add(self, seconds: float, now: float) -> None:
        self.seconds[self.node] += seconds
        self._load = self._load * math.exp((self._at - now) / LOAD_SECONDS) + seconds / LOAD_SECONDS
        self._at = now

    async def timed(self, batches: Batches) -> Batches:
        async with aclosing(batches):
            while True:
                with self.waiting():
                    batch = await anext(batches, None)
                if batch is None:
                    return
                yield batch


class _Waiting:
    """A class, since a step enters many of these and `contextmanager` is several times slower."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *exc_info: object) -> None:
        now = time.monotonic()
        self._costs.add(now - self._began, now)
