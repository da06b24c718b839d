"""Stages without moments that rescale the direction, and weight decay."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.rule import fixed_if_zero, make_rule
from gradtx._core.stage import Role, Stage, value_at
from gradtx._core.transformation import transformation
from gradtx._inputs.checks import Finite, Flag, NonNegative, is_traced
from gradtx._inputs.masks import Mask, selecting
from gradtx._lift.kernel import Leaf
from gradtx._lift.slots import State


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


def descend() -> Stage:
    """Flips the sign for an optimizer that applies the size of its learning rate earlier."""
    return Scale(name="scale", numbers={"step_size": -1.0}, role=Role.RATE)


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
