"""Rounds: views go to one cut side by side, share their small reads, and commit in one transaction.

A view that is due asks the `Scheduler` for a turn. The scheduler starts a `Round` at the feed's cut, with a
`Turn` for each view that has asked, for the views that those follow, and for those that they are `together`
with. Each view makes its own step, and offers the last transaction of it to the round's `Gathering`.

A `Seat` is what the other views know of a view. `following.py` turns the turns of the followed views into
what a step reads.
"""
