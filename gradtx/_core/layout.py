"""Making the first state of a chain, and checking that a state is the chain's own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._core.decay import setting_at
from gradtx._core.foreign import init_foreign
from gradtx._core.pairs import stages_of
from gradtx._core.plan import Plan
from gradtx._core.stage import ChainState, Stage, key_of
from gradtx._core.state import first_value
from gradtx._inputs.checks import InputError


def init_chain(plan: Plan, stages: Sequence[Stage]) -> ChainState:
    kept = {}
    for key, stage in keyed(stages).items():
        state = _init_stage(plan, stage, key)  # Even without state, it may refuse these params.
        if stage.has_state:
            kept[key] = state
    return ChainState(jnp.zeros((), jnp.int32), kept)


def _init_stage(plan: Plan, stage: Stage, key: str) -> Any:
    leaves, definition, members = plan.leaves, stage.definition, plan.members(stage)
    if stage.form == "foreign":
        return init_foreign(plan, stage.pair, members)
    axes = plan.axes(stage, members)
    if not stage.has_state:
        return None
    settings = setting_at(stage.traced_settings, jnp.int32(0)) | dict(definition.static_settings)
    state: dict[str, Any] = {name: jnp.zeros((), float) for name in stage.corrections.values()}
    for name, first in stage.scalars.items():
        first = first(**settings) if callable(first) else first
        state[name] = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), first)
    for name, slot in definition.slots:
        state[name] = leaves.tree(
            {
                i: first_value(slot, leaves, i, axes[i], definition.storage, settings, key + name)
                for i in axes
            }
        )
    if stage.inner is not None:
        state["inner"] = init_chain(plan, inner_of(stage, None, settings))
    return state


def inner_of(stage: Stage, given: Any, settings: dict[str, Any]) -> Sequence[Stage]:
    tx = stage.build_inner(**settings) if given is None and stage.build_inner else given
    if tx is None:
        return stage.inner or ()
    return [inner.restricted(stage.selections, stage.label) for inner in stages_of(tx)]


def keyed(stages: Sequence[Stage]) -> dict[str, Stage]:
    return {key_of(k, stage): stage for k, stage in enumerate(stages) if stage.form != "freeze"}


def check_state(stages: Sequence[Stage], state: Any) -> None:
    """Refuses a state that does not have the entries which `stages` keep."""
    if not isinstance(state, ChainState):
        raise InputError(
            f"the state must be the ChainState that init returned, but is a "
            f"{type(state).__name__}. Call update(grads, state, params), and restore "
            "checkpoints into the result of init."
        )
    wanted = {key: stage for key, stage in keyed(stages).items() if stage.has_state}
    if wanted.keys() != state.stages.keys():
        raise InputError(
            f"the state belongs to another optimizer: it holds {sorted(state.stages)}, but "
            f"this one keeps {sorted(wanted)}. Use the optimizer that made it."
        )
    for key, stage in wanted.items():
        if stage.form != "foreign" and stage.entries != state.stages[key].keys():
            raise InputError(
                f"the state of {stage.name} holds {sorted(state.stages[key])}, not "
                f"{sorted(stage.entries)}. It was made by another optimizer, or with other "
                "settings: use those."
            )
        if stage.inner is not None:
            check_state(stage.inner, state.stages[key]["inner"])
