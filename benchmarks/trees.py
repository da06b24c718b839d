"""Parameter trees with the shapes of real models."""

import functools

import jax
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


def conv(size, before, after):
    return {"conv": {"kernel": (size, size, before, after)}, "norm": norm(after)}


def resnet50():
    shapes, before = {"stem": conv(7, 3, 64), "head": dense(2048, 1000)}, 64
    for k, width in enumerate(np.repeat([64, 128, 256, 512], [3, 4, 6, 3]).tolist()):
        shapes[f"block{k}"] = {
            "narrow": conv(1, before, width),
            "spatial": conv(3, width, width),
            "widen": conv(1, width, 4 * width),
        } | ({} if before == 4 * width else {"shortcut": conv(1, before, 4 * width)})
        before = 4 * width
    return shapes


def densenet169():
    shapes, width = {"stem": conv(7, 3, 64)}, 64
    for stage, layers in enumerate([6, 12, 32, 32]):
        if stage:
            shapes[f"transition{stage}"] = conv(1, width, width // 2) | {"norm": norm(width)}
            width //= 2
        for k in range(layers):
            shapes[f"stage{stage}_{k}"] = {
                "narrow": conv(1, width, 128) | {"norm": norm(width)},
                "spatial": conv(3, 128, 32) | {"norm": norm(128)},
            }
            width += 32
    return shapes | {"norm": norm(width), "head": dense(width, 1000)}


SHAPES = {
    "mlp": {"first": dense(32, 64), "second": dense(64, 64), "head": dense(64, 4)},
    "resnet50": resnet50(),
    "densenet169": densenet169(),
    "gpt2": transformer(768, 12, 50257, 1024),
    "deep": transformer(64, 48, 1000, 512),
    "wide": transformer(512, 6, 21000, 512),
}


@functools.cache
def _values(shape, seed, dtype):
    return (0.02 * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def fill(shapes, seed=0, dtype="float32"):
    """A tree of small random values with these shapes."""
    return jax.tree.map(
        lambda shape: jax.device_put(_values(shape, seed, dtype).copy()),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))
