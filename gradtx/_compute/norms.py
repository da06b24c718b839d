"""Sums and norms that neither overflow nor need large scratch buffers."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx._compute.arithmetic import sqrt, square
from gradtx._compute.batching import batches
from gradtx._compute.sharding import AxisName, mesh_of, on_one_device, require_whole, shard_axes
from gradtx._precision.rounding import cast, widen

_SMALL = 1 << 14
"""For leaves up to this size, starting a kernel costs more than running it."""
_TINY = 1 << 12
"""Below this size XLA splits a plain sum into three kernels."""


def _squares(group: Sequence[Array], scale: Any = None) -> Array:
    if scale is not None:
        factor = jnp.full_like(group[0], scale)
        group = [lax.mul(x, factor) for x in group]
        if factor.size == 1:  # XLA would turn (xc)² into x²c², which overflows.
            group = lax.optimization_barrier(group)
    return functools.reduce(lax.add, map(square, group))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_together(arrays: tuple[Array, ...], axes: tuple[int, ...]) -> tuple[Array, ...]:
    """Sums arrays of squares in one kernel, into which XLA fuses whatever computes them."""
    zeros = tuple(np.zeros((), x.dtype) for x in arrays)
    if len(arrays) == 1:  # XLA splits or hands off what it knows for a plain sum.
        return (lax.reduce(arrays[0], zeros[0], lambda a, b: a + abs(b), axes),)
    return lax.reduce(arrays, zeros, lambda a, b: tuple(map(lax.add, a, b)), axes)


@_sum_together.defjvp
def _sum_together_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    return _sum_together(primals[0], axes), tuple(x.sum(axes) for x in tangents[0])


def leaf_norms(arrays: tuple[Array, ...], axis_name: AxisName = None) -> list[Array]:
    """The norm of each of a few arrays of one shape, from one pass over what computes them."""
    squares, like = tuple(map(square, arrays)), arrays[0]
    mesh = mesh_of(like)
    foldable = like.size >= _TINY and (mesh.empty or (like.ndim == 2 and not mesh.manual_axes))
    rows = like.size // like.shape[-1] if foldable else 0
    shards = max(mesh.size, 1)  # A fold must not cut across them.
    fold = next((n for n in (16, *range(8, 33)) if rows and rows % (n * shards) == 0), None)
    if fold and jax.default_backend() == "cpu":
        # This sum is vectorised and fused. A plain one would first write out its operand.
        folded = tuple(x.reshape(-1, fold, like.shape[-1]) for x in squares)
        squares = _sum_together(folded, (1,))
    elif like.size < _TINY and on_one_device(like):
        squares = _sum_together(squares, tuple(range(like.ndim)))
    sums = [(x.sum(), shard_axes(x, axis_name)) for x in squares]
    return [sqrt(lax.psum(x, axes) if axes else x) for x, axes in sums]


def leaf_rms(x: Array) -> Array:
    """The root mean square of a whole leaf."""
    require_whole(x)
    return leaf_norms((x,))[0] * max(x.size, 1) ** -0.5


def _shrink(dtype: Any) -> float:
    """A factor after which no finite value of `dtype` overflows when squared and summed."""
    return 2.0 ** -(jnp.finfo(dtype).maxexp // 2 + 6)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def tree_norm(arrays: Sequence[Array], axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all `arrays` together. It is finite if they and the true norm are.

    There are two sums of squares: the plain one, and one of shrunken values for when it overflows.
    """
    dtype = jnp.dtype("f8" if any(jnp.finfo(x.dtype).bits > 32 for x in arrays) else "f4")
    local = all(map(on_one_device, arrays))

    def sums(group: list[Array], nudge: Any = 1.0) -> tuple[Array, Array]:
        group = [widen(x) for x in group]
        own = _shrink(group[0].dtype)
        both = _squares(group), _squares(group, own * nudge)
        if local and group[0].size < _TINY:
            plain, shrunken = _sum_together(both, tuple(range(group[0].ndim)))
        else:
            plain, shrunken = map(jnp.sum, both)
        plain, shrunken = cast(plain, dtype), cast(shrunken, dtype)
        shrunken /= nudge**2
        return plain, shrunken if own == _shrink(dtype) else shrunken * (_shrink(dtype) / own) ** 2

    def total(values: Iterable[tuple[Array, Array]]) -> Array:
        by_axes = collections.defaultdict(list)
        for x, value in values:
            by_axes[() if local and axis_name is None else shard_axes(x, axis_name)].append(value)
        parts = [functools.reduce(lax.add, xs) for xs in by_axes.values()]
        parts = [lax.psum(x, axes) if axes else x for axes, x in zip(by_axes, parts, strict=True)]
        return sum(parts, jnp.zeros((), dtype))

    # Small leaves of one shape are added entry by entry first, so that they share a kernel.
    small = [x for x in arrays if local and x.size <= _SMALL]
    # Without the barrier, a later rule would share these squares, and XLA would write them out.
    large = [lax.optimization_barrier(x) for x in arrays if not (local and x.size <= _SMALL)]
    groups = [[small[i] for i in batch] for batch in batches((x.shape, x.dtype) for x in small)]
    shared = jax.jit(sums)
    pairs = [(group[0], *shared(group)) for group in groups]
    plain_sum = jax.jit(lambda x: sums([x])[0])
    norm = sqrt(total([(x, plain) for x, plain, _ in pairs] + [(x, plain_sum(x)) for x in large]))

    def rescaled() -> Array:
        # XLA would share one broadcast of equal factors and write it out, so each is nudged.
        rest = [(x, shared([x], 1 + k / len(large))[1]) for k, x in enumerate(large)]
        return sqrt(total([(x, shrunken) for x, _, shrunken in pairs] + rest)) / _shrink(dtype)

    if large and local and jax.default_backend() == "cpu":
        return lax.cond(jnp.isinf(norm), rescaled, lambda: norm)
    # Elsewhere a branch would stall the device or add a collective; a second sum does neither.
    return jnp.where(jnp.isinf(norm), rescaled(), norm)
