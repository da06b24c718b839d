"""Closer looks at the optimizer step. Name sections to run only those."""

import gc
import time

import jax
import numpy as np
import optax

import gradtx
from benchmarks.contenders import CONTENDERS, LIBRARIES, RATE, period_of
from benchmarks.interfaces import NoJit, pair, run_of
from benchmarks.timing import Stream, clock, in_turns, main, ms, ratio, table
from benchmarks.trees import SHAPES, nbytes, transformer

# The least number of parameter-sized arrays that a step must read or write.
PASSES = {"sgd": 3, "sgd_momentum": 5, "rmsprop": 5, "adamw": 7, "clip + adamw": 8}


def bandwidth():
    def rows():
        stream = Stream()
        for name, passes in PASSES.items():
            theirs, ours = pair(CONTENDERS[name], SHAPES["wide"])
            times = in_turns([theirs, ours, stream])
            share = passes * nbytes(ours.grads) / stream.bytes * ratio(times, 2, 1)
            yield (
                *(name, ms(times[:, 0]), ms(times[:, 1]), f"{ratio(times):.2f}×"),
                f"{share:.0%} of {stream.bytes / np.median(times[:, 2]) / 1e9:.0f} GB/s",
            )

    table("Wide tree", ["optimizer", "Optax ms", "gradtx ms", "ratio", "bandwidth"], rows())


def phases(run):
    """Seconds until the step is traced, lowered and compiled, with nothing cached."""
    jax.clear_caches()
    gc.collect()
    start, marks = time.perf_counter(), []
    stage = run.step.trace(run.carry, run.grads)
    for method in ("lower", "compile"):
        marks.append(time.perf_counter())
        stage = getattr(stage, method)()
    return np.array([*marks, time.perf_counter()]) - start


def first_call():
    def rows():
        for name in ("adamw", "clip + adamw"):
            runs = pair(CONTENDERS[name], SHAPES["deep"])
            times = np.array([[phases(run) for run in runs] for _ in range(5)])
            for k, phase in enumerate(["trace", "trace + lower", "trace + lower + compile"]):
                seconds = (f"{x:.2f}" for x in np.median(times[:, :, k], 0))
                yield name, phase, *seconds, f"{ratio(times[:, :, k]):.2f}×"

    table("Deep tree", ["optimizer", "phase", "Optax s", "gradtx s", "ratio"], rows())


GROWTH = {
    "10× the leaves": (transformer(64, 5, 64, 64), transformer(64, 53, 64, 64)),
    "10× the parameters": (transformer(512, 2, 4096, 512), transformer(1616, 2, 12960, 1616)),
}


def growth_of(library, name, trees):
    """The large tree's first call, peak, step and step without jit, over the small tree's."""
    tx = CONTENDERS[name](library)
    jitted = [run_of(library, tx, shapes) for shapes in trees]
    small, large = (phases(run)[-1] for run in jitted)
    factors = [large / small, jitted[1].peak() / jitted[0].peak()]
    for runs in jitted, [run_of(library, tx, shapes, interface=NoJit) for shapes in trees]:
        times = in_turns(runs, rounds=7, multiple=period_of(name), budget=3.0)
        factors.append(ratio(times, 1, 0))
    return factors


def scaling():
    def rows():
        for growth, trees in GROWTH.items():
            for name in ("clip + adamw", "lamb", "accumulate", "muon"):
                both = np.transpose([growth_of(library, name, trees) for library in LIBRARIES])
                yield growth, name, *(f"{theirs:.1f} / {ours:.1f}" for theirs, ours in both)

    header = ["growth", "optimizer", "first call", "peak memory", "step", "step, no jit"]
    table("The factor by which cost grows, Optax / gradtx", header, rows())


def kronecker():
    """SOAP and Shampoo have no counterpart, so they stand beside Optax's AdamW."""

    def rows():
        theirs = run_of(optax, optax.adamw(RATE), SHAPES["resnet50"])
        for make in (gradtx.soap, gradtx.shampoo):
            ours = run_of(gradtx, make(RATE), SHAPES["resnet50"])
            first = clock(ours)
            clock(ours, 7)  # Past the early steps, which decompose more often.
            times = in_turns([theirs, ours], rounds=1, multiple=10)
            peaks = " / ".join(f"{run.peak() / 1e6:.0f}" for run in (theirs, ours))
            yield make.__name__, ms(times[:, 0]), ms(times[:, 1]), f"{first:.1f}", peaks

    header = ["optimizer", "Optax AdamW ms", "gradtx ms", "first call s", "peak MB"]
    table("ResNet-50, the mean over one decomposition and nine other steps", header, rows())


if __name__ == "__main__":
    main(__doc__, bandwidth, first_call, scaling, kronecker)
