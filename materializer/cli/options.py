"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

_PANEL = "Connection"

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
