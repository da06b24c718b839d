"""Times every optimizer and wrapper beside Optax's, by tree, dtype and interface, into a CSV file.

By default each runs under `jit` on every tree in both dtypes. Through the other interfaces it runs
on the tiny tree in both, and on ResNet-50 in one, which alternates; clip + AdamW runs everywhere.
Name any optimizers, trees, dtypes or interfaces to run every combination of those instead.
"""

import argparse
import csv
import gc
import itertools
from pathlib import Path

import jax
import numpy as np

from benchmarks.contenders import CONTENDERS, period_of
from benchmarks.interfaces import INTERFACES, pair
from benchmarks.timing import clock, in_turns, machine, ratio
from benchmarks.trees import SHAPES

TREES = ("mlp", "resnet50", "densenet169", "gpt2")
DTYPES = ("float32", "bfloat16")
AXES = {"tree": TREES, "dtype": DTYPES, "interface": INTERFACES, "optimizer": CONTENDERS}
FIGURES = ["ratio"] + [
    f"{library}_{figure}"
    for figure in ("step_ms", "first_call_s", "peak_mb")
    for library in ("optax", "gradtx")
]


def in_default_run(tree, dtype, interface, optimizer):
    if interface == "jit" or tree == "mlp" or optimizer == "clip + adamw":
        return True
    turn = list(CONTENDERS).index(optimizer) + list(INTERFACES).index(interface)
    return tree == "resnet50" and dtype == DTYPES[turn % len(DTYPES)]


def measure(tree, dtype, interface, optimizer):
    """The `FIGURES` of one case. Only `jit` has the first call and the peak."""
    runs = pair(CONTENDERS[optimizer], SHAPES[tree], dtype=dtype, interface=INTERFACES[interface])
    more = []
    if interface == "jit":
        jax.clear_caches()
        # Ours goes first, so it is Optax that finds jax.numpy's own traces cached.
        more = [clock(run) for run in runs[::-1]][::-1] + [run.peak() / 1e6 for run in runs]
    steps = runs[0].steps_per_call
    multiple = max(period_of(optimizer) // steps, 1)
    times = in_turns(runs, rounds=9, multiple=multiple, turn=0.015, budget=2.0) / steps
    return [ratio(times), *(1e3 * np.median(times, 0)), *more]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    names = set(arguments.names)
    if unknown := names.difference(*AXES.values()):
        parser.error(f"{sorted(unknown)} is not among {[list(axis) for axis in AXES.values()]}")
    chosen = ([x for x in axis if x in names] or axis for axis in AXES.values())
    cases = [case for case in itertools.product(*chosen) if names or in_default_run(*case)]
    print(machine())
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with arguments.output.open("w", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*AXES, *FIGURES])
        for case in sorted(cases, key=lambda case: case[2] != "jit"):
            figures = [f"{x:.4g}" for x in measure(*case)]
            writer.writerow([*case, *figures, *[""] * (len(FIGURES) - len(figures))])
            print(*case, *figures[:3], sep="\t", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
