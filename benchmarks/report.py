"""A run's results as a Markdown table and as a chart."""

from pathlib import Path
from typing import Any

Run = dict[str, Any]


def _time(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _best(times: dict[str, float]) -> str:
    name = min(times, key=times.__getitem__, default=None)
    return f"{_time(times[name])} ({name})" if name else ""


def table(run: Run) -> str:
    header = [
        "Workload",
        "Shape",
        "gemmweave",
        "Floor",
        "PyTorch",
        "Bare GEMM",
        "Best recorded peer",
        "Required",
        "Target",
    ]
    lines = [header, ["---"] * len(header)]
    for row in run["rows"]:
        verdict = "WRONG" if row["mismatches"] else "pass" if row["gemmweave"] <= row["required"] else "FAIL"
        reached = "met" if row["gemmweave"] <= row["target"] else "missed"
        lines.append(
            [
                row["name"],
                row["description"],
                f"**{_time(row['gemmweave'])}**",
                _time(row["floor"]),
                _best(row["peers"]),
                _time(row["bare"]) if row["bare"] else "",
                _best(row["recorded"]),
                f"{_time(row['required'])}: {verdict}",
                f"{_time(row['target'])}: {reached}",
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in run["rows"][::-1] if "/" not in row["name"]]  # without the variations
    series = {
        "gemmweave": ("#1f6fb4", lambda row: row["gemmweave"]),
        "best recorded peer": ("#f0a03c", lambda row: min(row["recorded"].values())),
        "PyTorch, same run": ("#9aa0a6", lambda row: min(row["peers"].values(), default=float("nan"))),
    }
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, (label, (colour, time)) in enumerate(series.items()):
        places = [at + 0.27 * (1 - index) for at in range(len(rows))]
        bars = axes.barh(places, [100 * row["floor"] / time(row) for row in rows], 0.27, label=label, color=colour)
        axes.bar_label(bars, [f"{_time(time(row))} us" for row in rows], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlabel="speed, as % of the floor (longer is better)", title=run["card"], ylim=(-0.6, len(rows) - 0.4))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=130)
