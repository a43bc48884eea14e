"""The views that a command is for: those that are named, or with `--all` every one that is not paused."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from materializer.cli.output import complain
from materializer.client import Views
from materializer.errors import ViewError

SomeNames = Annotated[list[str] | None, Argument(metavar="[NAME]...", help="The views.")]
All = Annotated[bool, Option("--all", help="Every view that is not paused.")]


def check_choice(names: list[str] | None, *, every: bool) -> None:
    if bool(names) == every:
        raise BadParameter("name some views or pass --all, but not both.", param_hint="NAME")


async def chosen(views: Views, names: list[str] | None) -> list[str]:
    if names:
        return names
    statuses = await views.list()
    if not statuses:  # a wrong database must not pass for one in which all is well
        raise ViewError("The database has no views.", "Check its name.", code="unknown_view")
    for each in (each for each in statuses if each.state == "paused"):
        complain(f"{each.name!r} is paused.", "Left out")
    return [each.name for each in statuses if each.state != "paused"]
