"""The two ends of a chain: reading params and gradients in, and handing updates out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._core.checks import InputError, blame
from gradtx._core.flow import Flow
from gradtx._core.leaves import Leaves, Tree, is_inexact, rebox
from gradtx._core.lifting import Kernel, Leaf, Signal
from gradtx._core.plan import Plan
from gradtx._core.slots import Moment, State, first_moment
from gradtx._core.stage import ChainState, Stage
from gradtx._precision.rounding import cast, compensate, is_narrow


def _compensate(leaf: Leaf, state: State) -> Array:
    assert leaf._param is not None
    update, state.residual = compensate(
        leaf.param, leaf.direction, state.residual, leaf._param.dtype
    )
    return update


def _no_update(param: Any, gradient: Any) -> Array | None:
    """The update that leaves a leaf as it is. `None` where nothing can be added to the leaf."""
    if param is None or jnp.issubdtype(param.dtype, jax.dtypes.prng_key):
        return None
    if param.dtype == jax.dtypes.float0:
        return jnp.zeros(param.shape, jnp.int32)
    return (
        None if gradient is None and param.weak_type and not param.ndim else jnp.zeros_like(param)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """A flat sequence of stages. Two are equal when their settings are."""

    stages: tuple[Stage, ...]
    name: str
    series: bool = False
    """Whether the input is data, in which integers count as numbers."""

    def __hash__(self) -> int:
        return hash(tuple(stage.name for stage in self.stages))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pipeline):
            return NotImplemented
        ours, structure = jax.tree.flatten((self.stages, self.series))
        theirs, other_structure = jax.tree.flatten((other.stages, other.series))
        return structure == other_structure and all(  # type: ignore[operator]
            a is b or (not isinstance(a, jax.Array) and not isinstance(b, jax.Array) and a == b)
            for a, b in zip(ours, theirs, strict=True)
        )

    def plan(self, tree: Tree) -> Plan:
        leaves = Leaves(tree)
        if self.series:
            leaves.arrays = [
                x if x is None or is_inexact(x.dtype) else cast(x, float) for x in leaves.arrays
            ]
        floats = [i for i, x in enumerate(leaves.arrays) if x is not None and is_inexact(x.dtype)]
        return Plan(self.stages, leaves, floats)

    def _narrow(self, plan: Plan) -> list[int]:
        """The leaves whose steps need compensation."""
        narrow = [i for i in plan.trained if is_narrow(plan.leaves.arrays[i].dtype)]
        return narrow if narrow and plan.stepped else []

    def init(self, params: Tree) -> ChainState:
        with blame(self.name):
            plan = self.plan(params)
            leaves, state = plan.leaves, plan.init(self.stages)
            residual = {
                i: rebox(leaves.raw[i], first_moment(Moment(), leaves.arrays[i], "float32"))
                for i in self._narrow(plan)
            }
        if not len(leaves):
            # optax.tree_map_params learns the layout from a leafless tree. Only a leaf here
            # matches both a residual and its absence.
            return state._replace(residual=jnp.zeros(()))
        return state._replace(residual=leaves.tree(residual) if residual else None)

    def update(
        self, grads: Tree, state: ChainState, params: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, ChainState]:
        with blame(self.name):
            plan = self.plan(grads if params is None else params)
            leaves = plan.leaves
            gradients = leaves.arrays if params is None else leaves.match(grads, "gradient")
            signals = {i: Signal(gradients[i]) for i in plan.trained if gradients[i] is not None}
            flow = Flow(plan, signals, params is not None, extra)
            new = flow.run(self.stages, state)
            finished = self._finish(flow, state)
            flow.flush(last=True)
        updates = {}
        for i, param in enumerate(leaves.arrays):
            if i not in flow.signals:
                updates[i] = _no_update(param, gradients[i])
            elif params is None and is_narrow(param.dtype) and plan.stepped:
                updates[i] = flow.signals[i].direction  # No residual: the params are not narrow.
            else:
                updates[i] = cast(flow.signals[i].direction, param.dtype)
        return leaves.tree(updates, boxed=True), new._replace(**finished)

    def _finish(self, flow: Flow, state: ChainState) -> dict[str, Any]:
        """Lines up the compensation of steps on narrow weights."""
        leaves, finished = flow.plan.leaves, dict[str, Any]()
        narrow = [i for i in self._narrow(flow.plan) if i in flow.signals]
        if state.residual is not None and len(leaves):
            if not flow.has_params:
                raise InputError(
                    "the params are None, but small steps on float16 or bfloat16 weights would be "
                    "lost without them. Call update(grads, state, params)."
                )
            flow.count = state.count
            kernel = Kernel(_compensate, slots=(("residual", Moment()),))
            flow.queue(kernel, {}, narrow, {"residual": state.residual}, finished)
        elif narrow and flow.has_params:
            raise InputError(
                f"the parameter {leaves.paths[narrow[0]]!r} is {leaves.arrays[narrow[0]].dtype}, "
                "but the state was made for wider weights. Call init after casting the params."
            )
        return finished
