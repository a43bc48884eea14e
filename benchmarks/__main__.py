"""Run the benchmarks on a server of their own, with nothing else running on the machine."""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pymongo import AsyncMongoClient

from benchmarks import (
    bad_data,
    builds,
    estimates,
    fan_out,
    fleet,
    freshness,
    into,
    large_build,
    load,
    memory,
    overhead,
    peer,
    report,
    rig,
    rounds,
    screens,
    sources,
    streams,
    tenants,
    tpch,
    workloads,
)
from materializer.local import ReplicaSet
from storage.server.driver import Database, Document

PARTS = [
    "freshness",
    "builds",
    "load",
    "overhead",
    "bad_data",
    "memory",
    "fleet",
    "tenants",
    "streams",
    "screens",
    "rounds",
    "sources",
    "estimates",
    "fan_out",
    "tpch",
    "pathway",
    "into",
    "large_build",
]
QUICK = {
    "parts": ["freshness", "builds", "load"],
    "sizes": [100_000],
    "workloads": ["projection", "by_customer", "top_ten"],
}


async def measure(
    uri: str,
    parts: Sequence[str],
    sizes: Sequence[int],
    names: Sequence[str],
    done: Callable[[str, Document], None],
) -> Document:
    results = {}

    async def measure_freshness(uri: str, db: Database, size: int) -> Document:
        return await freshness.measure(uri, db, size, names, results.get("builds", {}))

    at_every_size = {"freshness": measure_freshness, "load": load.measure}
    at_the_smallest = {"overhead": overhead.measure}
    at_the_largest = {
        "builds": partial(builds.measure, names=names),
        "estimates": partial(estimates.measure, names=names),
        "pathway": peer.measure,
        "bad_data": bad_data.measure,
        "memory": memory.measure,
    }
    with_own_data = {
        "tenants": tenants.measure,
        "streams": streams.measure,
        "tpch": tpch.measure,
        "fleet": fleet.measure,
        "screens": screens.measure,
        "rounds": rounds.measure,
        "sources": sources.measure,
        "fan_out": fan_out.measure,
        "into": partial(into.measure, size=max(sizes)),
    }
    async with AsyncMongoClient(uri, w="majority") as client:
        for name in (name for name in with_own_data if name in parts):
            results[name] = await with_own_data[name](uri, client)
            done(name, results)
        for size in sizes:
            known = at_every_size | (at_the_smallest if size == min(sizes) else {})
            known |= at_the_largest if size == max(sizes) else {}
            if chosen := [name for name in known if name in parts]:
                await workloads.load(client.shop, size)
            for name in sorted(chosen, key=lambda name: name != "builds"):  # `freshness` uses its times
                results.setdefault(name, {})[str(size)] = await known[name](uri, client.shop, size)
                done(f"{name} at {size:,}", results)
            await client.drop_database("shop")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=[name for name in PARTS if name != "pathway" or peer.PYTHON.exists()],
    )
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[100_000, 1_000_000], help="numbers of orders"
    )
    parser.add_argument(
        "--large-sizes",
        nargs=2,
        type=int,
        default=large_build.SIZES,
        metavar=("SMALL", "LARGE"),
        help="numbers of orders in large_build",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="for the figures and the plot"
    )
    names = list(workloads.PIPELINES)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, help="the kinds of view")
    parser.add_argument("--quick", action="store_true", help="the headline ratios, on 100,000 orders")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    began, ticks = time.monotonic(), [rig.processor_ticks()]

    def done(what: str, results: Document) -> None:
        ticks.append(rig.processor_ticks())
        stolen, total = (now - before for before, now in zip(*ticks[-2:], strict=True))
        minutes, share = (time.monotonic() - began) / 60, stolen / total
        print(
            f"{minutes:.1f} min: measured {what}; the host took {share:.1%} of the processors",
            file=sys.stderr,
        )
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1))

    results = {}
    if set(arguments.parts) - {"large_build"}:
        with ReplicaSet(parameters={"enableTestCommands": True}, options=[rig.CACHE]) as server:
            results = asyncio.run(
                measure(server.uri, arguments.parts, sorted(arguments.sizes), arguments.workloads, done)
            )
    if "large_build" in arguments.parts:
        with large_build.server() as server:
            results["large_build"] = asyncio.run(large_build.measure(server.uri, *arguments.large_sizes))
        done("large_build", results)
    print(report.tables(results))
    if "freshness" in results:
        report.plot(results["freshness"], arguments.output / "freshness.png")


if __name__ == "__main__":
    main()
