"""Entry-wise arithmetic whose values and derivatives stay finite at zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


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
