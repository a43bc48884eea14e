"""Placing a join: on its collection or on a copy of it, and with the cheapest way to trace its changes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from materializer.operators.base.description import Description, WantedIndex
from materializer.operators.base.draft import Draft
from materializer.operators.base.operator import Inlet, Operator
from materializer.operators.base.tables import SIMPLE, Table
from materializer.operators.lookup import stages as spelled
from materializer.operators.lookup.tracing import IndexedLookup, ProbedLookup, UntracedLookup
from materializer.operators.scan import scan
from materializer.pipeline.analysis.equality import Equality, equality_of, foreign_filters, leading_matches
from materializer.pipeline.analysis.origin import origin
from materializer.pipeline.conditions import conjuncts
from materializer.pipeline.partitions import PARTITION
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    all_stages,
    collection_of,
    collections_in,
    map_subpipelines,
    must_be_first,
    name_of,
    parts,
    subpipeline,
)

_TRACED = "the documents that joined a changed one, or join it now"


@dataclass
class _Lowered:
    stages: list[Stage] = field(default_factory=list)
    taps: list[tuple[ProbedLookup, Pipeline]] = field(default_factory=list)


def lower(draft: Draft, stages: Pipeline) -> int:
    stage, node = stages[0], draft.open
    if name_of(stage) not in ("$lookup", "$graphLookup"):
        return 0
    joins = list(_joins_in(stage))
    # One command cannot read both sources and tables, so the joins inside a stage go the same way.
    copied = can_copy_all(draft, [stage]) and (
        draft.copies_sources
        or draft.is_collated
        or draft.must_copy(collections_in([stage]))
        or not all(_has_index(draft, join) for join in joins)
    )
    unwinds = [later for later in stages[1:2] if name_of(later) == "$unwind"]
    lowered = _lowered(draft, [stage, *unwinds], copied=copied, outermost=True)
    for lookup, tap in lowered.taps:
        node.feed(lookup, Inlet(lookup.probes, {"probes": "$probes"}), [*node.stages, *tap])
    node.stages += lowered.stages
    return 1 + len(unwinds)


def can_copy_all(draft: Draft, stages: Pipeline) -> bool:
    return all(_can_copy(draft, join) for stage in stages for join in _joins_in(stage))


def on_copies(draft: Draft, stages: Pipeline) -> Pipeline:
    """The stages, reading copies in place of collections."""
    return _lowered(draft, stages, copied=True, traced=False).stages


def _lowered(
    draft: Draft, stages: Pipeline, *, copied: bool, traced: bool = True, outermost: bool = False
) -> _Lowered:
    done = _Lowered()
    for stage in stages:
        if name_of(stage) == "$unwind" and done.stages[-1:] == [{"$unset": spelled.WANTED}]:
            # Only straight after its `$lookup` does an `$unwind` lift the limit on the joined array's size.
            done.stages.insert(-1, stage)
        elif name_of(stage) == "$facet":
            branches = {
                name: _lowered(draft, inner, copied=copied, traced=False)
                for name, inner in parts(stage)[1].items()
            }
            done.stages.append({"$facet": {name: branch.stages for name, branch in branches.items()}})
        else:
            _add(draft, done, stage, copied=copied, traced=traced, outermost=outermost)
    return done


def _add(draft: Draft, done: _Lowered, stage: Stage, *, copied: bool, traced: bool, outermost: bool) -> None:
    collection = collection_of(stage)
    equality = equality_of(stage) if collection else None
    if equality and equality.kind != "query" and spelled.sees_whole_document(stage):
        equality = None  # the whole document would show the field that narrows the join
    lookup = _operator(draft, stage, equality if traced else None, copied, outermost) if collection else None
    copy = _copy(draft, stage, equality, lookup) if copied and lookup else None
    inner = _lowered(draft, subpipeline(stage), copied=copied, traced=traced and name_of(stage) == "$lookup")

    def joining(pipeline: Pipeline) -> Pipeline:
        changed = map_subpipelines(stage, lambda _: pipeline)
        return spelled.on_copy(changed, equality, copy) if copy else spelled.on_source(changed, equality)

    if isinstance(lookup, ProbedLookup) and equality:
        knows_old_values = copy is not None or equality.foreign.path == ("_id",)
        if knows_old_values and name_of(stage) == "$lookup":
            tap = spelled.tap_of_value(equality, on_copy=copy is not None)
        else:
            tap = spelled.tap_of_documents(joining(subpipeline(stage)), equality, on_copy=copy is not None)
        done.taps.append((lookup, [*done.stages, *tap]))
    done.taps += [
        (nested, [*done.stages, *spelled.tap_inside(joining([]), tap)]) for nested, tap in inner.taps
    ]
    done.stages += joining(inner.stages)


def _operator(
    draft: Draft, stage: Stage, equality: Equality | None, copied: bool, outermost: bool
) -> IndexedLookup | ProbedLookup | UntracedLookup:
    collection, node = collection_of(stage) or "", draft.open
    watches = frozenset() if copied else frozenset([collection])
    description = Description(f"Lookup {collection}", node.head.description.key, _TRACED)
    lookup: IndexedLookup | ProbedLookup | UntracedLookup
    if equality is None or draft.facts[collection].kind == "view":
        untraced, description.cost = _untraced(draft, collection), "all of its input"
        watches = frozenset() if copied else frozenset(untraced)
        lookup = UntracedLookup(description=description, watches=watches, untraced=untraced)
    else:
        description.title += f" on {'.'.join(equality.foreign.path or ('a computed value',))}"
        path = _stored_local_path(draft, stage, equality) if outermost and not copied else None
        scope = draft.scope_of(draft.source)
        if path and draft.facts[draft.source].finds(path, scope):
            filters = leading_matches(node.stages)
            lookup = IndexedLookup(
                description=description, watches=watches, source=draft.source, path=path, filters=filters
            )
        else:
            probes = draft.entries(
                "probes", "the values that each key looked up", draft.index([("probes", 1)])
            )
            lookup = ProbedLookup(
                description=description,
                watches=watches,
                tables=[probes],
                probes=probes,
                filters=foreign_filters(stage),
                findable=None if equality.foreign.path == ("_id",) else spelled.findable(stage, equality),
                id_collation=draft.facts[collection].collation or SIMPLE,
                takes_patterns=name_of(stage) == "$graphLookup",
            )
            if path:
                keys = dict.fromkeys([*scope, path], 1)
                description.wanted_indexes.append(
                    WantedIndex(draft.source, keys, f"to save the table {probes.name}")
                )
    node.joins.append(lookup)
    if not copied:
        _want_foreign_index(draft, stage, lookup, "to join it")
    return lookup


def _copy(draft: Draft, stage: Stage, equality: Equality | None, lookup: Operator) -> Table:
    assert isinstance(lookup, ProbedLookup | UntracedLookup)
    collection = collection_of(stage) or ""
    within = equality.within if equality else None
    indexes = [[*[("partition", 1)] * bool(within), (spelled.copy_index(equality), 1)]] if equality else []
    node = scan(draft, collection)
    copy = draft.entries("copy", f"the documents of {collection}", *map(draft.index, indexes), of=node.head)
    lookup.tables.append(copy)
    _want_foreign_index(draft, stage, lookup, f"to save the table {copy.name}")
    fields = draft.fields[collection]
    reads = None if fields is None else fields | {"_id", *[PARTITION] * bool(within)}
    node.stages += [*foreign_filters(stage), *(within.spreading if within else ())]
    node.feed(lookup, Inlet(copy, spelled.copy_entry(stage, equality), lookup.copy_changed, reads=reads))
    node.later = [{"$replaceWith": {"v": equality and equality.foreign.expression}}]
    draft.nodes.append(node)
    draft.copied.add(collection)
    return copy


def _want_foreign_index(draft: Draft, stage: Stage, lookup: Operator, purpose: str) -> None:
    collection, equality = collection_of(stage) or "", equality_of(stage)
    if not (equality and equality.foreign.path and _can_use_index(equality)) or draft.is_collated:
        return
    keys = dict.fromkeys([*draft.scope_of(collection), ".".join(equality.foreign.path)], 1)
    order = spelled.limited_order(stage) if equality.foreign.path != ("_id",) else {}
    if not _has_index(draft, stage):
        lookup.description.wanted_indexes.append(WantedIndex(collection, keys | order, purpose))
    elif order and not draft.facts[collection].orders(order, keys):
        lookup.description.wanted_indexes.append(
            WantedIndex(collection, keys | order, "to read only the limit of each join")
        )


def _stored_local_path(draft: Draft, stage: Stage, equality: Equality) -> str | None:
    """The field of the source that is joined to an `_id`, if an index on it finds all that join one."""
    is_on_id = name_of(stage) == "$lookup" and equality.foreign.path == ("_id",)
    if not (is_on_id and equality.local.path and draft.is_on_source):
        return None
    found = origin(draft.open.stages, equality.local.path)
    is_stored = found and found.is_direct and not found.computed
    return ".".join(found.path) if found and is_stored else None


def _untraced(draft: Draft, collection: str) -> dict[str, str]:
    facts = draft.facts[collection]
    if facts.kind != "view":
        return {collection: "its join has no equality between a local and a foreign value"}
    below = {facts.view_on, *filter(None, map(collection_of, all_stages(facts.pipeline)))}
    names = {name for each in below for name in _untraced(draft, each)}
    return dict.fromkeys(sorted({collection, *names}), "it is joined through a standard view")


def _joins_in(stage: Stage) -> Iterator[Stage]:
    return (inner for inner in all_stages([stage]) if collection_of(inner))


def _has_index(draft: Draft, join: Stage) -> bool:
    """A join with no equality reads all of its collection, and would read all of a copy."""
    collection, equality = collection_of(join) or "", equality_of(join)
    if equality is None:
        return True
    path = ".".join(equality.foreign.path or ())
    return _can_use_index(equality) and draft.facts[collection].finds(path, draft.scope_of(collection))


def _can_use_index(equality: Equality) -> bool:
    if equality.within:
        return False
    on_id = equality.foreign.path == ("_id",) and equality.kind == "local array"
    return equality.foreign.path is not None and (on_id or equality.kind in ("query", "equal"))


def _can_copy(draft: Draft, join: Stage) -> bool:
    name, spec = parts(join)
    if name == "$graphLookup":
        restriction = conjuncts(spec.get("restrictSearchWithMatch"))
        is_filtered_ahead = len(foreign_filters(join)) == len(list(restriction))
        if not is_filtered_ahead or "." in spec["as"] + spec.get("depthField", ""):
            return False
    needs_collection = any(map(must_be_first, subpipeline(join)[:1]))
    is_ordinary = draft.facts[collection_of(join) or ""].kind in ("collection", "missing")
    return is_ordinary and not needs_collection and not spelled.sees_whole_document(join)
