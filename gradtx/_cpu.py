"""What only helps XLA on a CPU. Every function here is plain JAX unless `applies` holds.

jaxlib 0.10.2 to 0.12.2 need these. Each docstring gives the gain, which is mostly a scratch buffer
the size of the params. `tests/test_scratch.py` shows whether a later jaxlib still does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LIBRARY_SUM = 1 << 12
"""From this size XLA hands a plain sum to YNNPACK. Below, it splits one into three kernels."""
_FOLDS = range(8, 21)
"""A shorter fold leaves too much scratch, and XLA does not vectorise a longer one."""
_HUGE = 1 << 18
_BULKY = 1 << 16
_LANES = 4


def is_one_cpu() -> bool:
    """With more devices, `jit(in_shardings=...)` may partition arrays whose types show no mesh."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def applies(*trees: Any) -> bool:
    """The gate: whether the program runs on one CPU, and these arrays have no mesh."""
    return is_one_cpu() and all(jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves(trees))


def recomputed(value: Array, compute: Callable[[Any], Array], inputs: Any) -> Array:
    """`value`, which `compute(inputs)` also gives. XLA writes out a costly value that it reads
    twice, and computing it again saves that buffer, as in LAMB and Adafactor."""
    return compute(lax.optimization_barrier(inputs)) if applies(value) else value


def after(earlier: Array, value: Array, count: Array) -> Array:
    """`value`, once `earlier` is computed, so that XLA need not copy the weights that it read."""
    return jnp.where(count < 0, earlier, value) if applies(value) else value


def open_gate(like: Array, count: Array) -> Array | None:
    """Always true. Without a gate XLA copies packed state, to encode it a second time."""
    return count >= 0 if applies(like) else None


def largest(x: Array, least: Any, axes: Sequence[int]) -> Array:
    """A maximum. XLA would hand a plain one to a library, and write out its operand first."""
    if not applies(x):
        return lax.reduce(x, least, lax.max, axes)
    return lax.reduce(x, least, lambda a, b: lax.select(a > b, a, b), axes)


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


def _divisor(length: int, best: int) -> int | None:
    """The fold nearest to `best` that needs no padding."""
    return min((n for n in _FOLDS if length % n == 0), key=lambda n: abs(n - best), default=None)


def _folded(arrays: tuple[Array, ...], axis: int, best: int) -> tuple[Array, ...]:
    """Shortens `axis` about `best` times, without changing the sums along it."""
    shape = arrays[0].shape
    if not (fold := _divisor(shape[axis], best)):
        fold, padding = best, [(0, -n % best * (k == axis)) for k, n in enumerate(shape)]
        arrays = tuple(jnp.pad(x, padding) for x in arrays)
    # The axis that stays last is the one that is vectorised.
    is_last = axis == len(shape) - 1
    split = (*shape[:axis], *((fold, -1) if is_last else (-1, fold)), *shape[axis + 1 :])
    return _sum_together(tuple(x.reshape(split) for x in arrays), (axis if is_last else axis + 1,))


def sum_along(x: Array, axis: int) -> Array:
    """A plain sum would first write out `x`. This one's scratch is a sixteenth of that."""
    return (_folded((x,), axis, 16)[0] if x.size >= _LIBRARY_SUM and applies(x) else x).sum(axis)


def sums(arrays: tuple[Array, ...], fold: int = 16) -> list[Array]:
    """The sum of each of a few real arrays of one shape, from one pass over what computes them.

    The scratch is one part in `fold`. With many operations for each entry, take a short one.
    A fold of 1 is a plain sum, which suits simple arithmetic on arrays that are in memory.
    """
    like = arrays[0]
    if applies(arrays) and like.size < _LIBRARY_SUM:
        arrays = _sum_together(arrays, tuple(range(like.ndim)))
    elif applies(arrays) and fold > 1:
        rows = like.size // like.shape[-1]
        across = rows < 8 or (not _divisor(rows, fold) and _divisor(like.shape[-1], fold))
        arrays = _folded(tuple(x.reshape(rows, -1) for x in arrays), 1 if across else 0, fold)
    return [x.sum() for x in arrays]


@jax.jit(static_argnums=1)
def _sum_of_squares(x: Array, dtype: Any) -> Array:
    wide = lax.convert_element_type(x, dtype)
    total = sums((wide * wide,), 16 if x.dtype == jnp.float16 else 1)[0]  # YNNPACK lacks float16.
    return lax.convert_element_type(total, np.float64)


@jax.custom_jvp
def norm_in_float64(arrays: tuple[Array, ...]) -> Array:
    """The joint norm as a float32. float64 saves a second sum for when the first overflows, and
    small leaves share one, which leaves fewer kernels to compile."""
    parts = [p for x in arrays for p in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    small = [x.ravel().astype(np.float32) for x in parts if x.size < _LIBRARY_SUM]
    medium = [x for x in parts if _LIBRARY_SUM <= x.size < _HUGE]
    # Without the barrier a later rule would share their widening, and XLA would write that out.
    huge = [lax.optimization_barrier(x) for x in parts if x.size >= _HUGE]

    def total(arrays: list[Array], dtype: Any) -> Array:
        return functools.reduce(lax.add, (_sum_of_squares(x, dtype) for x in arrays))

    with jax.enable_x64():
        squares = total([*medium, jnp.concatenate([jnp.zeros(1, "f4"), *small])], np.float64)
        if huge:  # For these float32 is 1.5 times as fast, which repays a branch.
            quick = total(huge, np.float32)
            squares += lax.cond(jnp.isinf(quick), lambda: total(huge, np.float64), lambda: quick)
        return lax.convert_element_type(lax.sqrt(squares), np.float32)


@norm_in_float64.defjvp
def _norm_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    norm = norm_in_float64(*primals)
    slope = jnp.zeros_like(norm)
    for x, dx in zip(*primals, *tangents, strict=True):
        x, dx = (y if jnp.iscomplexobj(y) else y.astype(norm.dtype) for y in (x, dx))
        slope += (x.conj() / jnp.where(norm == 0, 1, norm).astype(x.dtype) * dx).real.sum()
    return norm, slope


def needs_lanes(matrices: Sequence[Array]) -> bool:
    """XLA starts on all matrices at once, and keeps all of their temporaries alive together."""
    return applies(matrices) and sum(x.size for x in matrices) >= _BULKY * len(matrices)


def in_lane(x: Array, finished: Sequence[Array]) -> Array:
    """`x`, once all but the last few of `finished` are computed.

    A barrier would be gone before scheduling, so the wait is a test that is always true.
    """
    if len(finished) < _LANES:
        return x
    corner = finished[-_LANES][(0,) * finished[-_LANES].ndim]
    return jnp.where((corner == 0) | (corner != 0), x, 0)
