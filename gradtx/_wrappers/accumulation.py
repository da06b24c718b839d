"""One update from several micro-batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift_tree
from gradtx._core.signals import Signals
from gradtx._core.state import Moment, State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import Interval, value_at
from gradtx._precision.rounding import cast


def _add_to_mean(leaf: Leaf, state: State, keep: Array, share: Array) -> None:
    state.buffer = jnp.where(keep == 0, 0, keep * state.buffer) + share * leaf.direction


@jax.jit(inline=True)
def _window(micro_step: Array, steps: Any) -> tuple[Array, Array, Array, Array]:
    """The factors on the buffer and the gradient, whether the window ends, and the next position.

    A position of -k says that the buffer is the mean of k gradients. Checkpoints may also hold
    +k, which says that it is their sum over `steps`.
    """
    done, steps = jnp.abs(micro_step), cast(steps, float)
    share = 1 / (cast(done, float) + 1)
    keep = share * jnp.where(micro_step > 0, steps, cast(done, float))
    is_due = cast(done, float) + 2 > steps
    return keep, share, is_due, jnp.where(is_due, 0, -done - 1)


def _accumulate(signals: Signals, state: State, steps: tuple[Any]) -> Signals:
    """Builds the mean gradient in a buffer, which the inner chain overwrites with its result."""
    length = value_at(*steps, signals.inner_count)
    keep, share, is_due, state.micro_step = _window(state.micro_step, length)
    signals, _ = signals.visit(_add_to_mean, keep=keep, share=share)
    return signals.branched(is_due, "buffer")


@transformation
def accumulate(tx: optax.GradientTransformation, steps: Interval) -> Transformation:
    """Averages `steps` gradients, then runs `tx` once on the mean. The other updates are zero.

    With micro-batches of one size this equals one large batch. Schedules inside `tx` move once for
    each real update. Put clipping inside `tx` to clip the mean rather than each part.

    Args:
        tx: Any transformation.
        steps: The number of micro-steps in an update, or a schedule of the count of real updates.

    Example:
        >>> tx = gradtx.accumulate(gradtx.adamw(1e-3), 8)
    """
    return lift_tree(
        _accumulate,
        kind="gradient",
        inner=tx,
        state={"buffer": Moment()},
        scalars={"micro_step": np.int32(0)},
        every_step=True,
        steps=(steps,),  # In a tuple, so that a schedule arrives as it is.
    )
