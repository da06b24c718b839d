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

    def with_moments(self, **settings):
        """The optimizer in a form that keeps moments, if it has one."""
        if self.make is gradtx.sign_sgd:
            return self.make(self.rate)
        return self.make(
            self.rate, **settings | ({"momentum": 0.5} if self.make is gradtx.sgd else {})
        )


def optax_rmsprop(rate, **settings):
    return optax.rmsprop(rate, **{"decay": 0.999, "eps_in_sqrt": False} | settings)


def optax_sgd_momentum(rate, decay=0.9):
    return optax.chain(optax.ema(decay, debias=False), optax.sgd(rate))


ADAM = {"b1": 0.5, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3}
MASK = {"hidden": {"kernel": True, "bias": False}, "gain": True}
DECAY = {"weight_decay": 0.3, "mask": MASK}
OTHER_DECAY = {"weight_decay": 0.3, "weight_decay_mask": MASK}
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
    "adamw": Entry(gradtx.adamw, 0.05, optax.adamw, (ADAM | DECAY,)),
    "nadam": Entry(gradtx.nadam, 0.05, optax.nadam, (ADAM,)),
    "amsgrad": Entry(
        gradtx.amsgrad,
        0.05,
        optax.amsgrad,
        (ADAM, {"bias_correction_mu": False, "bias_correction_nu": False}),
    ),
    "adamax": Entry(gradtx.adamax, 0.05, optax.adamax, ({"b1": 0.5, "b2": 0.8, "eps": 0.1},)),
    "radam": Entry(
        gradtx.radam, 0.05, optax.radam, (ADAM | {"threshold": 7, "nesterov": True}, {"b2": 0.3})
    ),
    "adabelief": Entry(
        gradtx.adabelief, 0.05, optax.adabelief, (ADAM | OTHER_DECAY | {"nesterov": True},)
    ),
    "ademamix": Entry(
        gradtx.ademamix,
        0.05,
        optax.contrib.ademamix,
        (ADAM | DECAY | {"b3": 0.9, "alpha": lambda step: step.astype(float)},),
    ),
    "adagrad": Entry(
        gradtx.adagrad, 0.1, optax.adagrad, ({"initial_accumulator_value": 0, "eps": 0.1},)
    ),
    "adadelta": Entry(
        gradtx.adadelta, 1.0, optax.adadelta, (OTHER_DECAY | {"rho": 0.5, "eps": 0.1}, {"rho": 0})
    ),
    "adafactor": Entry(
        gradtx.adafactor,
        0.05,
        optax.adafactor,
        (
            {"min_dim_size_to_factor": 2, "decay_rate": 0.5, "decay_offset": 0, "eps": 0.01},
            {
                "min_dim_size_to_factor": 2,
                "clipping_threshold": 0.3,
                "weight_decay_rate": 0.1,
                "weight_decay_mask": MASK,
            },
            {"multiply_by_parameter_scale": False, "clipping_threshold": None, "factored": False},
        ),
    ),
    "lion": Entry(gradtx.lion, 0.02, optax.lion, (DECAY | {"b1": 0.95, "b2": 0.3},)),
    "lamb": Entry(gradtx.lamb, 0.02, optax.lamb, (ADAM | DECAY,)),
    "lars": Entry(
        gradtx.lars,
        1.0,
        optax.lars,
        (
            OTHER_DECAY
            | {
                "trust_coefficient": 0.1,
                "eps": 0.1,
                "trust_ratio_mask": MASK,
                "momentum": 0.5,
                "nesterov": True,
            },
        ),
    ),
    "sign_sgd": Entry(gradtx.sign_sgd, 0.02, optax.sign_sgd),
    "prodigy": Entry(
        gradtx.prodigy,
        1.0,
        optax.contrib.prodigy,
        (
            OTHER_DECAY
            | {"betas": (0.8, 0.9), "beta3": 0.7, "estim_lr0": 0.01, "estim_lr_coef": 2.0},
            {"safeguard_warmup": True, "eps": 0.1},
        ),
    ),
    "schedule_free_adamw": Entry(
        gradtx.schedule_free_adamw,
        0.05,
        optax.contrib.schedule_free_adamw,
        ({"b1": 0.5, "b2": 0.8, "eps": 0.1, "weight_decay": 0.2, "weight_lr_power": 1.0},),
    ),
    "muon": Entry(gradtx.muon),
    "soap": Entry(gradtx.soap),
    "shampoo": Entry(gradtx.shampoo),
}

DIFFERENT = {"sgd", "adamw", "adafactor", "prodigy", "schedule_free_adamw", "muon", "soap"}
"""These differ in what they ask of the engine. Its sweeps take the rest under `make test-all`."""


def sweep(entries):
    marks = {name: () if name in DIFFERENT else pytest.mark.full for name in entries}
    cases = [pytest.param(entry, id=name, marks=marks[name]) for name, entry in entries.items()]
    return pytest.mark.parametrize("entry", cases)


each_optimizer = sweep(OPTIMIZERS)
each_stateful_optimizer = sweep({k: entry for k, entry in OPTIMIZERS.items() if k != "sign_sgd"})
