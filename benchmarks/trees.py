"""Parameter trees with the shapes of real models."""

import jax
import jax.numpy as jnp
import numpy as np


def dense(fan_in, fan_out):
    return {"kernel": (fan_in, fan_out), "bias": (fan_out,)}


def norm(width):
    return {"scale": (width,), "bias": (width,)}


def block(width):
    return {
        "norm1": norm(width),
        "qkv": dense(width, 3 * width),
        "out": dense(width, width),
        "norm2": norm(width),
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
    }


def transformer(width, layers, vocabulary, context):
    return {
        "tokens": {"embedding": (vocabulary, width)},
        "positions": {"embedding": (context, width)},
        **{f"block{k}": block(width) for k in range(layers)},
        "norm": norm(width),
    }


def resnet18():
    shapes, before = {"stem": {"kernel": (7, 7, 3, 64)}, "head": dense(512, 1000)}, 64
    for k, width in enumerate(np.repeat([64, 128, 256, 512], 4).tolist()):
        shapes[f"conv{k}"], shapes[f"norm{k}"] = {"kernel": (3, 3, before, width)}, norm(width)
        before = width
    return shapes


SHAPES = {
    "mlp": {"hidden": dense(64, 128), "head": dense(128, 10)},
    "deep": transformer(64, 48, 1000, 512),
    "resnet": resnet18(),
    "wide": transformer(512, 6, 21000, 512),
    "gpt2": transformer(768, 12, 50257, 1024),
}


def fill(shapes, seed=0, dtype=jnp.float32):
    """A tree of small random values with these shapes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(0.02 * rng.standard_normal(shape, np.float32), dtype),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))
