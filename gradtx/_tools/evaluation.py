"""Weights for evaluation that differ from the ones being trained."""

from typing import Any

import jax
from jax import Array

from gradtx._core.stage import StageState, stage_states
from gradtx._inputs.checks import InputError, checked
from gradtx._inputs.leaves import Leaves, Tree, bare, rebox, unbox
from gradtx._precision.rounding import cast, widen
from gradtx._precision.storage import format_for


def _slot_of(kept: StageState) -> str | None:
    built_in = {"average_params": "average", "schedule_free": "lead"}.get(kept.name)
    return next((name for name in ("eval_weights", built_in) if name in kept.state), None)


def _weights(slot: str, stored: Any, param: Array, state: dict[str, Any]) -> Array:
    storage = (
        "float32" if not isinstance(stored, dict) else "int8" if "codes" in stored else "bfloat16"
    )
    value, weight = format_for(param, storage, squares=False).decode(stored), widen(param)
    if slot == "lead":
        return weight + cast(unbox(state["eval_gain"]), value.dtype) * value
    if slot == "average":  # The newest weights are not in it yet.
        return value + cast(unbox(state["share"]), value.dtype) * (weight - value)
    return value


@checked
def eval_params(state: Any, params: Tree) -> Tree:
    """The weights to evaluate and ship, from `average_params` or `schedule_free_adamw`.

    A rule of your own offers them as a `Moment` named `eval_weights`. They have the structure and
    dtypes of `params`. A leaf that no stage covers is as in `params`. Of several, the last counts.
    """
    leaves = Leaves(params)
    sources = [(slot, kept.state) for kept in stage_states(state) if (slot := _slot_of(kept))]
    if not sources:
        raise InputError(
            "the state holds no weights for evaluation. Wrap the optimizer in average_params."
        )
    result = list(leaves.raw)
    for slot, source in sources:
        column = leaves.split(source[slot], "the state")
        for i in leaves.floats:
            if jax.tree.leaves(column[i]):
                weights = _weights(slot, bare(column[i]), leaves.arrays[i], source)
                result[i] = rebox(result[i], cast(weights, leaves.arrays[i].dtype))
    return leaves.treedef.unflatten(result)
