"""What the keys of a plan's last node stand for. If each row tells its key, the rows serve as its table."""

from materializer.operators.base.draft import Draft
from materializer.operators.group.operator import Accumulate
from materializer.pipeline.analysis.identity import Identity
from materializer.pipeline.analysis.origin import keeps
from materializer.pipeline.conditions import can_fail, expression_can_fail
from materializer.pipeline.partitions import RESTORING
from materializer.pipeline.stages import SETTERS, Stage, parts
from materializer.plan.plan import PlanFallbacks, RowsBy, Setting
from materializer.views.definition import Definition


def rows_by(
    draft: Draft, view: Definition, identity: Identity, setting: Setting, fallbacks: PlanFallbacks
) -> RowsBy:
    node = draft.open
    may_tell = draft.has_plain_keys and not (setting.has_own_row_key or fallbacks.by_row_key)
    is_id = identity.kind == "own" or identity.fields == ("_id",)
    if view.partition_by:
        is_plain = (is_id or identity.kind == "single") and not (view.freeze or view.lookback)
        return "group" if may_tell and is_plain and _gives_its_totals(draft) else "key"
    if node.head.key_expression is None:
        return "result"
    is_id |= identity.kind == "former" and view.form == "versioned" and not setting.is_target_partitioned
    is_kept = node.head.key_expression == "$_id" and keeps(node.stages, ("_id",))
    return "identity" if may_tell and is_id and is_kept else "key"


def _gives_its_totals(draft: Draft) -> bool:
    """Whether each row is a group of its partition as the table `groups` has it, on which no stage can fail.

    What fails stops a partition, and that has to be known before a pass writes any of its rows.
    """
    head, stages = draft.open.head, draft.open.stages
    if not isinstance(head, Accumulate) or head.ranks or draft.open.joins or RESTORING not in stages[:2]:
        return False
    others = [stage for stage in stages if stage != RESTORING]
    return keeps(others, ("_id",)) and not any(map(_can_fail, others))


def _can_fail(stage: Stage) -> bool:
    name, spec = parts(stage)
    if name == "$match":
        return can_fail(spec)
    return expression_can_fail(spec) if name in (*SETTERS, "$project") else name not in ("$sort", "$unset")
