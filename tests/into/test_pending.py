"""Which events the keeper takes for its own, and what it remembers of the others."""

from bson import Timestamp

from materializer.feed.touched import Touched
from materializer.into.pending import Arrival, Pending


def cut(number):
    return Timestamp(1, number)


def arrival(number, *parts):
    """As the feed gives it, with a later part absorbed into the first."""
    merged = Touched()
    for ids in parts:
        touched = Touched()
        for id_ in ids:
            touched.add(id_, frozenset(["n"]))
        merged.absorb(touched)
    return Arrival(cut(number - 1), cut(number), None, merged.ids(), merged.repeated)


def test_only_a_document_s_one_event_since_the_read_is_forgotten():
    pending = Pending(100)
    for each in (arrival(1, "e"), arrival(2, "aabcf", "b"), arrival(3, "cde")):
        pending.add(each)
    pending.forget_single_events(set("abcde"), cut(1))
    assert pending.take(cut(1), 10) == {"e"}
    assert pending.take(cut(3), 10) == set("abcf")
    pending.settle(is_done=False)
    assert pending.oldest.previous == cut(0) and pending.ids() == set("abcef")


def test_a_document_that_keeps_changing_takes_room_once():
    pending = Pending(8)
    assert all(pending.add(arrival(number, "ab")) for number in range(1, 50))
    assert pending.oldest.previous == cut(0) and pending.ids() == set("ab")
    pending.forget_single_events(set("ab"), cut(0))
    assert pending.ids() == set("ab")
    assert not pending.add(arrival(50, "cdefghi"))
