"""Draw the README's table of speed-ups as `docs/speed.svg`: `python -m benchmarks.chart`."""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
CHART = ROOT / "docs" / "speed.svg"


class Headline(NamedTuple):
    """A row of the table. `speedup` is one factor or a range, as in "2× to 10×"."""

    hardware: str
    work: str
    peer: str
    speedup: str


def headlines() -> list[Headline]:
    """The README's rows. An empty first cell means the hardware of the row above."""
    rows: list[Headline] = []
    for line in (ROOT / "README.md").read_text("utf-8").replace("`", "").splitlines():
        if line.endswith("× |"):
            hardware, *cells = (cell.strip() for cell in line.split("|")[1:-1])
            rows.append(Headline(hardware or rows[-1].hardware, *cells))
    return rows


def draw(rows: list[Headline]) -> Figure:
    """A bar for each row, paler over its range."""
    figure = Figure(figsize=(9, 0.3 * len(rows) + 0.7), layout="constrained")
    axes, hardware = figure.subplots(), list(dict.fromkeys(row.hardware for row in rows))
    bars = {}
    for place, row in enumerate(rows):
        factors = [float(number) for number in re.findall(r"[\d.]+", row.speedup)]
        colour = f"C{hardware.index(row.hardware)}"
        bars[row.hardware] = axes.barh(place, min(factors), color=colour)
        axes.bar_label(
            axes.barh(place, max(factors), color=colour, alpha=0.35), [row.speedup], padding=3
        )
    axes.set_yticks(range(len(rows)), [f"{row.work}, against {row.peer}" for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(bars.values(), bars.keys(), frameon=False, loc="upper right")
    return figure


if __name__ == "__main__":
    # Text stays text, and the file changes only when the table does.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sparsekit"}):
        draw(headlines()).savefig(CHART, metadata={"Date": None, "Creator": None})
