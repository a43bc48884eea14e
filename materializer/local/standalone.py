"""A mongod outside any replica set."""

from contextlib import ExitStack, closing
from pathlib import Path

from materializer.local.binaries import find_mongod
from materializer.local.deployment import Deployment
from materializer.local.node import mongod_node
from materializer.local.ports import free_port
from materializer.local.process_group import ProcessGroup


class Standalone(Deployment):
    """A server with no change streams, which the daemon must refuse."""

    def __init__(self, *, mongod: str | Path | None = None) -> None:
        super().__init__()
        self._mongod = mongod

    def _launch(self, cleanup: ExitStack) -> str:
        mongod = find_mongod(self._mongod)
        group = cleanup.enter_context(closing(ProcessGroup()))
        node = mongod_node(group, "standalone", free_port(), mongod, {}, ())
        node.start()
        return f"mongodb://{node.address}/"
