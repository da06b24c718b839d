"""Muon's step beside Optax's, and how near each comes to the true polar factor."""

import jax
import numpy as np
import optax

import gradtx
from benchmarks import tasks
from benchmarks.interfaces import run_of
from benchmarks.timing import in_turns, main, ms, ratio, table
from benchmarks.trees import block


def hidden_kernels(tree):
    return {name: layer["kernel"] for name, layer in tree.items() if "kernel" in layer}


def real_gradients(width, steps=30):
    """Single gradients and momenta of a block's matrices, after some steps of training on text."""
    task = tasks.text(width, layers=1)
    ((_, _, params),) = tasks.Trainer(task, gradtx, gradtx.muon).laps(3e-3, steps, 0, 1)
    rng, grad = np.random.default_rng(1), jax.jit(jax.grad(task.loss))
    grads = [hidden_kernels(grad(params, task.draw(rng))["Block_0"]) for _ in range(10)]
    return {"gradient": grads[0], "mean of 10": jax.tree.map(lambda *xs: sum(xs) / 10, *grads)}


def distances(matrices):
    """For each library, ‖result - UVᵀ‖ / ‖UVᵀ‖ for each matrix."""
    axes = dict.fromkeys(matrices, optax.contrib.MuonDimensionNumbers())
    theirs = optax.contrib.scale_by_muon(beta=0.0, weight_dimension_numbers=axes)
    ours = gradtx.orthogonalize(scaling="none")
    exact = {}
    for name, x in matrices.items():
        u, _, vt = np.linalg.svd(np.float64(x), full_matrices=False)
        exact[name] = u @ vt
    results = [tx.update(matrices, tx.init(matrices))[0] for tx in (theirs, ours)]
    norm = np.linalg.norm
    return np.array([[norm(r[k] - x) / norm(x) for k, x in exact.items()] for r in results])


def speed():
    for width in (384, 512, 768, 1024):
        fused = block(width)
        separate = dict.fromkeys(("query", "key", "value"), fused["out"]) | fused
        del separate["qkv"]
        for name, shapes in (("fused qkv", fused), ("separate q, k, v", separate)):
            pair = [
                run_of(optax, optax.contrib.muon(1e-3), shapes),
                run_of(gradtx, gradtx.muon(1e-3), shapes),
            ]
            times = in_turns(pair, rounds=5)
            yield str(width), name, ms(times[:, 0]), ms(times[:, 1]), f"{ratio(times):.2f}×"


def accuracy():
    for width in (384, 1024):
        for name, matrices in real_gradients(width).items():
            found = distances(matrices)
            closer = f"{(found[1] <= found[0]).sum()} of {len(matrices)}"
            yield str(width), name, *(f"{x:.4f}" for x in found.mean(1)), closer


def step():
    table("Muon on one block", ["width", "attention", "Optax ms", "gradtx ms", "ratio"], speed())


def distance():
    header = ["width", "input", "Optax", "gradtx", "matrices where gradtx is closer"]
    table("Distance from the polar factor", header, accuracy())


if __name__ == "__main__":
    main(__doc__, step, distance)
