"""`materializer doctor`."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from materializer.cli.configuration import load_settings
from materializer.cli.connection import impatient
from materializer.cli.inspecting.checkup import examine
from materializer.cli.options import Config, DatabaseName, Json, Uri
from materializer.cli.output import say, show_json, show_table, styled
from materializer.cli.view_files import read_files
from materializer.views.definition import Definition

_COLOURS = {"ok": "green", "warning": "yellow", "unknown": "yellow", "failed": "red"}


def doctor(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH]...", exists=True, help="Files of views that the roles must serve too."),
    ] = None,
    view: Annotated[
        str | None,
        Option("--view", metavar="NAME", help="The view of the reader's role. Default: the first."),
    ] = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Check the server, topology, privileges, snapshot window and oplog, and say how to fix each.

    Run it with the daemon's settings. It writes nothing, and exits 1 if a daemon could not work. It also
    prints the least role for the daemon, and for a reader of one view.
    """
    files = [Definition.parse(file.definition) for file in read_files(paths or [], None, None)]
    findings = asyncio.run(examine(impatient(load_settings(config, uri=uri, database=database)), files, view))
    if json:
        show_json([asdict(finding) for finding in findings])
    else:
        rows = [
            (each.check, styled(each.result, _COLOURS[each.result]), f"{each.detail} {each.next_step}")
            for each in findings
            if each.result != "role"
        ]
        show_table(("CHECK", "RESULT", "DETAIL"), rows)
        for role in (each for each in findings if each.result == "role"):
            for line in ("", role.detail, role.next_step):
                say(line)
    if any(finding.result == "failed" for finding in findings):
        raise Exit(1)
