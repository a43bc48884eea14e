"""Which views read which views' rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any


@dataclass(frozen=True)
class Footprint:
    """What a view writes and reads. A partition of None stands for the whole collection."""

    target: str
    partition: Any
    reads: Mapping[str, Any]
    queue: str | None = None
    together: str | None = None
    keeps_time: bool = True
    """False if it is paused, or right only as of its `refresh_every`. Its target is then any collection."""
    written_by: str | None = None
    read_by: str | None = None
    """The fields that have the partition, in the target and in what it reads. None may be any other's."""


def upstream_views(footprints: Mapping[str, Footprint]) -> dict[str, frozenset[str]]:
    writers: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    fields: defaultdict[str, set[str]] = defaultdict(set)
    for name, footprint in footprints.items():
        writers[footprint.target][repr(footprint.partition)].add(name)
        fields[footprint.target].update(filter(None, [footprint.written_by]))

    def writers_of(collection: str, partition: Any, field: str | None) -> Iterator[str]:
        by_partition: Mapping[str, set[str]] = writers.get(collection, {})
        cuts_across = partition is None or (field is not None and fields[collection] - {field})
        for written in by_partition if cuts_across else {repr(partition), repr(None)}:
            yield from by_partition.get(written, ())

    return {
        name: frozenset(
            writer for read in footprint.reads.items() for writer in writers_of(*read, footprint.read_by)
        )
        for name, footprint in footprints.items()
    }


def cycles(upstream: Mapping[str, frozenset[str]]) -> dict[str, tuple[str, ...]]:
    """For each view that depends on itself, the members of its cycle."""
    graph = {name: inputs for name, inputs in upstream.items() if inputs}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        above = {name: all_upstream(graph, name) for name in graph}
        return {
            name: tuple(sorted(other for other in above[name] if name in above.get(other, ())))
            for name in graph
            if name in above[name]
        }
    return {}


def all_upstream(upstream: Mapping[str, frozenset[str]], name: str) -> set[str]:
    found: set[str] = set()
    frontier = set(upstream.get(name, ()))
    while frontier:
        found |= frontier
        frontier = {above for view in frontier for above in upstream.get(view, ())} - found
    return found
