"""Draws Dice against time for each set that `make bench-scans` has trials of. It needs matplotlib.

PYTHONPATH=benchmarks python -m scans.plot FOLDER PICTURE
"""

import math
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from scans import results

STYLES = {results.MONAI: ("#E69F00", "s--"), results.SCRIPT: ("#0072B2", "^:")}
COLUMNS, TICKS = 3, (0.5, 1, 2, 5, 10, 30)
LEAST_SPAN = 0.15  # of Dice, so that noise does not look like a difference


def main(folder: str, picture: str) -> None:
    rows = [row for row in results.read(Path(folder)) if not row["amp"]]
    titles = sorted({row["set"] for row in rows})
    lines = math.ceil(len(titles) / COLUMNS)
    figure, legend = Figure((9, 0.7 + 2.5 * lines), dpi=110, layout="constrained"), {}
    for place, title in enumerate(titles, 1):
        axes = figure.add_subplot(lines, COLUMNS, place)
        for name, points in results.curves(rows, title).items():
            colour, style = STYLES.get(name, ("black", "o-"))
            minutes, dice = [point.minutes for point in points], [point.dice for point in points]
            (legend[name],) = axes.plot(minutes, dice, style, color=colour, markersize=4)
        axes.set(title=title, xscale="log", xticks=TICKS, xticklabels=TICKS, xlabel="Minutes of training")
        low, high = axes.get_ylim()
        margin = max(0, LEAST_SPAN - (high - low)) / 2
        axes.set_ylim(low - margin, high + margin)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.supylabel("Mean Dice on unseen cases", fontsize="medium")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
