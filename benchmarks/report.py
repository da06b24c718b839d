"""Prints the tables of a survey's CSV file, and draws its chart beside it."""

import argparse
import csv
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.survey import AXES, DTYPES, TREES
from benchmarks.timing import table

COLOURS = dict(zip(DTYPES, ("tab:blue", "tab:orange"), strict=True))


def where(rows, **wanted):
    return [row for row in rows if wanted.items() <= row.items()]


def values(rows, figure="ratio"):
    return np.array([float(row[figure]) for row in rows])


def gains(rows, figure):
    """Optax's figure over ours."""
    return values(rows, f"optax_{figure}") / values(rows, f"gradtx_{figure}")


def by_dtype(rows, read):
    """One cell for both dtypes."""
    return " / ".join(read(found) if (found := where(rows, dtype=d)) else "-" for d in DTYPES)


def times(ratios):
    """The median of the ratios."""
    median = np.median(ratios)
    return f"{median:.{2 if median < 1 else 1 if median < 10 else 0}f}"


def optimizer_table(rows):
    jitted = where(rows, interface="jit")
    columns = {f"step, {tree}": ({"tree": tree}, values) for tree in TREES} | {
        "peak memory, gpt2": ({"tree": "gpt2"}, lambda x: gains(x, "peak_mb")),
        "first call, densenet169": ({"tree": "densenet169"}, lambda x: gains(x, "first_call_s")),
    }

    def line(name):
        yield name
        for case, read in columns.values():
            yield by_dtype(where(jitted, optimizer=name, **case), lambda x, f=read: times(f(x)))

    names = dict.fromkeys(row["optimizer"] for row in jitted)
    table("Under jit, float32 / bfloat16", ["optimizer", *columns], map(line, names))


def interface_table(rows):
    def spread(found):
        ratios = values(found)
        return f"{times(ratios)} ({times(ratios.min())} to {times(ratios.max())})"

    columns = list(itertools.product(TREES[:2], DTYPES))

    def line(interface):
        yield interface
        for tree, dtype in columns:
            found = where(rows, interface=interface, tree=tree, dtype=dtype)
            yield spread(found) if found else "-"

    title = "By interface: the median over the optimizers, and the range"
    table(title, ["interface", *map(", ".join, columns)], map(line, AXES["interface"]))


def clipping_table(rows):
    def line(interface):
        yield interface
        for tree in TREES:
            found = where(rows, optimizer="clip + adamw", interface=interface, tree=tree)
            yield by_dtype(found, lambda x: times(values(x)))

    table("clip + adamw, float32 / bfloat16", ["interface", *TREES], map(line, AXES["interface"]))


def chart(rows):
    names = list(dict.fromkeys(row["optimizer"] for row in rows))
    names.sort(key=lambda name: np.log(values(where(rows, optimizer=name))).mean())
    eager = where(rows, interface="no jit")
    panels = {tree: [r for r in where(rows, tree=tree) if r not in eager] for tree in TREES}
    figure = Figure(figsize=(12, 1.6 + 0.22 * len(names)), layout="constrained")
    plots = figure.subplots(1, len(panels) + 1, sharey=True)
    for plot, (title, found) in zip(plots, (panels | {"no jit": eager}).items(), strict=True):
        for row in found:
            large = row["tree"] != TREES[0] if found is eager else row["interface"] == "jit"
            plot.scatter(
                float(row["ratio"]),
                names.index(row["optimizer"]) + 0.3 * DTYPES.index(row["dtype"]) - 0.15,
                s=26 if large else 7,
                color=COLOURS[row["dtype"]],
            )
        ticks = [1, 10, 100] if found is eager else [0.5, 1, 2, 4, 8]
        plot.set(xscale="log", title=title)
        plot.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        plot.minorticks_off()
        plot.axvline(1, color="black", linewidth=0.8)
        plot.grid(alpha=0.3)
    for dtype, colour in COLOURS.items():
        plots[0].scatter([], [], color=colour, label=dtype)
    plots[0].set_yticks(range(len(names)), names)
    figure.legend(loc="outside upper right", ncols=2)
    figure.suptitle("Optax's step time over gradtx's: right of the line, gradtx is faster")
    figure.supxlabel(
        "Large dots are jit, small ones scan, NNX, TrainState and Haiku. "
        "Without jit, small dots are the mlp tree.",
        fontsize="medium",
    )
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args().results
    rows = list(csv.DictReader(path.read_text().splitlines()))
    optimizer_table(rows)
    interface_table(rows)
    clipping_table(rows)
    chart(rows).savefig(path.with_suffix(".png"), dpi=90)
