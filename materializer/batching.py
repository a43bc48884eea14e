"""Splitting many items into batches that each fit in one command."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from more_itertools import constrained_batches

T = TypeVar("T")

_COMMAND_ITEMS = 2000
_COMMAND_BYTES = 2_000_000


def in_chunks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    if isinstance(items, (list, set)) and len(items) == 1:  # as after nearly every lone write
        return iter([list(items)])
    return map(list, constrained_batches(items, _COMMAND_BYTES, _COMMAND_ITEMS, size_of, strict=False))
