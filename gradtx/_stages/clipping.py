"""Stages that bound the direction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx._compute.arithmetic import by_parts
from gradtx._compute.norms import tree_norm
from gradtx._compute.sharding import AxisName
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift, lift_tree
from gradtx._core.signals import Signals
from gradtx._core.state import State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import Limit, checked
from gradtx._inputs.leaves import Leaves, Tree
from gradtx._precision.rounding import cast


def _clip(leaf: Leaf, state: State, max_delta: Array) -> Array:
    return by_parts(lambda x: jnp.clip(x, -max_delta, max_delta), leaf.direction)


@transformation
def clip(max_delta: Limit) -> Transformation:
    """Clips each entry, or its real and imaginary parts, to `[-max_delta, max_delta]`."""
    return lift(_clip, kind="gradient", elementwise=True, max_delta=max_delta)


@checked
def global_norm(updates: Tree, *, axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all float leaves together, in at least float32.

    Args:
        updates: Any tree.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    leaves = Leaves(updates)
    leaves.refuse_unknown(range(len(leaves)))
    return tree_norm([leaves.arrays[i] for i in leaves.floats], axis_name)


@jax.jit(inline=True)
def _shrink_factor(norm: Array, limit: Any) -> Array:
    """The factor that brings `norm` down to `limit`. NaN if `norm` is not finite."""
    limit = cast(limit, norm.dtype)
    within = norm <= limit
    return jnp.where(within, 1, limit) / (jnp.where(within, 1, norm) + 0 * norm)


def _clip_by_global_norm(
    signals: Signals, state: State, max_norm: Any, axis_name: AxisName
) -> Signals:
    state.last_norm = signals.norm(axis_name)
    return signals.scaled(_shrink_factor(state.last_norm, max_norm))


@transformation
def clip_by_global_norm(max_norm: Limit, *, axis_name: AxisName = None) -> Transformation:
    """Scales all leaves by one factor, so that their joint norm is at most `max_norm`.

    Args:
        max_norm: The largest norm to let through.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.

    Example:
        >>> tx = gradtx.clip_by_global_norm(1.0)
        >>> grads = jnp.array([300, 400], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0]
        Array([0.6, 0.8], dtype=float16)
    """
    settings: dict[str, Any] = {"max_norm": max_norm, "axis_name": axis_name}
    settings["bounds_result"] = isinstance(max_norm, float) and max_norm < 1e18
    scalars = {"last_norm": np.float32(0)}
    return lift_tree(_clip_by_global_norm, kind="gradient", scalars=scalars, **settings)
