"""`materializer status`."""

from typing import Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from materializer.cli.connection import with_views
from materializer.cli.delivering.consumers import show_consumers
from materializer.cli.options import Config, DatabaseName, Json, Uri, duration
from materializer.cli.output import complain, counted, say, show_json, show_table, size, spelt, styled
from materializer.cli.progress import phase_of
from materializer.client import Views
from materializer.client.disk import disk_bytes
from materializer.client.reports import read_reports
from materializer.views.status import Status
from storage.server.driver import Database

_MAX_LAG = 60.0
_HINDRANCES = ("no_majority", "retrying")
"""The error codes for which starting a daemon would not help."""
_COLOURS = {"ok": "green", "building": "cyan", "paused": "yellow"}


def status(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="One view, in detail. Default: all.")] = None,
    check: Annotated[
        bool, Option("--check", help="Exit 1 unless there are views, and each is ok and within --max-lag.")
    ] = False,
    max_lag: Annotated[
        float | None,
        Option(metavar="DURATION", parser=duration, help="The most lag that --check allows. Default: 60s"),
    ] = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Show each view's state, strategy, lag, rows, size on disk and error."""

    async def read(views: Views, db: Database) -> tuple[list[Status], dict[str, int], list[str]]:
        found = await views.list() if name is None else [await views.status(name)]
        return (
            found,
            await disk_bytes(db, found),
            [] if name is None else await _on_plain_inputs(db, found[0]),
        )

    statuses, on_disk, notes = with_views(uri, database, config, read)
    if json:
        documents = [{**each.as_dict(), "disk_bytes": on_disk.get(each.name)} for each in statuses]
        show_json(documents if name is None else documents[0])
    elif name is None:
        _show_all(statuses, on_disk)
    else:
        _show_one(statuses[0], on_disk.get(name))
        for note in notes:
            say(note)
    if not json:
        show_consumers(statuses)
    if check or max_lag is not None:
        _check(statuses, _MAX_LAG if max_lag is None else max_lag)


def _show_all(statuses: list[Status], on_disk: dict[str, int]) -> None:
    if not statuses:
        say("This database has no views. Declare one with `materializer apply FILE`.")
        return
    rows = [
        (
            each.name,
            state_of(each),
            each.strategy or "-",
            _lag(each),
            f"{each.rows:,}",
            size(on_disk.get(each.name)),
        )
        for each in statuses
    ]
    show_table(("VIEW", "STATE", "STRATEGY", "LAG", "ROWS", "ON DISK"), rows)
    for each in statuses:
        if each.error:
            say(styled(f"{each.name}: ", "red"), each.error)
        if each.skipped:
            say(styled(f"{each.name}: ", "yellow"), f"{each.skipped:,} skipped. See `materializer failures`.")
        if each.kept:
            say(
                styled(f"{each.name}: ", "yellow"),
                f"{counted(each.kept, 'row')} froze during an outage, and may lack writes.",
            )
        if each.late:
            say(styled(f"{each.name}: ", "yellow"), f"{each.late:,} late. See `materializer failures`.")
        if each.partial:
            say(styled(f"{each.name}: ", "yellow"), f"The rows of {_dates(each)} may lack expired documents.")
    if any(each.state == "unserved" and each.error_code not in _HINDRANCES for each in statuses):
        say("No live daemon holds an unserved view. Start one for its queue with `materializer run`.")


def _show_one(view: Status, on_disk: int | None) -> None:
    facts: dict[str, str | Text | None] = {
        "view": view.name,
        "state": state_of(view),
        "strategy": view.strategy,
        "reason": view.reason,
        "lag": _lag(view),
        "as of": view.as_of.as_datetime().isoformat() if view.as_of else None,
        "rows": f"{view.rows:,}",
        "skipped": f"{view.skipped:,}" if view.skipped else None,
        "frozen early": f"{view.kept:,}" if view.kept else None,
        "late": f"{view.late:,}" if view.late else None,
        "partly expired": _dates(view),
        "tables": f"{view.table_bytes:,} bytes" if view.table_bytes else None,
        "on disk": None if on_disk is None else size(on_disk),
        "source database": view.source_database,
        "target": view.target,
        "into": view.into,
        "partition": None if view.partition is None else spelt(view.partition),
        "form": view.form,
        "reads views": ", ".join(view.inputs),
        "together": view.together,
        "daemon": view.daemon,
        "error": view.error,
        "error code": view.error_code,
    }
    show_table(("", ""), [(styled(label, "bold"), fact) for label, fact in facts.items() if fact])


async def _on_plain_inputs(db: Database, view: Status) -> list[str]:
    """Give a sentence on each input with which the view does not keep one time."""
    reports = await read_reports(db, view.plain_inputs) if view.plain_inputs else {}
    return [
        f"The input {name!r} counts as the collection that it is, because it is "
        f"{'paused' if report.is_paused else 'right only as of its last `refresh_every`'}. "
        "Its rows may be behind their sources."
        for name, report in reports.items()
    ]


def _check(statuses: list[Status], max_lag: float) -> None:
    # With no views, the likeliest cause is a wrong database, which must not pass for a healthy one.
    faults = [] if statuses else ["The database has no views."]
    for each in statuses:
        if each.state != "ok":
            faults.append(f"The state of {each.name!r} is {each.state}.")
        elif each.error:
            faults.append(f"{each.name!r} is held up. {each.error}")
        elif each.lag_seconds is None or each.lag_seconds > max_lag:
            faults.append(f"The lag of {each.name!r} is {_lag(each)}, above {max_lag:g} s.")
    for fault in faults:
        complain(fault, "Check failed")
    if faults:
        raise Exit(1)


def state_of(view: Status) -> Text:
    """Give a view's state in its colour, with the progress and phase of a build."""
    progress = "" if view.progress is None else f" {view.progress:.0%}"
    return styled(view.state + progress + phase_of(view), _COLOURS.get(view.state, "red"))


def _dates(view: Status) -> str:
    texts = [date.replace(tzinfo=None).isoformat().removesuffix("T00:00:00") for date in view.partial]
    return f"{texts[0]} to {texts[-1]}" if len(texts) > 2 else " and ".join(texts)


def _lag(view: Status) -> str:
    return "-" if view.lag_seconds is None else f"{view.lag_seconds:,.1f} s"
