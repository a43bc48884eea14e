"""Which daemon gets which view."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from materializer.daemon.assignment import assign


def views(count):
    return {f"view{number}": "default" for number in range(count)}


def daemons(count):
    return {f"daemon{number}": ["default"] for number in range(count)}


@given(st.integers(0, 60), st.integers(1, 7))
def test_shares_differ_by_at_most_one_view_and_every_daemon_works_out_the_same(view_count, daemon_count):
    queues, fleet = views(view_count), daemons(daemon_count)
    assigned = assign(queues, {}, fleet)
    shares = [Counter(assigned.values())[daemon] for daemon in fleet]
    assert sum(shares) == view_count
    assert max(shares) - min(shares) <= 1
    assert assigned == assign(dict(reversed(queues.items())), {}, dict(reversed(fleet.items())))


def test_most_views_stay_where_they_are_when_a_daemon_joins():
    before, after = assign(views(1000), {}, daemons(4)), assign(views(1000), {}, daemons(5))
    assert sum(before[view] != after[view] for view in before) < 300


def test_a_family_stays_on_one_daemon():
    family = frozenset(f"view{number}" for number in range(4))
    assigned = assign(views(12), dict.fromkeys(family, family), daemons(3))
    assert len({assigned[f"view{number}"] for number in range(4)}) == 1
    assert set(Counter(assigned.values()).values()) == {4}
