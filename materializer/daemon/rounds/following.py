"""From the turns of the views that a view follows to what its step reads of them."""

from collections.abc import Iterable, Sequence, Set

from bson import Timestamp

from materializer.daemon.rounds.seat import Seat
from materializer.daemon.rounds.turn import Offer, Turn
from materializer.engine import InputRows
from materializer.errors import ViewError
from materializer.feed.feed import Cuts
from materializer.feed.snapshots import MANY
from materializer.operators.base.context import Overlay
from materializer.plan import Plan
from materializer.targets.naming import partition_in, prefix_of
from storage.values import raw
from storage.values.raw import Tagged

INPUT_ERRORED = "input_errored"


async def input_rows(turn: Turn, plan: Plan, feed: Cuts, *, builds: bool) -> InputRows | None:
    """Wait until the followed views can be read, and the feed has told of all that their snapshots have.

    Gives None if no snapshot is right for the cut, so that the view needs another round.
    """
    times, overlays = {}, {}
    for collection, turns in turn.inputs.items():
        offers = [each.offer for each in turns if each.offer and each.offer.rows.ids]
        if offers and _can_lay_over(turn, plan, collection, offers, builds=builds):
            turn.read_offers += offers
            overlays[collection] = _merged(turn.seat, plan, offers)
        else:
            offers = []
        bases = {offer.turn: offer.base for offer in offers}
        bases |= {each: each.offer.base for each in turns if each.offer and not each.offer.rows.ids}
        turn.read_offers += [each.offer for each in bases if each.offer and each.offer not in offers]
        await turn.wait_for([each for each in turns if each not in bases])
        time = max(turn.cut, *(bases.get(each, each.written_at) or turn.cut for each in turns))
        # Several views can share a target, each with a partition. One may have gone on before the last came.
        has_gone_on = (each.has_gone_on for each in turns)
        if time > turn.cut and (plan.needs_one_snapshot or (len(turns) > 1 and any(has_gone_on))):
            return None
        if time > turn.cut:
            times[collection] = time
    if times:
        await feed.reach(max(times.values()))
    return InputRows(times, {name: overlay for name, overlay in overlays.items() if overlay.ids})


def held_partitions(seat: Seat, plan: Plan, inputs: Iterable[tuple[Seat, Set[str]]]) -> frozenset[str]:
    """The partitions that have to stay behind, given those that are stopped in each followed view.

    Raises if the view's rows depend on such a partition, and it cannot hold back just those rows.
    """
    view = seat.spec.view
    held: set[str] = set()
    for above, stopped in inputs:
        if not stopped:
            continue
        field, target = above.spec.view.partition_by, above.spec.view.target
        if view.partition_by == field and target not in plan.unconfined and not view.together:
            held |= stopped
        elif (own := _own_partition(seat, plan, above)) is None or own in stopped:
            raise ViewError(
                f"It reads the view {above.name!r}, in which bad data has stopped the partition "
                f"{partition_in(own or min(stopped))!r:.60}.",
                f"`materializer failures {above.name}` lists it.",
                code=INPUT_ERRORED,
            )
    return frozenset(held)


def _can_lay_over(turn: Turn, plan: Plan, collection: str, offers: Sequence[Offer], *, builds: bool) -> bool:
    """Whether the step can read these offers, and so need not wait for their commit."""
    if collection not in plan.only_scanned or plan.needs_one_snapshot or not turn.seat.trusts_overlays:
        return False
    if turn.pact and any(offer.turn.pact is turn.pact for offer in offers):
        return True
    # A view that reads the past takes the target's next commit for what it read, so nobody else may write it.
    writer = offers[0].turn.seat.engine
    has_one_writer = writer is not None and writer.target.placement.form.partition is None
    is_small = sum(len(offer.rows.ids) for offer in offers) <= MANY
    return is_small and not builds and (has_one_writer or not plan.reads_the_past)


def _merged(seat: Seat, plan: Plan, offers: Sequence[Offer]) -> Overlay:
    """The offers' changes, less those that are plainly of other partitions than the view's."""
    merged = Overlay([], [])
    for offer in offers:
        own = _own_partition(seat, plan, offer.turn.seat)
        merged.ids.extend(id_ for id_ in offer.rows.ids if own is None or _prefix_in(id_) in (own, None))
        merged.documents.extend(
            row
            for row in offer.rows.documents
            if own is None or _prefix_in(raw.stored_id(row)) in (own, None)
        )
    return merged


def _own_partition(seat: Seat, plan: Plan, above: Seat) -> str | None:
    """The prefix of the one partition that the view reads of a view with `partition_by`, if it reads one."""
    view, other = seat.spec.view, above.spec.view
    field = view.partition_field or plan.setting.partition_field
    is_confined = other.partition_by == field and plan.inputs[other.target].confined
    return prefix_of(raw.tagged(view.partition)) if is_confined else None


def _prefix_in(stored_id: Tagged) -> str | None:
    parts = raw.fields(raw.inner(stored_id)) if raw.kind_of(stored_id) == raw.DOCUMENT else {}
    return prefix_of(parts[b"_partition"]) if b"_partition" in parts else None


def last_commit(inputs: Iterable[Seat]) -> Timestamp:
    return max((each.written_at for each in inputs if each.written_at), default=Timestamp(0, 0))
