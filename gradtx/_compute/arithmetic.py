"""Entry-wise arithmetic whose values and derivatives stay finite at zero."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx._precision.rounding import real_dtype


def square(x: Array) -> Array:
    """|x|², for real or complex `x`."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else lax.mul(x, x)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """The square root, with a derivative of 0 at 0 so that meta-gradients stay finite."""
    return lax.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = sqrt(primals[0])
    return root, tangents[0] * jnp.where(root == 0, 0, divide(0.5, root))


def divide(x: Any, y: Array) -> Array:
    """`x / y`, except that a `y` of 0 counts as 1, which makes 0/0 come out as 0."""
    return x / jnp.where(y == 0, 1, y)


def power(x: Array, exponent: Any) -> Array:
    """`x ** exponent` where `x` is above 0, and 0 elsewhere."""
    return jnp.where(x > 0, jnp.where(x > 0, x, 1) ** exponent, 0)


def by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    """`function` of a real `x`, or of each part of a complex one."""
    return lax.complex(function(x.real), function(x.imag)) if jnp.iscomplexobj(x) else function(x)


def bounded(x: Array) -> Array:
    """`x`, cut off where its square would overflow."""
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp // 2 - 2 - jnp.iscomplexobj(x))
    top = np.array(limit, real_dtype(x.dtype))
    return by_parts(lambda part: lax.clamp(-top, part, top), x)


def saturated(x: Array) -> Array:
    """`x`, with the largest finite value wherever it has overflowed."""
    top = jnp.finfo(x.dtype).max
    return by_parts(lambda part: jnp.where(jnp.isinf(part), jnp.sign(part) * top, part), x)


@jax.jit(inline=True)
def tick(count: Array, gate: Any = None) -> Array:
    """`count` plus one, unless `gate` is false or the count would overflow."""
    room = count < jnp.iinfo(jnp.int32).max
    return count + (room if gate is None else room & gate).astype(jnp.int32)
