"""Norms that do not overflow."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import _cpu
from gradtx._compute.arithmetic import sqrt, square
from gradtx._compute.batching import map_shared
from gradtx._compute.sharding import AxisName, require_whole, shard_axes
from gradtx._precision.rounding import cast


def mean_square(x: Array, axis: int) -> Array:
    """The mean of |x|² along `axis`. It is finite if each square is."""
    return _cpu.sum_along(square(x) * (1 / x.shape[axis]), axis)


def leaf_norms(arrays: tuple[Array, ...], axis_name: AxisName = None) -> list[Array]:
    """The norm of each of a few arrays of one shape, from one pass over what computes them."""
    sums = [(x, shard_axes(x, axis_name)) for x in _cpu.sums(tuple(map(square, arrays)))]
    return [sqrt(lax.psum(x, axes) if axes else x) for x, axes in sums]


def leaf_rms(x: Array) -> Array:
    """The root mean square of a whole leaf."""
    require_whole(x)
    return leaf_norms((x,))[0] * max(x.size, 1) ** -0.5


@jax.jit(static_argnums=1, inline=True)
def tree_norm(arrays: Sequence[Array], axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all `arrays` together. It is finite if they and the true norm are."""
    dtype = jnp.dtype("f8" if any(jnp.finfo(x.dtype).bits > 32 for x in arrays) else "f4")
    if arrays and dtype == "f4" and axis_name is None and _cpu.applies(arrays):
        return _cpu.norm_in_float64(tuple(arrays))
    shrink = 2.0 ** -(jnp.finfo(dtype).maxexp // 2 + 6)  # After it, no sum of squares overflows.

    def sums(x: Array) -> Array:
        parts = [cast(p, dtype) for p in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
        # Without the barrier, XLA may turn (xc)² into x²c² for a scalar.
        small = [lax.optimization_barrier(p * shrink) if x.size == 1 else p * shrink for p in parts]
        return jnp.stack([sum(square(part).sum() for part in both) for both in (parts, small)])

    by_axes = collections.defaultdict(list)
    found = map_shared(sums, [(x,) for x in arrays], (x.shape for x in arrays))
    for x, pair in zip(arrays, found, strict=True):
        by_axes[shard_axes(x, axis_name)].append(pair)
    totals = ((axes, functools.reduce(lax.add, pairs)) for axes, pairs in by_axes.items())
    plain, shrunken = sqrt(
        sum((lax.psum(x, a) if a else x for a, x in totals), jnp.zeros(2, dtype))
    )
    return jnp.where(jnp.isinf(plain), shrunken / shrink, plain)
