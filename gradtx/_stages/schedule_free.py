"""The averaging of iterates that takes the place of a decaying learning rate."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, power
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.rule import Rule, make_rule
from gradtx._core.stage import Stage, tick, value_at
from gradtx._inputs.checks import Storage
from gradtx._lift.kernel import Leaf
from gradtx._lift.slots import Moment, State


def _schedule_free(leaf: Leaf, state: State, b1: Array, share: Array, keep: Array) -> Array:
    """With the iterate z, its average x and the params y = b1·x + (1-b1)·z, `lead` holds z - x.

    It is stored before the average takes its `share`; `keep` is what the last step left.
    """
    state.lead = keep * state.lead + leaf.direction_again()
    return b1 * share * state.lead + (1 - b1) * leaf.direction


class ScheduleFree(Rule):
    def init(self, plan: Plan) -> Any:
        scalars = ("top_rate", "total", "keep", "eval_gain")
        return super().init(plan) | {name: jnp.zeros((), float) for name in scalars}

    def update(self, flow: Flow, state: Any) -> Any:
        b1, rate = self.number("b1", flow), value_at(self.numbers["rate"], tick(flow.count))
        top_rate = jnp.maximum(state["top_rate"], rate)
        weight = power(top_rate, self.number("power", flow))
        share = divide(weight, state["total"] + weight)
        numbers = {"b1": b1, "share": share, "keep": state["keep"]}
        scalars = {
            "top_rate": top_rate,
            "total": state["total"] + weight,
            "keep": 1 - share,
            "eval_gain": (b1 - 1) * (1 - share),
        }
        return self.update_with(flow, state, numbers, scalars)


def schedule_free(b1: Any, rate: Any, exponent: Any, storage: Storage) -> Stage:
    """Takes finished steps. Each iterate counts in the average by `rate` to the `exponent`."""
    lead = "float32" if storage == "float32" else "bfloat16"  # It sums steps: int8 is too coarse.
    settings = {"b1": b1, "rate": rate, "power": exponent}
    return make_rule(_schedule_free, settings, {"lead": Moment()}, kind=ScheduleFree, storage=lead)
