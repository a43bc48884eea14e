"""Foreseeing which views a daemon would refuse, because of the other views beside them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from materializer.catalog.collections import Catalog
from materializer.client.owned_fields import refusals_among
from materializer.deploy.changes import Change
from materializer.deploy.declared import footprint
from materializer.errors import ViewError
from materializer.files import ViewFile
from materializer.pipeline.stages import collections_in
from materializer.plan import Facts, Setting, make_plan
from materializer.plan.rivalry import Planned, owning_refusals
from materializer.views.declared import Declared
from materializer.views.definition import Definition
from materializer.views.dependencies import Footprint
from materializer.views.ties import Ties
from storage.server.driver import Database, Document


async def new_refusals(
    db: Database, changes: Sequence[Change], declared: Mapping[str, Document], partition_field: str
) -> list[str]:
    """Give the refusals of new and edited views, and those that the changes would bring on other views."""
    edits = {each.name: each for each in changes if each.action != "keep"}
    edited = {name: each.new for name, each in edits.items() if each.new}
    if not edits:
        return []
    staying = [document for name, document in declared.items() if name not in edits]
    refused = await refusals_among(db, [*staying, *edited.values()], partition_field)
    known = set(await refusals_among(db, declared.values(), partition_field)) if refused else set()
    catalog = Catalog(db)

    async def planned(document: Document) -> Footprint:
        view = Declared.of(document)
        facts = await catalog.facts_for(view.definition) if isinstance(view.definition, Definition) else {}
        return _footprint(view, facts, partition_field)

    if _may_conflict([*declared.values(), *edited.values()]):
        before = {name: await planned(document) for name, document in declared.items()}
        after = {name: each for name, each in before.items() if name not in edits}
        after |= {name: await planned(document) for name, document in edited.items()}
        refused, known = refused | _refusals(after), known | _refusals(before).keys()
    places = {each.name: f"{each.file.where}: " for each in changes if each.file}
    return [
        f"{places.get(name) or f'The declared view {name!r} would stop. '}{error}"
        for name, error in refused.items()
        if name in edits or name not in known
    ]


def offline_refusals(files: Sequence[ViewFile], partition_field: str) -> list[str]:
    """Give the refusals among valid views, as if they read ordinary collections."""
    has_into = any(Definition.parse(file.definition).into for file in files)
    if not (has_into or _may_conflict([file.definition for file in files])):
        return []
    footprints, planned, targets = {}, {}, {Declared.of(file.definition).target for file in files}
    for file in files:
        declared, view = Declared.of(file.definition), Definition.parse(file.definition)
        facts = dict.fromkeys([view.source, *collections_in(view.pipeline)], Facts("collection"))
        found = _footprint(declared, facts, partition_field)
        # Only a server can tell whether it reads a time series, and so is periodic.
        may_be_periodic = view.refresh_every is not None and not view.together
        footprints[view.name] = replace(found, keeps_time=found.keeps_time and not may_be_periodic)
        if has_into and not view.lookback:
            facts = {
                name: replace(
                    each, database=None if name in targets - {view.target} else view.source_database
                )
                for name, each in facts.items()
            }
            with suppress(ViewError):  # as when it cannot join the two databases, which `apply` reports
                planned[view.name] = Planned(view, make_plan(view, facts, Setting(partition_field)), facts)
    refused = _refusals(footprints) | owning_refusals(planned, None)
    return [f"{file.where}: {refused[name]}" for file in files if (name := file.definition["_id"]) in refused]


def _may_conflict(documents: Sequence[Document]) -> bool:
    """Most databases have no group and one queue, and then no view has to be planned."""
    queues = {each["queue"] for each in documents if isinstance(each.get("queue"), str)}
    return len(queues) > 1 or any(each.get("together") for each in documents)


def _footprint(declared: Declared, facts: Mapping[str, Facts], partition_field: str) -> Footprint:
    """A view that is invalid or cannot be planned reads nothing, and its own status reports it."""
    view = declared.definition
    idle = Footprint(declared.target, declared.partition, {}, declared.queue, declared.together)
    if isinstance(view, ViewError):
        return idle
    try:
        plan = make_plan(view, facts, Setting(partition_field))
    except ViewError:
        return replace(idle, keeps_time=not view.paused)
    return replace(footprint(view, plan.inputs), keeps_time=not (view.paused or plan.periodic))


def _refusals(footprints: Mapping[str, Footprint]) -> dict[str, ViewError]:
    """Only the daemons know their default queue, so queues are compared among the views that name one."""
    in_one_queue = {name: replace(each, queue=None) for name, each in footprints.items()}
    with_a_queue = {name: each for name, each in footprints.items() if each.queue is not None}
    return Ties(in_one_queue).refusals() | Ties(with_a_queue).refusals()
