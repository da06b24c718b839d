"""Small steps on weights narrower than float32, when the caller does the addition.

The state keeps each weight's exact value: as a float32 or, under narrow storage, as 16 of its low
bits. Unlike Kahan's residual, both let XLA update the state and the weight in place.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._precision.rounding import bits_of, from_bits, round_to, widen
from gradtx._precision.storage import SMALL_LEAF


def to_keep(exact: Array, storage: str) -> Array:
    """What the state holds for the float32 `exact`."""
    if storage == "float32" or exact.size < SMALL_LEAF:
        return exact
    # Bits 1 to 16, to nearest even. Bit 16 is a bfloat16's last, so the two overlap.
    bits = bits_of(exact)
    return ((bits + ((bits >> 1) & 1)) >> 1).astype(jnp.uint16)


def recall(kept: Array, near: Array) -> Array:
    """The value that `kept` stands for, given any within one bfloat16 step of it."""
    if kept.dtype != jnp.uint16:
        return kept
    magnitude = bits_of(jnp.abs(near)).astype(jnp.int32)
    gap = (2 * kept.astype(jnp.int32) - magnitude) << 15 >> 15
    value = from_bits(jnp.maximum(magnitude + gap, 0))
    return jnp.where(jnp.isfinite(near), jnp.copysign(value, near), near)


def exact_weight(param: Array, kept: Array) -> Array:
    """`param` with the digits that its dtype rounded away.

    They count only while they still round to it, so a weight that the caller has loaded, clipped
    or left as it was is taken as it stands.
    """
    weight = widen(param)
    exact = recall(kept, weight)
    return jnp.where(round_to(exact, param.dtype) == weight, exact, weight)


def in_range(x: Array, dtype: Any) -> Array:
    """`x`, but a finite value stops at the largest that float16 can hold."""
    if dtype != jnp.float16:
        return x
    top = float(jnp.finfo(dtype).max)
    return jnp.where(jnp.isinf(x), x, jnp.clip(x, -top, top))


def update_toward(param: Any, exact: Array) -> Array:
    """The update that takes `param` to the value of its dtype that is nearest to `exact`."""
    weight, target = widen(param), round_to(exact, param.dtype)
    return jnp.where(target == weight, 0, in_range(target - weight, param.dtype))
