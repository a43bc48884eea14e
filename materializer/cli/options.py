"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from materializer.durations import seconds
from materializer.views.partition_text import parse_partition

_PANEL = "Connection"


def duration(text: str | float) -> float:
    try:
        return seconds(text)
    except ValueError as error:
        raise BadParameter(f"{error}.") from None


Uri = Annotated[
    str | None,
    Option(
        "--uri",
        metavar="URI",
        help="MongoDB connection string, or MATERIALIZER_URI. Default: mongodb://localhost:27017",
        rich_help_panel=_PANEL,
    ),
]
DatabaseName = Annotated[
    str | None,
    Option(
        "--database",
        metavar="NAME",
        help="The database, or MATERIALIZER_DATABASE. Default: the one in the URI.",
        rich_help_panel=_PANEL,
    ),
]
Config = Annotated[
    Path | None,
    Option(
        "--config",
        metavar="FILE",
        envvar="MATERIALIZER_CONFIG",
        show_envvar=False,
        help="YAML file of settings, or MATERIALIZER_CONFIG. Flags and the environment win over it.",
        rich_help_panel=_PANEL,
    ),
]

Name = Annotated[str, Argument(metavar="NAME", help="The view.")]
Names = Annotated[list[str], Argument(metavar="NAME...", help="The views.")]
Paths = Annotated[
    list[Path], Argument(metavar="PATH...", help="YAML, JSON or mongosh files, or folders of them.")
]
Json = Annotated[bool, Option("--json", help="Print relaxed Extended JSON, for scripts.")]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="DURATION", parser=duration, help="Fail after this long, such as 30s or 5m."),
]
DraftName = Annotated[
    str | None, Option("--name", metavar="NAME", help="The view's name, for a file that gives none.")
]
DraftSource = Annotated[
    str | None, Option("--source", metavar="COLLECTION", help="The source, for a file that gives none.")
]

Partition = Annotated[
    Any,
    Option(
        "--partition",
        metavar="VALUE",
        parser=parse_partition,
        help="Which partition of a view with `partition_by`: a string, or Extended JSON for other types.",
    ),
]
LoseHistory = Annotated[
    bool,
    Option("--lose-history", help="Go ahead even if rows whose documents have expired would shrink or go."),
]
