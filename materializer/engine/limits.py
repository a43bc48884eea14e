"""How much a step takes on, and how long steps stay at one cut.

Asking the server for its snapshot window or its cache takes more than `readWrite`, so this learns from
overrunning them. It outlasts the failures that it learns from.
"""

import math
import time
from collections.abc import Callable

from materializer.settings import Settings

_STAY_SECONDS, _STEP_SECONDS = 100.0, 30.0
_FILL_SECONDS = 2.0
"""How long the server should take for one range of a build. A kill loses no more than that."""
_SHRINK = 4
_OVERTAKEN = 2
_CALM = 20
"""After this many commits in a row, transactions that had to shrink grow again."""


class StepLimits:
    """How much one view's steps take on."""

    def __init__(self, settings: Settings, now: Callable[[], float] = time.monotonic) -> None:
        self.rows = settings.max_transaction_rows
        self.bytes = settings.max_transaction_bytes
        self.largest = settings.build_range
        """The most documents or keys that a step gives one node."""
        self.size = self.rows
        """Of a range whose writes should fill about one transaction."""
        self._overtaken = 0
        """How often in a row unfinished work was overtaken by the changes that it has to follow."""
        self.scattered: set[object] = set()
        """The operators whose last large change was spread over so many groups that combining did not pay."""
        self.may_build = True
        """False after a build on the server that would fail again if it were tried again."""
        self.filled_at_once = self.rows
        """How many documents the server gets in the next range of a build."""
        self._fill_seconds = _FILL_SECONDS
        self.settings, self._now = settings, now
        self.stay = _STAY_SECONDS
        """For how many seconds steps may read at one cut."""
        self._moved_at = self._began = -math.inf
        self._taken = self._commits = 0

    @property
    def is_cut_old(self) -> bool:
        return self._now() - self._moved_at >= self.stay

    def moved_on(self) -> None:
        """To a cut that is new."""
        self._moved_at = self._now()

    def begin(self, documents: int) -> None:
        self._taken, self._began = documents, self._now()

    def ended_range(self, fill: float) -> None:
        """`fill` is the share of one transaction that the range's writes took."""
        # A step that is slow whatever its size, as on a busy server, must not shrink the next to nothing.
        in_time = max(self._in_time(), min(self.largest, self.rows) / _SHRINK**2)
        self.size = max(1, int(min(in_time, self._taken / max(fill, 1 / _SHRINK))))

    def overran(self, age: float, *, size_matters: bool) -> bool:
        """A snapshot of about this age was gone. False if the step was to blame and cannot get smaller.

        A snapshot can be old before a step first reads it, as after an outage.
        """
        age, self._moved_at = max(age, self._now() - self._moved_at), -math.inf
        if age == math.inf:
            return True
        self.stay = min(self.stay, age / _SHRINK)
        if not size_matters:
            return True
        in_time = self._in_time()
        if in_time < self._taken:
            self.largest = max(1, int(min(in_time, self._taken / _SHRINK)))
        return in_time >= self._taken or self._taken > 1

    def caught_up(self) -> None:
        """What held the last work back may have been passing, so the next begins at full size."""
        self._overtaken, self.largest, self.stay = 0, self.settings.build_range, _STAY_SECONDS
        self.may_build = True

    def hold(self, writes: int, size: int) -> bool:
        """Whether one transaction holds so many writes and bytes."""
        return writes <= self.rows and size <= self.bytes

    def filled(self, documents: int, seconds: float, timeout: float | None) -> None:
        """The server took so long for a range of a build."""
        wanted = min(self._fill_seconds, self.stay, (timeout or math.inf) / _SHRINK)
        in_time = min(documents * _SHRINK, documents * wanted / max(seconds, 1e-3))
        # A range that is slow whatever its size must not shrink the next to nothing.
        self.filled_at_once = max(1, int(in_time), min(documents, self.rows // _SHRINK**2))

    def fill_overran(self, documents: int, seconds: float) -> None:
        """A range of a build outlasted its snapshot or its time limit."""
        self._fill_seconds, self.filled_at_once = (
            min(self._fill_seconds, seconds / _SHRINK),
            max(1, documents // _SHRINK),
        )

    def overtaken(self) -> bool:
        """Changes have overtaken unfinished work. True once it is unlikely ever to catch up with them."""
        self._overtaken += 1
        return self._overtaken >= _OVERTAKEN

    def shrink(self, writes: int, size: int) -> bool:
        """A transaction of so many writes and bytes was too much. False if none can be smaller."""
        could = self.rows > 1 and writes > 1
        self.rows, self.bytes = max(1, min(self.rows, writes) // 2), max(1, min(self.bytes, size) // 2)
        self.size, self._commits = min(self.size, self.rows), 0
        return could

    def committed(self) -> None:
        self._commits += 1
        if self._commits % _CALM == 0:
            self.rows = min(2 * self.rows, self.settings.max_transaction_rows)
            self.bytes = min(2 * self.bytes, self.settings.max_transaction_bytes)

    def _in_time(self) -> float:
        """How many documents a step can take, at the speed of the last one."""
        return self._taken * min(self.stay, _STEP_SECONDS) / max(self._now() - self._began, 1e-3)
