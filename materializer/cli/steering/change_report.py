"""What `apply` prints."""

from collections.abc import Iterator, Sequence

from materializer.cli.output import counted, say, show_json, show_table, size, styled
from materializer.deploy.changes import Change
from materializer.views.definition import Definition
from storage.server.driver import Document

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_COUNTS = ("add", "change", "remove")
_SIZES = ("target_bytes", "table_bytes", "oplog_bytes")


def show_changes(changes: Sequence[Change], *, json: bool, dry_run: bool) -> None:
    reports = [_report(change, dry_run) for change in changes]
    if json:
        show_json(reports)
        return
    counts = _COUNTS if dry_run else ()
    rows = [
        (each["name"], each["action"], each["strategy"] or "-", *(_cell(each["rows"][n]) for n in counts))
        for each in reports
    ]
    show_table(("VIEW", "ACTION", "STRATEGY", *map(str.upper, counts)), rows)
    for each in reports:
        for remark in _remarks(each):
            say(styled(f"{each['name']}: ", "yellow"), remark)
    if dry_run:
        _show_estimates([each for each in reports if each["estimates"] and each["action"] != "keep"])
        for line in (line for each in reports for line in each["diff"]):
            say(styled(line, _DIFF_STYLES.get(line[0], "")))
        say("This was a dry run: nothing was written.")


def _cell(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _show_estimates(reports: Sequence[Document]) -> None:
    if reports:
        say("These are estimates from a sample: the sizes on disk with indexes, and the oplog of a build.")
        found = ((each["name"], each["estimates"]) for each in reports)
        rows = [(name, f"{each['rows']:,}", *(size(each[field]) for field in _SIZES)) for name, each in found]
        show_table(("VIEW", "ROWS", "TARGET", "TABLES", "OPLOG"), rows)


def _report(change: Change, dry_run: bool) -> Document:
    explanation, rows = change.explanation, change.rows
    report: Document = {
        "name": change.name,
        "action": change.action,
        "strategy": explanation and explanation.strategy,
        "reason": explanation and explanation.reason,
        "file": change.file and change.file.where,
        "notes": [*change.input_notes, *change.notes, *_on_frozen_rows(change)],
        "missing_indexes": [index.command for index in explanation.indexes] if explanation else [],
    }
    if dry_run:
        uncounted = [None if change.file else 0] * len(_COUNTS)
        numbers = uncounted if rows is None else (rows.missing, rows.changed, rows.extra)
        report |= {"rows": dict(zip(_COUNTS, numbers, strict=True)), "diff": change.diff}
        report["frozen"], estimate = _frozen(change), change.estimate
        report["estimates"] = estimate and {
            "rows": estimate.changes.rows + estimate.changes.frozen,
            **{name: getattr(estimate, name) for name in _SIZES},
        }
        if rows is not None and change.file and (into := Definition.parse(change.file.definition).into):
            report["into"] = {
                "collection": into.collection,
                "change": rows.documents,
                "drifted": rows.drifted,
            }
    return report


def _frozen(change: Change) -> int:
    return max(change.taken_over, 0 if change.rows is None else change.rows.frozen)


def _on_frozen_rows(change: Change) -> Iterator[str]:
    if change.taken_over:
        yield f"It takes over {counted(change.taken_over, 'document')} of its target as frozen rows."
    elif frozen := _frozen(change):
        yield f"It keeps {counted(frozen, 'frozen row')}."
    if change.migrates:
        yield "`freeze.migrate` runs once over its rows."


def _remarks(report: Document) -> Iterator[str]:
    yield from report["notes"]
    if into := report.get("into"):
        yield (
            f"It would change {counted(into['change'], 'document')} of {into['collection']!r}. "
            f"Of those, {into['drifted']:,} now {'holds' if into['drifted'] == 1 else 'hold'} another value."
        )
    if report["strategy"] == "rerun":
        yield f"Each change costs a rerun. {report['reason']}"
    for command in report["missing_indexes"]:
        yield f"An index would help: {command}"
