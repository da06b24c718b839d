"""Any `(init, update)` pair as a stage: Optax's, or a rule that spans leaves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx._core.flow import Flow
from gradtx._core.leaves import unbox
from gradtx._core.plan import Plan
from gradtx._core.stage import Stage
from gradtx._precision.rounding import cast, compute_dtype, widen


@functools.lru_cache(maxsize=256)
def _descends(tx: Any) -> bool:
    """Whether `tx` answers a positive gradient with anything but a positive number.

    Nothing else tells a whole optimizer from a stage such as clipping. Those that cannot run on
    one bare array, because they need a certain tree or extra arguments, are whole optimizers.
    """
    try:
        with jax.ensure_compile_time_eval():
            param = jnp.ones((2, 2))
            update, _ = tx.update(param * 1e3, tx.init(param), param)
            return not bool((update > 0).all())
    except Exception:
        return True


class Foreign(Stage):
    """Shows `tx` the chosen leaves, in at least float32, and `None` in place of the rest."""

    tx: Any

    def descends(self) -> bool:
        return _descends(self.tx)

    def init(self, plan: Plan) -> Any:
        return self.tx.init(self._params(plan, plan.select(self.selections)))

    def _params(self, plan: Plan, members: list[int]) -> Any:
        return plan.leaves.tree({i: widen(plan.leaves.arrays[i]) for i in members}, boxed=True)

    def update(self, flow: Flow, state: Any) -> Any:
        plan, members = flow.plan, flow.select(self)
        leaves, shown = plan.leaves, plan.select(self.selections)
        if len(shown) > len(members):
            # Leaves whose gradient is None get zeros if the state has a place for them.
            full = jax.eval_shape(lambda: self.init(plan))
            shown = shown if len(jax.tree.leaves(full)) == len(jax.tree.leaves(state)) else members
        given = dict(zip(members, flow.directions(members), strict=True))
        dtypes = {i: compute_dtype(leaves.arrays[i].dtype) for i in shown}
        directions = {
            i: cast(given[i], dtype) if i in given else jnp.zeros_like(leaves.arrays[i], dtype)
            for i, dtype in dtypes.items()
        }
        params = self._params(plan, shown) if flow.has_params else None
        tx = optax.with_extra_args_support(self.tx)
        result, new = tx.update(leaves.tree(directions, boxed=True), state, params, **flow.extra)
        results = leaves.split(result, f"the result of {self.name}")
        flow.replace({i: unbox(results[i]) for i in members})
        return new if flow.gate is None else flow.commit(new, state)
