"""`rerun`: run the whole pipeline and compare. Right for any pipeline; the others must agree with it."""

from materializer.pipeline.rewrite import bind_clock
from materializer.strategies.run import Run


async def advance(run: Run) -> None:
    pipeline = bind_clock(run.plan.pipeline, run.as_of) if run.plan.periodic else run.plan.pipeline
    await run.diff.give_all(run.source(run.now, pipeline))
