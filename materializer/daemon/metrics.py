"""One daemon's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_STATES = ("building", "ok", "errored", "cycle", "paused")
_SECONDS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300)
_OF_NODES: dict[str, tuple[Any, str]] = {
    "server_seconds": (CounterMetricFamily, "Time that a node of the plan spent waiting for the server."),
    "documents": (CounterMetricFamily, "Documents that the server gave when the node was evaluated."),
    "table_bytes": (GaugeMetricFamily, "The size of the documents in the node's tables."),
}


class Reading(NamedTuple):
    view: str
    state: str
    rows: int
    lag: float
    skipped: int
    stopped: int
    late: int
    nodes: Sequence[Mapping[str, Any]]


class Metrics(Collector):
    def __init__(self, readings: Callable[[], Iterable[Reading]], reconnects: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        self._readings = readings
        self._reconnects = reconnects
        self.runs = self._counter("runs", "Committed steps, by the strategy that each used.", "strategy")
        self.fallbacks = self._counter("fallbacks", "Rebuilds of an incremental view.", "reason")
        self.conflicts = self._counter("conflicts", "Write conflicts that a commit met.")
        self.failures = self._counter("failures", "Steps that ended in an error of the view.", "code")
        self.duration = Histogram(
            "materializer_run_seconds",
            "How long steps took.",
            ["view"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.registry.register(self)

    def forget(self, view: str) -> None:
        for metric in (self.runs, self.fallbacks, self.conflicts, self.failures, self.duration):
            with suppress(KeyError):
                metric.remove_by_labels({"view": view})

    def collect(self) -> Iterator[Metric]:
        lag = GaugeMetricFamily(
            "materializer_view_lag_seconds", "How far the view is behind.", labels=["view"]
        )
        rows = GaugeMetricFamily("materializer_view_rows", "Rows in the view.", labels=["view"])
        state = GaugeMetricFamily(
            "materializer_view_state", "1 for the view's state.", labels=["view", "state"]
        )
        skipped = GaugeMetricFamily(
            "materializer_view_skipped",
            "Documents, groups and rows that the view leaves out.",
            labels=["view"],
        )
        stopped = GaugeMetricFamily(
            "materializer_view_stopped_partitions", "Partitions that a failure has stopped.", labels=["view"]
        )
        late = GaugeMetricFamily(
            "materializer_view_late", "Late documents that are missing from frozen rows.", labels=["view"]
        )
        of_nodes = {
            name: kind(f"materializer_node_{name}", meaning, labels=["view", "node", "operator"])
            for name, (kind, meaning) in _OF_NODES.items()
        }
        for reading in self._readings():
            for (number, node), (name, family) in product(enumerate(reading.nodes, 1), of_nodes.items()):
                family.add_metric([reading.view, str(number), node["title"]], node[name])
            stopped.add_metric([reading.view], reading.stopped)
            late.add_metric([reading.view], reading.late)
            skipped.add_metric([reading.view], reading.skipped)
            lag.add_metric([reading.view], reading.lag)
            rows.add_metric([reading.view], reading.rows)
            for name in _STATES:
                state.add_metric([reading.view, name], name == reading.state)
        yield from (lag, rows, state, skipped, stopped, late, *of_nodes.values())
        yield CounterMetricFamily(
            "materializer_stream_reconnects", "Times the stream broke.", self._reconnects()
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"materializer_{name}", meaning, ["view", *labels], registry=self.registry)
