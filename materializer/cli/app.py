"""The list of commands, and how their faults become a message and an exit status."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer
from pymongo.errors import ConnectionFailure, PyMongoError

from materializer.catalog.server import connection_fault
from materializer.cli.delivering.consumers import consumers
from materializer.cli.delivering.push import push
from materializer.cli.inspecting.changes import changes
from materializer.cli.inspecting.check import check
from materializer.cli.inspecting.doctor import doctor
from materializer.cli.inspecting.explain import explain
from materializer.cli.inspecting.failures import failures
from materializer.cli.inspecting.schema import schema
from materializer.cli.inspecting.status import status
from materializer.cli.inspecting.top import top
from materializer.cli.inspecting.verify import verify
from materializer.cli.output import complain
from materializer.cli.serving.demo import demo
from materializer.cli.serving.dev import dev
from materializer.cli.serving.run import run
from materializer.cli.steering.apply import apply
from materializer.cli.steering.erase import erase
from materializer.cli.steering.pause import pause, resume
from materializer.cli.steering.refresh import refresh
from materializer.cli.steering.remove import remove
from materializer.cli.steering.reset import reset
from materializer.cli.steering.uninstall import uninstall
from materializer.cli.steering.wait import wait
from materializer.errors import ConfigError, MaterializerError
from storage import InvalidVersion, StorageError

_FAILED, _WRONG_USAGE = 1, 2
_COMMANDS = {
    "Run": (run, demo, dev),
    "Deliver": (push, consumers),
    "Declare and steer": (apply, refresh, pause, resume, remove, erase, reset, uninstall),
    "Inspect": (status, top, failures, explain, wait, changes, verify, doctor),
    "With no server": (check, schema),
}

app = typer.Typer(
    help="Keeps MongoDB collections equal to aggregation pipelines. Try `materializer demo` first.",
    epilog="Exit status: 0 done, 1 failed or found a difference, 2 wrong usage or configuration.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("materializer", version("materializer"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    sys.exit(_exit_status(sys.argv[1:] if arguments is None else arguments))


def _exit_status(arguments: Sequence[str]) -> int:
    try:
        return app(arguments or ["--help"], prog_name="materializer", standalone_mode=False) or 0
    except typer.TyperException as error:
        complain(error.format_message())
        complain(f"{_command_of(arguments)} --help", kind="See")
        return _WRONG_USAGE
    except UnicodeEncodeError:
        complain("An argument or a variable is not UTF-8 text. Type it again in a UTF-8 terminal.")
        return _WRONG_USAGE
    except PyMongoError as error:
        complain(str(connection_fault(error)))
        return _FAILED
    except (MaterializerError, StorageError, TimeoutError) as error:
        complain(str(error))
        # A server that is away may come back, so a supervisor should not take it for a wrong setting.
        away = isinstance(error.__context__, ConnectionFailure)
        return _WRONG_USAGE if isinstance(error, ConfigError | InvalidVersion) and not away else _FAILED


def _command_of(arguments: Sequence[str]) -> str:
    names = [command.__name__ for commands in _COMMANDS.values() for command in commands]
    return f"materializer {arguments[0]}" if arguments[0] in names else "materializer"
