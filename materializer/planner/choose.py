"""Choosing a strategy. What cannot be shown to be safe is `rerun`, with the reason."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile

from materializer.errors import ViewError
from materializer.pipeline.confine import confine
from materializer.pipeline.fields import fields_read
from materializer.pipeline.identity import identify
from materializer.pipeline.origin import keeps
from materializer.pipeline.rewrite import make_repeatable, spell_out_groups
from materializer.pipeline.stages import ROW_LOCAL, Pipeline, Stage, collections_in, name_of
from materializer.planner.groups import not_additive, plan_group
from materializer.planner.inline import inline
from materializer.planner.joins import plan_joins
from materializer.planner.obstacles import Obstacle, in_collections, in_stages
from materializer.planner.order import last_order, without_last_sorts, without_sorts
from materializer.planner.plan import Facts, Input, Plan
from materializer.views.definition import Definition
from storage.form import Form

_SIMPLE = {"locale": "simple"}
_ADVICE = {
    "$limit": "Keep the view without it, add its sort to `indexes`, and read with find(limit=).",
    "$skip": "Keep the view without it, and page when you read.",
    "$unionWith": "Keep each side as a view of its own, and unite those.",
    "$facet": "Keep each facet as a view of its own.",
    "$bucketAuto": "Use $bucket with fixed boundaries.",
}
_BY_CONTENT = Obstacle("the rows have no _id and are identified by their content", "Set key_fields.")


def make_plan(
    view: Definition, facts: Mapping[str, Facts], partition_field: str, by_content: bool = False
) -> Plan:
    """`facts` covers every name that the view reads, also through standard views."""
    source, pipeline = inline(view.source, view.pipeline, facts, view.unpartitioned)
    hidden = _under_standard_views(collections_in(pipeline), facts)
    collation = view.collation or facts[view.source].collation or _SIMPLE
    collated = collation["locale"] != "simple"
    form = Form(view.partition, partition_field)
    scope = form.scope_under_collation if collated else form.scope
    whole = set(view.unpartitioned)
    whole_source = bool(whole & {view.source, source})
    # A standard view that is read whole is whole in all that it reads.
    prefix = inline(view.source, (), facts, view.unpartitioned)[1] if view.source in whole else []
    if scope:
        own = pipeline[len(prefix) :]
        _refuse_unconfinable(collections_in(own) - whole, facts)
        pipeline = [*prefix, *confine(view.source if view.source in whole else source, own, scope, whole)]
    whole |= hidden | collections_in(prefix) | ({source} if whole_source else set())
    identity, pipeline = identify(spell_out_groups(pipeline), view.key_fields, by_content)
    order = last_order(pipeline)
    pipeline = make_repeatable(pipeline, view.key_fields or ())

    fields = fields_read(source, pipeline) | dict.fromkeys(hidden)
    unseen = [stage for name in hidden | collections_in(pipeline) for stage in facts[name].pipeline]
    obstacles = [
        *in_collections({name: facts[name] for name in sorted(fields)}),
        *in_stages([*pipeline, *unseen]),
        *_in_options(view, collated),
    ]
    if any(obstacle.reads_everything for obstacle in obstacles):
        fields = dict.fromkeys(fields)
    plan = Plan(
        strategy="rerun",
        reason="",
        source=source,
        pipeline=pipeline,
        identity=identity,
        inputs={name: Input(read, bool(scope) and name not in whole) for name, read in fields.items()},
        scope={} if whole_source else scope,
        collation=collation if collated or facts[source].collation else None,
        order=order,
        periodic=any(obstacle.periodic for obstacle in obstacles),
        blind=any(obstacle.blind for obstacle in obstacles),
    )
    obstacles.sort(key=lambda obstacle: not obstacle.periodic)
    chosen = obstacles[0] if obstacles else _incremental(plan)
    if isinstance(chosen, Plan):
        plan = _rerunning_on(chosen, dict.fromkeys(hidden, "it is read through a standard view in a $lookup"))
        return _telling_of_reruns(view, plan)
    _refuse_if_incremental(view, chosen)
    plan = replace(plan, reason=chosen.reason, advice=chosen.advice)
    return _rerunning_on(plan, dict.fromkeys(plan.inputs, chosen.reason))


def _telling_of_reruns(view: Definition, plan: Plan) -> Plan:
    reasons = [plan.reason]
    for name, read in plan.inputs.items():
        if read.reruns:
            reasons.append(f"a change to {name!r} costs a rerun, as {read.reruns}")
            _refuse_if_incremental(view, Obstacle(reasons[-1], "Join it by equality on stored fields."))
    return replace(plan, reason="; ".join(reasons))


def _refuse_if_incremental(view: Definition, obstacle: Obstacle) -> None:
    if view.mode == "incremental":
        raise ViewError(
            f"The view has mode 'incremental', but {obstacle.reason}.",
            f"{obstacle.advice} Or set mode to 'auto'.",
            code="not_incremental",
        )


def _incremental(plan: Plan) -> Plan | Obstacle:
    stages = without_last_sorts(plan.pipeline)
    head = list(takewhile(lambda stage: name_of(stage) in ROW_LOCAL | {"$sort"}, stages))
    if len(head) == len(stages):
        plan = replace(plan, strategy="rows", reason="every stage works on one document at a time", head=head)
    elif (name := name_of(stages[len(head)])) == "$group":
        plan = _grouped(plan, head, stages[len(head)], stages[len(head) + 1 :])
    else:
        advice = _ADVICE.get(name, "Keep the stages before it as a view of their own, or put a $group first.")
        return Obstacle(f"{name} needs all of its input, and no $group comes before it", advice)
    if plan.identity.kind == "content" and not plan.tail:
        return _BY_CONTENT
    joins, untraced = plan_joins(plan.head, plan.group, plan.after)
    return _rerunning_on(replace(plan, joins=joins), untraced)


def _grouped(plan: Plan, head: Pipeline, stage: Stage, later: Pipeline) -> Plan:
    group = plan_group(head, stage["$group"], later)
    if group.additive:
        plan = replace(plan, strategy="delta", head=without_sorts(head), group=group, after=later)
        reason = "$group is adjusted by the changed documents alone"
    else:
        plan = replace(plan, strategy="regroup", head=head, group=group, after=later)
        cause = not_additive(stage["$group"]) or "a later $type"
        reason = f"{cause} needs whole groups, so the changed groups are recomputed"
    needs_all = next((name for stage in later if (name := name_of(stage)) not in ROW_LOCAL), None)
    if needs_all is None:
        return replace(plan, reason=reason)
    after = list(takewhile(_stays_with_its_group, later))
    reason = f"{reason}; {needs_all} and what follows run on the stored groups"
    return replace(plan, strategy="staged", reason=reason, after=after, tail=later[len(after) :])


def _stays_with_its_group(stage: Stage) -> bool:
    return name_of(stage) in ("$match", "$project", "$set", "$addFields", "$unset") and keeps(
        [stage], ("_id",)
    )


def _in_options(view: Definition, collated: bool) -> Iterator[Obstacle]:
    if view.mode == "rerun":
        yield Obstacle("mode is 'rerun'", "Set mode to 'auto'.")
    if collated:
        yield Obstacle(
            "a collation other than the simple one makes different texts equal",
            'Set collation to {"locale": "simple"}, and use $toLower where case should not matter.',
        )


def _rerunning_on(plan: Plan, reasons: Mapping[str, str]) -> Plan:
    changed = {name: replace(plan.inputs[name], reruns=reason) for name, reason in reasons.items()}
    return replace(plan, inputs={**plan.inputs, **changed})


def _under_standard_views(names: set[str], facts: Mapping[str, Facts]) -> set[str]:
    found: set[str] = set()
    for name in names:
        if facts[name].kind == "view":
            base, pipeline = inline(name, (), facts)
            read = {base, *collections_in(pipeline)}
            found |= read | _under_standard_views(read, facts)
    return found


def _refuse_unconfinable(names: set[str], facts: Mapping[str, Facts]) -> None:
    for name in sorted(names):
        if facts[name].kind == "view":
            raise ViewError(
                f"The standard view {name!r} is joined in a way that cannot be confined to a partition.",
                "Join the collection under it, or list it in `unpartitioned`.",
                code="refused",
            )
