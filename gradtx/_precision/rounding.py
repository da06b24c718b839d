"""Dtypes for arithmetic, and rounding that the compiler cannot remove."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def is_narrow(dtype: Any) -> bool:
    """Whether `dtype` is a float with fewer bits than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def compute_dtype(dtype: Any) -> Any:
    """The dtype in which a leaf of `dtype` is updated: its own, but at least float32."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else jnp.dtype("f4")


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
