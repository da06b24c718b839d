"""A moving average of the weights."""

from typing import Any

import optax
from jax import Array

from gradtx import _cpu
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.state import Moment, State
from gradtx._core.transformation import transformation
from gradtx._inputs.checks import Fraction
from gradtx._precision.rounding import add_dithered


def _average_params(leaf: Leaf, state: State, share: Array) -> Array:
    # The corrected average is what is kept, so weights that stand still are averaged exactly.
    change = share * (leaf.param - state.average)
    state.average = add_dithered(state.average, change, leaf.count)
    return _cpu.after(state.average, leaf.direction, leaf.count)


def _owed_share(count: Array, state: State, decay: Decay) -> dict[str, Array]:
    """The rule sees the weights one step late. `share` is what the newest ones are still owed."""
    owed, state.share = state.share, decay.correct(decay.rate)
    return {"share": owed}


@transformation
def average_params(tx: optax.GradientTransformation, decay: Fraction = 0.999) -> list[Any]:
    """Runs `tx`, and keeps a bias-corrected moving average of the weights after each step.

    Training is unchanged. `eval_params` reads the average, which is kept in at least float32.

    Example:
        >>> tx = gradtx.average_params(gradtx.sgd(1.0), 0.5)
        >>> params = jnp.zeros(())
        >>> state = tx.init(params)
        >>> for grads in [-1.0, -3.0]:
        ...     updates, state = tx.update(grads, state, params)
        ...     params = gradtx.apply_updates(params, updates)
        >>> float(params), round(float(gradtx.eval_params(state, params)), 3)
        (4.0, 3.0)
    """
    average = lift(
        _average_params,
        kind="gradient",
        state={"average": Moment()},
        scalars={"share": 1.0},
        prepare=_owed_share,
        every_step=True,
        decay=Decay(decay, bias_correction=True, dithered=True),
    )
    return [tx, average]
