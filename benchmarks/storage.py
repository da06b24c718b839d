"""Narrow storage: time, memory, and the loss that it reaches. Name sections to run only those."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import tasks
from benchmarks.interfaces import run_of
from benchmarks.timing import in_turns, main, ms, ratio, table
from benchmarks.trees import SHAPES, nbytes

WEIGHTS = ("float32", "bfloat16")
STORAGES = ("float32", "bfloat16", "int8")


def cost():
    def rows():
        theirs = run_of(optax, optax.adamw(1e-3), SHAPES["wide"])
        count = nbytes(theirs.grads) / 4
        for dtype in WEIGHTS:
            for storage in STORAGES:
                ours = run_of(gradtx, gradtx.adamw(1e-3, storage=storage), SHAPES["wide"], dtype)
                times, scratch = in_turns([theirs, ours], rounds=9), ours.scratch()
                sizes = (f"{x / count:.2f}" for x in (nbytes(ours.carry[1]), scratch, ours.peak()))
                yield (
                    dtype,
                    storage,
                    *sizes,
                    ms(times[:, 0]),
                    ms(times[:, 1]),
                    f"{ratio(times):.2f}×",
                )

    header = [
        "weights",
        "storage",
        "state",
        "scratch",
        "peak",
        "Optax float32 ms",
        "gradtx ms",
        "ratio",
    ]
    table("AdamW on the wide tree; memory in bytes per parameter", header, rows())


class Embeddings(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(256, name="head")(nn.Embed(8192, 32)(tokens))


def sparse():
    """The next byte from an embedding of the three before. Most rows have no gradient in a step."""
    text = tasks.text()

    def hashed(batch):
        x, y = batch
        return (x[:, :-2] * 961 + x[:, 1:-1] * 31 + x[:, 2:]) % 8192, y[:, 2:]

    return tasks.Task(
        Embeddings(), lambda rng: hashed([x[:4] for x in text.draw(rng)]), hashed(text.held_out)
    )


def compare(task, name, rate, steps, dtype):
    means = []
    for storage in STORAGES:
        make = functools.partial(getattr(gradtx, name), storage=storage)
        trainer = tasks.Trainer(task, gradtx, make, dtype)
        means.append(np.mean([trainer.final_loss(rate, steps, seed) for seed in range(3)]))
        jax.clear_caches()
    changes = (f"{mean:.3f} ({mean / means[0] - 1:+.1%})" for mean in means[1:])
    return name, jnp.dtype(dtype).name, f"{means[0]:.3f}", *changes


HEADER = ["optimizer", "weights", *STORAGES]


def language():
    task, rates = tasks.text(), {"adamw": 5e-3, "lion": 1e-3, "muon": 2e-2}
    rows = (
        compare(task, name, rate, 300, dtype) for name, rate in rates.items() for dtype in WEIGHTS
    )
    table("Validation loss of the transformer, mean of three seeds", HEADER, rows)


def embedding():
    rows = (compare(sparse(), "adamw", 2e-2, 2000, dtype) for dtype in WEIGHTS)
    table("Validation loss of a sparse embedding, mean of three seeds", HEADER, rows)


if __name__ == "__main__":
    main(__doc__, cost, embedding, language)
