"""The scalars that a state offers for logging."""

from typing import Any

import jax
from jax import Array

from gradtx._core.stage import ChainState, stage_states
from gradtx._inputs.checks import InputError, checked
from gradtx._inputs.leaves import unbox

_METRICS = {
    "last_rate": "learning_rate",
    "last_norm": "grad_norm",
    "skipped": "skipped_steps",
    "skipped_in_a_row": "skipped_in_a_row",
}


@checked
def metrics(state: Any) -> dict[str, Array]:
    """Scalars to log, read from the state at no cost. It works under `jit`, through any nesting.

    Returns:
        `step`, the number of real updates, and those of the following that the chain has:
        `learning_rate` of the last real update; `grad_norm`, as the first clip or guard saw it;
        `skipped_steps` and `skipped_in_a_row`. What a `partition` holds for a label comes as
        `learning_rate/label` and so on.

    Example:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: value.item() for name, value in gradtx.metrics(state).items()}
        {'step': 1, 'grad_norm': 5.0, 'learning_rate': 0.5}
    """
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, ChainState))
    chains = [x for x in leaves if isinstance(x, ChainState)]
    if not chains:
        raise InputError(f"found no gradtx state in this {type(state).__name__}.")
    stages = list(stage_states(state))
    # Real updates are counted by the chain that holds the learning rate, or else the innermost.
    counting = [chain for chain, _, kept in stages if "last_rate" in kept]
    counting += [kept["inner"] for _, _, kept in reversed(stages) if "inner" in kept]
    found = {"step": unbox((counting + chains)[0].count)}
    for _, key, kept in stages:
        for field in (field for field in _METRICS if field in kept):
            name, value = "/".join([_METRICS[field], *key.split("__", 1)[1:]]), unbox(kept[field])
            if field.startswith("skipped"):
                value = value + found.pop(name, 0)
            while field == "last_rate" and name in found:
                name += "'"
            found.setdefault(name, value)
    return found
