"""The views with `into` that cannot run beside the other views of their database."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from more_itertools import map_reduce

from materializer.errors import ViewError
from materializer.pipeline.analysis.given import overlap
from materializer.pipeline.facts import Facts
from materializer.plan.owned import Owned, first_read
from materializer.plan.plan import Plan
from materializer.views.definition import Definition
from materializer.views.dependencies import Footprint, cycles, upstream_views


class Planned(NamedTuple):
    view: Definition
    plan: Plan
    facts: Mapping[str, Facts]


def owning_refusals(views: Mapping[str, Planned], database: str | None) -> dict[str, ViewError]:
    """Refuse views that own one field, own fields of a view's rows, or feed each other through fields.

    `database` is the one in which they are declared, if it is known.
    """
    owners = {
        name: replace(owned, database=None) if owned.database == database else owned
        for name, each in views.items()
        if (owned := each.plan.into)
    }
    if not owners:
        return {}
    return dict([*_in_circles(views, owners), *_of_one_field(owners), *_on_targets(views, owners)])


def shared_field(one: Owned, other: Owned) -> str | None:
    """Give a field that both could write on the same document."""
    if one.qualified != other.qualified or _are_of_two_tenants(one, other):
        return None
    return next((path for path in one.fields if any(overlap(path, each) for each in other.fields)), None)


def _are_of_two_tenants(one: Owned, other: Owned) -> bool:
    has_partitions = one.partition is not None and other.partition is not None
    return has_partitions and one.tenant_field == other.tenant_field and one.partition != other.partition


def _of_one_field(owners: Mapping[str, Owned]) -> Iterator[tuple[str, ViewError]]:
    for names in map_reduce(owners, lambda name: owners[name].qualified).values():
        for name, rival in permutations(names, 2):
            if path := shared_field(owners[name], owners[rival]):
                cause = f"The views {name!r} and {rival!r} both own {path!r} of {owners[name].collection!r}."
                yield name, ViewError(cause, "Take it out of one, or remove one.", code="refused")


def _on_targets(views: Mapping[str, Planned], owners: Mapping[str, Owned]) -> Iterator[tuple[str, ViewError]]:
    writers = {each.view.target: name for name, each in views.items()}
    for name, owned in owners.items():
        if writer := writers.get(owned.qualified):
            cause = f"`into` names {owned.collection!r}, which is the target of the view {writer!r}."
            yield name, ViewError(cause, "Join the rows in that view with $lookup.", code="refused")


def _in_circles(views: Mapping[str, Planned], owners: Mapping[str, Owned]) -> Iterator[tuple[str, ViewError]]:
    footprints = {
        name: Footprint(
            view.target,
            view.partition,
            {
                plan.qualified(each): view.partition if read.confined else None
                for each, read in plan.inputs.items()
            },
            written_by=view.partition_field or plan.setting.partition_field,
            read_by=view.partition_field or plan.setting.partition_field,
        )
        for name, (view, plan, _) in views.items()
    }
    # The views of many tenants own the same fields, and need only be looked at once.
    alike = map_reduce(owners, lambda name: (owners[name].qualified, owners[name].fields)).values()
    feeding = {
        name: inputs.union(
            *(names for names in alike if _depends_on(views[name], owners.get(name), owners[names[0]]))
        )
        for name, inputs in upstream_views(footprints).items()
    }
    for name, members in cycles(feeding).items():
        if name in owners:
            cause = (
                f"The views {', '.join(map(repr, members))} form a circle: the fields that {name!r} keeps on "
                f"{owners[name].collection!r} would depend on themselves."
            )
            yield name, ViewError(cause, "Make one of them read only fields that no view owns.", code="cycle")


def _depends_on(reader: Planned, own: Owned | None, owned: Owned) -> bool:
    """Whether a view's rows, or the documents that its `own` fields go to, depend on the `owned` fields."""
    view, plan, facts = reader
    matched_by = own.matched_by if own and own.qualified == owned.qualified else ()
    if any(overlap(path, each) for path in matched_by for each in owned.fields):
        return True
    read = plan.inputs.get(owned.collection) if plan.qualified(owned.collection) == owned.qualified else None
    if read is None:
        return False
    tenant_fields = [view.partition_by] if view.partition_by else plan.scope
    owns_the_tenant = any(overlap(path, each) for path in tenant_fields for each in owned.fields)
    if owns_the_tenant and owned.collection not in view.unpartitioned:
        return True
    return first_read(view, facts, read.fields, owned) is not None
