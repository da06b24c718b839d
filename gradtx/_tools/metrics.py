"""The scalars that a state offers for logging."""

from typing import Any

import jax
from jax import Array

from gradtx._core.stage import ChainState, StageState, stage_states
from gradtx._inputs.checks import InputError, checked
from gradtx._inputs.leaves import unbox

_METRICS = {
    "last_rate": "learning_rate",
    "last_norm": "grad_norm",
    "skipped": "skipped_steps",
    "skipped_in_a_row": "skipped_in_a_row",
}


def _is_rescaled(rate: StageState, later: list[StageState]) -> bool:
    """Whether a later stage on the same leaves scales the step by what its state does not show."""
    opaque = [kept for kept in later if kept.name in ("foreign", "inject_hyperparams")]
    opaque = [kept for kept in opaque if not any(map(_has_rate, stage_states(kept.state)))]
    return any(
        rate.label.startswith(kept.label) or kept.label.startswith(rate.label) for kept in opaque
    )


def _has_rate(kept: StageState) -> bool:
    return "last_rate" in kept.state


@checked
def metrics(state: Any) -> dict[str, Array]:
    """Scalars to log, read from the state at no cost. It works under `jit`, through any nesting.

    Returns:
        `step`, the number of real updates, and those of the following that the chain has:
        `learning_rate` of the last real update; `grad_norm`, as the first clip or guard saw it;
        `skipped_steps` and `skipped_in_a_row`. What a `partition` holds for a label comes as
        `learning_rate/label` and so on. If a stage that is not from gradtx follows the rate, and so
        may change it, its name is `base_learning_rate`.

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
    counting = [kept.chain for kept in stages if _has_rate(kept)]
    counting += [kept.state["inner"] for kept in reversed(stages) if "inner" in kept.state]
    found = {"step": unbox((counting + chains)[0].count)}
    for position, kept in enumerate(stages):
        own = {key: key.removeprefix("metric_") for key in kept.state if key.startswith("metric_")}
        for key, name in (_METRICS | own).items():
            if key not in kept.state:
                continue
            value = unbox(kept.state[key])
            if key == "last_rate" and _is_rescaled(kept, stages[position + 1 :]):
                name = "base_learning_rate"
            if key.startswith("skipped"):
                value = value + found.pop(kept.title(name), 0)
            found.setdefault(kept.title(name, () if key == "last_norm" else found), value)
    return found
