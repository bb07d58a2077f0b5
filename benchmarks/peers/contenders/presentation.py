"""The plot and the versions, which need the peers' environment."""

from importlib.metadata import version
from statistics import median

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9")  # Okabe and Ito's, which the colour-blind tell apart
MARKERS = "s^vDP"
LOWEST_DICE = 0.6


def versions() -> dict:
    return {name: version(name) for name in ("torch", "monai", "nnunetv2", "torchio")}


def plot(file: str, own: list[list[dict]], peers: dict[str, list[list[dict]]], goal: float) -> None:
    """`own` has the trials of each budget, and `peers` the curve of each trial."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure((7.5, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    if own:
        seconds, dice = ([median(trial[key] for trial in trials) for trials in own] for key in ("seconds", "dice"))
        axes.plot(seconds, dice, "o-", color="black", linewidth=2, label="tachyvox (a run per point)", zorder=3)
        for trials, x in zip(own, seconds, strict=True):
            scores = [trial["dice"] for trial in trials]
            axes.vlines(x, min(scores), max(scores), "black")
    for (name, curves), colour, marker in zip(peers.items(), COLOURS, MARKERS, strict=True):
        for repeat, curve in enumerate(curves):
            style = {"alpha": 0.35, "linewidth": 1} if repeat else {"label": name, "marker": marker, "markersize": 4}
            axes.plot(*([point[key] for point in curve] for key in ("seconds", "dice")), color=colour, **style)
    axes.axhline(goal, color="grey", linestyle=":", linewidth=1)
    axes.set(xscale="log", ylim=(LOWEST_DICE, 0.91), xlabel="Seconds of the whole command")
    axes.set(ylabel="Mean Dice on unseen Hippocampus cases")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file)
