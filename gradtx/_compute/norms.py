"""Sums and norms that neither overflow nor need large scratch buffers."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx._compute.arithmetic import sqrt, square
from gradtx._compute.batching import batches
from gradtx._compute.ordering import is_tiny_tree, on_one_cpu
from gradtx._compute.sharding import (
    AxisName,
    mesh_of,
    on_cpu,
    on_one_device,
    require_whole,
    shard_axes,
)
from gradtx._compute.vmapping import any_in_batch, is_batched
from gradtx._precision.rounding import cast, widen

_SHARES_A_KERNEL = 1 << 14
"""For leaves up to this size, starting a kernel costs more than running it."""
_LIBRARY_SUM = 1 << 12
"""From this size XLA hands a plain sum to YNNPACK. Below, it splits one into three kernels."""
_FOLDS = range(8, 21)
"""A shorter fold leaves too much scratch, and XLA does not vectorise a longer one."""


def _squares(group: Sequence[Array], scale: Any = None) -> Array:
    if scale is not None:
        factor = jnp.full_like(group[0], scale)
        group = [lax.mul(x, factor) for x in group]
        if factor.size == 1:  # XLA would turn (xc)² into x²c², which overflows.
            group = lax.optimization_barrier(group)
    return functools.reduce(lax.add, map(square, group))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_together(arrays: tuple[Array, ...], axes: tuple[int, ...]) -> tuple[Array, ...]:
    """Sums arrays in one kernel, into which XLA fuses whatever computes them."""
    zeros = tuple(np.zeros((), x.dtype) for x in arrays)
    if len(arrays) == 1:  # The select changes no result. It hides that this is a plain sum.
        return (lax.reduce(arrays[0], zeros[0], lambda a, b: lax.select(b == b, a + b, b), axes),)
    return lax.reduce(arrays, zeros, lambda a, b: tuple(map(lax.add, a, b)), axes)


@_sum_together.defjvp
def _sum_together_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    return _sum_together(primals[0], axes), tuple(x.sum(axes) for x in tangents[0])


def _divisor(length: int, best: int, shards: int = 1) -> int | None:
    """The fold nearest to `best` that needs no padding and does not cut across shards."""
    fitting = (n for n in _FOLDS if length % (n * shards) == 0)
    return min(fitting, key=lambda n: abs(n - best), default=None)


def _fold(arrays: tuple[Array, ...], axis: int, best: int = 16) -> tuple[Array, ...]:
    """Shortens `axis` of large arrays without changing the sums along it.

    On a CPU this sum is vectorised and fused. A plain one would first write out its operand.
    """
    like = arrays[0]
    before, length, after = like.shape[:axis], like.shape[axis], like.shape[axis + 1 :]
    mesh = mesh_of(like)
    fold = _divisor(length, best, max(mesh.size, 1))
    possible = mesh.empty or (fold and after and not mesh.manual_axes)
    if not (possible and on_cpu() and like.size >= _LIBRARY_SUM):
        return arrays
    if not fold:
        fold, padding = best, [(0, -length % best * (k == axis)) for k in range(like.ndim)]
        arrays = tuple(jnp.pad(x, padding) for x in arrays)
    # The axis that stays last is the one that is vectorised.
    shape, summed = (
        ((*before, -1, fold, *after), axis + 1) if after else ((*before, fold, -1), axis)
    )
    return _sum_together(tuple(x.reshape(shape) for x in arrays), (summed,))


def mean_square(x: Array, axis: int) -> Array:
    """The mean of |x|² along `axis`."""
    return _fold((square(x),), axis)[0].sum(axis) / x.shape[axis]


def leaf_sums(arrays: tuple[Array, ...], fold: int = 16) -> list[Array]:
    """The sum of each of a few real arrays of one shape, from one pass over what computes them.

    The scratch is one part in `fold`. With too many operations for each entry, a long fold is
    not vectorised. A fold of 1 is a plain sum, which suits simple arithmetic on float32 inputs.
    """
    like, local = arrays[0], on_one_device(arrays[0])
    if like.size < _LIBRARY_SUM:
        arrays = _sum_together(arrays, tuple(range(like.ndim))) if local else arrays
    elif fold > 1 and (local or like.ndim == 2):
        rows = like.size // like.shape[-1]
        across = rows < 8 or (local and not _divisor(rows, fold) and _divisor(like.shape[-1], fold))
        arrays = _fold(tuple(x.reshape(rows, -1) for x in arrays), 1 if across else 0, fold)
    return [x.sum() for x in arrays]


def leaf_norms(arrays: tuple[Array, ...], axis_name: AxisName = None) -> list[Array]:
    """The norm of each of a few arrays of one shape, from one pass over what computes them."""
    sums = [(x, shard_axes(x, axis_name)) for x in leaf_sums(tuple(map(square, arrays)))]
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
    """The Euclidean norm of all `arrays` together. It is finite if they and the true norm are."""
    if not (is_tiny_tree(arrays) and on_one_cpu(arrays) and len({x.dtype for x in arrays}) == 1):
        return _joint_norm(arrays, axis_name, _SHARES_A_KERNEL)
    # One sum serves a tiny tree best. Under vmap none of its leaves is small.
    joined = _joint_norm([jnp.concatenate([x.ravel() for x in arrays])], axis_name, math.inf)
    return lax.select(is_batched(joined > 0), _joint_norm(arrays, axis_name, 0), joined)


def _joint_norm(arrays: Sequence[Array], axis_name: AxisName, small_size: float) -> Array:
    """There are two sums of squares: the plain one, and a shrunken one for when that overflows."""
    dtype = jnp.dtype("f8" if any(jnp.finfo(x.dtype).bits > 32 for x in arrays) else "f4")
    local = all(map(on_one_device, arrays))

    def sums(group: list[Array], nudge: Any = 1.0) -> tuple[Array, Array]:
        half, group = group[0].dtype == jnp.float16, [widen(x) for x in group]
        own = _shrink(group[0].dtype)
        both = _squares(group), _squares(group, own * nudge)
        if group[0].size < min(_LIBRARY_SUM, small_size):
            plain, shrunken = leaf_sums(both)
        else:  # YNNPACK would want float16 widened first. Apart, so that XLA can drop either sum.
            plain, shrunken = (leaf_sums((x,))[0] if half else x.sum() for x in both)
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
    small = [x for x in arrays if local and x.size <= small_size]
    # Without the barrier, a later rule would share these squares, and XLA would write them out.
    large = [lax.optimization_barrier(x) for x in arrays if not (local and x.size <= small_size)]
    groups = [[small[i] for i in batch] for batch in batches((x.shape, x.dtype) for x in small)]
    shared = jax.jit(sums)
    pairs = [(group[0], *shared(group)) for group in groups]
    plain_sum = jax.jit(lambda x: sums([x])[0])
    norm = sqrt(total([(x, plain) for x, plain, _ in pairs] + [(x, plain_sum(x)) for x in large]))

    def rescued() -> Array:
        # XLA would share one broadcast of equal factors and write it out, so each is nudged.
        rest = [(x, shared([x], 1 + k / len(large))[1]) for k, x in enumerate(large)]
        shrunken = sqrt(total([(x, value) for x, _, value in pairs] + rest))
        return jnp.where(jnp.isinf(norm), shrunken / _shrink(dtype), norm)

    if large and local and on_cpu():
        return lax.cond(any_in_batch(jnp.isinf(norm)), rescued, lambda: norm)
    # Elsewhere a branch would stall the device or add a collective; a second sum does neither.
    return rescued()
