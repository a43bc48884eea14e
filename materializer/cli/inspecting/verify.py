"""`materializer verify`."""

from dataclasses import asdict
from typing import Any

from bson import json_util
from pymongo.errors import OperationFailure
from typer import Exit

from materializer.cli.choosing import All, SomeNames, check_choice, chosen
from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Json, Partition, Timeout, Uri
from materializer.cli.output import complain, counted, say, show_json, spelt, styled
from materializer.client import Verification, Views
from materializer.errors import ViewError
from storage.server.driver import Database, Document
from storage.server.faults import Fault, fault_of, message_of

_LONGEST_EXAMPLE = 500


def verify(
    names: SomeNames = None,
    every: All = False,
    timeout: Timeout = 60,
    partition: Partition = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Compare views' rows with their pipelines' results at the same cluster time.

    It exits 1 on a difference. `--timeout` limits the wait for each view to be current, not the comparison.
    With `--all`, a view that cannot be verified is reported, and the others still are.
    """
    check_choice(names, every=every)
    faults = []

    async def work(views: Views, _: Database) -> list[Verification]:
        results = []
        for name in await chosen(views, names):
            try:
                results.append(await _verified(views, name, timeout, partition))
            except (ViewError, TimeoutError) as error:
                if not every:
                    raise
                faults.append(error)
                complain(str(error))
                continue
            if not json:
                _show(results[-1])
        return results

    results = with_views(uri, database, config, work)
    if json:
        show_json([{**asdict(result), "ok": result.ok} for result in results])
    if faults or not all(results):
        raise Exit(1)


async def _verified(views: Views, name: str, timeout: float | None, partition: Any) -> Verification:
    try:
        return await views.verify(name, timeout=timeout, partition=partition)
    except OperationFailure as error:
        if fault_of(error) is not Fault.OF_THE_VIEW:
            raise
        raise ViewError(
            f"The view {name!r} cannot be verified, because its pipeline fails: {message_of(error)}.",
            "Correct the document. It may be one that the view itself does not read.",
            code="pipeline_failed",
        ) from None


def _with_types(row: Document) -> str:
    return json_util.dumps(row, json_options=json_util.CANONICAL_JSON_OPTIONS, ensure_ascii=False)


def _show(result: Verification) -> None:
    rows = counted(result.rows, "row")
    if result.frozen:
        say(f"The comparison leaves out {counted(result.frozen, 'frozen row')} of {result.name}.")
    if result.skipped:
        say(f"The comparison leaves out {counted(result.skipped, 'skipped failure')} of {result.name}.")
    if result.ok:
        say(result.name, styled(" equals", "green"), f" its pipeline's result of {rows}.")
        return
    counts = f"{result.missing:,} missing, {result.extra:,} extra, {result.changed:,} changed"
    if result.documents:
        counts += f", and {counted(result.documents, 'document')} with other values in its fields"
    say(result.name, styled(" differs", "red"), f" from its pipeline's result of {rows}: {counts}.")
    for example in result.examples:
        # Relaxed Extended JSON does not tell an int from a long.
        spell = _with_types if spelt(example["expected"]) == spelt(example["stored"]) else spelt
        for side in ("expected", "stored"):
            row = "no row" if example[side] is None else spell(example[side])
            say(f"  {side:<8}  {row[:_LONGEST_EXAMPLE]}", "..." if row[_LONGEST_EXAMPLE:] else "")
    say("`materializer refresh` rebuilds a view and writes the rows that differ.")
