"""Small steps on weights narrower than float32, when the caller does the addition.

Each function takes the weight widened to float32, and its own `dtype`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._precision.rounding import round_to


def exact_weight(weight: Array, kept: Array, dtype: Any) -> Array:
    """The weight with the digits that its dtype rounded away.

    `kept` is the exact result of the last step. It counts only while it still rounds to `weight`,
    so a weight that the caller has loaded, clipped or left as it was is taken as it stands.
    """
    return jnp.where(round_to(kept, dtype) == weight, kept, weight)


def update_toward(weight: Array, exact: Array, dtype: Any) -> Array:
    """The update that takes `weight` to the value of `dtype` nearest to `exact`."""
    target = round_to(exact, dtype)
    return round_to(jnp.where(target == weight, 0, target - weight), dtype)
