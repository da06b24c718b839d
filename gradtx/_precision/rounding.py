"""Dtypes for arithmetic, and rounding that the compiler cannot remove."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

GOLDEN = np.uint32(0x9E3779B9)
"""Its multiples fill the range of uint32 more evenly than random numbers do."""


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.cache
def is_narrow(dtype: Any) -> bool:
    """Whether `dtype` is a float with fewer bits than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def compute_dtype(dtype: Any) -> Any:
    """The dtype in which a leaf of `dtype` is updated: its own, but at least float32."""
    return dtype if is_inexact(dtype) and dtype.itemsize >= 4 else jnp.dtype("f4")


def real_dtype(dtype: Any) -> Any:
    """The dtype of the magnitude of a value of `dtype`."""
    return jnp.finfo(dtype).dtype


def cast(x: Any, dtype: Any) -> Array:
    """`x` as an array of `dtype`, adding nothing to the trace if it is one already."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type:
        return x
    return jnp.asarray(x, dtype)


def widen(x: Array) -> Array:
    """`x` in its compute dtype."""
    return cast(x, compute_dtype(x.dtype))


def round_to(x: Array, dtype: Any) -> Array:
    """The value of `dtype` nearest to `x`, still as float32.

    XLA may drop a narrow-then-widen pair of casts; it must keep `reduce_precision`.
    """
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if info.nexp == 8:
        return rounded
    # reduce_precision flushes subnormals to zero, but float16 arithmetic keeps them.
    spacing = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


def bits_of(x: Array) -> Array:
    """The bit pattern of `x` as a float32."""
    return lax.bitcast_convert_type(cast(x, jnp.float32), jnp.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def add_dithered(total: Array, change: Array, count: Array) -> Array:
    """`total + change`, rounded up or down by step so that even tiny changes add up."""
    if total.dtype == jnp.complex64:
        parts = (add_dithered(part(total), part(change), count) for part in (jnp.real, jnp.imag))
        return lax.complex(*parts)
    if total.dtype != jnp.float32:
        return total + change
    noise = (count.astype(jnp.uint32) * GOLDEN).astype(jnp.float32) * 2.0**-32 - 0.5
    spacing = from_bits(bits_of(lax.stop_gradient(total)) & 0x7F800000) * 2.0**-23
    return total + (change + jnp.where(change == 0, 0, noise * spacing))
