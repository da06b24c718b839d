"""Every optimizer, with the settings at which the sweeps run it."""

from collections.abc import Callable
from typing import NamedTuple

import optax
import pytest

import gradtx


class Entry(NamedTuple):
    make: Callable
    rate: float = 0.05
    """A learning rate that makes good progress on a small, well-scaled problem."""
    oracle: Callable | None = None
    """Optax's version, which takes the same arguments."""
    unusual: tuple[dict, ...] = ()


def optax_rmsprop(rate, **settings):
    return optax.rmsprop(rate, **{"decay": 0.999, "eps_in_sqrt": False} | settings)


def optax_sgd_momentum(rate, decay=0.9):
    return optax.chain(optax.ema(decay, debias=False), optax.sgd(rate))


ADAM = {"b1": 0.5, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3}
OPTIMIZERS = {
    "sgd": Entry(
        gradtx.sgd, 0.1, optax.sgd, ({"momentum": 0.8}, {"momentum": 0.5, "nesterov": True})
    ),
    "sgd_momentum": Entry(gradtx.sgd_momentum, 0.1, optax_sgd_momentum, ({"decay": 0.0},)),
    "rmsprop": Entry(
        gradtx.rmsprop,
        0.01,
        optax_rmsprop,
        (
            {"decay": 0.9, "eps_in_sqrt": True, "initial_scale": 0.5, "momentum": 0.7},
            {"centered": True, "momentum": 0.5, "nesterov": True, "initial_scale": 0.1},
            {"centered": True, "bias_correction": True, "eps_in_sqrt": True, "eps": 1e-2},
        ),
    ),
    "adam": Entry(
        gradtx.adam, 0.05, optax.adam, (ADAM, {"nesterov": True}, {"b1": 0.0, "b2": 0.0})
    ),
    "adamw": Entry(
        gradtx.adamw,
        0.05,
        optax.adamw,
        (
            ADAM
            | {
                "weight_decay": 0.3,
                "mask": {"hidden": {"kernel": True, "bias": False}, "gain": True},
            },
        ),
    ),
}

each_optimizer = pytest.mark.parametrize("entry", OPTIMIZERS.values(), ids=OPTIMIZERS)
