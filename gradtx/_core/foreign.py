"""Any `(init, update)` pair as a stage: Optax's, or a rule that spans leaves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.stage import Role, Stage
from gradtx._inputs.leaves import Leaves, TreeDef, is_inexact, unbox
from gradtx._precision.rounding import cast, compute_dtype, widen


@functools.lru_cache(maxsize=256)
def _flips(tx: Any, treedef: TreeDef, ranks: tuple[int | None, ...]) -> bool | None:
    """Whether `tx` reverses the gradient of a miniature of the params; `None` if it cannot be seen.

    Nothing else tells a whole optimizer from a stage such as clipping.
    """

    def miniature(size: float) -> Any:
        ramps = (None if n is None else np.arange(1, 2**n + 1).reshape((2,) * n) for n in ranks)
        return treedef.unflatten(x if x is None else jnp.asarray(size * x, "f4") for x in ramps)

    try:
        with jax.ensure_compile_time_eval():
            params, grads = miniature(1.0), miniature(1e3)
            state = tx.init(params)
            updates, _ = optax.with_extra_args_support(tx).update(grads, state, params, value=1.0)
        step, gradient = (
            np.hstack([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (updates, grads)
        )
    except Exception:  # It needs more arguments, or holds traced values.
        return None
    if step.any():
        return bool(step @ gradient < 0)
    # A warm-up from 0 gives -0.0. Plain zeros may come from a stage that is only waiting.
    return True if np.signbit(step).all() else None if jax.tree.leaves(state) else False


class Foreign(Stage):
    """Shows `tx` the chosen leaves, in at least float32, and `None` in place of the rest."""

    tx: Any

    def flips(self, leaves: Leaves) -> bool | None:
        ranks = tuple(
            x.ndim if x is not None and is_inexact(x.dtype) else None for x in leaves.arrays
        )
        return _flips(self.tx, leaves.treedef, ranks)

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


def foreign(tx: Any) -> Stage:
    module, name = (getattr(tx.update, key, None) or "" for key in ("__module__", "__qualname__"))
    role = Role.OPTAX if module.startswith("optax.") else Role.NONE
    is_decay = role is Role.OPTAX and name.startswith("add_decayed_weights.")
    return Foreign(name="foreign", tx=tx, role=Role.UPHILL if is_decay else role)
