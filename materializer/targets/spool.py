"""A run's writes, held until the whole result is known to be good. Past a few megabytes, on disk."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple, TypeAlias

from storage.change import Change

_IN_MEMORY = 4_000_000


class StateChange(NamedTuple):
    id: bytes
    body: bytes | None

    @property
    def size(self) -> int:
        return len(self.id) + len(self.body or b"")


Entry: TypeAlias = Change | StateChange


class Spool:
    def __init__(self) -> None:
        self.rows = 0
        self.states = 0
        self.size = 0
        self._held: list[Entry] = []
        self._size_on_disk = 0
        self._file: IO[bytes] | None = None
        self._chunks = 0

    def add(self, entry: Entry) -> None:
        self._held.append(entry)
        self.size += entry.size
        if type(entry) is Change:
            self.rows += 1
        else:
            self.states += 1
        if self.size - self._size_on_disk > _IN_MEMORY:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
            pickle.dump(list(map(tuple, self._held)), self._file)
            self._held, self._size_on_disk = [], self.size
            self._chunks += 1

    def __iter__(self) -> Iterator[Entry]:
        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._chunks):
                for fields in pickle.load(self._file):
                    yield StateChange(*fields) if len(fields) == len(StateChange._fields) else Change(*fields)
        yield from self._held

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
