"""One update from several micro-batches."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.rule import Rule, make_rule
from gradtx._core.stage import Stage, value_at
from gradtx._core.transformation import stages_of, transformation
from gradtx._inputs.checks import Interval, is_traced
from gradtx._inputs.leaves import rebox, unbox
from gradtx._lift.kernel import Leaf, Signal, both_gates
from gradtx._lift.slots import Moment, State
from gradtx._precision.rounding import cast


def _accumulate(leaf: Leaf, state: State, first: Array, steps: Array) -> Array:
    state.buffer = jnp.where(first, 0, state.buffer) + leaf.direction * (1 / steps)
    return state.buffer


class Accumulate(Rule):
    """Builds the mean gradient in a buffer, which the inner chain overwrites with its result.

    That way the branch works in place. The old result lies there until the next window begins.
    """

    def init(self, plan: Plan) -> Any:
        inner = plan.init(self.inner)
        return super().init(plan) | {"micro_step": jnp.zeros((), jnp.int32), "inner": inner}

    def update(self, flow: Flow, state: Any) -> Any:
        leaves, done = flow.plan.leaves, jnp.asarray(state["micro_step"])
        steps = value_at(self.numbers["steps"], jnp.asarray(state["inner"].count))
        boxes = leaves.split(state["buffer"], "the state")
        # A leaf without a gradient now may have had one earlier in the window.
        members = [i for i in flow.plan.select(self.selections) if boxes[i] is not None]
        absent = {i for i in members if i not in flow.signals}
        flow.set_signals({i: Signal(jnp.zeros_like(unbox(boxes[i]))) for i in absent})
        numbers = {"first": done == 0, "steps": steps}
        new = self.update_with(flow, state, numbers, {})
        flow.flush()
        boxes = leaves.split(new["buffer"], "the state")
        means = {i: unbox(boxes[i]) for i in members}
        live = {i: (means[i] != 0).any() for i in absent}

        def finish(means: dict[int, Array], inner: Any) -> tuple[dict[int, Array], Any]:
            signals = {i: Signal(mean, live=live.get(i)) for i, mean in means.items()}
            branch = Flow(flow.plan, signals, flow.has_params, flow.extra, flow.exact)
            inner = branch.run(self.inner, inner)
            branch.flush(last=True)
            return {i: cast(branch.signals[i].direction, x.dtype) for i, x in means.items()}, inner

        due = both_gates(done >= jnp.asarray(steps - 1).astype(jnp.int32), flow.gate)
        operands = means, state["inner"]
        if is_traced(due):
            results, inner = lax.cond(due, finish, lambda *same: same, *operands)
        else:
            results, inner = finish(*operands) if due else operands
        flow.set_signals({i: Signal(x, live=live.get(i)) for i, x in results.items()})
        flow.zero_unless(members, due)
        buffer = [rebox(box, results[i]) if i in results else box for i, box in enumerate(boxes)]
        micro_step = flow.commit(jnp.where(due, 0, done + 1), done)
        return {
            "buffer": leaves.treedef.unflatten(buffer),
            "micro_step": micro_step,
            "inner": inner,
        }


@transformation
def accumulate(tx: optax.GradientTransformation, steps: Interval) -> Stage:
    """Averages `steps` gradients, then runs `tx` once on the mean. The other updates are zero.

    With micro-batches of one size this equals one large batch. Schedules inside `tx` move once for
    each real update. Put clipping inside `tx` to clip the mean rather than each part.

    Args:
        tx: Any transformation.
        steps: The number of micro-steps in an update, or a schedule of the count of real updates.

    Example:
        >>> tx = gradtx.accumulate(gradtx.adamw(1e-3), 8)
    """
    state = {"buffer": Moment()}
    return make_rule(_accumulate, {"steps": steps}, state, kind=Accumulate, inner=stages_of(tx))
