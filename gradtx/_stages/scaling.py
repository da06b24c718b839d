"""Stages that multiply the direction by a number, and weight decay."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._core.checks import Finite, Flag, NonNegative
from gradtx._core.flow import Flow
from gradtx._core.lifting import Kernel, Leaf
from gradtx._core.masks import Labels, Mask, Selection
from gradtx._core.plan import Plan
from gradtx._core.rule import make_rule
from gradtx._core.slots import State
from gradtx._core.stage import Role, Stage
from gradtx._core.transformation import transformation


def _scale(leaf: Leaf, state: State, step_size: Array) -> Array:
    return leaf.direction * step_size


def multiply(flow: Flow, stage: Stage, factor: Any) -> None:
    """Multiplies the direction of every leaf of `stage` by `factor`."""
    flow.queue(Kernel(_scale), {"step_size": factor}, flow.select(stage))


@transformation
def scale(step_size: Finite) -> Stage:
    """Multiplies the direction by `step_size`. A negative one serves as a learning rate."""
    if not isinstance(step_size, float):
        role = Role.SCALE
    else:
        role = Role.NONE if step_size > 0 else Role.NEGATE if step_size in (0, -1) else Role.RATE
    return make_rule(_scale, {"step_size": step_size}, role=role, elementwise=True)


class LearningRate(Stage):
    """Scales by the learning rate, and remembers it for `metrics`."""

    def init(self, plan: Plan) -> Any:
        return {"last_rate": jnp.zeros((), jnp.float32)}

    def update(self, flow: Flow, state: Any) -> Any:
        rate = self.number("learning_rate", flow)
        multiply(flow, self, -rate if self.role is Role.RATE else rate)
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


def _add_decayed_weights(leaf: Leaf, state: State, weight_decay: Array) -> Array:
    return leaf.direction + weight_decay * leaf.param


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
        {"weight_decay": weight_decay},
        selections=() if mask is None else (Selection(Labels.of(mask)),),
        role=Role.UPHILL,
        elementwise=True,
    )
