"""Sorting more than fits in memory."""

from contextlib import closing
from random import Random

from materializer.targets.spool import Spool


def test_items_of_very_different_sizes_come_back_in_order_as_often_as_they_are_read():
    random = Random(1)
    items = [(random.random(), bytes(3_000_000 if n % 9000 == 0 else n % 50)) for n in range(80_000)]
    with closing(Spool()) as spool:
        for item in items:
            spool.add(item, len(item[1]))
        assert list(spool) == list(spool) == sorted(items)
