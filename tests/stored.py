"""The checkpoints in `tests/checkpoints`, which every later version must resume from.

`python -m tests.stored` writes the files of new cases. Never rewrite or remove an old one.
"""

from pathlib import Path

import jax.numpy as jnp
import optax
from flax import serialization

import gradtx
from tests.helpers import SQUARE, random_tree, run
from tests.registry import OPTIMIZERS

FOLDER = Path(__file__).parent / "checkpoints" / "format1"
LARGE = {"kernel": (64, 64), "bias": (3,)}


def wrapped():
    rules = {"a": gradtx.muon(0.1, normuon=True), "b": gradtx.inject_hyperparams(gradtx.adam)(0.1)}
    split = gradtx.partition(rules, {"*/kernel": "a", "*": "b"})
    inner = gradtx.average_params(gradtx.chain(gradtx.clip_by_global_norm(1), split))
    return gradtx.skip_nonfinite(gradtx.skip_spikes(gradtx.accumulate(inner, 2)))


def with_optax():
    rules = {"a": gradtx.adam(0.1), "b": optax.set_to_zero()}
    split = gradtx.partition(rules, {"*/kernel": "a", "*": "b"})
    return gradtx.accumulate(gradtx.chain(optax.trace(0.5), split), 5)


CASES = {
    **{name: (entry.with_moments(), SQUARE, jnp.float32) for name, entry in OPTIMIZERS.items()},
    "wrappers": (wrapped(), SQUARE, jnp.bfloat16),
    "with_optax": (with_optax(), SQUARE, jnp.bfloat16),
    "centered": (gradtx.rmsprop(0.01, centered=True), SQUARE, jnp.float32),
    "factored": (gradtx.adafactor(0.1, 2), SQUARE, jnp.float32),
    "int8": (gradtx.adamw(0.1, storage="int8"), LARGE, jnp.bfloat16),
    "bfloat16": (gradtx.lion(0.1, storage="bfloat16"), LARGE, jnp.bfloat16),
}


def resume(name, params, state):
    """The params three steps after the checkpoint."""
    tx, shapes, _ = CASES[name]
    return run(tx, params, random_tree(2, steps=3, shapes=shapes), state)[0]


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, (tx, shapes, dtype) in CASES.items():
        if not (path := FOLDER / f"{name}.msgpack").exists():
            start = random_tree(0, dtype, shapes=shapes)
            params, state, _ = run(tx, start, random_tree(1, steps=3, shapes=shapes))
            saved = {"params": params, "state": state, "later": resume(name, params, state)}
            path.write_bytes(serialization.to_bytes(saved))
