"""Stages that bound the direction."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx._compute.norms import tree_norm
from gradtx._compute.sharding import AxisName
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.rule import make_rule
from gradtx._core.stage import Stage
from gradtx._core.transformation import transformation
from gradtx._inputs.checks import Limit, checked
from gradtx._inputs.leaves import Leaves, Tree, is_inexact
from gradtx._lift.kernel import Leaf
from gradtx._lift.slots import State


def _clip(leaf: Leaf, state: State, max_delta: Array) -> Array:
    def clamp(x: Array) -> Array:
        return jnp.clip(x, -max_delta, max_delta)

    x = leaf.direction
    return lax.complex(clamp(x.real), clamp(x.imag)) if jnp.iscomplexobj(x) else clamp(x)


@transformation
def clip(max_delta: Limit) -> Stage:
    """Clips each entry, or its real and imaginary parts, to `[-max_delta, max_delta]`."""
    return make_rule(_clip, {"max_delta": max_delta}, elementwise=True)


@checked
def global_norm(updates: Tree, *, axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all float leaves together, in at least float32.

    Args:
        updates: Any tree.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    arrays = [x for x in Leaves(updates).arrays if x is not None and is_inexact(x.dtype)]
    return tree_norm(arrays, axis_name)


@jax.jit
def shrink_factor(norm: Array, limit: Any) -> Array:
    """The factor that brings `norm` down to `limit`. NaN if `norm` is not finite."""
    within = norm <= limit
    factor = jnp.where(within, 1, jnp.where(within, 1, limit) / jnp.where(within, 1, norm))
    return jnp.where(jnp.isfinite(norm), factor, jnp.nan)


class ClipByGlobalNorm(Stage):
    def init(self, plan: Plan) -> Any:
        return {"last_norm": jnp.zeros((), jnp.float32)}

    def update(self, flow: Flow, state: Any) -> Any:
        members = flow.select(self)
        norm = flow.norm(members, self.option("axis_name"))
        flow.multiply(members, shrink_factor(norm, self.number("max_norm", flow)))
        return flow.commit({"last_norm": norm}, state)


@transformation
def clip_by_global_norm(max_norm: Limit, *, axis_name: AxisName = None) -> Stage:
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
    return ClipByGlobalNorm(
        name="clip_by_global_norm",
        numbers={"max_norm": max_norm},
        options=(("axis_name", axis_name),),
    )
