"""A moving average of the weights."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from gradtx._core.decay import Decay
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.rule import Rule, make_rule
from gradtx._core.transformation import transformation
from gradtx._inputs.checks import Fraction
from gradtx._lift.kernel import Leaf
from gradtx._lift.slots import Moment, State


def _average_params(leaf: Leaf, state: State, share: Array) -> Array:
    # The corrected average is what is kept, so weights that stand still are averaged exactly.
    state.average += share * (leaf.param - state.average)
    # Never true. It makes XLA finish reading the old weights before it overwrites them.
    return jnp.where(leaf.count < 0, state.average, leaf.direction)


class AverageParams(Rule):
    """Sees the weights one step late. `share` is the part that the newest ones are still owed."""

    def init(self, plan: Plan) -> Any:
        return super().init(plan) | {"share": jnp.ones((), float)}

    def update(self, flow: Flow, state: Any) -> Any:
        decay = self.numbers["decay"].at(flow.count).advance(state["decay_weight"])
        scalars = {"share": decay.correct(decay.rate), "decay_weight": decay.weight}
        return self.update_with(flow, state, {"share": state["share"]}, scalars)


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
    settings = {"decay": Decay(decay, bias_correction=True)}
    return [tx, make_rule(_average_params, settings, {"average": Moment()}, kind=AverageParams)]
