"""Weights for evaluation that differ from the ones being trained."""

from typing import Any

from gradtx._core.stage import stage_states
from gradtx._inputs.checks import InputError, checked
from gradtx._inputs.leaves import Leaves, Tree, rebox, unbox
from gradtx._lift.slots import read_moment
from gradtx._precision.rounding import cast, widen


@checked
def eval_params(state: Any, params: Tree) -> Tree:
    """The weights to evaluate and ship, from `average_params` or `schedule_free_adamw`.

    They have the structure and dtypes of `params`. Leaves that neither covers are as in `params`.
    Where both cover a leaf, the result is the average of its training weights.
    """
    leaves = Leaves(params)
    sources = [s for _, _, s in stage_states(state) if "eval_gain" in s or "average" in s]
    if not sources:
        raise InputError(
            "the state holds no weights for evaluation. Wrap the optimizer in average_params."
        )
    result = list(leaves.raw)
    for source in sources:
        column = leaves.split(source["lead" if "eval_gain" in source else "average"], "the state")
        for i, (param, stored) in enumerate(zip(leaves.arrays, column, strict=True)):
            if stored is not None and param is not None:
                value, weight = read_moment(stored, param), widen(param)
                if "eval_gain" in source:
                    value = weight + cast(unbox(source["eval_gain"]), value.dtype) * value
                else:
                    value = value + cast(unbox(source["share"]), value.dtype) * (weight - value)
                result[i] = rebox(result[i], value.astype(param.dtype))
    return leaves.treedef.unflatten(result)
