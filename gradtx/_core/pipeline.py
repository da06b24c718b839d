"""The two ends of a chain: reading params and gradients in, and handing updates out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.sharding import onto_mesh
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.stage import ChainState, Stage, walk
from gradtx._inputs.checks import InputError, blame, is_traced
from gradtx._inputs.leaves import Leaves, Tree, is_inexact
from gradtx._lift.kernel import Kernel, Leaf, Signal
from gradtx._lift.slots import State
from gradtx._precision.compensation import exact_weight, recall, to_keep, update_toward
from gradtx._precision.rounding import cast, is_narrow, widen


@dataclasses.dataclass(frozen=True)
class _Exact:
    """Declares the state behind a narrow weight."""

    storage: str

    def __call__(self, param: Array) -> Array:
        return to_keep(widen(param), self.storage)


def _compensate(leaf: Leaf, state: State, storage: str) -> Array:
    param = leaf._param
    assert param is not None
    step = leaf.direction if storage == "float32" else leaf.direction_again()
    state.exact = to_keep(exact_weight(param, state.exact) + step, storage)
    return update_toward(param, recall(state.exact, leaf.param + leaf.direction))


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
        if self._is_traced() or other._is_traced():
            return self is other
        return (self.stages, self.series) == (other.stages, other.series)

    def _is_traced(self) -> bool:
        return any(map(is_traced, jax.tree.leaves([s.numbers for s in walk(self.stages)])))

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

    def _storage(self) -> str:
        """Exact weights are packed if any moments are."""
        narrow = any(
            getattr(stage, "storage", "float32") != "float32" for stage in walk(self.stages)
        )
        return "bfloat16" if narrow else "float32"

    def init(self, params: Tree) -> ChainState:
        with blame(self.name):
            plan = self.plan(params)
            leaves, state = plan.leaves, plan.init(self.stages)
            narrow = {i: leaves.arrays[i] for i in self._narrow(plan)}
            first = _Exact(self._storage())
            exact = {i: first(x) for i, x in narrow.items()}
        if not len(leaves):
            # optax.tree_map_params learns the layout from a leafless tree. Only a leaf here
            # matches both a tree and its absence.
            return state._replace(exact=jnp.zeros(()))
        state = state._replace(exact=leaves.tree(exact, boxed=True) if exact else None)
        return onto_mesh(state, leaves.arrays)

    def update(
        self, grads: Tree, state: ChainState, params: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, ChainState]:
        with blame(self.name):
            plan = self.plan(grads if params is None else params)
            leaves = plan.leaves
            gradients = leaves.arrays if params is None else leaves.match(grads, "gradient")
            signals = {i: Signal(gradients[i]) for i in plan.trained if gradients[i] is not None}
            flow = Flow(plan, signals, params is not None, extra, getattr(state, "exact", None))
            new = flow.run(self.stages, state)
            finished = self._finish(flow, state)
            flow.flush(last=True)
        updates = {}
        for i, param in enumerate(leaves.arrays):
            if i not in flow.signals:
                updates[i] = _no_update(param, gradients[i])
            elif params is None and is_narrow(param.dtype) and plan.stepped:
                updates[i] = flow.signals[i].direction  # The params are wider than this gradient.
            else:
                updates[i] = cast(flow.signals[i].direction, param.dtype)
        return leaves.tree(updates, boxed=True), new._replace(**finished)

    def _finish(self, flow: Flow, state: ChainState) -> dict[str, Any]:
        """Lines up the compensation of steps on narrow weights."""
        leaves, finished = flow.plan.leaves, dict[str, Any]()
        narrow = [i for i in self._narrow(flow.plan) if i in flow.signals]
        if state.exact is not None and len(leaves):
            if not flow.has_params:
                raise InputError(
                    "the params are None, but small steps on float16 or bfloat16 weights would be "
                    "lost without them. Call update(grads, state, params)."
                )
            flow.count = state.count
            storage = self._storage()
            options, slots = (("storage", storage),), (("exact", _Exact(storage)),)
            kernel = Kernel(_compensate, options, slots, storage, keeps_dtype=True)
            flow.queue(kernel, {}, narrow, flow.open({"exact": state.exact}, ["exact"], finished))
        elif narrow and flow.has_params:
            raise InputError(
                f"the parameter {leaves.paths[narrow[0]]!r} is {leaves.arrays[narrow[0]].dtype}, "
                "but the state was made for wider weights. Call init after casting the params."
            )
        return finished
