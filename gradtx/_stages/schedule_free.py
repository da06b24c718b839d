"""The averaging of iterates that takes the place of a decaying learning rate."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, power
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.state import Moment, State
from gradtx._core.transformation import Transformation
from gradtx._inputs.checks import Storage


def _schedule_free(leaf: Leaf, state: State, b1: Array, share: Array, keep: Array) -> Array:
    """With the iterate z, its average x and the params y = b1·x + (1-b1)·z, `lead` holds z - x.

    It is stored before the average takes its `share`; `keep` is what the last step left. Without
    a gradient y stays put, so x must not take that share.
    """
    keep = jnp.where(leaf.has_gradient, keep, divide(keep, 1 - share))
    state.lead = keep * state.lead + leaf.direction_again()
    return b1 * share * state.lead + (1 - b1) * leaf.direction


def _weigh_iterate(count: Array, state: State, b1: Array, rate: Array, exponent: Array) -> Any:
    state.top_rate = jnp.maximum(state.top_rate, rate)
    weight, keep = power(state.top_rate, exponent), state.keep
    state.total += weight
    share = divide(weight, state.total)
    state.keep, state.eval_gain = 1 - share, (b1 - 1) * (1 - share)
    return {"b1": b1, "share": share, "keep": keep}


def schedule_free(b1: Any, rate: Any, exponent: Any, storage: Storage) -> Transformation:
    """Takes finished steps. Each iterate counts in the average by `rate` to the `exponent`."""
    return lift(
        _schedule_free,
        kind="gradient",
        state={"lead": Moment()},
        storage="float32" if storage == "float32" else "bfloat16",  # int8 is too coarse for a sum.
        scalars=dict.fromkeys(["top_rate", "total", "keep", "eval_gain"], 0.0),
        prepare=_weigh_iterate,
        every_step=True,
        b1=b1,
        rate=rate,
        exponent=exponent,
    )
