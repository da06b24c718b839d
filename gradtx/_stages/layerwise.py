"""Stages that scale each leaf by a statistic of that whole leaf."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import _cpu
from gradtx._compute.arithmetic import divide
from gradtx._compute.norms import leaf_norms, leaf_rms
from gradtx._compute.sharding import AxisName, require_whole
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.state import State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import NonNegative
from gradtx._inputs.masks import Mask
from gradtx._wrappers.selection import masked


def _scale_by_trust_ratio(
    leaf: Leaf, state: State, coefficient: Array, eps: Array, axis_name: AxisName
) -> Array:
    weight, direction = leaf_norms((leaf.param, leaf.direction_again()), axis_name)
    ratio = divide(coefficient * weight, direction + eps)
    return leaf.direction * jnp.where((weight == 0) | (direction == 0), 1, ratio)


def scale_by_trust_ratio(
    axis_name: AxisName, coefficient: Any = 1.0, eps: Any = 0.0, mask: Mask = None
) -> Transformation:
    """Gives each leaf's direction `coefficient` times the norm of its parameter."""
    settings = {"coefficient": coefficient, "eps": eps, "axis_name": axis_name}
    return masked(lift(_scale_by_trust_ratio, kind="gradient", **settings), mask)


def _clip_by_leaf_rms(leaf: Leaf, state: State, threshold: Array) -> Array:
    rms = leaf_rms(leaf.direction_again())
    return leaf.direction * jnp.where(rms > threshold, divide(threshold, rms), 1)


def clip_by_leaf_rms(threshold: Any) -> Transformation:
    return lift(_clip_by_leaf_rms, kind="gradient", threshold=threshold)


def _scale_by_weight_rms(leaf: Leaf, state: State) -> Array:
    return leaf.direction * jnp.maximum(leaf_rms(leaf.param), 1e-3)


def scale_by_weight_rms() -> Transformation:
    return lift(_scale_by_weight_rms, kind="gradient")


def _cautious(leaf: Leaf, state: State, min_share: Array) -> Array:
    def agreement(direction: Array) -> Array:
        # The gradient gives its sign alone, since a product of two small values would underflow.
        return jnp.real(direction * jnp.conj(jnp.sign(leaf.gradient)))

    agrees = agreement(leaf.direction_again()) > 0
    (count,) = _cpu.sums((agrees.astype(min_share.dtype),), fold=8)
    require_whole(count)
    if jnp.iscomplexobj(leaf.direction):
        kept = jnp.where(agreement(leaf.direction) <= 0, 0, leaf.direction)
    else:  # This form reads the direction once, so XLA need not write that out.
        kept = jnp.maximum(agreement(leaf.direction), 0) * jnp.sign(leaf.gradient)
    return kept * divide(1, jnp.maximum(count / float(max(kept.size, 1)), min_share))


@transformation
def cautious(min_share: NonNegative = 1e-3) -> Transformation:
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
    return lift(_cautious, kind="before_step", min_share=min_share)
