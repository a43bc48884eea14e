"""What every kind of local MongoDB shares: starting whole or not at all, and stopping."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Self

from pymongo.errors import PyMongoError

from materializer.errors import MaterializerError


class Deployment(ABC):
    """A context manager, or call `start` and `stop`. All of it blocks."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._uri: str | None = None

    @property
    def uri(self) -> str:
        if self._uri is None:
            raise MaterializerError("The local MongoDB is not running.", "Call start() first.")
        return self._uri

    def start(self) -> Self:
        """Return once it takes writes. A start that fails or is interrupted leaves nothing running."""
        if self._uri is None:
            with ExitStack() as cleanup:
                try:
                    self._uri = self._launch(cleanup)
                except PyMongoError as error:
                    raise MaterializerError(
                        f"Cannot set up the local MongoDB: {error}.",
                        "Check its options, and that kept data was made with the same ones.",
                    ) from error
                self._cleanup = cleanup.pop_all()
        return self

    def stop(self) -> None:
        self._uri = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @abstractmethod
    def _launch(self, cleanup: ExitStack) -> str:
        """Start the servers, put on `cleanup` what undoes that, and return the URI."""
