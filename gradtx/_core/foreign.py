"""Any `(init, update)` pair as a stage. It sees its leaves in at least float32, and `None` for
the rest."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx._core.leaf import Signal
from gradtx._core.place import Call, Place
from gradtx._core.plan import Plan
from gradtx._core.signals import settle, shut
from gradtx._core.state import gated
from gradtx._inputs.leaves import Leaves, Tree, rebox, unbox
from gradtx._precision.rounding import cast, compute_dtype, widen


def _params(leaves: Leaves, shown: Collection[int]) -> Tree:
    return leaves.tree({i: widen(leaves.arrays[i]) for i in shown}, boxed=True)


def init_foreign(plan: Plan, pair: Any, members: frozenset[int]) -> Any:
    return _with_whole_gradient(pair.init(_params(plan.leaves, members)), plan, members)


def update_foreign(
    call: Call, place: Place, signals: dict[int, Signal]
) -> tuple[dict[int, Signal], Any]:
    leaves, members = call.plan.leaves, place.members & signals.keys()
    state, extra, shown = place.state, call.extra, members
    if len(members) < len(leaves.floats):
        state = _map_searches(
            lambda x: x._replace(grad=_only(x.grad, leaves, place.members)), state
        )
        shown = members | _held(leaves, state)
        extra = {name: _narrowed(name, x, leaves, shown) for name, x in extra.items()}
    clean = signals if place.gate is None else shut(signals, members, place.gate)
    given = settle(clean, {i: compute_dtype(leaves.arrays[i].dtype) for i in members})
    given |= {i: jnp.zeros_like(widen(leaves.arrays[i])) for i in shown - members}
    result, new = optax.with_extra_args_support(place.stage.pair).update(
        leaves.tree(given, boxed=True),
        state,
        _params(leaves, shown) if call.has_params else None,
        **extra,
    )
    results = leaves.split(result, "the result of an (init, update) pair")
    moved = {
        i: signals[i]._replace(direction=jnp.asarray(unbox(results[i])), factor=None)
        for i in members
    }
    new = _with_whole_gradient(new, call.plan, shown)
    return signals | moved, new if place.gate is None else gated(place.gate, new, place.state)


def _held(leaves: Leaves, state: Any) -> set[int]:
    """The leaves that have a place in `state`. Without a gradient, they must be shown zeros."""
    held: set[int] = set()
    for column in leaves.mirrors(state):
        entries = {i: unbox(x) for i, x in enumerate(column) if x is not None}
        arrays = [x for x in entries.values() if jax.tree.leaves(x)]
        if arrays and all(hasattr(x, "shape") for x in arrays):
            held |= entries.keys()
    return held.intersection(leaves.floats)


def _only(tree: Tree, leaves: Leaves, shown: Collection[int]) -> Tree:
    entries = leaves.split(tree, "a tree like the params")
    return leaves.tree({i: entries[i] for i in shown})


def _narrowed(name: str, value: Any, leaves: Leaves, shown: Collection[int]) -> Any:
    """An extra argument for the shown leaves alone. Optax's `value_fn` is given the rest again."""
    if name != "value_fn":
        return _only(value, leaves, shown) if leaves.fits(value) else value

    def value_fn(params: Tree, **more: Any) -> Any:
        whole, moved = list(leaves.raw), leaves.split(params, "the params of value_fn")
        for i in shown:
            whole[i] = rebox(whole[i], cast(unbox(moved[i]), leaves.arrays[i].dtype))
        return value(leaves.treedef.unflatten(whole), **more)

    value_fn.__wrapped__ = value  # type: ignore[attr-defined]  # Optax reads its signature.
    return value_fn


def _map_searches(change: Callable[[Any], Any], state: Any) -> Any:
    def is_search(x: Any) -> bool:
        return {"value", "grad"} <= {*getattr(x, "_fields", ())}

    return jax.tree.map(lambda x: change(x) if is_search(x) else x, state, is_leaf=is_search)


def _with_whole_gradient(state: Any, plan: Plan, shown: Collection[int]) -> Any:
    """`optax.value_and_grad_from_state` needs a line search to keep a gradient for every leaf.

    Zeros will do for frozen leaves. For others, an infinite value has the gradient computed anew.
    """
    leaves = plan.leaves

    def fill(search: Any) -> Any:
        if search.grad is None:
            return search
        known = leaves.split(search.grad, "the gradient of a line search")
        zeros = {i: rebox(leaves.raw[i], jnp.zeros_like(leaves.arrays[i])) for i in leaves.floats}
        grad = leaves.tree(zeros | {i: known[i] for i in shown})
        is_stale = not plan.trained.issubset(shown)
        return search._replace(grad=grad, value=search.value + (jnp.inf if is_stale else 0))

    return _map_searches(fill, state) if len(shown) < len(leaves.floats) else state
