"""How soon more work may start, under steady writes."""

import math

from materializer.clock import Clock

_BURST = 0.5
"""Seconds of work that may be done back to back after a quiet time."""
_FOR_A_CHANGE = 0.0003
"""Seconds that each changed document takes in a round of any size. A pause would save none of them."""


def avoidable(seconds: float, changes: int) -> float:
    """How much of the work on so many changed documents fewer and larger rounds could save."""
    return max(0, seconds - changes * _FOR_A_CHANGE)


class Budget:
    """Keeps the share of the time in which some work goes on below a limit.

    Work adds to a debt, which time pays off at that share. Writes that come meanwhile make one larger round,
    which costs far less than a round for each.
    """

    def __init__(self, share: float, clock: Clock) -> None:
        self._share, self._clock = share, clock
        self.next_start = -math.inf
        """When, on the daemon's clock, the debt allows more work."""

    def spend(self, seconds: float, longest_pause: float = math.inf) -> None:
        """Count work that has just ended. Debt from work that could not wait is not carried on."""
        now, cost = self._clock.now(), seconds / self._share
        began = now - seconds
        start = min(max(self.next_start, began - _BURST / self._share), began)
        self.next_start = min(start + cost, now + longest_pause)
