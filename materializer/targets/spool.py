"""Tuples in sorted order, however many there are. Past a few megabytes they are held on disk."""

import heapq
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

_IN_MEMORY = 8_000_000
_PIECE = 50_000
"""Reading holds at most about this many bytes for each time that memory was full."""
_OVERHEAD = 250


class Spool:
    def __init__(self) -> None:
        self._held: list[Any] = []
        self._size = self._largest = 0
        self._file: IO[bytes] | None = None
        self._runs: list[tuple[int, int]] = []

    def add(self, item: Any, size: int) -> None:
        self._held.append(item)
        if size > self._largest:
            self._largest = size
        self._size += size + _OVERHEAD
        if self._size > _IN_MEMORY:
            self._spill()

    def __iter__(self) -> Iterator[Any]:
        self._held.sort()
        if not self._runs:
            return iter(self._held)
        return iter(heapq.merge(*(self._read(*run) for run in self._runs), self._held))

    def close(self) -> None:
        self._held = []  # its step may be in a cycle of references, which is collected only much later
        if self._file is not None:
            self._file.close()

    def _spill(self) -> None:
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        start = file.seek(0, os.SEEK_END)
        held, count = sorted(self._held), max(1, _PIECE // (self._largest + _OVERHEAD))
        for first in range(0, len(held), count):
            pickle.dump(held[first : first + count], file)
        self._runs.append((start, file.tell()))
        self._held, self._size, self._largest = [], 0, 0

    def _read(self, place: int, end: int) -> Iterator[Any]:
        assert self._file is not None
        while place < end:
            self._file.seek(place)
            piece, place = pickle.load(self._file), self._file.tell()
            yield from piece
