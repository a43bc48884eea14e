"""Numbering the rows that share one `_id`, where some of them are frozen.

By their order alone, a row that is not frozen could get the number of one that is, and so never be written.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count

from materializer.targets.freezing import Horizon
from storage.values.raw import Encoded


def numbers_for(
    given: Sequence[Encoded], stored: Mapping[int, Encoded], horizon: Horizon, prefix: str
) -> list[int]:
    """Give a number for each of the result's rows, given the stored rows by theirs.

    A row with a frozen date gets that of a frozen row with the same date, and else one that no row has.
    """
    frozen = {number: row for number, row in stored.items() if horizon.is_frozen(row, prefix)}
    by_date = defaultdict[float | None, list[int]](list)
    for number in sorted(frozen, reverse=True):
        by_date[horizon.date_in(frozen[number])].append(number)
    free = (number for number in count(1) if number not in frozen)
    live = {place: next(free) for place, row in enumerate(given) if not horizon.is_frozen(row, prefix)}
    unused = (number for number in free if number not in stored)

    def of_frozen(row: Encoded) -> int:
        same_date = by_date[horizon.date_in(row)]
        return same_date.pop() if same_date else next(unused)

    return [live.get(place) or of_frozen(row) for place, row in enumerate(given)]
