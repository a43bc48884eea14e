"""Every view of the database, planned, and how they depend on each other."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import structlog
from more_itertools import map_reduce
from pymongo.read_concern import ReadConcern

from materializer.catalog.collections import Catalog
from materializer.catalog.edition import Edition
from materializer.catalog.sources import refusal_of, source_database_of
from materializer.databases import qualified
from materializer.errors import ViewError
from materializer.plan import Facts, Plan, Setting, make_plan
from materializer.plan.rivalry import Planned, owning_refusals
from materializer.records import VIEWS
from materializer.settings import Settings
from materializer.targets.placement import Placement, place
from materializer.views.declared import Declared, name_of_id
from materializer.views.definition import Definition
from materializer.views.dependencies import Footprint, cycles
from materializer.views.ties import Ties
from storage.server.driver import Database, bookkeeping, find

log = structlog.get_logger()

_Lives = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Spec:
    """A view's definition and plan. When this object is replaced, the view gets a new worker."""

    name: str
    declared: Declared | None = None
    """None for a view that was removed and has left something to clean up."""
    planned: Plan | None = None
    placement: Placement | None = None
    facts: Mapping[str, Facts] = field(default_factory=dict)
    problem: ViewError | None = None
    edition: Edition | None = None
    """The server that the view was planned for."""
    follows: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The views that it follows, by their targets."""
    source_database: str | None = None
    """None if it has none but the daemon's own, or may not read it."""
    lane: frozenset[str] | None = None
    """The source databases of its family, or None if that takes its cuts straight from the feed."""

    @cached_property
    def reads(self) -> set[str]:
        """The qualified names of all that it reads."""
        return {qualified(facts.database, name) for name, facts in self.facts.items()}

    @cached_property
    def followed(self) -> list[str]:
        """The names of the views that it follows."""
        return [name for names in self.follows.values() for name in names]

    def depends_on(self, collections: Set[str], databases: Set[str]) -> bool:
        """Whether it has to be planned again after a change to these qualified names or source databases."""
        view = self.declared and self.declared.definition
        if isinstance(view, Definition) and view.source_database in databases:
            return True
        return not self._possible_reads.isdisjoint(collections)

    @cached_property
    def _possible_reads(self) -> set[str]:
        """A name may come to mean the collection of the other database."""
        if self.source_database is None:
            return self.reads
        return (self.facts.keys() - {self.view.target}) | {
            qualified(self.source_database, name) for name in self.facts
        }

    @cached_property
    def view(self) -> Definition:
        assert self.declared is not None and isinstance(self.declared.definition, Definition)
        return self.declared.definition

    @property
    def plan(self) -> Plan:
        assert self.planned is not None
        return self.planned

    @cached_property
    def paused(self) -> bool:
        definition = self.declared and self.declared.definition
        return isinstance(definition, Definition) and definition.paused

    @property
    def runs(self) -> bool:
        return self.planned is not None and self.problem is None and not self.paused

    @property
    def has_partition(self) -> bool:
        """Whether the router may have to read documents to tell which changes concern the view."""
        return self.runs and (
            self.view.partition is not None or bool(self.placement and self.placement.form.scope)
        )


class _Made(NamedTuple):
    """A view's spec, with what it was made from."""

    alone: Spec
    ties: object
    spec: Spec


class Registry:
    def __init__(
        self, db: Database, settings: Settings, place: Callable[[Definition], Placement], edition: Edition
    ) -> None:
        self.edition = edition
        """The server to plan for. A change to it needs a `reload`."""
        self.specs: dict[str, Spec] = {}
        self.ties = Ties({})
        self._db = db
        # An edit that is rolled back gives no event, so it must never be read.
        self._definitions = bookkeeping(db, VIEWS).with_options(read_concern=ReadConcern("majority"))
        self._settings = settings
        self._place = place
        self._catalog = Catalog(db)
        self._alone: dict[str, Spec] = {}
        """Each view as it would be if there were no others."""
        self._made: dict[str, _Made] = {}
        self._refusals: dict[str, ViewError | None] = {}
        """For each source database that was asked, why the daemon cannot follow it."""

    @property
    def databases(self) -> set[str]:
        """The source databases whose catalog the plans rest on."""
        return {spec.source_database for spec in self._alone.values() if spec.source_database}

    def forget_except(self, followed: Set[str]) -> None:
        """Forget the catalog of other source databases, as no stream will tell when it changes."""
        self._forget(self._refusals.keys() - followed)

    async def reload(self) -> None:
        documents = await find(self._definitions, {})
        declared = await asyncio.to_thread(lambda: list(map(Declared.of, documents)))
        self._catalog, self._refusals = Catalog(self._db, {view.target for view in declared}), {}
        self._alone = {view.name: await self._plan(view) for view in declared}
        await self._relate()

    async def update(self, view_ids: list[object], collections: set[str], databases: set[str]) -> None:
        """Read these definitions again, and plan again the views that read these collections or databases."""
        self._catalog.forget(collections)
        self._forget(databases)
        alone = self._alone
        stale = {
            name: spec.declared for name, spec in alone.items() if spec.depends_on(collections, databases)
        }
        if view_ids:
            documents = await find(self._definitions, {"_id": {"$in": view_ids}})
            stale |= dict.fromkeys(map(name_of_id, view_ids))
            # In a thread, as parsing a long pipeline given as text can take seconds.
            stale |= await asyncio.to_thread(
                lambda: {view.name: view for view in map(Declared.of, documents)}
            )
            stale = self._with_new_targets(stale)
        for name, declared in stale.items():
            if declared is None:
                self._alone.pop(name, None)
            else:
                self._alone[name] = await self._plan(declared)
        if stale:
            await self._relate()

    def _forget(self, databases: Set[str]) -> None:
        for database in databases:
            self._catalog.forget_database(database)
            self._refusals.pop(database, None)

    def _with_new_targets(self, stale: dict[str, Declared | None]) -> dict[str, Declared | None]:
        """Add the views with a source database for which a name changes its meaning with these views."""
        declared = {name: spec.declared for name, spec in self._alone.items()} | stale
        self._catalog.targets = {view.target for view in declared.values() if view}
        changed = {
            spec.declared.target for spec in self._alone.values() if spec.declared
        } ^ self._catalog.targets
        return stale | {
            name: declared[name]
            for name, spec in self._alone.items()
            if spec.source_database and spec.depends_on(changed, set())
        }

    async def _facts_for(self, view: Definition) -> dict[str, Facts]:
        if database := source_database_of(self._db, view):
            if database not in self._refusals:
                self._refusals[database] = await refusal_of(self._db, database)
            if refusal := self._refusals[database]:
                raise refusal
        return await self._catalog.facts_for(view)

    async def _plan(self, declared: Declared) -> Spec:
        spec, view = Spec(declared.name, declared, edition=self.edition), declared.definition
        server = self.edition.server
        setting = Setting(
            self._settings.partition_field, server.sharded, densifies_nothing=server.densifies_nothing
        )
        if isinstance(view, ViewError):
            return replace(spec, problem=view)
        for warning in view.warnings:
            log.warning("doubtful_definition", view=spec.name, warning=warning)
        try:
            facts = await self._facts_for(view)
        except ViewError as error:
            return replace(spec, problem=error)
        spec = replace(spec, facts=facts, source_database=source_database_of(self._db, view))
        spec = await self._with_plan(spec, setting)
        for warning in spec.planned.warnings if spec.planned else ():
            log.warning("doubtful_definition", view=spec.name, warning=warning)
        return spec

    async def _with_plan(self, spec: Spec, setting: Setting) -> Spec:
        try:
            placement = self._placement_of(spec.view)
            # In a thread, so that a very large pipeline does not hold up the other views.
            plan = await asyncio.to_thread(make_plan, spec.view, spec.facts, placement.setting(setting))
            return replace(spec, planned=plan, placement=placement)
        except ViewError as error:
            return replace(spec, problem=error)
        except Exception as error:  # one odd pipeline must not stop the other views
            log.exception("planning_failed", view=spec.name)
            cause = f"The pipeline could not be planned: {error!r}."
            return replace(
                spec, problem=ViewError(cause, "Check that it runs in mongosh.", code="internal_error")
            )

    def _placement_of(self, view: Definition) -> Placement:
        """If `storage_targets` fails here, the view's next step asks it again, with backoff."""
        try:
            return self._place(view)
        except ViewError:
            return place(view, self._settings)

    async def _relate(self) -> None:
        """Tie the views to each other. A view whose ties are as before keeps its spec, and so its worker."""
        alone = self._alone
        storages = {
            qualified(facts.database, name)
            for spec in alone.values()
            for name, facts in spec.facts.items()
            if facts.is_storage
        }
        footprints = {name: self._footprint(spec, storages) for name, spec in alone.items()}
        ties, made = Ties(footprints), {}
        circles, refusals = cycles(ties.upstream), ties.refusals()
        planned = {name: Planned(s.view, s.plan, s.facts) for name, s in alone.items() if s.planned}
        refusals |= owning_refusals(planned, self._db.name)
        lanes: dict[frozenset[str], frozenset[str]] = {}
        for name, spec in alone.items():
            if spec.has_partition or (spec.runs and spec.source_database):
                family = ties.families[name]
                lanes[family] = lanes.get(family, frozenset()).union(filter(None, [spec.source_database]))
        for name, spec in alone.items():
            problem = _in_cycle(circles[name]) if name in circles else self._unreadable(ties.upstream[name])
            problem = spec.problem or problem or refusals.get(name)
            inputs = frozenset() if problem else ties.followed[name]
            follows = dict(map_reduce(inputs, lambda each: footprints[each].target, None, frozenset))
            of_group = {footprints[each].target for each in inputs.intersection(ties.group_of(name))}
            lane = lanes.get(ties.families[name])
            lives = self._lives(name, ties) if not problem and spec.view.freeze else ()
            tied, old = (follows, of_group, lane, str(problem), lives), self._made.get(name)
            if old is None or old.alone is not spec or old.ties != tied:
                new = replace(spec, problem=problem, follows=follows, lane=lane)
                old = _Made(
                    spec, tied, await self._following(new, of_group, lives) if follows or lives else new
                )
            made[name] = old
        self.specs, self.ties, self._made = {name: each.spec for name, each in made.items()}, ties, made

    async def _following(self, spec: Spec, of_group: Set[str], lives: _Lives) -> Spec:
        """Plan a view again for those that it follows. `of_group` has the targets of its own group."""
        setting = replace(spec.plan.setting, followed=tuple(sorted(spec.follows)), lives=lives)
        spec = await self._with_plan(spec, setting)
        unreadable = of_group if spec.plan.needs_one_snapshot else of_group - spec.plan.only_scanned
        if spec.problem or not unreadable:
            return spec
        cause = (
            f"It is together with the view that writes {min(unreadable)!r}, but one of its stages, such as "
            "$geoNear or a $text search, can only read rows that have committed."
        )
        return replace(spec, problem=ViewError(cause, "Remove `together` from this view.", code="refused"))

    def _lives(self, name: str, ties: Ties) -> _Lives:
        """How long the rows of a view's inputs stay whole: for ever if they freeze, else as their sources."""
        lives: dict[str, float] = {}
        for direct in filter(lambda each: self._alone[each].planned, ties.upstream[name]):
            reached, found = [direct], []
            for spec in filter(lambda each: each.planned, map(self._alone.__getitem__, reached)):
                found.append(math.inf if spec.view.freeze else spec.plan.shortest_life)
                reached += (
                    () if spec.view.freeze else sorted(set(ties.upstream[spec.name]).difference(reached))
                )
            if known := list(filter(None, found)):
                target = self._alone[direct].view.target
                lives[target] = min(*known, lives.get(target, math.inf))
        return tuple(sorted(lives.items()))

    def _footprint(self, spec: Spec, storages: Set[str]) -> Footprint:
        declared = spec.declared
        assert declared is not None
        queue = declared.queue or self._settings.default_queue
        if spec.planned is None or spec.placement is None:
            # If it has never run, its target is any collection, which may well be the application's.
            keeps_time = declared.target in storages and not spec.paused
            written_by = spec.placement.form.partition_field if spec.placement else None
            return Footprint(
                declared.target, declared.partition, {}, queue, declared.together, keeps_time, written_by
            )
        view, plan = spec.view, spec.plan
        reads = {
            plan.qualified(name): view.partition if read.confined else None
            for name, read in plan.inputs.items()
        }
        keeps_time = not (view.paused or plan.periodic)
        form, read_by = spec.placement.form, view.partition_field or plan.setting.partition_field
        return Footprint(
            view.target,
            form.partition,
            reads,
            queue,
            view.together,
            keeps_time,
            form.partition_field,
            read_by,
        )

    def _unreadable(self, inputs: Iterable[str]) -> ViewError | None:
        for name in sorted(inputs):
            if self._alone[name].planned and self._alone[name].view.form == "generations":
                return ViewError(
                    f"It reads the target of {name!r}, whose form is 'generations'.",
                    "Change that view's form to 'versioned'.",
                    code="refused",
                )
        return None


def _in_cycle(members: tuple[str, ...]) -> ViewError:
    if len(members) == 1:
        return ViewError("The view reads its own target.", "Give it another `target`.", code="cycle")
    cause = f"The views {', '.join(map(repr, members))} read each other's targets."
    return ViewError(cause, "Change a source or a target to break the cycle.", code="cycle")
