"""`materializer refresh`."""

from typing import Annotated

from typer import BadParameter, Exit, Option

from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Json, LoseHistory, Names, Partition, Timeout, Uri
from materializer.cli.output import complain, counted, say, show_json
from materializer.cli.progress import rebuild
from materializer.client import Outcome, ThawPreview
from materializer.client.waiting import Until
from storage.server.driver import Document


def refresh(
    names: Names,
    until: Annotated[
        Until,
        Option(help="`all` stops at a failure, `settled` reports every view, `first` the first to end."),
    ] = "all",
    thaw: Annotated[bool, Option("--thaw", help="Compute frozen rows again too.")] = False,
    start: Annotated[
        str | None, Option("--from", metavar="DATE", help="Thaw only rows with this date or a later one.")
    ] = None,
    end: Annotated[
        str | None, Option("--to", metavar="DATE", help="Thaw only rows with this date or an earlier one.")
    ] = None,
    partition: Partition = None,
    lose_history: LoseHistory = False,
    timeout: Timeout = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Rebuild views from their sources, and wait for that. Readers get only the rows that differ."""
    if not thaw and any(each is not None for each in (start, end, partition)):
        raise BadParameter("--from, --to and --partition say what to thaw; add --thaw.", param_hint="--thaw")
    previews: dict[str, ThawPreview] = {}

    def show(preview: ThawPreview) -> None:
        previews[preview.name] = preview
        if not json:
            say(
                f"{preview.name}: a thaw would change {counted(preview.changed, 'row')}, "
                f"add {preview.added:,} and remove {preview.removed:,}."
            )

    options = {"thaw": thaw, "start": start, "end": end, "partition": partition, "lose_history": lose_history}
    outcomes = with_views(
        uri,
        database,
        config,
        lambda views, _: rebuild(views, names, until, timeout, on_preview=show, **options),
    )
    if json:
        show_json([_as_json(outcome, previews.get(outcome.name)) for outcome in outcomes])
    for outcome in () if json else outcomes:
        if outcome.error:
            complain(str(outcome.error))
        elif outcome.status:
            say(f"{outcome.name} was rebuilt, and has {counted(outcome.status.rows, 'row')}.")
    if not all(outcome.ok for outcome in outcomes):
        raise Exit(1)


def _as_json(outcome: Outcome, preview: ThawPreview | None) -> Document:
    thaw = preview and {"change": preview.changed, "add": preview.added, "remove": preview.removed}
    return {
        "name": outcome.name,
        "ok": outcome.ok,
        "error": outcome.error and str(outcome.error),
        "error_code": outcome.error and outcome.error.code,
        "status": outcome.status and outcome.status.as_dict(),
        **({"thaw": thaw} if thaw else {}),
    }
