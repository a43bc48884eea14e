"""Telling whether a step's error is the view's fault, and which document or group it comes from."""

from contextlib import aclosing
from dataclasses import dataclass
from itertools import takewhile

from pymongo.errors import OperationFailure

from materializer.engine.context import StepContext
from materializer.engine.failures.bisector import ONLY_TOO_LARGE, FailureBisector
from materializer.engine.failures.skips import bisector_of, failure_of
from materializer.engine.failures.witness import error_alone
from materializer.engine.selecting import Attempt
from materializer.engine.signals import BadData, Replan
from materializer.errors import ViewError
from materializer.operators.base.keys import EVERY_KEY, Keys
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Subject
from materializer.operators.base.queries import ODD_VALUE, Query
from materializer.pipeline.clock import bind_clock
from materializer.pipeline.expressions import operators
from materializer.pipeline.stages import ROW_LOCAL, Pipeline, Stage, all_stages, kind_of, name_of
from materializer.plan.order import without_sorts
from storage.server.faults import Fault, fault_of, is_refusal, message_of
from storage.values import raw
from storage.values.raw import Encoded

_PICKING = frozenset({"$first", "$firstN", "$top", "$topN", "$bottom", "$bottomN"})


@dataclass
class Diagnosis:
    """Lasts from try to try, so that a view which stays errored costs the server little."""

    _culprit: Subject | None = None
    """A document of the source that is enough to make the pipeline fail."""
    _verdict: tuple[str, Subject | None] | None = None
    """The last error that the whole pipeline has confirmed, and what it was traced to."""

    async def check_culprit(self, context: StepContext) -> None:
        """Raise if the document that stopped the last try is still bad."""
        if self._culprit and (error := await _decisive_error(context, self._culprit)):
            raise BadData(failure_of(self._culprit, error), error)
        self._culprit = None

    def succeeded(self) -> None:
        self._verdict = None

    async def explained(self, context: StepContext, attempt: Attempt | None, error: Exception) -> Exception:
        """What to raise in place of the error."""
        cause, subject = message_of(error), None
        if ODD_VALUE in cause and context.plan.has_turned_joins:
            return Replan(plain_joins=True)
        if attempt is not None and self._verdict != (cause, None):
            subject, error = await _traced(context, attempt, error)
            cause = message_of(error)
        if subject and await _decisive_error(context, subject):
            self._culprit = subject
        elif self._verdict != (cause, subject) and not await _fails_as_a_whole(context):
            return Replan(plain_joins=True) if context.plan.has_turned_joins else Replan(refusal=cause[:200])
        self._verdict = cause, subject
        return BadData(failure_of(subject, error), error) if subject else error


def unless_in_doubt(verdict: Exception, context: StepContext) -> Exception:
    """The verdict, unless it gives up the plan because the pipeline succeeded on data of another time."""
    if isinstance(verdict, Replan) and "refusal" in verdict.learnt and context.inputs.was_approximate:
        return ViewError(
            f"The pipeline failed: {verdict.learnt['refusal']}.",
            "Correct the pipeline, or the documents on which it fails.",
            code="pipeline_failed",
        )
    return verdict


async def _traced(
    context: StepContext, attempt: Attempt, error: Exception
) -> tuple[Subject | None, Exception]:
    node, selection, size = attempt
    if node.head.key_expression is not None:
        bad = await bisector_of(context, node).first_bad(selection, size)
        return (node.head.subject(bad.key), bad.error) if bad else (None, error)
    try:
        return await _in_output(context, node) or await _in_source(context, node, error), error
    except OperationFailure as failure:
        if fault_of(failure) is not Fault.SNAPSHOT_GONE:
            raise
        return None, error  # the error itself says more than that the search took too long


async def _in_output(context: StepContext, node: Node) -> Subject | None:
    """Of a head with one key: a document that it gives, and on which the stages after it fail."""
    stages = [*without_sorts(node.stages), *ONLY_TOO_LARGE]
    if not node.stages or await FailureBisector(context, node.head, [[]]).error_in(EVERY_KEY):
        return None

    async def fail(documents: list[Encoded]) -> bool:
        try:
            return bool(await context.read(Query(None, later=stages, documents=documents)))
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            return True

    async with aclosing(context.output(node.head, [EVERY_KEY], [])) as batches:
        async for batch in batches:
            if await fail(batch):
                while middle := len(batch) // 2:
                    batch = batch[:middle] if await fail(batch[:middle]) else batch[middle:]
                found = raw.id_of(batch[0])
                return Subject("document", None, raw.wrap(found)) if found else None
    return None


async def _in_source(context: StepContext, node: Node, error: Exception) -> Subject | None:
    """Of a node that reads the source in one command: a document that alone gives the same error."""
    if context.plan.source not in node.head.watches or not _leading(context.plan.as_written):
        return None
    bisector = _alone(context)
    bad = await bisector.first_bad(EVERY_KEY, 0)
    return bisector.head.subject(bad.key) if bad and message_of(bad.error) == message_of(error) else None


def _alone(context: StepContext) -> FailureBisector:
    """For documents of the source, in the first stages as they were written."""
    return FailureBisector(
        context, context.plan.scans[context.plan.source], [_leading(context.plan.as_written)]
    )


def _leading(pipeline: Pipeline) -> Pipeline:
    """The stages that every document of the source goes through."""
    local = list(takewhile(lambda stage: name_of(stage) in ROW_LOCAL | {"$sort"}, pipeline))
    return [*local, *(stage for stage in pipeline[len(local) :][:1] if name_of(stage) == "$group")]


def _is_lazy(stage: Stage) -> bool:
    """Whether, because of the stage, the server may never evaluate a document that fails on its own."""
    kind = kind_of(stage)
    return (kind.drops and not kind.is_row_local) or (kind.merges and bool(_PICKING & operators(stage)))


async def _decisive_error(context: StepContext, subject: Subject) -> Exception | None:
    """The error that this one document is enough for, whatever the other documents are."""
    is_of_source = subject.kind == "document" and subject.collection == context.plan.source
    is_of_source &= not context.plan.spans_databases(context.plan.inputs)
    if not is_of_source or any(map(_is_lazy, all_stages(context.plan.as_written))):
        return None
    return await error_alone(context, subject) and await _alone(context).error_in(
        Keys([raw.canonical(subject.value)])
    )


async def _fails_as_a_whole(context: StepContext) -> bool:
    """A part of a pipeline can fail where the whole does not, so only the whole may condemn the view."""
    if context.plan.spans_databases(context.plan.inputs):
        return not context.plan.has_turned_joins
    if context.plan.fallbacks.refusal is not None:
        return True
    pipeline = bind_clock(context.plan.as_written, context.as_of)
    found = context.but(as_written=True).batches(Query(context.plan.source, pipeline), many=True)
    try:
        async with aclosing(found):
            async for _ in found:
                pass
    except OperationFailure as error:
        if not is_refusal(error):
            raise
        return True
    return False
