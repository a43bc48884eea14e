"""From a definition and facts about collections to a plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from materializer.errors import ViewError
from materializer.operators import by_row_key
from materializer.operators.base.draft import Draft
from materializer.operators.base.node import feeders_first
from materializer.operators.base.tables import SIMPLE
from materializer.operators.freeze import Unfrozen
from materializer.operators.lookup.one_to_many import is_turned
from materializer.operators.scan import scan_of
from materializer.pipeline.analysis.fields import fields_read
from materializer.pipeline.analysis.identity import identify
from materializer.pipeline.effects import top_of
from materializer.pipeline.facts import Facts
from materializer.pipeline.partitions import Partitioning
from materializer.pipeline.stages import Pipeline, collections_in, united
from materializer.plan import rewrites, row_keys
from materializer.plan.databases import refuse_ambiguous, refuse_spanning
from materializer.plan.dating import dating_collections
from materializer.plan.expiry import expiry_warnings, shortest_life
from materializer.plan.freeze_rule import checked_dating
from materializer.plan.lowering import Lowering
from materializer.plan.obstacles import Obstacle, differs_each_time, in_collections, in_stages
from materializer.plan.order import last_order, lost_sort_field
from materializer.plan.owned import Owned, first_read, owned_by, refuse_inexact_matching
from materializer.plan.plan import FAILURES, Input, Plan, PlanFallbacks, Setting
from materializer.plan.written import under_standard_views, written
from materializer.views.definition import Definition
from storage.values.form import Form

_LONG_DELAY = 120
"""Seconds. The server keeps snapshots for 300 unless it is told otherwise."""
_NO_FALLBACKS = PlanFallbacks()


def make_plan(
    view: Definition, facts: Mapping[str, Facts], setting: Setting, fallbacks: PlanFallbacks = _NO_FALLBACKS
) -> Plan:
    """`facts` covers every name that the view reads, also through standard views."""
    refuse_ambiguous(view, facts)
    for name, life in setting.lives:
        facts = {**facts, name: replace(facts[name], expires_after=life)}
    collation = view.collation or facts[view.source].collation or SIMPLE
    collated = collation["locale"] != "simple"
    form = Form(view.partition, view.partition_field or setting.partition_field)
    scope = form.scope_under_collation if collated else form.scope
    source, as_written, unconfined, bookkeeping = written(view, facts, scope)
    dated_by = (
        dating_collections(source, as_written, view.freeze.field)
        if view.freeze
        else united(source, as_written)
    )
    dating = checked_dating(view, as_written, {name: facts[name] for name in dated_by})
    spelled = rewrites.spell_out_groups(rewrites.name_current(as_written))
    identity, pipeline = identify(spelled, view.key_fields, fallbacks.by_content)
    pipeline = [*pipeline, *([{"$unset": view.stamp}] if view.stamp else [])]
    # The rows do not have a former `_id`, though their target may.
    order, lost = last_order(pipeline), lost_sort_field(spelled if identity.kind == "former" else pipeline)
    # What is skipped, or stops a tenant, has to be the document on which the user's own pipeline fails.
    may_skip = view.on_error == "skip" or bool(view.partition_by)
    turns_joins = not (may_skip or collated or view.lookback or fallbacks.plain_joins or fallbacks.refusal)
    if turns_joins:
        pipeline = rewrites.group_joined_totals(pipeline)
    if fallbacks.refusal is None:
        pipeline = rewrites.spell_out_fills(pipeline)
        pipeline = rewrites.stabilise_order(rewrites.stabilise_arrays(pipeline), view.key_fields or ())
        pipeline = rewrites.hoist_partial_reads(pipeline)
        # A time series gives no events, so its late documents show only in the rows that they would change.
        if view.freeze and facts[source].kind != "timeseries" and view.mode != "rerun":
            pipeline = rewrites.leave_out_frozen(pipeline, view.freeze)
    leaves_out_frozen = any(isinstance(stage, Unfrozen) for stage in pipeline)

    lowering = Lowering(partial(_collections_read, facts), settles_order=fallbacks.refusal is None)
    fields, unseen = _fields(source, pipeline, facts)
    if fallbacks.refusal is None:
        # Only now, because sorting a joined array would count as reading all of its documents' fields.
        pipeline = rewrites.order_joins(pipeline, facts)
    partitioning = Partitioning(view.partition_by, collated) if view.partition_by else None
    if partitioning:
        lifting = rewrites.Lifting(
            partitioning, view.unpartitioned, setting.densifies_nothing, united(source, as_written)
        )
        as_written, pipeline = lifting.lift(source, spelled), lifting.lift(source, pipeline)
        fields = {
            name: read if read is None or name in view.unpartitioned else read | {partitioning.field}
            for name, read in fields.items()
        }
    draft = Draft(
        source,
        facts,
        lambda name: {} if name in unconfined else scope,
        fields,
        lowering,
        stores_old_values=setting.sharded
        or fallbacks.stores_old_values
        or _needs_stored_values(view, follows_source=source in setting.followed),
        copies_sources=fallbacks.copies_sources,
        collation=collation if collated else SIMPLE,
        is_sharded=setting.sharded,
        densifies_nothing=setting.densifies_nothing,
        followed=frozenset(setting.followed),
        is_together=view.together is not None,
        turns_joins=turns_joins,
    )
    eventless = list(in_collections({name: facts[name] for name in sorted(fields)}, bool(view.refresh_every)))
    everywhere = [*in_stages(unseen), *_in_options(view, fallbacks)]
    if view.lookback and not everywhere and len(eventless) <= 1:
        lowering.from_recent(draft, pipeline, view.lookback)
    elif obstacles := [*eventless, *everywhere]:
        periodic = (obstacle for obstacle in (*obstacles, *in_stages(pipeline)) if obstacle.periodic)
        lowering.whole(draft, pipeline, next(periodic, obstacles[0]))
    else:
        lowering.from_source(draft, pipeline)
    rows_by = row_keys.rows_by(draft, view, identity, setting, fallbacks)
    if rows_by == "key":
        by_row_key.append(draft, identity)
    nodes = feeders_first([*draft.nodes, draft.open])
    untraced = {name: why for node in nodes for each in node.operators for name, why in each.untraced.items()}
    plan = Plan(
        strategy="",
        reason="",
        source=source,
        scans={name: scan_of(name, facts[name], {}) for name in fields},
        pipeline=[stage for stage in pipeline if not isinstance(stage, Unfrozen)],
        as_written=as_written,
        copied=frozenset(draft.copied),
        nodes=nodes,
        rows_by=rows_by,
        identity=replace(identity, bookkeeping=tuple(sorted(bookkeeping))),
        inputs={
            name: Input(read, bool(draft.scope_of(name)), untraced.get(name)) for name, read in fields.items()
        },
        setting=setting,
        fallbacks=fallbacks,
        scope=draft.scope_of(source),
        collation=collation if collated or any(facts[name].collation for name in fields) else None,
        order=order,
        lost_sort_field=lost,
        stamp=view.stamp,
        has_no_events=any(obstacle.has_no_events for obstacle in eventless),
        advice=tuple(dict.fromkeys(each.advice for each in lowering.obstacles if each.advice)),
        warnings=tuple(expiry_warnings(view, source, facts[source], pipeline)),
        shortest_life=shortest_life(
            (facts[name] for name in dated_by), (facts[name] for name in fields), dating
        ),
        dating=dating,
        dated_by=frozenset(dated_by),
        leaves_out_frozen=leaves_out_frozen,
        failures=FAILURES if view.on_error == "skip" or partitioning else None,
        partitioning=partitioning,
        unpartitioned=frozenset(view.unpartitioned),
        unconfined=frozenset(unconfined),
        has_turned_joins=any(map(is_turned, (each for node in nodes for each in node.joins))),
        databases={name: each.database for name, each in facts.items() if each.database},
    )
    refuse_spanning(view, plan)
    _refuse_if_periodic(view, plan)
    if view.into:
        owned = _owned(view, facts, plan, collated=collated)
        plan = replace(plan, into=owned, advice=(*plan.advice, *_on_own_writes(owned, plan)))
    return _summarised(plan, view)


def _owned(view: Definition, facts: Mapping[str, Facts], plan: Plan, *, collated: bool) -> Owned:
    pipeline = written(view, facts, {}).pipeline
    owned = owned_by(view, pipeline, plan.identity, plan.setting.partition_field)
    if collated:
        refuse_inexact_matching(owned, pipeline)
    if plan.setting.has_own_row_key:
        raise ViewError(
            "`into` finds a row's documents by its key, and this daemon spells keys with its own `row_key`.",
            "Give this view's target the default one, in `storage_targets`.",
            code="refused",
        )
    read = plan.inputs.get(owned.collection)
    if read and (path := first_read(view, facts, read.fields, owned)):
        raise ViewError(
            f"The view owns {path!r} of {owned.collection!r}, and its pipeline reads that field or passes "
            "whole documents on.",
            "Compute the field from other fields, and end with a $project of the fields to keep.",
            code="cycle",
        )
    if (name := _woken_by(owned, plan)) and differs_each_time(pipeline, is_periodic=plan.periodic):
        raise ViewError(
            f"The result depends on chance or the clock, and each write of the daemon to {name!r} would run "
            "the view again, possibly without end.",
            "Compute a top-level field in the last $project, apart from the fields that are read.",
            code="cycle",
        )
    return owned


def _woken_by(owned: Owned, plan: Plan) -> str | None:
    """Give a top-level field in which the daemon's own writes count as changes of the view's input.

    Events name only top-level fields, and a field's place in a document can decide its place in a row.
    """
    read = plan.inputs[owned.collection].fields if owned.collection in plan.inputs else None
    return min((read or frozenset()).intersection(map(top_of, owned.fields)), default=None)


def _on_own_writes(owned: Owned, plan: Plan) -> Iterator[str]:
    if name := _woken_by(owned, plan):
        yield (
            f"Each write of the daemon to {name!r} makes the view read that document once more. To avoid "
            "that, compute the field in the last $project, and keep it apart from the fields that are read."
        )


def _needs_stored_values(view: Definition, *, follows_source: bool) -> bool:
    """A snapshot lacks what was skipped or is not yet committed, and is gone after a long delay."""
    waits_long = view.debounce > 0 and view.max_delay > _LONG_DELAY
    may_skip = view.on_error == "skip" or bool(view.partition_by)
    return view.old_values == "stored" or may_skip or waits_long or bool(view.together and follows_source)


def _collections_read(facts: Mapping[str, Facts], source: str, pipeline: Pipeline) -> frozenset[str]:
    names = {source, *collections_in(pipeline)}
    return frozenset(names | under_standard_views(names, facts))


def _fields(
    source: str, pipeline: Pipeline, facts: Mapping[str, Facts]
) -> tuple[dict[str, frozenset[str] | None], Pipeline]:
    """The fields that are read of each collection, and the stages of standard views that were not inlined."""
    hidden = under_standard_views(collections_in(pipeline), facts)
    fields = fields_read(source, pipeline) | dict.fromkeys(hidden)
    unseen = [stage for name in sorted(fields) for stage in facts[name].pipeline]
    reads_all = any(obstacle.reads_everything for obstacle in in_stages([*pipeline, *unseen]))
    return dict.fromkeys(fields) if reads_all else fields, unseen


def _summarised(plan: Plan, view: Definition) -> Plan:
    """Add the strategy and the reason that the view's status gives."""
    heads = [node.head.description for node in plan.nodes]
    heads = [head for head in heads if head.strategy != "rows"] or heads[:1]
    heads.sort(key=lambda head: head.strategy != "rerun")
    strategy = heads[0].strategy if len(heads) == 1 or heads[0].strategy == "rerun" else "staged"
    reasons, advice = list(dict.fromkeys(head.reason for head in heads)), list(plan.advice)
    if strategy == "rerun":
        _refuse_if_incremental(view, reasons[0], advice)
    for name, read in plan.inputs.items():
        if read.reruns and read.reruns not in reasons:
            reasons.append(f"a change to {name!r} costs a rerun, as {read.reruns}")
            advice.append(f"To follow {name!r} without reruns, join the collection itself, by an equality.")
            if strategy != "staged":
                _refuse_if_incremental(view, reasons[-1], advice)
    return replace(plan, strategy=strategy, reason="; ".join(reasons), advice=tuple(advice))


def _refuse_if_periodic(view: Definition, plan: Plan) -> None:
    reasons = (node.head.description.reason for node in plan.nodes if node.head.is_periodic)
    if view.together and (reason := next(reasons, None)) is not None:
        raise ViewError(
            f"The view has `together`, but it is right only as of its last `refresh_every`: {reason}.",
            "Remove `together`.",
            code="refused",
        )


def _refuse_if_incremental(view: Definition, reason: str, advice: list[str]) -> None:
    if view.mode == "incremental":
        raise ViewError(
            f"The view has mode 'incremental', but {reason}.",
            f"{advice[-1]} Or set mode to 'auto'." if advice else "Set mode to 'auto'.",
            code="not_incremental",
        )


def _in_options(view: Definition, fallbacks: PlanFallbacks) -> Iterator[Obstacle]:
    if view.mode == "rerun":
        yield Obstacle("mode is 'rerun'", "Set mode to 'auto'.")
    if fallbacks.refusal is not None:
        yield Obstacle(
            f"the server runs the pipeline whole, but not in parts ({fallbacks.refusal})",
            "Make that stage work for every document, and refresh the view.",
        )
