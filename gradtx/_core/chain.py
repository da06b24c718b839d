"""One update on its way down a chain: runs of rules, between stages that see the whole tree."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx._compute.arithmetic import tick
from gradtx._compute.sharding import sharded_like
from gradtx._core.decay import advance_decays
from gradtx._core.foreign import update_foreign
from gradtx._core.layout import inner_of, keyed
from gradtx._core.leaf import Signal, both, multiply
from gradtx._core.place import Call, Place
from gradtx._core.plan import Plan
from gradtx._core.run import run_rules
from gradtx._core.signals import Signals, scaled, settle, shut
from gradtx._core.stage import ChainState, Stage, walk
from gradtx._core.state import gated, scalar_state
from gradtx._inputs.checks import InputError, is_traced
from gradtx._inputs.leaves import rebox, unbox

Address = tuple[str, ...]


class Gate(NamedTuple):
    members: frozenset[int]
    is_open: Array


def _places(plan: Plan, stages: Sequence[Stage], state: Any, wrapper: Place | None) -> list[Place]:
    address, around = (wrapper.address, wrapper.members) if wrapper else ((), plan.trained)
    count = jnp.asarray(state.count)
    return [
        Place(stage, (*address, key), state.stages.get(key, {}), count, plan.members(stage), around)
        for key, stage in keyed(stages).items()
    ]


def run_chain(
    call: Call,
    stages: Sequence[Stage],
    state: Any,
    signals: dict[int, Signal],
    *,
    last: Sequence[Place] = (),
    branch: tuple[Place, Sequence[Place]] | None = None,
) -> tuple[dict[int, Signal], ChainState, list[Gate]]:
    """The signals after `stages` and then `last`, the next state, and the gates handed on.

    A wrapper's inner stages join the front of the line, so their rules fuse with those that
    follow. In a `branch`, the wrapper and the stages after it are given for their settings alone.
    """
    wrapper, later = branch or (None, ())
    root = wrapper.address if wrapper else ()
    todo = [*_places(call.plan, stages, state, wrapper), *last]
    gates: list[Gate] = []
    states: dict[Address, Any] = {}
    counting: dict[Address, Array | None] = {root: None}  # The gate of each chain's count.
    norms: dict[Any, Any] = {}
    while todo:
        run = list(itertools.takewhile(lambda place: place.stage.form == "rule", todo))
        run = todo[:1] if not run or _is_plain_scale(run[0]) else run
        run = [_informed(place, gates, [*todo[k + 1 :], *later]) for k, place in enumerate(run)]
        first, todo = run[0], todo[len(run) :]
        counting |= {place.address[:-1]: _gate_over(place.chain_members, gates) for place in run}
        for members, is_open in gates:  # A stage on more leaves than a gate's takes it by leaf.
            if any(place.members & members and place.members - members for place in run):
                signals = shut(signals, members, is_open)

        new: list[Any]
        if _is_plain_scale(first):  # It waits as a factor, which a norm can see through.
            signals, new = scaled(signals, first.members, _factor(first)), [{}]
        elif first.stage.form == "rule":
            goal = "signals" if todo else "directions" if branch else "updates"
            results, new = run_rules(call, run, signals, goal)
            signals = signals | results
        elif first.stage.form == "foreign":
            signals, own = update_foreign(call, first, signals)
            new = [own]
        else:
            handed, own, inner = _update_tree_stage(Signals(call, first, signals, norms))
            signals = handed._signals
            gates += [] if handed._gate is None else [Gate(first.members, handed._gate)]
            if handed._branch:
                signals, entries, inner_gates = _branch(handed, inner, [*todo, *later])
                own, gates = own | entries, gates + inner_gates
            elif first.stage.inner is not None:
                todo = _places(call.plan, inner, own["inner"], first) + todo
                counting[first.address] = _gate_over(first.members, gates)
            new = [own]
        states |= {place.address: own for place, own in zip(run, new, strict=True)}
    for members, is_open in gates:
        signals = shut(signals, members, is_open)
    exact = states[last[0].address]["exact"] if last else state.exact
    return signals, _next_state(state, root, states, counting)._replace(exact=exact), gates


def _next_state(
    old: ChainState, address: Address, states: dict[Address, Any], counting: dict[Address, Any]
) -> ChainState:
    stages = {key: states[*address, key] for key in old.stages}
    for key, own in stages.items():
        if (*address, key) in counting:
            inner = _next_state(own["inner"], (*address, key), states, counting)
            stages[key] = own | {"inner": inner}
    return ChainState(tick(old.count, counting[address]), stages, old.exact)


def _gate_over(members: frozenset[int], gates: Sequence[Gate]) -> Array | None:
    return functools.reduce(both, (gate.is_open for gate in gates if gate.members >= members), None)


def _is_plain_scale(place: Place) -> bool:
    return place.stage.definition.function is multiply and not place.stage.has_state


def _factor(place: Place) -> Any:
    (factor,) = place.settings().values()
    return factor


def _informed(place: Place, gates: Sequence[Gate], later: Sequence[Place]) -> Place:
    """`place` with its gate and, for a learning rate, the scales that the weights also feel."""
    place = dataclasses.replace(place, gate=_gate_over(place.members, gates))
    if place.stage.definition.function is not multiply or not place.stage.has_state:
        return place
    scales = [other for other in later if other.stage.definition.function is multiply]
    factors = [_factor(other) for other in scales if other.members >= place.members]
    return dataclasses.replace(place, later_scale=math.prod(factors)) if factors else place


def _update_tree_stage(signals: Signals) -> tuple[Signals, dict[str, Any], Sequence[Stage]]:
    """What the stage hands on, its next state, and its inner stages for this update."""
    place, stage = signals._place, signals._place.stage
    old, given = place.scalars(), place.settings()
    settings, scalars = advance_decays(given, old)
    state, static = scalar_state(scalars), dict(stage.definition.static_settings)
    extra = place.extra(signals._call)
    handed = stage.definition.function(signals, state, **settings, **static, **extra)
    if not isinstance(handed, Signals):
        raise InputError(f"{stage.name} must return its signals, not {handed!r}.")
    own = handed._place.state | gated(place.gate, state._stored, old)
    inner = inner_of(stage, handed._inner, given | static)
    if handed._inner is not None and _outline(signals, inner) != _outline(signals, stage.inner):
        raise InputError(f"{stage.name} may change the numbers of its inner chain, but no more.")
    return handed, own, inner


def _outline(signals: Signals, stages: Sequence[Stage] | None) -> list[Any]:
    kept = (stage for stage in walk(stages or ()) if stage.name != "scale")
    return [(stage.name, stage.entries, signals._call.plan.members(stage)) for stage in kept]


def _branch(
    handed: Signals, inner: Sequence[Stage], later: Sequence[Place]
) -> tuple[dict[int, Signal], dict[str, Any], list[Gate]]:
    """Runs `inner` on a moment, in its place. Returns the signals, changed state and gates."""
    assert handed._branch
    call, place, given = handed._call, handed._place, handed._signals
    is_due, name = handed._branch
    boxes = call.plan.leaves.split(place.state[name], "the state")
    moments = {i: unbox(boxes[i]) for i in place.members}
    # A leaf without a gradient now may have had one that the moment still holds.
    now = {i: given[i].live if i in given else False for i in moments}
    live = {i: x | (moments[i] != 0).any() for i, x in now.items() if x is not None}

    def update(moments: dict[int, Array], state: ChainState) -> Any:
        signals = {i: Signal(x, live=live.get(i)) for i, x in moments.items()}
        signals, new, gates = run_chain(call, inner, state, signals, branch=(place, later))
        results = settle(signals, {i: x.dtype for i, x in moments.items()})
        flags = {(k, *sorted(gate.members)): gate.is_open for k, gate in enumerate(gates)}
        return *jax.tree.map(sharded_like, (results, new), (moments, state)), flags

    is_due, operands = both(is_due, both(place.gate, handed._gate)), (moments, place.state["inner"])
    if is_traced(is_due):
        traced = jax.jit(update, inline=True)
        all_open = dict.fromkeys(traced.eval_shape(*operands)[2], True)
        results, state, flags = lax.cond(is_due, traced, lambda *same: (*same, all_open), *operands)
    else:
        results, state, flags = update(*operands) if is_due else (*operands, {})
    waiting = {i: Signal(x, live=is_due) for i, x in results.items()}
    directions = settle(waiting, {i: x.dtype for i, x in results.items()})
    signals = given | {i: Signal(x, live=live.get(i)) for i, x in directions.items()}
    boxes = [rebox(box, results[i]) if i in results else box for i, box in enumerate(boxes)]
    gates = [Gate(frozenset(members), is_open) for (_, *members), is_open in flags.items()]
    return signals, {name: call.plan.leaves.treedef.unflatten(boxes), "inner": state}, gates
