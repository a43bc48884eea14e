"""The list of commands, and how their faults become a message and an exit status."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import typer
from pymongo.errors import PyMongoError

from materializer.catalog.server import connection_fault
from materializer.cli import run
from materializer.cli.output import complain
from materializer.errors import ConfigError, MaterializerError
from storage import StorageError

_FAILED, _WRONG_USAGE = 1, 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(run.run)


@app.callback()
def _materializer() -> None:
    """Keeps MongoDB collections equal to aggregation pipelines."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        app(arguments, prog_name="materializer")
    except (MaterializerError, StorageError, TimeoutError, PyMongoError) as error:
        fault = connection_fault(error) if isinstance(error, PyMongoError) else error
        complain(str(fault))
        sys.exit(_WRONG_USAGE if isinstance(fault, ConfigError) else _FAILED)
    sys.exit(0)
