"""The two ends of a chain: reading params and gradients in, and handing updates out."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradtx._compute.sharding import computable, onto_mesh, sharded_like, spec_of
from gradtx._core.chain import run_chain
from gradtx._core.layout import check_state, init_chain
from gradtx._core.leaf import Leaf, Signal
from gradtx._core.pairs import Chain
from gradtx._core.place import Call, Place
from gradtx._core.plan import Plan
from gradtx._core.signals import settle
from gradtx._core.stage import ChainState, Definition, Stage, walk
from gradtx._core.state import SlotFunction, State
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves, Tree, check_fit, unbox
from gradtx._precision.compensation import in_range, recall, to_keep, update_toward
from gradtx._precision.rounding import cast, compute_dtype, is_inexact, widen


def plan_for(chain: Chain, tree: Tree) -> Plan:
    leaves = Leaves(tree)
    leaves.arrays = list(map(computable, leaves.arrays))
    if chain.is_series:
        leaves.arrays = [
            x if x is None or is_inexact(x.dtype) else cast(x, float) for x in leaves.arrays
        ]
    return Plan(chain.stages, leaves)


def _stand_in(x: Any) -> Any:
    """An array for a leaf that is only a shape. State that is copied from it shows as NaN."""
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    if not is_inexact(x.dtype):
        return 0
    on_devices = not isinstance(getattr(x.sharding, "mesh", None), jax.sharding.AbstractMesh)
    return jnp.full(x.shape, jnp.nan, x.dtype, device=x.sharding if on_devices else None)


def init(chain: Chain, params: Tree) -> ChainState:
    with jax.transfer_guard("allow"):  # For the settings, which are Python numbers.
        plan = plan_for(chain, jax.tree.map(_stand_in, params))
        leaves, storage = plan.leaves, _exact_storage(chain)
        leaves.refuse_unknown(range(len(leaves)))
        state = init_chain(plan, chain.stages)
        if not len(leaves):
            # optax.tree_map_params learns the layout from a leafless tree. Only a leaf here
            # matches both a tree and its absence.
            return state._replace(exact=jnp.zeros(()))
        exact = {i: to_keep(widen(leaves.arrays[i]), storage) for i in plan.narrow()}
        state = state._replace(exact=leaves.tree(exact, boxed=True) if exact else None)
        return onto_mesh(state, leaves.arrays)


def update(
    chain: Chain, grads: Tree, state: ChainState, params: Tree, extra: dict[str, Any]
) -> tuple[Tree, ChainState]:
    plan = plan_for(chain, grads if params is None else params)
    leaves, gradients = plan.leaves, _gradients(plan, grads, params)
    signals = {
        i: Signal(computable(gradients[i])) for i in plan.trained if gradients[i] is not None
    }
    check_state(chain.stages, state)
    exact = [None] * len(leaves)
    if state.exact is not None and len(leaves):
        exact = [unbox(x) for x in leaves.split(state.exact, "the state")]
    call = Call(plan, params is not None, exact, extra)
    with jax.transfer_guard("allow"):
        last = _compensation(chain, call, state)
        signals, state, _ = run_chain(call, chain.stages, state, signals, last=last)
        dtypes = {i: leaves.arrays[i].dtype for i in signals}
        if params is None and plan.ends_in_step is not False:  # They may be wider than a gradient.
            dtypes = {i: compute_dtype(dtype) for i, dtype in dtypes.items()}
        updates: dict[int, Any] = settle(signals, dtypes)
        for i, param in enumerate(leaves.arrays):
            if i not in updates:
                updates[i] = _no_update(param, gradients[i])
            elif params is not None and updates[i].shape != param.shape:
                check_fit(f"the gradient for {leaves.paths[i]!r}", param, updates[i])
            if (given := unbox(leaves.raw[i])) is not param and isinstance(given, jax.Array):
                is_reduced = spec_of(given).reduced
                updates[i] = sharded_like(updates[i], given) if is_reduced else updates[i]
    return leaves.tree(updates, boxed=True), state


def _gradients(plan: Plan, grads: Tree, params: Tree) -> list[Any]:
    """The gradient of each leaf. A foreign stage may be given one for each example."""
    if params is None:
        plan.leaves.refuse_unknown(range(len(plan.leaves)))
        return plan.leaves.arrays
    if isinstance(params, optax.LookaheadParams) and not isinstance(grads, optax.LookaheadParams):
        raise InputError(
            "optax.lookahead takes gradients for half of its params, so it cannot be a stage. "
            "Put it outermost: optax.lookahead(gradtx.chain(...), ...)."
        )
    per_example = plan.meeting(lambda stages: any(stage.form == "foreign" for stage in stages))
    return plan.leaves.match(grads, "gradient", per_example)


def _no_update(param: Any, gradient: Any) -> Array | None:
    """The update that leaves a leaf as it is. `None` where nothing can be added to the leaf."""
    if param is None or jnp.issubdtype(param.dtype, jax.dtypes.prng_key):
        return None
    if param.dtype == jax.dtypes.float0:
        return jnp.zeros(param.shape, jnp.int32)
    is_python_number = param.weak_type and not param.ndim
    return None if gradient is None and is_python_number else jnp.zeros_like(param)


def _exact_storage(chain: Chain) -> str:
    """Exact weights are packed if any moments are."""
    is_packed = any(stage.definition.storage != "float32" for stage in walk(chain.stages))
    return "bfloat16" if is_packed else "float32"


def _compensate(leaf: Leaf, state: State, storage: str) -> Array:
    param = leaf._input.param
    assert param is not None
    step = leaf.direction if storage == "float32" else leaf.direction_again()
    state.exact = to_keep(in_range(leaf.exact_param + step, param.dtype), storage)
    near = in_range(leaf.param + leaf.direction, param.dtype)
    return update_toward(param, recall(state.exact, near))


def _compensation(chain: Chain, call: Call, state: ChainState) -> list[Place]:
    """The last rule for narrow weights, which turns each step into one that they can take."""
    leaves = call.plan.leaves
    if not call.has_params:
        if state.exact is not None and len(leaves):
            raise InputError(
                "the params are None, but small steps on float16 or bfloat16 weights would be "
                "lost without them. Call update(grads, state, params)."
            )
        return []
    if not (narrow := call.plan.narrow()):
        return []
    if lacking := [i for i in narrow if call.exact[i] is None]:
        raise InputError(
            f"the parameter {leaves.paths[lacking[0]]!r} is {leaves.arrays[lacking[0]].dtype}, but "
            "the state has no exact value for it. Use state._replace(exact=tx.init(params).exact)."
        )
    storage = _exact_storage(chain)
    slots = (("exact", SlotFunction(to_keep, (storage,))),)
    rule = Definition(_compensate, (("storage", storage),), slots, storage)
    stage, members = Stage("exact", "rule", definition=rule), frozenset(narrow)
    return [
        Place(
            stage, ("exact", ""), {"exact": state.exact}, jnp.asarray(state.count), members, members
        )
    ]
