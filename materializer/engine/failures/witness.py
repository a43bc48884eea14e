"""Asking the user's own pipeline whether it fails on a document or group on which a query of the plan did.

A plan also computes things of its own, such as sort keys and the values that a join compares, and stores
documents that the pipeline only passes on. If only those fail, the data is not at fault.
"""

from itertools import takewhile

from pymongo.errors import OperationFailure

from materializer.engine.context import StepContext
from materializer.engine.failures.bisector import ONLY_TOO_LARGE, FailureBisector
from materializer.engine.pending import too_large
from materializer.operators.base.keys import Keys
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Subject
from materializer.operators.base.queries import Query
from materializer.pipeline.stages import (
    Pipeline,
    all_stages,
    at_start,
    collection_of,
    kind_of,
    name_of,
    reading,
    subpipeline,
)
from storage.server.faults import is_refusal
from storage.values import raw
from storage.values.raw import Key

_NOTHING: Pipeline = [{"$match": {"_id": {"$in": []}}}]


async def fails_on(context: StepContext, node: Node, key: Key) -> bool:
    """Whether the pipeline fails on what the node has under the key, whatever the other documents are."""
    subject, keys = node.head.subject(key), Keys([key])
    later = [stage for stage in node.later if name_of(stage) not in ("$skip", "$unionWith")]
    # A stage after a group could fail only because the group lacks its other documents.
    if await FailureBisector(context, node.head, [[*node.stages, *leading(later)]]).error_in(keys) is None:
        return False
    # In the whole pipeline the server may find that nothing reads the value that fails.
    joined = {
        collection_of(stage) for stage in all_stages(context.plan.as_written) if kind_of(stage).is_row_local
    }
    can_run_whole = not context.plan.spans_databases(context.plan.inputs)
    if can_run_whole and subject.kind == "document" and subject.collection not in {None, *joined}:
        return await error_alone(context, subject) is not None
    as_written = FailureBisector(context.but(as_written=True), node.head, [[*node.stages, *later]])
    return await as_written.error_in(keys) is not None


async def error_alone(context: StepContext, document: Subject) -> Exception | None:
    """The error of the pipeline as written, if its source and its unions have only this one document."""
    try:
        found = await context.but(as_written=True).read(
            Query(
                context.plan.source,
                [*_only(document, context.plan.source, context.plan.as_written), *ONLY_TOO_LARGE],
            )
        )
    except OperationFailure as error:
        if not is_refusal(error):
            raise
        return error
    return too_large(raw.loosely(found[0])["size"]) if found else None


def leading(pipeline: Pipeline) -> Pipeline:
    """The stages that every document goes through, up to the first in which it meets others."""
    own = list(takewhile(lambda stage: not kind_of(stage).merges, pipeline))
    return [*own, *pipeline[len(own) :][:1]]


def _only(document: Subject, source: str, pipeline: Pipeline) -> Pipeline:
    stages = []
    for stage in pipeline:
        if name_of(stage) == "$unionWith" and (collection := collection_of(stage)):
            stages.append(reading(stage, collection, _only(document, collection, subpipeline(stage))))
        elif name_of(stage) != "$skip":
            stages.append(stage)
    return at_start(
        Keys([raw.canonical(document.value)]).of_documents() if source == document.collection else _NOTHING,
        stages,
    )
