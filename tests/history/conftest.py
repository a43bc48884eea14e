from tests.cli.conftest import _plain_environment, cli, command
from tests.cli.deploying.conftest import folder

__all__ = ["_plain_environment", "cli", "command", "folder"]
