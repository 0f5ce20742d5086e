"""A run's results as a Markdown table and as a chart."""

from pathlib import Path
from typing import Any

Run = dict[str, Any]
OURS, RECORDED, PYTORCH = "#1f6fb4", "#f0a03c", "#9aa0a6"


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
        target = row["target"]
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
                f"{_time(target)}: {'met' if row['gemmweave'] <= target else 'missed'}" if target else "",
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in run["rows"][::-1] if "/" not in row["name"]]  # without the variations
    series = {
        "gemmweave": (OURS, lambda row: row["gemmweave"]),
        "best recorded peer": (RECORDED, lambda row: min(row["recorded"].values(), default=float("nan"))),
        "PyTorch, same run": (PYTORCH, lambda row: min(row["peers"].values(), default=float("nan"))),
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


def sizes_chart(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    chains = list(dict.fromkeys(row["name"] for row in run["rows"]))
    figure = Figure(figsize=(3.3 * len(chains), 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(chains), sharey=True), chains, strict=True):
        rows = [row for row in run["rows"] if row["name"] == name]
        sizes = [row["m"] for row in rows]
        axes.loglog(sizes, [min(row["peers"].values()) for row in rows], ".-", color=PYTORCH, label="PyTorch")
        axes.loglog(sizes, [row["gemmweave"] for row in rows], ".-", color=OURS, label="gemmweave")
        axes.set(title=name, xlabel="M")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("microseconds (lower is better)")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(run["card"])
    figure.savefig(path, dpi=130)
