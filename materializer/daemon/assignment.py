"""Dividing the views among the daemons.

Every daemon computes the same answer, and leases keep the views safe if two disagree.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from hashlib import blake2b


def assign(
    queues: Mapping[str, str | None],
    families: Mapping[str, frozenset[str]],
    daemons: Mapping[str, Sequence[str]],
) -> dict[str, str]:
    """Give each view's daemon. `queues` has each view's queue, or None if any daemon will do.

    The views of a family go to one daemon, where they can agree on their cuts.
    """
    by_queue: defaultdict[str | None, set[str]] = defaultdict(set)
    for view, queue in queues.items():
        by_queue[queue].add(view)
    assigned: dict[str, str] = {}
    for queue, views in by_queue.items():
        serving = [daemon for daemon, served in daemons.items() if queue is None or queue in served]
        if len(serving) == 1:
            assigned |= dict.fromkeys(views, serving[0])
        elif serving:
            assigned |= _share(_among(views, families), serving)
    return assigned


def _among(views: set[str], families: Mapping[str, frozenset[str]]) -> list[list[str]]:
    """Those parts of the families that are in one queue, the largest first."""
    whole = {families.get(view, frozenset([view])) for view in views}
    return sorted((sorted(family & views) for family in whole), key=lambda members: (-len(members), members))


def _share(families: list[list[str]], daemons: list[str]) -> dict[str, str]:
    """Give each to the daemon with room that it hashes best with, so few move when daemons come or go."""
    even = sum(map(len, families)) // len(daemons)
    load: Counter[str] = Counter()
    assigned: dict[str, str] = {}
    for members in families:
        ranked = sorted(daemons, key=lambda daemon: blake2b(f"{daemon}/{members[0]}".encode()).digest())
        with_room = (daemon for daemon in ranked if load[daemon] + len(members) <= even)
        chosen = next(with_room, None) or min(ranked, key=load.__getitem__)
        load[chosen] += len(members)
        assigned |= dict.fromkeys(members, chosen)
    return assigned
