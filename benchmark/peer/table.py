"""Sets the two engines' figures side by side, as a Markdown table."""

from finback.bench.remote import Json

HEADER = "| Workload | Figure | SGLang | finback | finback's lead |\n|---|---|---|---|---|"
THROUGHPUT = "output tokens/s"


def describe(reports: dict[str, Json]) -> str:
    """`reports` is by engine. A lead above 1 means that finback is better, whichever way the figure runs."""
    lines = [f"{engine} {report['version']} on {report['card']}" for engine, report in reports.items()]
    lines += ["", HEADER]
    theirs, ours = (_figures(reports.get(engine, {}).get("workloads", {})) for engine in ("sglang", "finback"))
    for key in theirs | ours:
        workload, figure = key
        lead = "-"
        if key in theirs and key in ours:
            lead = f"{ours[key] / theirs[key] if figure == THROUGHPUT else theirs[key] / ours[key]:.2f}"
        lines.append(f"| `{workload}` | {figure} | {_format(theirs.get(key))} | {_format(ours.get(key))} | {lead} |")
    return "\n".join(lines)


def _figures(rows: dict[str, Json]) -> dict[tuple[str, str], float]:
    """By workload and figure. A workload that failed has none."""
    figures = {}
    for workload, row in rows.items():
        if "ms" in row:
            figures[workload, "ms"] = row["ms"]
        if "output_tokens_per_second" in row:
            figures[workload, THROUGHPUT] = row["output_tokens_per_second"]
        if row.get("itl_ms"):
            figures[workload, "p99 ITL, ms"] = row["itl_ms"]["p99"]
        if row.get("ttft_ms"):
            figures[workload, "median TTFT, ms"] = row["ttft_ms"]["median"]
    return figures


def _format(value: float | None) -> str:
    if value is None:
        return "-"
    num_decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{num_decimals}f}"
