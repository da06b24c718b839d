"""Stages without moments that rescale the direction, and weight decay."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx._core.checks import Finite, Flag, NonNegative, is_traced
from gradtx._core.flow import Flow
from gradtx._core.lifting import Leaf
from gradtx._core.masks import Mask, selecting
from gradtx._core.norms import AxisName, divide, leaf_norms, leaf_rms
from gradtx._core.plan import Plan
from gradtx._core.rule import fixed_if_zero, make_rule
from gradtx._core.slots import State
from gradtx._core.stage import Role, Stage, value_at
from gradtx._core.transformation import transformation


class Scale(Stage):
    def has_state(self) -> bool:
        return False

    def update(self, flow: Flow, state: Any) -> None:
        flow.multiply(flow.select(self), self.number("step_size", flow))


def _role_of(factor: Any) -> Role:
    """What multiplying by `factor` does, as far as its values, or its first, are known."""
    if isinstance(factor, float) and factor == -1:
        return Role.NEGATE
    with jax.ensure_compile_time_eval():
        values = getattr(factor, "levels", None) or [value_at(factor, jnp.int32(0))]
    signs = {None if is_traced(x) else np.sign(float(x)) for x in values} - {0}
    return Role.NONE if signs == {1} else Role.RATE if signs == {-1} else Role.SCALE


@transformation
def scale(step_size: Finite) -> Stage:
    """Multiplies the direction by `step_size`. A negative one serves as a learning rate."""
    return Scale(name="scale", numbers={"step_size": step_size}, role=_role_of(step_size))


class LearningRate(Stage):
    """Scales by the learning rate, and remembers it for `metrics`."""

    def init(self, plan: Plan) -> Any:
        return {"last_rate": jnp.zeros((), jnp.float32)}

    def update(self, flow: Flow, state: Any) -> Any:
        rate = self.number("learning_rate", flow)
        flow.multiply(flow.select(self), -rate if self.role is Role.RATE else rate)
        return flow.commit({"last_rate": rate}, state)


@transformation
def scale_by_learning_rate(learning_rate: NonNegative, *, flip_sign: Flag = True) -> Stage:
    """Turns the direction into a step downhill: multiplies it by `-learning_rate`.

    Args:
        learning_rate: A number, or a schedule that is called with the count of past updates.
        flip_sign: If false, multiplies by `learning_rate` itself.
    """
    return LearningRate(
        name="scale_by_learning_rate",
        numbers={"learning_rate": learning_rate},
        options=() if flip_sign else (("flip_sign", False),),
        role=Role.RATE if flip_sign else Role.NONE,
    )


def _add_decayed_weights(leaf: Leaf, state: State, weight_decay: Array | int) -> Array:
    return (
        leaf.direction
        if isinstance(weight_decay, int)
        else leaf.direction + weight_decay * leaf.param
    )


@transformation
def add_decayed_weights(weight_decay: NonNegative = 0.0, mask: Mask = None) -> Stage:
    """Adds `weight_decay` times the parameter to the direction.

    First in a chain this is L2 regularisation. Just before the learning rate it is the decoupled
    decay of AdamW. After the learning rate it would make weights grow, which is an error.

    Args:
        weight_decay: The strength of the decay.
        mask: The leaves to decay: a boolean tree, a function of the params, or path globs.
    """
    return make_rule(
        _add_decayed_weights,
        {"weight_decay": fixed_if_zero(weight_decay)},
        selections=selecting(mask),
        role=Role.UPHILL,
        elementwise=True,
    )


def _sign(leaf: Leaf, state: State) -> Array:
    return jnp.sign(leaf.direction)


def sign() -> Stage:
    return make_rule(_sign, elementwise=True)


def _scale_by_trust_ratio(
    leaf: Leaf, state: State, coefficient: Array, eps: Array, axis_name: AxisName
) -> Array:
    weight, direction = leaf_norms((leaf.param, leaf.direction_again()), axis_name)
    ratio = divide(coefficient * weight, direction + eps)
    return leaf.direction * jnp.where((weight == 0) | (direction == 0), 1, ratio)


def scale_by_trust_ratio(
    axis_name: AxisName, coefficient: Any = 1.0, eps: Any = 0.0, mask: Mask = None
) -> Stage:
    """Gives each leaf's direction `coefficient` times the norm of its parameter."""
    settings = {"coefficient": coefficient, "eps": eps, "axis_name": axis_name}
    return make_rule(_scale_by_trust_ratio, settings, selections=selecting(mask))


def _cautious(leaf: Leaf, state: State, min_share: Array) -> Array:
    def agrees(direction: Array) -> Array:
        # The signs are compared, since a product of two small values would underflow.
        same = jnp.real(jnp.sign(direction) * jnp.conj(jnp.sign(leaf.gradient))) > 0
        return same.astype(min_share.dtype)

    share = leaf_rms(agrees(leaf.direction_again())) ** 2
    return jnp.where(agrees(leaf.direction) > 0, leaf.direction, 0) * divide(
        1, jnp.maximum(share, min_share)
    )


@transformation
def cautious(min_share: NonNegative = 1e-3) -> Stage:
    """Drops the entries of the direction that point against the gradient, and scales up the rest.

    It goes after the moment stages, and before weight decay and the learning rate.

    Args:
        min_share: Each leaf is divided by the share of its entries that remain, or by this if it
            is larger.

    Example:
        >>> tx = gradtx.chain(
        ...     gradtx.scale_by_momentum(0.9, bias_correction=True),
        ...     gradtx.scale_by_rms(0.999, bias_correction=True),
        ...     gradtx.cautious(),
        ...     gradtx.scale_by_learning_rate(1e-3),
        ... )
    """
    return make_rule(_cautious, {"min_share": min_share}, role=Role.UPHILL)
