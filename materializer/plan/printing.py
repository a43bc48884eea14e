"""A plan as text: one operator a line, and under it its tables and the indexes that would help it."""

import json
from collections.abc import Iterator

from materializer.operators.base.node import Node
from materializer.pipeline.stages import Stage, name_of, parts
from materializer.pipeline.tags import TAG
from materializer.plan.plan import Plan


def printed(plan: Plan) -> str:
    skipped = [f"table {plan.failures.name}: {plan.failures.holds}"] if plan.failures else []
    return "\n".join([*(line for node in plan.nodes for line in _lines(plan, node)), *skipped])


def stage_names(node: Node) -> list[str]:
    """Name the stages that a node stands for, without those that only tend the planner's hidden fields."""
    return [name_of(stage) for stage in node.holds if not _is_for_hidden_fields(stage)]


def _is_for_hidden_fields(stage: Stage) -> bool:
    name, spec = parts(stage)
    spec = spec["path"] if name == "$unwind" and not isinstance(spec, str) else spec
    fields = [spec.removeprefix("$")] if isinstance(spec, str) else spec
    return (
        name in ("$set", "$unset", "$match", "$unwind")
        and bool(fields)
        and all(each.startswith(TAG) for each in fields)
    )


def _lines(plan: Plan, node: Node) -> Iterator[str]:
    for operator in node.operators:
        about = operator.description
        start = f"{plan.nodes.index(node) + 1}. " if operator is node.head else "   "
        inputs = list(map(str, plan.inputs_of(operator)))
        source = f" from {', '.join(inputs)}" if inputs else ""
        yield f"{start}{about.title}{source} | key: {about.key} | costs {about.cost}"
        for table in operator.tables:
            yield f"     table {table.name}: {table.holds}"
        for collection, keys, purpose in about.wanted_indexes:
            yield f"     index {collection} by {json.dumps(keys, ensure_ascii=False)} {purpose}"
