"""Optimizers that size each leaf's step by the size of its weights."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx._core.checks import Count, Flag, Fraction, NonNegative, Storage
from gradtx._core.decay import Decay
from gradtx._core.lifting import Leaf
from gradtx._core.masks import Mask
from gradtx._core.norms import AxisName, divide, leaf_rms, require_whole, sqrt, square
from gradtx._core.rule import make_rule
from gradtx._core.sharding import zeros_like
from gradtx._core.slots import Moment, State
from gradtx._core.stage import Role
from gradtx._core.transformation import stages_of, transformation
from gradtx._stages.moments import heavy_ball, scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import (
    add_decayed_weights,
    scale,
    scale_by_learning_rate,
    scale_by_trust_ratio,
)


@transformation
def lamb(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    *,
    storage: Storage = "float32",
    axis_name: AxisName = None,
) -> list[Any]:
    """LAMB: `adamw` with each leaf's step scaled to α times the norm of its weights.

    Inside `shard_map` or `pmap`, `axis_name` gives the axes over which the leaves are split.
    """
    return [
        scale_by_momentum(b1, bias_correction=True, storage=storage),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=True, storage=storage),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(axis_name),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def lars(
    learning_rate: NonNegative,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: NonNegative = 0.001,
    eps: NonNegative = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: Fraction = 0.9,
    nesterov: Flag = False,
    *,
    storage: Storage = "float32",
    axis_name: AxisName = None,
) -> list[Any]:
    """LARS: heavy-ball `sgd` with each leaf's gradient scaled to the norm of its weights.

    Args:
        trust_coefficient: The norm of the scaled gradient over that of the weights.
        eps: Added to the norm of the gradient.
        trust_ratio_mask: The leaves to scale. The others keep their gradient.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    return [
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_trust_ratio(axis_name, trust_coefficient, eps, trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        *heavy_ball(momentum, nesterov, storage),
    ]


def _factored_axes(x: Array, min_size: int | None) -> tuple[int, int] | None:
    """The two longest axes, the longer first, if both are worth factoring."""
    order = np.argsort(x.shape, kind="stable").tolist()
    if min_size is None or x.ndim < 2 or x.shape[order[-2]] < min_size:
        return None
    return order[-1], order[-2]


@dataclasses.dataclass(frozen=True)
class _Factor:
    """Declares the means over one of the factored axes, or the full moment of other leaves."""

    which: int | None
    min_size: int | None

    def __call__(self, param: Array) -> Array | Moment | None:
        axes = _factored_axes(param, self.min_size)
        if self.which is None:
            return None if axes else Moment(squares=True)
        return axes and zeros_like(param, param.real.dtype).sum(axes[self.which])


def _scale_by_factored_rms(
    leaf: Leaf, state: State, exponent: Array, offset: Array, eps: Array, min_size: int | None
) -> Array:
    # The decay only sets the length of a window, so float32 serves every dtype.
    age = jnp.maximum(leaf.count.astype(eps.dtype) + 1 - offset, 1).astype(jnp.float32)
    keep = 1 - age ** -exponent.astype(jnp.float32)
    decay = Decay(keep.astype(eps.dtype), rate=(1 - keep).astype(eps.dtype))
    if not (axes := _factored_axes(leaf.gradient, min_size)):
        state.nu = decay.average(state.nu, square(leaf.gradient) + eps)
        return divide(leaf.direction, sqrt(state.nu))
    require_whole(leaf.gradient)
    # Squares that two sums share would be written out, so the second squares its own copy.
    copy = lax.optimization_barrier(leaf.gradient)
    state.rows = decay.average(state.rows, square(leaf.gradient).mean(axes[0]) + eps)
    state.columns = decay.average(state.columns, square(copy).mean(axes[1]) + eps)
    rows, columns = jnp.expand_dims(state.rows, axes[0]), jnp.expand_dims(state.columns, axes[1])
    overall = sqrt(rows.mean(axes[1], keepdims=True))
    return leaf.direction * divide(overall, sqrt(rows)) * divide(1, sqrt(columns))


def _clip_by_leaf_rms(leaf: Leaf, state: State, threshold: Array) -> Array:
    rms = leaf_rms(leaf.direction_again())
    return leaf.direction * jnp.where(rms > threshold, divide(threshold, rms), 1)


def _scale_by_weight_rms(leaf: Leaf, state: State) -> Array:
    return leaf.direction * jnp.maximum(leaf_rms(leaf.param), 1e-3)


@transformation
def adafactor(
    learning_rate: NonNegative | None = None,
    min_dim_size_to_factor: Count = 128,
    decay_rate: NonNegative = 0.8,
    decay_offset: NonNegative = 0,
    multiply_by_parameter_scale: Flag = True,
    clipping_threshold: NonNegative | None = 1.0,
    momentum: Fraction | None = None,
    *,
    weight_decay_rate: NonNegative | None = None,
    eps: NonNegative = 1e-30,
    factored: Flag = True,
    weight_decay_mask: Mask = None,
    storage: Storage = "float32",
) -> list[Any]:
    """Adafactor: RMSProp that keeps only the row and column means of a matrix's g².

    Args:
        learning_rate: α. `None` means 1.
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        decay_rate: The decay of the averages at step t is 1 - t^-decay_rate.
        decay_offset: The step from which t counts.
        multiply_by_parameter_scale: Whether to multiply each leaf's step by the RMS of its weights.
        clipping_threshold: The largest RMS of a leaf's direction.
        momentum: If given, the decay of an average over the steps.
        weight_decay_rate: The share of the weights to remove at each step, whatever α is.
        eps: Added to g².
        factored: Whether to factor any leaf.
    """
    min_size = min_dim_size_to_factor if factored else None
    parts: list[Any] = [
        make_rule(
            _scale_by_factored_rms,
            {"exponent": decay_rate, "offset": decay_offset, "eps": eps, "min_size": min_size},
            {name: _Factor(k, min_size) for name, k in [("rows", 0), ("columns", 1), ("nu", None)]},
            storage=storage,
            elementwise=True,
        )
    ]
    if clipping_threshold is not None:
        parts.append(make_rule(_clip_by_leaf_rms, {"threshold": clipping_threshold}))
    parts.append(
        scale_by_learning_rate(1 if learning_rate is None else learning_rate, flip_sign=False)
    )
    if multiply_by_parameter_scale:
        parts.append(make_rule(_scale_by_weight_rms))
    if momentum is not None:
        parts.append(scale_by_momentum(momentum, storage=storage))
    if weight_decay_rate is not None:
        parts.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return [*parts, dataclasses.replace(stages_of(scale(-1))[0], role=Role.RATE)]
