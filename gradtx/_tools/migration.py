"""Continuing a run that began under Optax."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._compute.arithmetic import square
from gradtx._compute.sharding import onto_mesh
from gradtx._core.ends import plan_for
from gradtx._core.pairs import chain_of
from gradtx._core.plan import Plan
from gradtx._core.stage import ChainState, Stage, key_of, walk
from gradtx._core.state import Moment, stored_moment
from gradtx._core.transformation import Transformation
from gradtx._inputs.checks import InputError, Whole, checked
from gradtx._inputs.leaves import Tree, by_path, listing, unbox
from gradtx._precision.rounding import widen

# For each of Optax's states: the stages that can take it over, and the field behind each slot.
_KINDS: dict[str, dict[str, dict[str, str]]] = {
    "TraceState": {"heavy_ball": {"mu": "trace"}},
    "EmaState": {"scale_by_momentum": {"mu": "ema"}},
    "ScaleByAdamState": {"scale_by_momentum": {"mu": "mu"}, "scale_by_rms": {"nu": "nu"}},
    "ScaleByLionState": {"blended_momentum": {"mu": "mu"}},
    "ScaleByRmsState": {"scale_by_rms": {"nu": "nu"}},
    "ScaleByRmsWithCountState": {"scale_by_rms": {"nu": "nu"}},
    "ScaleByRStdDevState": {"scale_by_rms": {"variance": "nu", "mean": "mu"}},
    "ScaleByRStdDevWithCountState": {"scale_by_rms": {"variance": "nu", "mean": "mu"}},
    "ScaleByScheduleState": {},
    "WeightDecaySchedule": {},
}
_CONTAINERS = ("MaskedState", "PartitionState")
_STARTS_FRESH = ("scale_by_learning_rate", "clip_by_global_norm", "skip_nonfinite", "skip_spikes")


@dataclasses.dataclass
class _Source:
    """Optax's moments for one of our stages, by slot and path. They are removed once taken."""

    kind: str
    stage: str
    slots: dict[str, dict[str, Any]]

    def suits(self, rule: Stage) -> bool:
        always = "Adam" in self.kind or "WithCount" in self.kind
        corrected = bool(rule.corrections) == always or self.kind == "EmaState"
        return (
            corrected
            and self.stage == rule.name
            and {*self.slots} == {*dict(rule.definition.slots)}
        )


def _optax_states(tree: Any) -> Iterator[Any]:
    for node in jax.tree.leaves(tree, is_leaf=lambda x: hasattr(type(x), "_fields")):
        kind = type(node).__name__
        if kind in _CONTAINERS:
            yield from _optax_states(tuple(node))
        elif kind in _KINDS:
            yield node
        elif jax.tree.leaves(node):
            raise InputError(
                f"the Optax state holds a {kind}, which cannot be mapped. SGD, RMSProp, Adam, "
                "AdamW and Lion can, with clipping, schedules and masks."
            )


def _count(states: Sequence[Any], stages: Sequence[Stage], step: int | None) -> int:
    counts = {int(unbox(state.count)) for state in states if "count" in state._fields}
    counts |= set() if step is None else {Whole(0)("step", step)}
    if len(counts) > 1:
        raise InputError(f"the step counts {sorted(counts)} disagree, but gradtx keeps only one.")
    settings = jax.tree.leaves([stage.traced_settings for stage in walk(stages)])
    if not counts and any(map(callable, settings)):
        raise InputError("the Optax state has no step count for the schedule. Pass step=.")
    return counts.pop() if counts else 0


def _take_over(rule: Stage, plan: Plan, sources: list[_Source], count: int) -> dict[str, Any]:
    leaves, weight, state = plan.leaves, 1.0, {}
    for name, key in rule.corrections.items():
        if callable(keep := rule.traced_settings[name].keep):
            raise InputError(
                f"the {name} of {rule.name} is a schedule. Optax keeps no correction for it."
            )
        weight = 1 - keep**count
        state[key] = jnp.asarray(weight, float)
    columns: dict[str, dict[int, Any]] = {name: {} for name, _ in rule.definition.slots}
    for i in sorted(plan.members(rule)):
        path, param = leaves.paths[i], leaves.arrays[i]
        source = next(
            (s for s in sources if s.suits(rule) and all(path in x for x in s.slots.values())), None
        )
        if source is None:
            raise InputError(
                f"the Optax state has nothing that {rule!r} can take for {path!r}. Build tx with "
                "the optimizer, settings and masks of the Optax run."
            )
        values = {
            name: widen(jnp.asarray(column.pop(path))) for name, column in source.slots.items()
        }
        if shapes := {x.shape for x in values.values()} - {param.shape}:
            raise InputError(
                f"the Optax state for {path!r} has shape {shapes.pop()}, not {param.shape}."
            )
        if "mean" in values and weight:  # We keep the variance where Optax keeps the mean square.
            values["variance"] = jnp.maximum(
                values["variance"] - square(values["mean"]) / weight, 0
            )
        for name, slot in rule.definition.slots:
            assert isinstance(slot, Moment)
            value = jnp.real(values[name]) if slot.squares else values[name]
            columns[name][i] = stored_moment(
                slot, param, leaves.raw[i], rule.definition.storage, value
            )
    return state | {name: leaves.tree(column) for name, column in columns.items()}


@checked
def from_optax_state(
    tx: Transformation, optax_state: Any, params: Tree, *, step: int | None = None
) -> ChainState:
    """The state with which `tx` takes the step that a running Optax job would have taken.

    It maps SGD with momentum, RMSProp, Adam, AdamW and Lion, with clipping, schedules and masks,
    and refuses anything else. A state does not show its hyperparameters, so give `tx` the same.
    Call it outside `jit`.

    Args:
        tx: The gradtx version of the optimizer. Its `storage` is free to differ.
        optax_state: The state of the Optax run.
        params: The params of that run.
        step: The number of steps so far, for a state that has no count of its own.

    Example:
        >>> import optax
        >>> params = {"w": jnp.ones(3)}
        >>> _, old = optax.adam(1e-3).update(params, optax.adam(1e-3).init(params))
        >>> int(gradtx.from_optax_state(gradtx.adam(1e-3), old, params).count)
        1
    """
    if not (chain := chain_of(tx)):
        raise InputError(f"tx must be a gradtx transformation, but is {tx!r}.")
    plan, states = plan_for(chain, params), list(_optax_states(optax_state))
    count = _count(states, chain.stages, step)
    sources = [
        _Source(
            type(state).__name__,
            stage,
            {slot: _arrays(getattr(state, field)) for slot, field in fields.items()},
        )
        for state in states
        for stage, fields in _KINDS[type(state).__name__].items()
    ]

    def convert(stages: Sequence[Stage], fresh: ChainState) -> ChainState:
        kept = dict(fresh.stages)
        for position, stage in enumerate(stages):
            key = key_of(position, stage)
            if any(stage.name in kind for kind in _KINDS.values()):
                kept[key] = _take_over(stage, plan, sources, count)
            elif stage.name not in _STARTS_FRESH and jax.tree.leaves(kept.get(key)):
                raise InputError(f"tx holds {stage.name}, whose state cannot be taken from Optax.")
            elif stage.inner:
                kept[key] = kept[key] | {"inner": convert(stage.inner, kept[key]["inner"])}
        return fresh._replace(count=jnp.asarray(count, jnp.int32), stages=kept)

    state = convert(chain.stages, tx.init(params))
    idle = set(plan.leaves.paths) - {plan.leaves.paths[i] for i in plan.trained}
    for source in sources:
        if left := sorted({path for column in source.slots.values() for path in column} - idle):
            raise InputError(
                f"tx has no place for what Optax's {source.kind} holds for {listing(left)}, which "
                "would be lost. Build tx with the optimizer and masks of the Optax run."
            )
    return onto_mesh(state, plan.leaves.arrays)


def _arrays(tree: Tree) -> dict[str, Any]:
    return {path: x for path, x in by_path(tree).items() if x is not None}
