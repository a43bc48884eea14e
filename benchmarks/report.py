"""The results as Markdown tables with their ratios, and as a plot."""

from collections.abc import Iterable
from pathlib import Path

from storage.server.driver import Document


def tables(results: Document) -> str:
    parts = {
        "freshness": _freshness,
        "load": _load,
        "builds": _builds,
        "large_build": _large_build,
        "rounds": _rounds,
        "tpch": _table,
        "estimates": _estimates,
        **dict.fromkeys(("overhead", "bad_data", "memory", "pathway"), _by_size),
        **dict.fromkeys(("fleet", "tenants", "streams", "screens", "sources", "fan_out", "into"), _plain),
    }
    return "\n\n".join(f"## {name}\n\n{parts[name](results[name])}" for name in parts if name in results)


def plot(freshness: Document, path: Path) -> None:
    from matplotlib.figure import Figure

    size = max(freshness, key=int)
    workloads = freshness[size]
    series = {
        "out_ms": ("rerun into $out", "#7d8590"),
        "median_ms": ("materializer", "#0b8457"),
        "by_hand_ms": ("hand-made $inc (sums only)", "#e0a030"),
    }
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    for offset, (field, (label, colour)) in enumerate(series.items()):
        bars = [(n + 0.27 * (offset - 1), w[field]) for n, w in enumerate(workloads.values()) if field in w]
        drawn = axes.bar(*zip(*bars, strict=True), width=0.26, label=label.replace("$", r"\$"), color=colour)
        axes.bar_label(drawn, fmt=_number, fontsize=8, rotation=90, padding=2)
    axes.set(yscale="log", ylabel="milliseconds", title=f"Until one write shows, over {int(size):,} orders")
    axes.margins(y=0.22)
    axes.set_xticks(
        range(len(workloads)), [name.replace("_", "\n", 1).replace("_", " ") for name in workloads]
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=110)


def _freshness(by_size: Document) -> str:
    smallest = by_size[min(by_size, key=int)]
    return _table(
        {
            "orders": int(size),
            "workload": name,
            "nodes": w["nodes"],
            "median ms": w["median_ms"],
            "p99 ms": w["p99_ms"],
            "`$out` ms": w["out_ms"],
            "by hand ms": w.get("by_hand_ms", ""),
            "least possible ms": w["least_ms"],
            "`$out` / ours": w["out_ms"] / w["median_ms"],
            "ours / least": w["median_ms"] / w["least_ms"],
            "build s": w["build_s"],
            "tables MB": w["table_mb"],
            "ours / smallest size": w["median_ms"] / smallest[name]["median_ms"],
        }
        for size, workloads in by_size.items()
        for name, w in workloads.items()
    )


def _load(by_size: Document) -> str:
    return _by_workload(by_size, {"drain / by hand": ("drained_per_s", "by_hand_per_s")})


def _builds(by_size: Document) -> str:
    measured = [(int(size), name, w) for size, workloads in by_size.items() for name, w in workloads.items()]
    builds = [
        {
            "orders": size,
            "workload": name,
            "rows": w["rows"],
            "own `$out` s": w["out_s"],
            "plain `$out` s": w["plain_out_s"],
            "first build s": w["first_s"],
            "first / slower `$out`": w["first_s"] / max(w["out_s"], w["plain_out_s"]),
            "`$merge` again s": w["merge_again_s"],
            "rebuild s": w["again_s"],
            "rebuild / `$merge`": w["again_s"] / w["merge_again_s"],
            "rows written again": w["written_again"],
            "tables MB": w["table_mb"],
            "on disk with indexes MB": w["disk_mb"],
        }
        for size, name, w in measured
    ]
    reading = [
        {
            "orders": size,
            "workload": name,
            "empty page ms": w["empty_page_ms"],
            "page of ten ms": w["short_page_ms"],
            "paging s": w["paging_s"],
            "`find` s": w["find_s"],
            "paging / `find`": w["paging_s"] / w["find_s"],
        }
        for size, name, w in measured
        if "paging_s" in w
    ]
    return "\n\n".join(_table(rows) for rows in (builds, reading) if rows)


def _estimates(by_size: Document) -> str:
    return _table(
        {"orders": int(size), "workload": name, **figures}
        for size, workloads in by_size.items()
        for name, figures in workloads.items()
    )


def _large_build(runs: Document) -> str:
    small, large = runs["small"], runs["large"]
    rows = [
        {
            "figure": name,
            "small": small[name],
            "large": large[name],
            "large / small": large[name] / small[name],
        }
        for name in ("orders", "build_s", "peak_mb")
    ]
    compared = {row["figure"] for row in rows}
    rows += [
        {"figure": name, "small": small.get(name, ""), "large": large[name]}
        for name in large
        if name not in compared
    ]
    return _table(rows)


def _rounds(found: Document) -> str:
    one, twenty, chain = found["one"], found["twenty"], found["chain"]
    costs = [
        {
            "for each write": name,
            "one view": one[name],
            "twenty views": twenty[name],
            "twenty / one": twenty[name] / one[name],
        }
        for name in one
        if not isinstance(one[name], dict)
    ]
    others = {**found["busy"], **chain, "chain / one view": chain["chain_of_four_ms"] / chain["one_view_ms"]}
    return f"{_table(costs)}\n\n{_plain(others)}"


def _by_workload(by_size: Document, ratios: Document) -> str:
    return _table(
        {
            "orders": int(size),
            "workload": name,
            **w,
            **{t: w[a] / w[b] for t, (a, b) in ratios.items() if a in w},
        }
        for size, workloads in by_size.items()
        for name, w in workloads.items()
    )


def _by_size(by_size: Document) -> str:
    return "\n\n".join(_plain({"orders": int(size), **figures}) for size, figures in by_size.items())


def _plain(figures: Document) -> str:
    return _table({"figure": name, "value": value} for name, value in figures.items())


def _table(rows: Iterable[Document]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([_number(row.get(name, "")) for name in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return (
        f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"
    )
