"""All leaves through a run of rules, in one compiled call."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import _cpu
from gradtx._compute.batching import map_shared
from gradtx._compute.sharding import idle_axes, partitioned, spec_of
from gradtx._core.decay import setting_at, split_settings
from gradtx._core.leaf import LeafInput, MissingParamsError, Rule, Shared, Signal, apply_rules
from gradtx._core.plan import Plan
from gradtx._core.stage import Definition, Stage
from gradtx._core.state import gated, salt_of, scalar_state
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import TreeDef, check_fit, paths_of
from gradtx._precision.rounding import cast


class Call(NamedTuple):
    """What one call of `update` was given, besides the gradients and the state."""

    plan: Plan
    has_params: bool
    exact: list[Any]
    extra: dict[str, Any]


class Place(NamedTuple):
    """A stage in one update: where its state lies, and what it acts on."""

    stage: Stage
    address: tuple[str, ...]
    state: Any
    count: Array
    members: frozenset[int]
    chain_members: frozenset[int]
    gate: Array | None = None
    later_scale: Any = None
    """The product of the `scale`s that follow, for a stage that reports its rate."""

    def scalars(self) -> dict[str, Any]:
        return {
            name: self.state[name]
            for name in (*self.stage.scalars, *self.stage.corrections.values())
        }

    def extra(self, call: Call) -> dict[str, Any]:
        """The extra arguments that the stage asks for."""
        if missing := [name for name in self.stage.extra_args if name not in call.extra]:
            raise InputError(
                f"{self.stage.name} needs {missing[0]}. "
                f"Call update(grads, state, params, {missing[0]}=...)."
            )
        return {name: call.extra[name] for name in self.stage.extra_args}


class _Scalars(NamedTuple):
    """What the compiled call needs of one place, apart from its leaves."""

    settings: dict[str, Any]
    state: dict[str, Any]
    count: Array
    gate: Array | None
    later_scale: Any
    seed: Any


class _Group(NamedTuple):
    """Leaves that take the same rules."""

    rules: tuple[tuple[int, Any, bool], ...]
    """For each, its position in the run, the matrix axes, and whether it bounds the gradient."""
    members: tuple[int, ...]


def advance_decays(settings: dict[str, Any], state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The settings and the scalars, with each bias correction moved on by one step."""
    names = [name for name in settings if getattr(settings[name], "bias_correction", False)]
    names = [name for name in names if f"{name}_weight" in state]
    decays = {name: settings[name].advance(state[f"{name}_weight"]) for name in names}
    return settings | decays, state | {f"{name}_weight": x.weight for name, x in decays.items()}


def run_rules(
    call: Call, places: Sequence[Place], signals: dict[int, Signal], goal: str = "signals"
) -> tuple[dict[int, Any], list[dict[str, Any]]]:
    """The result for each leaf that the rules at `places` act on, and the new state of each.

    The `goal` is "signals"; their "directions" alone; "updates", which have the params' dtypes;
    or the "sums" that one reducing rule returns.
    """
    plan, leaves = call.plan, call.plan.leaves
    definitions, scalars, columns, extras = [], [], [], []
    taken = collections.defaultdict(list)
    for k, place in enumerate(places):
        stage, extra = place.stage, place.extra(call)
        extras.append({name: leaves.match(x, name) for name, x in extra.items() if leaves.fits(x)})
        extra = {name: x for name, x in extra.items() if name not in extras[k]}
        static = tuple((name, x) for name, x in extra.items() if isinstance(x, str) or callable(x))
        settings = setting_at(stage.traced_settings, place.count)
        settings |= {name: x for name, x in extra.items() if name not in dict(static)}
        seed = stage.random_seed
        seed = None if seed is None else (seed, np.uint32(salt_of(*place.address)))
        definition = stage.definition
        definitions.append(definition._replace(static_settings=definition.static_settings + static))
        scalars.append(
            _Scalars(settings, place.scalars(), place.count, place.gate, place.later_scale, seed)
        )
        columns.append({n: leaves.split(place.state[n], "the state") for n, _ in definition.slots})
        members = place.members & signals.keys()
        members |= _holders(call, stage, columns[k]) if definition.every_step else set()
        takes_gradient = bool(definition.momentum or definition.squares)
        for i, axes in plan.axes(stage, members).items():
            taken[i].append((k, axes, takes_gradient and i in plan.squared))

    grouped = collections.defaultdict(list)
    for i in sorted(taken):
        grouped[tuple(taken[i])].append(i)
    is_random = any(x.seed for x in scalars)
    items = {
        i: LeafInput(
            signals.get(i) or Signal(leaves.arrays[i], live=False),
            leaves.arrays[i] if call.has_params else None,
            call.exact[i],
            [{name: column[i] for name, column in columns[k].items()} for k, *_ in rules],
            [{name: column[i] for name, column in extras[k].items()} for k, *_ in rules],
            np.uint32(salt_of(leaves.paths[i])) if is_random else None,
        )
        for i, rules in taken.items()
    }
    groups = tuple(_Group(key, tuple(members)) for key, members in grouped.items())
    results, states = _run(tuple(definitions), groups, leaves.treedef, goal, scalars, items)

    for i, (_, written) in results.items():
        for (k, *_), entries in zip(taken[i], written, strict=True):
            for name, entry in entries.items():
                columns[k][name][i] = entry
    for state, slots in zip(states, columns, strict=True):
        state |= {name: leaves.treedef.unflatten(column) for name, column in slots.items()}
    return {i: result for i, (result, _) in results.items() if i in signals}, states


def _holders(call: Call, stage: Stage, columns: dict[str, list[Any]]) -> set[int]:
    """The leaves that have state in `columns`, even if they are frozen or have no gradient."""
    holders = {i for column in columns.values() for i, x in enumerate(column) if x is not None}
    for i in holders:
        if call.plan.leaves.arrays[i] is None and any(
            jax.tree.leaves(c[i]) for c in columns.values()
        ):
            raise InputError(
                f"{stage.name} keeps state for {call.plan.leaves.paths[i]!r}, which has neither a "
                "gradient nor a parameter. Pass update all of the params that init was given."
            )
    return {i for i in holders if call.plan.leaves.arrays[i] is not None}


def _prepare(definition: Definition, scalars: _Scalars) -> tuple[Definition, Shared, Any]:
    """Does a rule's work on scalars. Returns what its leaves need, and its new scalars."""
    settings = jax.tree.map(lambda x: cast(x, jnp.result_type(x)), scalars.settings)
    settings, new = advance_decays(settings, scalars.state)
    if definition.prepare:
        state, static = scalar_state(new), dict(definition.static_settings)
        settings, rest = split_settings(
            definition.prepare(scalars.count, state, **settings, **static)
        )
        definition, new = definition._replace(static_settings=rest), state._stored
    if scalars.later_scale is not None:
        new["last_rate"] *= cast(abs(scalars.later_scale), jnp.result_type(new["last_rate"]))
    key = None
    if scalars.seed:
        key = jax.random.fold_in(jax.random.key(scalars.seed[0]), scalars.seed[1])
        key = jax.random.fold_in(key, scalars.count)
    shared = Shared(settings, scalars.count, scalars.gate, key)
    return definition, shared, gated(scalars.gate, new, scalars.state)


@jax.jit(static_argnums=(0, 1, 2, 3), inline=True)
def _run(
    definitions: tuple[Definition, ...],
    groups: tuple[_Group, ...],
    treedef: TreeDef,
    goal: str,
    scalars: list[_Scalars],
    items: dict[int, LeafInput],
) -> tuple[dict[int, Any], list[dict[str, Any]]]:
    prepared, results = list(map(_prepare, definitions, scalars)), dict[int, Any]()
    for group in groups:
        rules = [Rule(prepared[k][0], *rest, goal == "sums") for k, *rest in group.rules]
        shared = [prepared[k][1] for k, *_ in group.rules]
        update = functools.partial(_update_leaf, rules, shared, goal)
        inputs = [items[i] for i in group.members]
        try:
            found = _map(update, inputs, any(rule.axes for rule in rules))
        except MissingParamsError:
            raise
        except Exception:
            for i in group.members:
                with _naming(paths_of(treedef)[i]):
                    jax.eval_shape(update, items[i])
            raise
        results.update(zip(group.members, found, strict=True))
    return results, [state for _, _, state in prepared]


def _map(update: Any, items: list[LeafInput], are_matrices: bool) -> list[Any]:
    directions = [item.signal.direction for item in items]
    if not (are_matrices and _cpu.needs_lanes(directions)):
        return map_shared(update, [(item,) for item in items], (x.shape for x in directions))
    update, results = jax.jit(update), list[Any]()
    for item in items:
        direction = _cpu.in_lane(item.signal.direction, [x.direction for x, _ in results])
        results.append(update(item._replace(signal=item.signal._replace(direction=direction))))
    return results


def _update_leaf(rules: list[Rule], shared: list[Shared], goal: str, item: LeafInput) -> Any:
    like = item.signal.direction if item.param is None else item.param
    if item.signal.direction.shape != like.shape:
        check_fit("the gradient for a leaf", like, item.signal.direction)

    def run(shared: list[Shared], item: LeafInput) -> Any:
        result, written = apply_rules(rules, shared, item, idle_axes(like))
        if goal in ("sums", "signals"):
            return result if goal == "sums" else result[:3], written
        typed = like if goal == "updates" and item.param is not None else result.direction
        return (result.settled(typed.dtype),), written

    def specs() -> Any:
        return jax.P() if goal == "sums" else spec_of(like), jax.tree.map(spec_of, item.stored)

    result, written = partitioned(run, like, specs)(shared, item)
    live = item.signal.live if goal == "signals" else None
    return result if goal == "sums" else Signal(*result)._replace(live=live), written


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("a leaf", repr(path), 1)) from None
    except Exception as error:
        error.add_note(f"gradtx was updating the leaf {path!r}.")
        raise error from None
