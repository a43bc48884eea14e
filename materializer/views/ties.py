"""Which views have to agree on a time, and the definitions that make that impossible.

A view *follows* each of its inputs that keeps time: it reads the input's rows as they are right for its own
cut. Views that follow each other or are `together` form a *family*, which one daemon holds.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

from more_itertools import map_reduce

from materializer.errors import ViewError
from materializer.views.dependencies import Footprint, all_upstream, cycles, upstream_views

_MOST_TOGETHER, _LONGEST_CHAIN = 100, 50


class Ties:
    """The ties between some views, which are given by name."""

    def __init__(self, footprints: Mapping[str, Footprint]) -> None:
        self._footprints = footprints
        self.upstream = upstream_views(footprints)
        """For each view, the views whose targets it reads."""
        self.followed = {
            name: frozenset(each for each in inputs if footprints[each].keeps_time)
            for name, inputs in self.upstream.items()
        }
        """Those of them that it follows."""
        in_groups = sorted(name for name, footprint in footprints.items() if footprint.together)
        self._groups = dict(map_reduce(in_groups, lambda name: footprints[name].together))

    def group_of(self, name: str) -> list[str]:
        """The views that are `together` with this one, and itself. It is empty for a view with no group."""
        return self._groups.get(self._footprints[name].together, []) if name in self._footprints else []

    @cached_property
    def followers(self) -> dict[str, list[str]]:
        """For each view that is followed, the views that follow it directly."""
        pairs = ((above, name) for name, inputs in self.followed.items() for above in inputs)
        return dict(map_reduce(pairs, lambda pair: pair[0], lambda pair: pair[1]))

    @cached_property
    def families(self) -> dict[str, frozenset[str]]:
        """For each view, the views that it is tied to in any number of steps, and itself."""
        neighbours = {
            name: frozenset([name, *inputs, *self.followers.get(name, ()), *self.group_of(name)])
            for name, inputs in self.followed.items()
        }
        found: dict[str, frozenset[str]] = {}
        for name in neighbours:
            if name not in found:
                family = frozenset(all_upstream(neighbours, name))
                found |= dict.fromkeys(family, family)
        return found

    def refusals(self) -> dict[str, ViewError]:
        """The views that cannot keep one time with the others, each with the cause."""
        found = dict([*self._between_members(), *self._in_two_queues(), *self._following_another_queue()])
        found |= dict([*self._in_too_large_a_group(), *self._in_too_long_a_chain()])
        return {
            name: ViewError(cause, next_step, code="refused") for name, (cause, next_step) in found.items()
        }

    def _in_too_large_a_group(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for group, names in self._groups.items():
            cause = f"{len(names):,} views are together as {group!r}, and at most {_MOST_TOGETHER} can be."
            next_step = "Divide them into groups, or keep all tenants in one view with `partition_by`."
            yield from ((name, (cause, next_step)) for name in names if len(names) > _MOST_TOGETHER)

    def _in_too_long_a_chain(self) -> Iterator[tuple[str, tuple[str, str]]]:
        circles = cycles(self.followed)
        below = self.followers.keys() - circles.keys()
        for _ in range(_LONGEST_CHAIN):
            below = {name for above in below for name in self.followers.get(above, ())} - circles.keys()
        for name in below:
            cause = f"The view {name!r} is at the end of a chain of more than {_LONGEST_CHAIN} views."
            yield name, (cause, "Put the stages of several of them in one view.")

    def _following_another_queue(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for name, inputs in self.followed.items():
            if other := min(
                (each for each in inputs if self._queue(each) != self._queue(name)), default=None
            ):
                cause = (
                    f"The view {name!r} is in {self._queue(name)} and reads the view {other!r}, which is in "
                    f"{self._queue(other)}. Views keep one time only on one daemon."
                )
                yield name, (cause, "Give both the same `queue`.")

    def _in_two_queues(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for group, (first, *others) in self._groups.items():
            if other := next((each for each in others if self._queue(each) != self._queue(first)), None):
                cause = (
                    f"The views {first!r} and {other!r} are together as {group!r}, but one is in "
                    f"{self._queue(first)} and the other in {self._queue(other)}."
                )
                yield from ((name, (cause, "Give them the same `queue`.")) for name in (first, *others))

    def _between_members(self) -> Iterator[tuple[str, tuple[str, str]]]:
        """A view cannot both wait for a group's commit and be needed for it."""
        if not self._groups:
            return
        first = {name: (self.group_of(name) or [name])[0] for name in self.followed}
        merged: dict[str, frozenset[str]] = {}
        for name, inputs in self.followed.items():
            outside = {first[each] for each in inputs} - {first[name]}
            merged[first[name]] = merged.get(first[name], frozenset()) | outside
        circles = cycles(merged)
        for name, inputs in self.followed.items():
            circle, group = set(circles.get(first[name], ())) - {first[name]}, self._footprints[name].together
            if group and (other := min((each for each in inputs if first[each] in circle), default=None)):
                cause = (
                    f"The view {name!r} reads {other!r}, which is not together with it but depends on a view "
                    "that is."
                )
                yield name, (cause, f"Set `together: {group}` in {other!r} too.")

    def _queue(self, name: str) -> str:
        queue = self._footprints[name].queue
        return "the default queue" if queue is None else f"the queue {queue!r}"
