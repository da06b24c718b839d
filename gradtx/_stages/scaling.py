"""Stages without moments that rescale the direction, and weight decay."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx._core.leaf import Leaf, multiply
from gradtx._core.lift import lift
from gradtx._core.pairs import stages_of
from gradtx._core.stage import Kind
from gradtx._core.state import State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import (
    Finite,
    Flag,
    NonNegative,
)
from gradtx._inputs.masks import Mask
from gradtx._wrappers.selection import masked


def unless_zero(setting: Any) -> Any:
    """`None` for a known zero, so that a rule can drop its term."""
    return None if isinstance(setting, float) and setting == 0 else setting


def _kind_of(factor: Any) -> Kind | None:
    """What multiplying by `factor` does, if it is a number or declares the values it lies among."""
    values = getattr(factor, "levels", [factor])
    if not all(isinstance(x, float) for x in values):
        return None
    signs = {x > 0 for x in values if x}
    return None if len(signs) != 1 else "gradient" if signs.pop() else "step"


@transformation
def scale(step_size: Finite) -> Any:
    """Multiplies the direction by `step_size`. A negative one serves as a learning rate.

    The sign of a traced value, or of a schedule that is not from gradtx, is not known. Where it
    matters, `declare` it.
    """
    tx = lift(
        multiply,
        kind=_kind_of(step_size),
        elementwise=True,
        stage_name="scale",
        step_size=step_size,
    )
    if isinstance(step_size, float) and step_size == -1:  # This may also be meant to maximise.
        return dataclasses.replace(*stages_of(tx), kind="negation")
    return tx


def _signed_rate(count: Array, state: State, learning_rate: Array, flip_sign: bool = True) -> Any:
    state.last_rate = learning_rate
    return {"step_size": -learning_rate if flip_sign else learning_rate}


@transformation
def scale_by_learning_rate(learning_rate: NonNegative, *, flip_sign: Flag = True) -> Transformation:
    """Turns the direction into a step downhill: multiplies it by `-learning_rate`.

    Args:
        learning_rate: A number, or a schedule that is called with the count of past updates.
        flip_sign: If false, multiplies by `learning_rate` itself.
    """
    return lift(
        multiply,
        kind="step" if flip_sign else "gradient",
        scalars={"last_rate": np.float32(0)},
        prepare=_signed_rate,
        elementwise=True,
        stage_name="scale_by_learning_rate",
        learning_rate=learning_rate,
        **({} if flip_sign else {"flip_sign": False}),  # type: ignore[arg-type]
    )


def _add_decayed_weights(leaf: Leaf, state: State, weight_decay: Array | None) -> Array:
    return leaf.direction if weight_decay is None else leaf.direction + weight_decay * leaf.param


@transformation
def add_decayed_weights(weight_decay: NonNegative = 0.0, mask: Mask = None) -> Transformation:
    """Adds `weight_decay` times the parameter to the direction.

    First in a chain this is L2 regularisation. Just before the learning rate it is the decoupled
    decay of AdamW. After the learning rate it would make weights grow, which is an error.

    Args:
        weight_decay: The strength of the decay.
        mask: The leaves to decay: a boolean tree, a function of the params, or path globs.
    """
    strength = unless_zero(weight_decay)
    decay = lift(_add_decayed_weights, kind="before_step", elementwise=True, weight_decay=strength)
    return masked(decay, mask)


def _sign(leaf: Leaf, state: State) -> Array:
    return jnp.sign(leaf.direction)


def sign() -> Transformation:
    return lift(_sign, kind="gradient", elementwise=True)
