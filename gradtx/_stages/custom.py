"""Stages that users write."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from gradtx._core.decay import Decay
from gradtx._core.rule import make_rule
from gradtx._core.transformation import Transformation, assemble
from gradtx._inputs.checks import Finite, Fraction, Storage, blame, check_as
from gradtx._lift.slots import Slot


def lift(
    rule: Callable[..., Array],
    /,
    *,
    state: dict[str, Slot] | None = None,
    storage: Storage = "float32",
    momentum: str | None = None,
    elementwise: bool = False,
    **settings: Any,
) -> Transformation:
    """Makes a transformation from a rule for one array.

    The lift checks shapes, passes over leaves that cannot be trained, computes in at least
    float32, counts steps, evaluates schedules, shards the state and names the leaf in errors.

    Args:
        rule: `rule(leaf, state, **settings)` takes a `Leaf` and a `State` and returns the new
            direction. Define it at the top of a module, so that equal settings compare equal.
        state: For each name, a `Moment`, or a function from the parameter to a first value.
        storage: The format of each `Moment`: "float32", "bfloat16" or "int8".
        momentum: The name of the state that averages the direction, if this is a momentum stage.
        elementwise: Whether the rule is cheap enough for `Leaf.direction_again` to repeat it.
        **settings: Floats, arrays, schedules and `Decay`s reach the rule as scalars of the leaf's
            precision. Anything else must be hashable and arrives as it is.

    Example:
        >>> def signum(leaf, state, decay):
        ...     state.mu = decay.average(state.mu, leaf.direction)
        ...     return jnp.sign(state.mu)
        >>> stage = gradtx.lift(signum, state={"mu": gradtx.Moment()}, decay=gradtx.Decay(0.9))
        >>> tx = gradtx.chain(stage, gradtx.scale_by_learning_rate(1e-3))
    """
    with blame(rule.__name__):
        storage = check_as(Storage, "storage", storage)
        for name, value in settings.items():
            if isinstance(value, Decay):
                keep = check_as(Fraction, name, value.keep)
                settings[name] = dataclasses.replace(value, keep=keep)
            elif isinstance(value, np.floating | np.ndarray | jax.Array):
                settings[name] = check_as(Finite, name, value)
        stage = make_rule(
            rule, settings, state, storage=storage, momentum=momentum, elementwise=elementwise
        )
        return assemble([stage], stage.name)
