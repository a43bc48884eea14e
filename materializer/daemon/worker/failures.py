"""Turning whatever stopped a step into an error of the view that says what to do."""

import structlog
from pymongo.errors import DuplicateKeyError

from materializer.engine import BadData
from materializer.errors import ViewError
from materializer.logs import crash
from storage import StorageError
from storage.server.faults import (
    ATLAS_ERROR,
    TIME_LIMIT,
    Fault,
    code_of,
    fault_of,
    may_be_of_the_request,
    message_of,
)

log = structlog.get_logger()

_AFTER_A_REFUSAL: dict[int | None, str] = {
    ATLAS_ERROR: (
        "Atlas's Free and Flex clusters limit storage, and allow 500 collections, 95 bytes in a namespace "
        "and 50 stages in a pipeline, which counts a few that the daemon adds. Make room, split the view in "
        "two, or move to a dedicated cluster"
    ),
    TIME_LIMIT: "Add the indexes that `explain` suggests, lower `build_range`, or raise defaultMaxTimeMS",
}


def as_view_error(view: str, error: Exception) -> ViewError:
    if isinstance(error, ViewError):
        return error
    if isinstance(error, BadData):
        return _of_bad_data(error)
    fault, message = fault_of(error), message_of(error)
    if fault is Fault.SNAPSHOT_GONE:
        return ViewError(
            "Reading the source took longer than the server keeps snapshots.",
            "Make the view incremental as `explain` says, or raise minSnapshotHistoryWindowInSeconds "
            "(on Atlas, through its support).",
            code="snapshot_too_old",
        )
    if isinstance(error, DuplicateKeyError):
        next_step = "Change the rows, the unique index, or `target_id` if you use one."
        return ViewError(
            f"A row clashes with another in the target: {message}.", next_step, code="not_unique"
        )
    if fault is Fault.TOO_LARGE:
        return ViewError(
            f"A row is too large: {message}.", "Keep fewer fields or elements.", code="row_too_large"
        )
    if fault is Fault.UNAUTHORIZED:
        return ViewError(
            f"The daemon is {message}.",
            "`materializer doctor` prints the role that it needs.",
            code="unauthorized",
        )
    if isinstance(error, StorageError):
        return ViewError(str(error), code="target_unsuitable")
    if fault is Fault.OF_THE_VIEW:
        next_step = "Correct the document or the pipeline; the view then recovers by itself."
        return ViewError(f"The pipeline failed: {message}.", next_step, code="pipeline_failed")
    if may_be_of_the_request(error):
        fix = _AFTER_A_REFUSAL.get(code_of(error), "Find the cause in the server's log, and remove it")
        return ViewError(
            f"The server keeps refusing the view's commands: {message}.",
            f"{fix}; the view then recovers by itself.",
            code="server_refused",
        )
    if isinstance(error, OSError):
        next_step = "Make room in the daemon's temporary directory, or point TMPDIR elsewhere."
        return ViewError(f"A large change could not be held on disk: {error}.", next_step, code="no_space")
    log.error("run_crashed", view=view, **crash(error))
    return ViewError(f"The daemon failed: {error!r}.", "Report this, with its log.", code="internal_error")


def _of_bad_data(bad: BadData) -> ViewError:
    failure, is_too_large = bad.failure, fault_of(bad.error) is Fault.TOO_LARGE
    what = "The target refuses" if failure.kind == "row" else "The pipeline failed on"
    fix = "Keep fewer fields or elements" if is_too_large else "Correct the document or the pipeline"
    return ViewError(
        f"{what} {failure.subject}: {failure.cause}.",
        f"{fix}; the view then recovers by itself. With `on_error: skip` it leaves out what fails.",
        code="row_too_large" if is_too_large else "pipeline_failed",
    )
