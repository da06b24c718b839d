"""Steps and seconds to a validation loss, beside Optax's AdamW and Muon.

Every optimizer gets the same sweep on seed 0: from 0.01 it doubles or halves the learning rate
until the best value has a worse one on either side. That rate then runs on three seeds at each
length, with the schedule fitted to the length. Timed runs advance in turns.
"""

import argparse
import functools

import numpy as np
import optax
from matplotlib.figure import Figure

import gradtx
from benchmarks import tasks
from benchmarks.contenders import optax_muon
from benchmarks.timing import machine, table

SEEDS = (0, 1, 2)


BASELINE = "Optax AdamW"
OPTIMIZERS = {
    BASELINE: (optax, functools.partial(optax.adamw, b2=0.95)),
    "Optax Muon": (optax, functools.partial(optax_muon, adam_b2=0.95, consistent_rms=0.2)),
    "muon": (gradtx, gradtx.muon),
    "soap": (gradtx, gradtx.soap),
    "shampoo": (gradtx, gradtx.shampoo),
}


def best_rate(trainer, steps):
    loss = functools.cache(lambda rate: np.nan_to_num(trainer.final_loss(rate, steps), nan=np.inf))
    rate = 0.01
    while (better := min([rate, 2 * rate, rate / 2], key=loss)) != rate:
        rate = better
    return rate


def measure(task, budget):
    """By optimizer and length: the learning rate, and the loss and seconds of each seed."""
    trainers = {name: tasks.Trainer(task, *entry) for name, entry in OPTIMIZERS.items()}
    lengths = {
        name: [budget // 4, budget // 2] + [budget] * (name == BASELINE) for name in trainers
    }
    rates = {
        name: best_rate(trainers[name], budget if name == BASELINE else budget // 4)
        for name in trainers
    }
    results = {(name, steps): [] for name in trainers for steps in lengths[name]}
    for seed in SEEDS:
        runs = [trainers[name].laps(rates[name], steps, seed, 10) for name, steps in results]
        *_, last = zip(*runs, strict=True)
        for found, (_, seconds, params) in zip(results.values(), last, strict=True):
            found.append((float(task.validate(params)), seconds))
    return rates, {key: np.array(found) for key, found in results.items()}


def report(title, rates, results, axes):
    budget = max(steps for _, steps in results)
    target, full_time = results[BASELINE, budget].mean(0)
    rows = [
        (
            *(name, f"{rates[name]:g}", str(steps), ", ".join(f"{x:.3f}" for x in found[:, 0])),
            *(
                f"{found[:, 0].mean():.3f}",
                f"{found[:, 1].mean():.1f}",
                f"{found[:, 1].mean() / full_time:.2f}",
            ),
        )
        for (name, steps), found in results.items()
    ]
    table(
        title,
        ["optimizer", "rate", "steps", "loss by seed", "mean", "seconds", "share of AdamW's time"],
        rows,
    )
    for name in OPTIMIZERS:
        steps, found = zip(*((s, x) for (n, s), x in results.items() if n == name), strict=True)
        losses, seconds = np.array(found).transpose(2, 0, 1)
        mean = losses.mean(1)
        spread = [mean - losses.min(1), losses.max(1) - mean]
        for plot, x in zip(axes, (steps, seconds.mean(1)), strict=True):
            plot.errorbar(
                x, mean, spread, fmt="o--" if "Optax" in name else "o-", capsize=3, label=name
            )
    for plot, label in zip(axes, ("Steps in the run", "Seconds"), strict=True):
        plot.axhline(target, color="gray", linewidth=0.8)
        plot.set(xlabel=label, ylabel="Final validation loss", title=title, xlim=0)
        plot.grid(alpha=0.3)
    axes[0].legend()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="docs/time_to_loss.png")
    path = parser.parse_args().plot
    print(machine())
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    top, bottom = figure.subplots(2, 2)
    report("Convolutional network on digits", *measure(tasks.images(), 400), bottom)
    report("Transformer on text", *measure(tasks.text(), 800), top)
    figure.savefig(path, dpi=100)
